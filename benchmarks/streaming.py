"""Host to host under a budget of a quarter of the data, beside cuBLAS and cuBLASXt."""

from collections.abc import Iterator
from typing import Any

import graphmgpu as gm
from benchmarks import cublasxt, driver, on_host, on_worker, timing
from benchmarks.cases import Case


def through_device(case: Case, a: Any, b: Any, out: Any, repeats: int) -> timing.Times:
    times = timing.timed(
        str(case), lambda: gm.to_numpy(on_host.operation(case, a, b), out=out), repeats
    )
    timing.require(on_host.error(case, a, b, out), str(case))
    return times


def report(shrink: int, repeats: int) -> Iterator[str]:
    n, budget = 32768 // shrink, 6 * 2**30 // shrink**2
    a, b, out = (gm.host_empty((n, n)) for _ in range(3))
    on_host.fill(b, 1)
    yield timing.heading(repeats)
    yield (
        "| job | graphmgpu | first call | resident cuBLAS | speed against it "
        "| cuBLASXt (best block) | speed against it | device memory beyond the context |"
    )
    yield "|---" * 8 + "|"
    for case in Case("matmul", "float64", n, n), Case("solve", "float64", n, n):
        on_host.fill(a, 0, triangle=case.kind == "solve")
        resident = timing.resident_seconds(case, repeats)
        with timing.cluster(budget=budget) as cluster:
            cluster.client.run(on_worker.synchronize)
            idle = driver.used_bytes()
            ours = through_device(case, a, b, out, repeats)
            with driver.Peak() as peak:  # apart, as asking the driver takes time
                through_device(case, a, b, out, 1)
        with cublasxt.pinned(a, b, out):
            theirs, block = cublasxt.best(case, a, b, out, shrink)
        yield (
            f"| {case} | {timing.rate(case, ours.warm)} | {ours.first:.1f} s "
            f"| {timing.rate(case, resident)} | {resident / ours.warm:.3f} "
            f"| {timing.rate(case, theirs)} ({block}) | {theirs / ours.warm:.2f} "
            f"| {timing.gib(peak.bytes - idle)} of {timing.gib(budget)} |"
        )
