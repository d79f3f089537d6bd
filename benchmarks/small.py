"""Calls that take little time: beside a bare dask task on a cluster, and beside CuPy without."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import median
from typing import Any

import cupy
from distributed import wait

import graphmgpu as gm
from benchmarks import on_worker, timing

_SERIES = 12  # calls for each repeat
_PAUSES = {"one after the other": 0.0, "50 ms apart": 0.05}


def _system(n: int) -> tuple[Any, Any]:
    rng = cupy.random.default_rng(0)
    a = rng.standard_normal((n, n))
    return (a + a.T) / n + cupy.eye(n), rng.standard_normal(n)


def alternating(calls: Iterable[Callable[[], object]], count: int, pause: float) -> list[float]:
    """The median of each. Short series of them alternate, as the host's speed drifts."""
    times: dict[Callable[[], object], list[float]] = {call: [] for call in calls}
    for _ in range(count):
        for call, own in times.items():
            for at in range(2 if pause >= timing.REST else _SERIES):
                time.sleep(pause if at else 0)
                start = time.perf_counter()
                call()
                if at:  # the first only warms up
                    own.append(time.perf_counter() - start)
    return [*map(median, times.values())]


def _require_same(ours: Any, theirs: Any, label: str) -> None:
    timing.require(float(abs(cupy.asarray(ours) - theirs).max() / abs(theirs).max()), label)


def _on_a_cluster(n: int, repeats: int) -> Iterator[str]:
    a, v = _system(n)
    with timing.cluster() as cluster:
        matrix, vector = (gm.to_device(x.get()).persist() for x in (a, v))
        wait([matrix, vector, factor := gm.cholesky(matrix).persist()])
        submit = partial(cluster.client.submit, pure=False)
        calls = {
            "`client.submit(int).result()`": lambda: submit(int).result(),
            "`to_numpy` of a matvec": lambda: gm.to_numpy(gm.matmul(matrix, vector)),
            "`to_numpy` of `cho_solve`": lambda: gm.to_numpy(gm.cho_solve((factor, False), vector)),
        }
        columns = (alternating(calls.values(), repeats, pause) for pause in _PAUSES.values())
        times = [*zip(*columns, strict=True)]
        _, product, solution = (call() for call in calls.values())
    _require_same(product, a @ v, "the matvec")
    _require_same(solution, cupy.linalg.solve(a, v), "cho_solve")
    yield f"| on a cluster, n = {n} | {' | '.join(_PAUSES)} |"
    yield "|---" * 3 + "|"
    for label, row in zip(calls, times, strict=True):
        pairs = zip(row, times[0], strict=True)
        cells = (f"{1000 * own:.1f} ms; {own / bare:.2f}×" for own, bare in pairs)  # noqa: RUF001
        yield f"| {label} | {' | '.join(cells)} |"


def _row(job: str, n: int, repeats: int) -> str:
    a, v = _system(n)
    ours, theirs, operands = {
        "matvec": (gm.matmul, cupy.matmul, (a, v)),
        "matmul": (gm.matmul, cupy.matmul, (a, a.copy())),
        "`a.T @ a`": (lambda x: gm.matmul(x.T, x), lambda x: x.T @ x, (a,)),
        "Cholesky": (lambda x: gm.cholesky(x, lower=True), cupy.linalg.cholesky, (a,)),
        "`solve`": (gm.solve, cupy.linalg.solve, (a, v)),
        "`inv`": (gm.inv, cupy.linalg.inv, (a,)),
    }[job]
    held = [gm.to_device(x).persist() for x in operands]
    calls = [lambda: theirs(*operands), lambda: ours(*held).persist()]
    calls.append(lambda: ours(*operands).compute())
    until_idle = (lambda call=call: (call(), on_worker.synchronize()) for call in calls)
    peer, *own = alternating(until_idle, repeats, 0 if job == "matvec" else timing.REST)
    for call in calls[1:]:
        _require_same(gm.to_numpy(call()), calls[0](), job)
    cells = (f"{1000 * each:.3g} ms; {peer / each:.2f}×" for each in own)  # noqa: RUF001
    return f"| {job}, n = {n} | {1000 * peer:.3g} ms | {' | '.join(cells)} |"


def report(shrink: int, repeats: int) -> Iterator[str]:
    yield timing.heading(repeats)
    yield from _on_a_cluster(1000, repeats)
    yield "\n| with no cluster | CuPy | from `to_device`, persisted | from CuPy arrays, computed |"
    yield "|---" * 4 + "|"
    yield _row("matvec", 1000, repeats)
    for job in "matvec", "matmul", "Cholesky", "`solve`", "`inv`":
        yield _row(job, 10001 // shrink, repeats)
    yield _row("`a.T @ a`", 16384 // shrink, repeats)
    on_worker.trim()
