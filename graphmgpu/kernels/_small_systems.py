"""What is done with each matrix of a stack.

Each function gets the device's batched routines, and then copies of its operands with three axes.
They are NumPy or CuPy arrays.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._batched import Batched, Op, Outcome
from graphmgpu.backends._reductions import any_of
from graphmgpu.kernels import _determinants
from graphmgpu.kernels._structures import (
    BANDS,
    TRIANGULAR,
    Structure,
    diagonal_numbers,
    keep_band,
    whole,
)

#: Elimination has room to multiply a matrix's largest entry by this.
_GROWTH = 2.0**10


def _diagonal(a: Tile) -> Tile:
    return a.diagonal(0, 1, 2)


def _first_zero(a: Tile) -> Tile:
    zero = _diagonal(a) == 0
    return np.where(any_of(zero, 1), zero.argmax(axis=1) + 1, 0)


def cholesky(lower: bool, batched: Batched, a: Tile) -> Outcome:
    factor, statuses = batched.potrf(a, lower)
    keep_band(*BANDS["lower" if lower else "upper"], factor)
    return Outcome(factor, indefinite=statuses)


def cho_solve(lower: bool, batched: Batched, c: Tile, b: Tile) -> Outcome:
    first, second = _CHOLESKY_OPS[lower]
    x = batched.trsm(c, batched.trsm(c, b, lower, first), lower, second)
    return Outcome(x, singular=_first_zero(c))


def cho_inverse(lower: bool, batched: Batched, c: Tile) -> Outcome:
    return cho_solve(lower, batched, c, _identities(c))


def _identities(a: Tile) -> Tile:
    return np.broadcast_to((diagonal_numbers(a) == 0).astype(a.dtype), a.shape)


_CHOLESKY_OPS: dict[bool, tuple[Op, Op]] = {True: ("N", "C"), False: ("C", "N")}


def solve_triangular(
    lower: bool, op: Op, unit: bool, batched: Batched, a: Tile, b: Tile
) -> Outcome:
    return Outcome(batched.trsm(a, b, lower, op, unit), singular=None if unit else _first_zero(a))


def lu_factor(batched: Batched, a: Tile) -> Outcome:
    return Outcome(batched.getrf(a))


def lu_solve(op: Op, batched: Batched, lu: Tile, piv: Tile, b: Tile) -> Outcome:
    pivots, n = piv[:, :, 0].real, lu.shape[1]
    if not 0 <= pivots.min() <= pivots.max() < n:
        raise ValueError(f"piv must hold rows from 0 to {n - 1}, as lu_factor gives them")
    return Outcome(batched.getrs(lu, pivots.astype(np.int32), b, op), singular=_first_zero(lu))


def solve(
    structure: Structure, lower: bool, batched: Batched, a: Tile, b: Tile | None = None
) -> Outcome:
    """With no `b`, the inverses."""
    a, outcome = whole(a, structure, lower), Outcome(None)
    if b is None:
        b = _identities(a)
    if structure not in ("positive", *TRIANGULAR) and (at_once := batched.gesv(a, b)) is not None:
        return at_once
    a, b, sizes, largest = _in_range(a, b)
    solved: Callable[[Tile, Op], Tile]
    if structure == "positive":
        factor, statuses = batched.potrf(a, lower=True)
        outcome = outcome._replace(indefinite=statuses)

        def solved(x: Tile, _: Op) -> Tile:
            return cho_solve(True, batched, factor, x).values

    elif structure in TRIANGULAR:
        outcome = outcome._replace(singular=_first_zero(a))

        def solved(x: Tile, op: Op) -> Tile:
            return batched.trsm(a, x, structure == "lower", op)

    else:
        lu, pivots = batched.getrf(a)
        outcome = outcome._replace(singular=_first_zero(lu))
        solved = partial(batched.getrs, lu, pivots)
    return outcome._replace(values=solved(b, "N"), rcond=_rcond(a, sizes, largest, solved))


def _in_range(a: Tile, b: Tile) -> tuple[Tile, Tile, Tile, Tile]:
    """Systems with the same solutions, the sizes of their matrices' entries, and the largest of
    those. A system near an end of the dtype's range is scaled by a power of two, since subnormal
    factors have few digits, and elimination makes entries grow.
    """
    info, sizes = np.finfo(a.dtype), abs(a)
    largest = sizes.max(axis=(1, 2), keepdims=True)
    small, large = largest < float(info.tiny / info.eps**2), largest > float(info.max) / _GROWTH
    if not any_of(small | large):
        return a, b, sizes, largest
    scales = np.where(small, float(info.eps) ** -3, np.where(large, 1 / _GROWTH, 1))
    a, b = (x * scales.astype(info.dtype) for x in (a, b))
    return a, b, (sizes := abs(a)), sizes.max(axis=(1, 2), keepdims=True)


def _rcond(a: Tile, sizes: Tile, largest: Tile, solved: Callable[[Tile, Op], Tile]) -> Tile:
    """The reciprocal condition numbers in the 1-norm, by one step of Hager's method. Its vectors
    have the root of the matrix's size, so that neither they nor their solutions leave the range.
    """
    rows, root = np.arange(a.shape[1], like=a)[:, None], np.sqrt(largest)
    x = solved(((1 - rows % 2 * 2) * (1 + rows / len(rows)) * root).astype(a.dtype), "N")
    z = solved(np.where(x == 0, 1, x) / np.where(x == 0, 1, abs(x)) * root, "C")
    sizes /= root
    norm, inverse_norm = sizes.sum(axis=1).max(axis=1), abs(z).max(axis=(1, 2))
    overflowed = np.isfinite(norm) & ~np.isfinite(inverse_norm)
    return np.where(overflowed, 0, np.where(np.isfinite(norm), 1 / norm / inverse_norm, 1))


def det(batched: Batched, a: Tile) -> Outcome:
    lu, pivots = batched.getrf(a)
    return Outcome(_determinants.determinant(_diagonal(lu), pivots))


def slogdet(structure: Structure, batched: Batched, a: Tile) -> Outcome:
    a, pivots, statuses = whole(a, structure, lower=False), None, None
    if structure == "positive":
        factor, statuses = batched.potrf(a, lower=True)
    else:
        factor, pivots = batched.getrf(a)
    both = [f(_diagonal(factor), pivots) for f in (_determinants.sign, _determinants.logarithm)]
    return Outcome((*both,), indefinite=statuses)
