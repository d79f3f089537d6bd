"""gm.explain beside a profile of the same job."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from distributed import wait

import graphmgpu as gm
from benchmarks import in_tiles, on_host, timing
from benchmarks.cases import Case

_GIB = 2**30


class Setting(NamedTuple):
    label: str
    workers: int
    budget: float | None  # GiB
    resident: bool
    n: int = 32768


_SETTINGS = [
    Setting("resident", 1, None, True),
    Setting("resident, n = 8192", 1, None, True, 8192),
    Setting("streamed, 6 GiB", 1, 6, False),
    Setting("streamed, 1.5 GiB", 1, 1.5, False),
    Setting("streamed, 1 GiB, n = 20480", 1, 1, False, 20480),
    Setting("streamed, 2.5 GiB, n = 28000", 1, 2.5, False, 28000),
    Setting("two workers, resident", 2, None, True),
    Setting("two workers, streamed, 6 GiB each", 2, 6, False),
    Setting("persisted and spilled, 6 GiB", 1, 6, True),
]


class Run(NamedTuple):
    seconds: float
    moved: int
    peak: int
    predicted: Any


def _run(case: Case, a: Any, b: Any, out: Any) -> Run:
    time.sleep(timing.REST)
    predicted = gm.explain(on_host.operation(case, a, b))
    time.sleep(timing.REST)
    with gm.profile() as p:
        x = on_host.operation(case, a, b)
        result = wait(x.persist()) if out is None else gm.to_numpy(x, out=out)
    del result
    moved = sum(d.bytes_uploaded + d.bytes_downloaded + d.bytes_from_peers for d in p.devices)
    timing.log(f"{case}\n{predicted}\n{p}\n")
    return Run(p.seconds, moved, max(d.peak_bytes for d in p.devices), predicted)


def _row(label: str, runs: list[Run]) -> str:
    """The warm run of median length, and the peak of the run that came closest to its bound."""
    run = sorted(runs[1:], key=lambda run: run.seconds)[(len(runs) - 1) // 2]
    fullest = max(runs, key=lambda run: run.peak / run.predicted.peak_bytes)
    predicted = run.predicted
    cells = [
        label,
        f"{1000 * predicted.seconds:.0f} ms",
        f"{1000 * run.seconds:.0f} ms",
        f"{predicted.seconds / run.seconds - 1:+.0%}",
        *map(timing.gib, (predicted.bytes_moved, run.moved)),
        *map(timing.gib, (fullest.predicted.peak_bytes, fullest.peak)),
        predicted.bottleneck,
    ]
    return f"| {' | '.join(cells)} |"


def report(shrink: int, repeats: int) -> Iterator[str]:
    n = 32768 // shrink
    a, b, out = (gm.host_empty((n, n)) for _ in range(3))
    on_host.fill(a, 0, dominant=True), on_host.fill(b, 1)
    yield timing.heading(repeats)
    yield (
        "| job | time, predicted | measured | error | bytes, predicted | measured "
        "| peak, predicted | measured | predicted bottleneck |"
    )
    yield "|---" * 9 + "|"
    for label, workers, budget, resident, size in _SETTINGS:
        size //= shrink
        with timing.cluster(workers, budget and int(budget * _GIB) // shrink**2):
            for kind in "matmul", "solve":
                case, operands = (
                    Case(kind, "float64", size, size),
                    [x[:size, :size] for x in (a, b, out)],
                )
                if resident:
                    operands = (
                        in_tiles.random(size, 0, kind == "solve"),
                        in_tiles.random(size, 1),
                        None,
                    )
                yield _row(f"{kind}, {label}", [_run(case, *operands) for _ in range(1 + repeats)])
                del operands
