"""Least squares. `kernels._least_squares` has the mathematics of the small problems."""

from functools import partial
from typing import Any

import numpy as np

from graphmgpu.algorithms import _bands
from graphmgpu.algorithms._copies import ResultType
from graphmgpu.algorithms._gemm import gemm
from graphmgpu.drivers._basics import has_room, on_one_device, scalar
from graphmgpu.drivers._matrix import Matrix, job, options, run, with_options
from graphmgpu.drivers._svd import singular_values, svd
from graphmgpu.drivers._tall import (
    fused,
    in_double_precision,
    streamed_cholesky_qr,
    suits_a_sketch,
    suits_one_device,
)
from graphmgpu.kernels import _least_squares as small
from graphmgpu.plan._conditions import when
from graphmgpu.program._dtypes import BOOL, INDEX
from graphmgpu.program._steps import Effort

_RANK, _FLAG = ResultType((), INDEX, on_device=False), ResultType((), BOOL, on_device=False)


def lstsq(a: Matrix, b: Matrix, *, rcond: float) -> list[Matrix]:
    """The solution of least norm, the rank, the singular values, and for a tall A also B - A X."""
    (m, n), b, epsilon = a.shape, b.as_columns(), float(np.finfo(options().dtype).eps)
    on_device = options().on_device
    with in_double_precision():
        if suits_one_device(a) and has_room(a.shape, b.shape):
            function = partial(small.lstsq, rcond, epsilon)
            x, rank = on_one_device(function, a, b, gives=[(n, b.shape[1]), _RANK])
            s = singular_values(a, lazy=True)
        elif suits_a_sketch(a) and has_room((min(m, n), b.shape[1])):
            x, rank, r = (tall_lstsq if m > n else wide_lstsq)(a, b, rcond=rcond, epsilon=epsilon)
            s = singular_values(r, lazy=True)
        else:
            with with_options(on_device=on_device):
                x, rank, s = lstsq_by_svd(a, b, rcond=rcond)
        rank = scalar(np.asarray, rank, dtype=INDEX) if job().on_device else rank
        own = options(on_device=options().on_device and x.on_device)
        residual = [run("residual", own, gemm, a, x, b, alpha=-1, beta=1)] if m > n else []
        return [x, rank, s, *residual]


def lstsq_by_svd(a: Matrix, b: Matrix, *, rcond: float) -> list[Matrix]:
    """The solution V pinv(S) U^H B after a step of iterative refinement, the rank, and S. It is for
    a problem of which one worker cannot hold even the shorter sides.
    """
    u, s, vh = svd(a)
    gives: Any = (s.shape[0], 1), (1, 1), _RANK
    function = partial(small.reciprocals, rcond)
    relative, of_largest, rank = on_one_device(function, s, gives=gives, effort=Effort())

    def solved(b: Matrix) -> Matrix:
        return vh.H @ ((u.H @ b) * of_largest * relative)

    x = solved(b)
    return [x + solved(run("residual", options(), gemm, a, x, b, alpha=-1, beta=1)), rank, s]


def tall_lstsq(a: Matrix, b: Matrix, *, rcond: float, epsilon: float) -> list[Matrix]:
    """The solution, the rank and the R factor of a tall matrix.

    Randomized CholeskyQR makes A = B D with a well-conditioned B. The normal equations of that B
    give the solution (Ipsen, 2025), and iterative refinement on them mends it where rounding errors
    may exceed `epsilon`.
    """
    shape = a.shape[1], b.shape[1]
    r, c, sums, preconditioner = streamed_cholesky_qr(a, b if b.shape[1] else None)
    first, second, rank, *refinements = _pseudoinverse(r, c, rcond, epsilon)
    if (sizes := preconditioner.sizes) is None:  # b has no columns
        return fused(a.H @ b, rank, r, of=[a, b])
    (x,) = on_one_device(small.solution, first, second, rank, sums, sizes, gives=[shape])

    def refined(x: Matrix) -> list[Matrix]:
        residual = run("refine", options(), _bands.sums, a, b, x, *preconditioner)  # B^H (b - A x)
        operands = first, second, rank, residual, sizes, x
        return on_one_device(small.corrected, *operands, gives=[shape])

    for is_needed in refinements:
        (x,) = when(is_needed, lambda: refined(x), otherwise=[x])  # noqa: B023
    return fused(x, rank, r, of=[a, b])


def wide_lstsq(a: Matrix, b: Matrix, *, rcond: float, epsilon: float) -> list[Matrix]:
    """With A^H = B D, the solution of least norm is B y for some y."""
    r, c, _, preconditioner = streamed_cholesky_qr(a.H)
    first, second, rank, *_ = _pseudoinverse(r, c, rcond, epsilon)
    (y,) = on_one_device(small.multipliers, first, second, rank, b, gives=[b.shape])
    preconditioner = preconditioner._replace(sizes=b)
    return [run("matmul", options(), _bands.product, a.H, y, *preconditioner), rank, r]


def _pseudoinverse(r: Matrix, c: Matrix, rcond: float, epsilon: float) -> list[Matrix]:
    """Its two factors, the rank, and for each step of refinement whether it is needed."""
    gives: Any = r.shape, r.shape, _RANK, *(_FLAG for _ in small.REFINING_FROM)
    return on_one_device(partial(small.factors, rcond, epsilon), r, c, gives=gives)
