"""A product whose three matrices, 84 GiB in all, are more than an H100 holds."""

from collections.abc import Iterator

import graphmgpu as gm
from benchmarks import on_host, timing
from benchmarks.cases import Case
from benchmarks.streaming import through_device


def report(shrink: int, repeats: int) -> Iterator[str]:
    case, fitting = (Case("matmul", "float64", n, n).shrunk(shrink) for n in (61440, 32768))
    repeats = min(repeats, 3)
    resident = timing.resident_seconds(fitting, repeats)
    a, b = (on_host.fill(gm.host_empty(case.result_shape), seed) for seed in (0, 1))
    with timing.cluster():
        ours = through_device(case, a, b, gm.host_empty(case.result_shape), repeats)
    ratio = case.flops / ours.warm / (fitting.flops / resident)
    yield timing.heading(repeats)
    yield f"| job | graphmgpu | first call | resident cuBLAS, n = {fitting.n} | rate against it |"
    yield "|---" * 5 + "|"
    yield (
        f"| {case} | {timing.rate(case, ours.warm)} | {ours.first:.1f} s "
        f"| {timing.rate(fitting, resident)} | {ratio:.3f} |"
    )
