"""CuPy's conjugate gradients with our IC(0), beside the same factor in cuSPARSE's solves."""

import time
from collections.abc import Iterator
from typing import Any

import cupy
import cupyx.scipy.sparse
import numpy as np
from cupyx.scipy.sparse.linalg import LinearOperator, cg

import graphmgpu as gm
from benchmarks import on_worker, timing
from benchmarks.patterns import poisson
from graphmgpu.backends._cuda._sparse._cusparse import Analysis
from graphmgpu.backends._sparse._factors import incomplete_factors
from graphmgpu.backends._sparse._rows import rows_of

_TOLERANCE = 1e-8
_MOST_STEPS = 1000


def _with_cusparse(a: Any, b: Any) -> Any:
    """The transpose is stored as a matrix of its own, as it is in our preconditioner."""
    triangles, y = incomplete_factors(rows_of(a, a.dtype), "ic0"), cupy.empty_like(b)
    forward, backward = (Analysis(each, b, y) for each in triangles)

    def apply(r: Any) -> Any:
        forward.solve(r, y)
        backward.solve(y, z := cupy.empty_like(r))
        return z

    return LinearOperator(a.shape, matvec=apply, dtype=a.dtype)


def _iterate(label: str, a: Any, b: Any, m: Any, repeats: int) -> tuple[float, int]:
    """The seconds for each step, and their number."""
    steps, solutions = list[None](), list[Any]()

    def solve() -> None:
        steps.clear()
        options = {"rtol": _TOLERANCE, "maxiter": _MOST_STEPS}
        solutions[:] = cg(a, b, M=m, callback=lambda _: steps.append(None), **options)[:1]
        on_worker.synchronize()

    seconds = timing.timed(label, solve, repeats).warm
    timing.require(timing.distance(a @ solutions[0], b), label, 2 * _TOLERANCE)
    return seconds / len(steps), len(steps)


def report(shrink: int, repeats: int) -> Iterator[str]:
    host = poisson(side := 200 // shrink)
    a, b = cupyx.scipy.sparse.csr_matrix(host), cupy.asarray(host @ np.ones(side**3))
    start = time.perf_counter()
    (m := gm.preconditioner(host, "ic0")).matvec(b)  # the first use analyses the triangles
    on_worker.synchronize()
    making = time.perf_counter() - start
    ours, steps = _iterate("CG with our solves", a, b, m, repeats)
    theirs, their_steps = _iterate("CG with cuSPARSE's", a, b, _with_cusparse(a, b), repeats)
    yield timing.heading(repeats)
    yield (
        "| float64 | making the preconditioner | a step with it | a step with cuSPARSE's solves "
        "| their time over ours | steps, ours and theirs |"
    )
    yield "|---" * 6 + "|"
    yield (
        f"| Poisson, {side}³ | {making:.1f} s | {1000 * ours:.2f} ms | {1000 * theirs:.2f} ms "
        f"| {theirs / ours:.2f} | {steps}; {their_steps} |"
    )
