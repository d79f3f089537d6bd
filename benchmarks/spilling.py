"""Persisted device arrays that are four times the budget, so that most of their tiles spill."""

from collections.abc import Iterator

from benchmarks import driver, in_tiles, on_worker, timing
from benchmarks.cases import Case


def report(shrink: int, repeats: int) -> Iterator[str]:
    n, budget = 32768 // shrink, 6 * 2**30 // shrink**2
    yield timing.heading(repeats)
    yield "| job | graphmgpu | resident cuBLAS | speed against it | memory beyond the context |"
    yield "|---" * 5 + "|"
    for case in Case("matmul", "float64", n, n), Case("solve", "float64", n, n):
        resident = timing.resident_seconds(case, repeats)
        with timing.cluster(budget=budget) as cluster:
            cluster.client.run(on_worker.synchronize)
            idle = driver.used_bytes()
            with driver.Peak() as peak:
                ours = in_tiles.seconds(cluster.client, case, "spilling", repeats)
        yield (
            f"| {case} | {timing.rate(case, ours)} | {timing.rate(case, resident)} "
            f"| {resident / ours:.3f} | {timing.gib(peak.bytes - idle)} of {timing.gib(budget)} |"
        )
