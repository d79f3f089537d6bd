"""The small problems of least squares, which one device holds whole, in NumPy or CuPy.

A tall matrix is A = B R with B^H B = C^H C, so its R factor is T = C R. Its solution for b is
x = pinv(T) inv(C^H) B^H b. The *factors* of that map from B^H b to x are two squares. If the rank
is full they are T and C, which are solved with. Otherwise they are V and inv(C) U pinv(S), for the
SVD of T, and they multiply. Two numbers say whether x needs iterative refinement:

- The *spread*: the length of A's longest column times that of pinv(A)'s longest row. It is near
  A's condition, and says how far a long column's rounding errors reach into the others' unknowns.
- The *inflation*: the root of the largest variance inflation factor. That is the spread of A once
  its columns are scaled to unit length.
"""

from typing import Any

import numpy as np

from graphmgpu.backends._base import Stream, Tile
from graphmgpu.backends._reductions import norms_along
from graphmgpu.backends._sums import subtract_product
from graphmgpu.kernels._decompositions import identity_like, require_finite
from graphmgpu.kernels._ranges import column_scales, column_sizes

#: Each step of iterative refinement is taken if the spread or the inflation is above its limit,
#: for a solution in double precision. A step multiplies the error by epsilon times the inflation.
REFINING_FROM = (16, 4), (np.inf, 1e6)
_EPSILON = float(np.finfo(np.float64).eps)


def _solved(stream: Stream, triangle: Tile, b: Tile, adjoint: bool = False) -> Tile:
    """With an upper triangle, or with its adjoint."""
    x = b.copy()
    if x.size:
        stream.trsm(triangle.conj().T if adjoint else triangle, x, adjoint, False)
    return x


def _truncated_svd(rcond: float, stream: Stream, a: Tile) -> tuple[Tile, Tile, int]:
    """V and U pinv(S), and the rank."""
    u, s, vh = stream.batched.svd(a)
    kept = s > rcond * s[:1]
    return vh.conj().T, u * (kept / np.where(kept, s, 1)), int(kept.sum())


@np.errstate(all="ignore")
def factors(rcond: float, epsilon: float, stream: Stream, t: Tile, c: Tile) -> tuple[Any, ...]:
    """The factors, the rank, and for each step of refinement whether a solution with this epsilon
    needs it. A bound on T's condition mostly shows that its rank is full, which spares the SVD.
    """
    require_finite(t)
    n, scale = len(t), float(abs(t).max()) or 1
    unit, rank, squares = t / scale, n, [t, c]
    inverse = _solved(stream, unit, identity_like(t))
    if not 2 * rcond * np.linalg.norm(unit) * np.linalg.norm(inverse) < 1:
        v, u, rank = _truncated_svd(rcond, stream, unit)
        if rank < n:
            inverse, squares = v @ u.conj().T, [v, _solved(stream, c, u) / scale]
    columns, rows = norms_along(unit, 0), norms_along(inverse, 1)
    spread, inflation = columns.max() * rows.max(), (columns * rows).max()
    limits = (np.array(REFINING_FROM) * (epsilon / _EPSILON)).tolist()
    return *squares, rank, *((spread > wide) | (inflation > high) for wide, high in limits)


@np.errstate(all="ignore")
def solution(stream: Stream, first: Tile, second: Tile, rank: int, sums: Tile, sizes: Tile) -> Tile:
    """From the factors, the scaled B^H b beside the Gram matrix, and the sizes of b's columns."""
    x = _mapped(stream, first, second, rank, sums[:, len(sums) :])
    return x * (1 / column_scales(stream, sizes))


@np.errstate(all="ignore")
def corrected(
    stream: Stream, first: Tile, second: Tile, rank: int, sums: Tile, sizes: Tile, x: Tile
) -> Tile:
    """A step of refinement, from the factors and the scaled B^H (b - A x)."""
    return x + _mapped(stream, first, second, rank, sums) * (1 / column_scales(stream, sizes))


def _mapped(stream: Stream, first: Tile, second: Tile, rank: int, sums: Tile) -> Tile:
    if rank == len(first):
        return _solved(stream, first, _solved(stream, second, sums, adjoint=True))
    return first @ (second.conj().T @ sums)


@np.errstate(all="ignore")
def multipliers(stream: Stream, first: Tile, second: Tile, rank: int, b: Tile) -> Tile:
    """The y for which B y is the scaled solution of least norm for the wide matrix A^H."""
    b *= column_scales(stream, b)
    return _mapped_back(stream, first, second, rank, b)


def _mapped_back(stream: Stream, first: Tile, second: Tile, rank: int, b: Tile) -> Tile:
    """The adjoint of `_mapped`."""
    if rank == len(first):
        return _solved(stream, second, _solved(stream, first, b, adjoint=True))
    return second @ (first.conj().T @ b)


@np.errstate(all="ignore")
def lstsq(rcond: float, epsilon: float, stream: Stream, a: Tile, b: Tile) -> tuple[Tile, int]:
    """The solution of least norm and the rank, for a matrix of any shape."""
    require_finite(a)
    if not a.size:
        return a.T @ b, 0
    a *= (of_a := column_scales(stream, column_sizes(stream, a).T))
    b *= (of_b := column_scales(stream, b))
    if isinstance(a, np.ndarray) and np.isfinite(b).all():
        x, _, rank, _ = np.linalg.lstsq(a, b, rcond)
    else:
        x, rank = _by_householder(rcond, epsilon, stream, a, b)
    return x * (of_a / of_b), int(rank)


def _by_householder(
    rcond: float, epsilon: float, stream: Stream, a: Tile, b: Tile
) -> tuple[Tile, Any]:
    """Here B is the Q of A or of a wide A's adjoint, and C is the identity."""
    q, t = stream.batched.qr(a.conj().T if (is_wide := len(a) < a.shape[1]) else a)
    first, second, rank, *refinements = factors(rcond, epsilon, stream, t, identity_like(t))

    def solved(b: Tile) -> Tile:
        if is_wide:
            return q @ _mapped_back(stream, first, second, rank, b)
        return _mapped(stream, first, second, rank, (b.conj().T @ q).conj().T)

    x = solved(b)
    x += solved(b - a @ x)  # for the rounding errors of long sums
    for is_needed in refinements:
        if x.size and is_needed:
            subtract_product(residual := b.copy(), a, x)
            x += solved(residual)
    return x, rank


@np.errstate(all="ignore")
def reciprocals(rcond: float, _: Stream, s: Tile) -> tuple[Tile, Tile, Tile]:
    """pinv(S) as a column and a factor, since their product may overflow, and the rank."""
    s, largest = s.real[:, None], np.maximum(s.real[:1].sum(), np.finfo(s.dtype).tiny)
    kept = s > rcond * largest
    return np.where(kept, largest / s, 0), 1 / largest, kept.sum()
