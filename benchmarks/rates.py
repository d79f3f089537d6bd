"""graphmgpu, one cuBLAS call and stock dask.array, on the same operands and the same GPU."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from statistics import median
from typing import Any

import cupy
import dask
import dask.array as da
import numpy as np
from dask.array.core import slices_from_chunks
from dask.core import flatten
from distributed import Client, futures_of, wait

import graphmgpu as gm
from benchmarks import DETAILS, allocations, on_worker
from benchmarks.cases import Case
from benchmarks.timing import REST, log

_STOCK_GRIDS = (8, 4, 2, 1)


@dataclass(frozen=True)
class Row:
    case: Case
    seconds: float
    cublas_seconds: float
    stock_seconds: float
    stock_chunk: int
    extra_bytes: int
    allocations: tuple[int, int]  # in the first run and in the second
    error: float


class Bench:
    def __init__(self, client: Client, repeats: int) -> None:
        self.client = client
        self.repeats = repeats
        self.idle_bytes = self.ask(on_worker.used_bytes)

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        (answer,) = self.client.run(function, *arguments).values()
        return answer

    def operands(self, case: Case, chunks: Any, then: Callable[..., da.Array]) -> list[da.Array]:
        """The worker's operands as persisted dask arrays."""
        arrays = [
            da.map_blocks(
                partial(on_worker.block, name),
                name=f"{name}-{time.monotonic_ns()}",
                chunks=da.core.normalize_chunks(chunks or _default_chunks(case, shape), shape),
                meta=cupy.empty((0, 0), case.dtype),
            )
            for name, shape in case.shapes.items()
        ]
        held: list[da.Array] = self.client.persist([then(array) for array in arrays])
        wait(held)
        time.sleep(REST)
        self.ask(on_worker.trim)
        return held

    def run(self, call: Callable[[], da.Array]) -> tuple[float, da.Array]:
        """The seconds from the call until the device is idle."""
        time.sleep(REST)
        start = time.perf_counter()
        result = call().persist()
        wait(result)
        self.ask(on_worker.synchronize)
        seconds = time.perf_counter() - start
        for future in futures_of(result):
            if future.status == "error":
                future.result()
        return seconds, result

    def checked(self, case: Case, result: da.Array | None) -> float:
        """The error of a result, or of cuBLAS's. A wrong one ends the benchmark."""
        if result is None:
            error = self.ask(on_worker.cublas_error, case)
        else:
            futures = {future.key: future for future in futures_of(result)}
            tiles = [futures[key] for key in flatten(result.__dask_keys__())]
            boxes = slices_from_chunks(result.chunks)
            error = self.client.submit(on_worker.error, case, tiles, boxes, pure=False).result()
        if not error < 1000 * np.finfo(case.dtype).eps:
            raise SystemExit(f"{case}: {'cuBLAS' if result is None else result} is off by {error}")
        return float(error)

    def count_allocations(self, call: Callable[[], da.Array]) -> int:
        self.ask(allocations.start)
        self.run(call)
        return len(self.ask(allocations.stop))

    def stock(self, case: Case) -> tuple[float, int]:
        """The median time at the chunk size whose warm run is fastest, and that size."""
        self.ask(on_worker.drop_result)
        best = (float("inf"), 0)
        for grid in _STOCK_GRIDS:
            chunk = case.n // (grid * 4 if case.n > 4 * case.width > 4 else grid)
            operands = self.operands(case, chunk, da.asarray)
            call = _call(case, da.matmul, da.linalg.solve_triangular, operands)
            try:
                self.checked(case, self.run(call)[1])
                times = [self.run(call)[0]]
                if times[0] < best[0]:
                    times += [self.run(call)[0] for _ in range(2)]
                best = min(best, (median(times), chunk))
                log(f"  dask.array, chunks of {chunk}: {times}")
            except MemoryError:
                log(f"  dask.array, chunks of {chunk}: out of memory")
            del call, operands
        return best

    def measure(self, case: Case) -> Row:
        time.sleep(REST)  # for the worker to hear that the last operands are gone
        self.ask(on_worker.prepare, case)
        call = _call(case, gm.matmul, gm.solve_triangular, self.operands(case, None, gm.to_device))
        counts = self.count_allocations(call), self.count_allocations(call)
        self.ask(on_worker.time_cublas, case)
        ours, theirs = [], []
        for _ in range(self.repeats):
            result = None
            time.sleep(REST)
            theirs.append(self.ask(on_worker.time_cublas, case))
            seconds, result = self.run(call)
            ours.append(seconds)
        # The pool keeps what it once took, so this is the peak. Operands and result exist twice.
        data = (
            sum(map(prod, (*case.shapes.values(), case.result_shape)))
            * np.dtype(case.dtype).itemsize
        )
        extra = self.ask(on_worker.used_bytes) - self.idle_bytes - 2 * data
        error = self.checked(case, result)
        self.checked(case, None)
        log(f"{case}\n  graphmgpu: {ours}\n  cuBLAS: {theirs}\n  {extra=} {counts=} {error=}")
        del call, result
        return Row(case, median(ours), median(theirs), *self.stock(case), extra, counts, error)


def _default_chunks(case: Case, shape: tuple[int, int]) -> Any:
    return gm.to_device(da.empty(shape, dtype=case.dtype, chunks=-1)).chunks


def _call(
    case: Case, matmul: Callable[..., Any], solve: Callable[..., Any], operands: list[da.Array]
) -> Callable[[], da.Array]:
    if case.kind == "symmetric":
        return lambda: matmul(operands[0].T, operands[0])
    return (
        partial(solve, *operands, lower=True)
        if case.kind == "solve"
        else partial(matmul, *operands)
    )


def report(cases: list[Case], repeats: int) -> Iterator[str]:
    with gm.Cluster({"backend": "cuda", "workers": 1, "dashboard": "off"}) as cluster:
        bench = Bench(cluster.client, repeats)
        rows = [bench.measure(case) for case in cases]
        hardware = bench.ask(on_worker.describe)

    yield f"One {hardware}, dask {dask.__version__}; medians of {repeats} runs.\n"
    yield "| job | graphmgpu | one cuBLAS call | speed against cuBLAS | dask.array (best chunk) |"
    yield "|---|---|---|---|---|"
    for row in rows:
        ours, cublas, stock = (
            f"{1000 * seconds:.1f} ms, {row.case.flops / seconds / 1e12:.3g} TFLOP/s"
            for seconds in (row.seconds, row.cublas_seconds, row.stock_seconds)
        )
        ratio = row.cublas_seconds / row.seconds
        yield f"| {row.case} | {ours} | {cublas} | {ratio:.3f} | {stock} ({row.stock_chunk}) |"
    yield DETAILS
    yield "\n| job | extra device memory | allocations, first run | second run | error |"
    yield "|---|---|---|---|---|"
    for row in rows:
        memory, (first, second) = f"{row.extra_bytes / 2**30:.2f} GiB", row.allocations
        yield f"| {row.case} | {memory} | {first} | {second} | {row.error:.0e} |"
