"""The time to build and optimize a graph. It needs no GPU, and computes nothing."""

import platform
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import dask
import dask.array as da
from dask.system import CPU_COUNT

import graphmgpu as gm

_TILE = 512


def _seconds(operation: Callable[..., da.Array], grid: int, repeats: int) -> float:
    a, b = (da.full((grid * _TILE,) * 2, value, chunks=_TILE) for value in (1.0, 2.0))
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        (optimized,) = dask.optimize(operation(a, b))
        times.append(time.perf_counter() - start)
        assert optimized.numblocks == (grid, grid)
        del optimized
    return median(times)


def _recording(repeats: int) -> Iterator[str]:
    """The calls alone, which lower nothing."""
    a = gm.from_function(lambda i, j: i + j, (30_000, 30_000))

    def chain(length: int) -> None:
        x = a
        for _ in range(length):
            x = (x @ a).T + 1

    calls = {"`inv(a)`": partial(gm.inv, a)}
    calls |= {f"`x = (x @ a).T + 1`, {n} times": partial(chain, n) for n in (100, 1000)}
    yield "\n| calls alone, n = 30000, no cluster | time |\n|---|---|"
    for label, call in calls.items():
        yield f"| {label} | {1000 * median(timeit.repeat(call, number=1, repeat=repeats)):.0f} ms |"


def report(grid: int, repeats: int) -> Iterator[str]:
    ours = {
        "matmul": partial(gm.matmul, tile=_TILE),
        "solve": partial(gm.solve_triangular, lower=True, tile=_TILE),
    }
    stock = {"matmul": da.matmul, "solve": partial(da.linalg.solve_triangular, lower=True)}
    times = {name: [_seconds(call, grid, repeats)] for name, call in ours.items()}
    with gm.Cluster({"backend": "cpu", "workers": 4, "dashboard": "off"}):
        for name, call in ours.items():
            times[name].append(_seconds(call, grid, repeats))
    for name, call in stock.items():
        times[name].append(_seconds(call, grid, 1))

    yield (
        f"A {grid} by {grid} grid of tiles, on {CPU_COUNT} {platform.machine()} cores, Python "
        f"{platform.python_version()}, dask {dask.__version__}; medians of {repeats} runs, and "
        "one run of dask.array.\n"
    )
    yield "| job | graphmgpu, no cluster | graphmgpu, 4 workers | dask.array |"
    yield "|---|---|---|---|"
    for name, seconds in times.items():
        yield f"| {name} | {' | '.join(f'{each:.2f} s' for each in seconds)} |"
    yield from _recording(repeats)
