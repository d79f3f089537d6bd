"""Sparse triangular solves beside cuSPARSE, with the matrix and the vectors on the device."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from math import ceil
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import cupy
import cupyx.scipy.sparse
import numpy as np
import scipy.io
import scipy.sparse
from cupyx.scipy.sparse.linalg import spsolve_triangular
from distributed import Client, wait

import graphmgpu as gm
from benchmarks import DETAILS, timing
from benchmarks.patterns import patterns
from graphmgpu.backends._cuda._sparse._cusparse import Analysis
from graphmgpu.backends._sparse._base import Rows, Triangle
from graphmgpu.runtime.dask._worker import drain

_WIDE = 32
_BATCH = 0.02  # seconds of calls, one after the other, that are timed together


class Row(NamedTuple):
    """In seconds."""

    name: str
    entries: int
    analysis: float
    solve: float
    wide: float
    spsv_analysis: float
    spsv: float
    spsm: float
    cupy_call: float
    cluster: float


def _seconds(call: Callable[[], object], repeats: int) -> float:
    """By the host's clock until the device is idle, so Python's share counts."""

    def batch(count: int) -> float:
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        cupy.cuda.Device().synchronize()
        return (time.perf_counter() - start) / count

    call()
    count = ceil(_BATCH / batch(1))
    return median(batch(count) for _ in range(repeats))


def _check(a: Any, x: Any, b: Any, label: str) -> None:
    x, b = cupy.asarray(x).reshape(len(b), -1), b.reshape(len(b), -1)
    for column in {0, b.shape[1] - 1}:
        own_x, own_b = x[:, column].copy(), b[:, column]
        scale = abs(a.data).max() * abs(own_x).max() + abs(own_b).max()
        timing.require(float(abs(a @ own_x - own_b).max() / scale), label)


def _through_cluster(host: Any, b: Any, client: Client, repeats: int) -> tuple[float, Any]:
    solver, tile = gm.TriangularSolver(host, lower=True), gm.to_device(b, tile=len(b)).persist()

    def solve() -> None:
        wait(solver.solve(tile).persist())
        client.run(drain)

    return _seconds(solve, repeats), gm.to_numpy(solver.solve(tile))


def _measure(name: str, host: Any, client: Client, repeats: int) -> Row:
    a, rng = cupyx.scipy.sparse.csr_matrix(host), np.random.default_rng(0)
    b = cupy.asarray(rng.standard_normal(a.shape[0]), a.dtype)
    analysis = _seconds(lambda: gm.LocalTriangularSolver(a, lower=True), repeats)
    solver = gm.LocalTriangularSolver(a, lower=True)
    triangle = Triangle(Rows(a.indptr, a.indices, a.data), lower=True, unit=False)

    def both_times(b: Any) -> tuple[float, float]:
        x = cupy.empty_like(b)
        peer = Analysis(triangle, b, x)
        times = _seconds(lambda: solver.solve(b), repeats), _seconds(peer.repeat, repeats)
        _check(a, solver.solve(b), b, name)
        _check(a, x, b, f"cuSPARSE, {name}")
        return times

    solve, spsv = both_times(b)
    wide, spsm = both_times(b[:, None] + cupy.arange(_WIDE))
    spsv_analysis = _seconds(lambda: Analysis(triangle, b, b.copy()), repeats)
    cupy_call = _seconds(lambda: spsolve_triangular(a, b), repeats)
    cluster, x = _through_cluster(host, b.get(), client, repeats)
    _check(a, x, b, f"the cluster, {name}")
    row = Row(name, a.nnz, analysis, solve, wide, spsv_analysis, spsv, spsm, cupy_call, cluster)
    timing.log(str(row))
    return row


def _files() -> Iterator[tuple[str, Any]]:
    """The lower triangles of those that have no zero on their diagonal."""
    folder = os.environ.get("GRAPHMGPU_TEST_DATA")
    for path in sorted(Path(folder, "matrices").glob("*.mtx*")) if folder else ():
        a = scipy.sparse.tril(scipy.io.mmread(path, spmatrix=False), format="csr")
        if a.diagonal().all():
            yield path.name.partition(".")[0] + " (complex)" * (a.dtype.kind == "c"), a


def _line(cells: Iterable[object]) -> str:
    shown = (f"{1000 * cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    return f"| {' | '.join(shown)} |"


def _repaid(row: Row, peer: float) -> object:
    return ceil(row.analysis / (peer - row.solve)) if peer > row.solve else "never"


def _table(title: str, rows: list[Row]) -> Iterator[str]:
    heads = (
        *(title, "entries", "solve", "SpSV", "ratio", "analysis", "SpSV's analysis"),
        *("solves to repay", f"{_WIDE} columns", "SpSM", "CuPy's call", "cluster"),
    )
    yield _line(heads)
    yield "|---" * len(heads) + "|"
    for row in rows:
        one = row.solve, row.spsv, f"{row.spsv / row.solve:.2f}×"  # noqa: RUF001
        repaid = f"{_repaid(row, row.spsv)}; {_repaid(row, row.cupy_call)}"
        others = row.wide, row.spsm, row.cupy_call, row.cluster
        yield _line((row.name, row.entries, *one, row.analysis, row.spsv_analysis, repaid, *others))
    ratios = [row.spsv / row.solve for row in rows]
    yield f"\nThe geometric mean of these ratios is {geometric_mean(ratios):.2f}.\n"


def report(shrink: int, repeats: int) -> Iterator[str]:
    yield timing.heading(repeats)
    with timing.cluster() as cluster:
        made = ((name, make()) for name, make in patterns(shrink).items())
        for title, matrices in ("pattern", made), ("matrix", _files()):
            if rows := [_measure(name, a, cluster.client, repeats) for name, a in matrices]:
                yield from _table(title, rows)
            if matrices is made:
                yield DETAILS + "\n"
