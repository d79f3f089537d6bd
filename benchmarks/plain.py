"""Plain NumPy arrays in and out, beside the line that one would write with CuPy."""

from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

import graphmgpu as gm
from benchmarks import on_host, on_worker, timing
from benchmarks.cases import Case


def report(shrink: int, repeats: int) -> Iterator[str]:
    case = Case("matmul", "float64", 16384, 16384).shrunk(shrink)
    a, b = (on_host.fill(np.empty(case.result_shape), seed) for seed in (0, 1))
    rows: dict[str, timing.Times] = {}

    def measure(label: str, call: Callable[[], Any]) -> None:
        rows[label] = timing.timed(label, call, repeats)
        timing.require(on_host.error(case, a, b, call()), label)

    peer = "`(cp.asarray(a) @ cp.asarray(b)).get()`"
    measure(peer, lambda: (cupy.asarray(a) @ cupy.asarray(b)).get())
    with timing.cluster():
        measure("`gm.to_numpy(gm.matmul(a, b))`", lambda: gm.to_numpy(gm.matmul(a, b)))
    with timing.cluster():
        measure("`gm.matmul(a, b).compute()`", lambda: gm.matmul(a, b).compute())
    measure("`gm.to_numpy(gm.matmul(a, b))`, no cluster", lambda: gm.to_numpy(gm.matmul(a, b)))
    on_worker.clear()

    yield timing.heading(repeats)
    yield f"| {case} | warm | speed against CuPy | first call |"
    yield "|---" * 4 + "|"
    for label, times in rows.items():
        ratio = rows[peer].warm / times.warm
        yield f"| {label} | {timing.rate(case, times.warm)} | {ratio:.2f} | {times.first:.1f} s |"
