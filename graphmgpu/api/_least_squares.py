"""Least squares."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from graphmgpu.api import _checks as check
from graphmgpu.api._jobs import driven
from graphmgpu.backends._base import Tile
from graphmgpu.drivers import _least_squares
from graphmgpu.graph._array import Array, kept, value_of
from graphmgpu.runtime.dask._arrays import meta_of

_EPSILON = float(np.finfo(np.float64).eps)


def lstsq(
    a: Any,
    b: Any,
    rcond: float | None = None,
    *,
    cond: float | None = None,
    tile: int | None = None,
) -> tuple[Array, Array, Array, Array]:
    """The `x` that makes ``‖a @ x - b‖`` least, as `numpy.linalg.lstsq`.

    If there are many, it is the one of least norm. As in NumPy, the work is in double precision.

    Parameters
    ----------
    a : array_like
        A matrix of any size, shape, condition and rank.
    b : array_like
        A vector or a matrix, with as many rows.
    rcond : float, optional
        Singular values up to this part of the largest count as zero. The default is float64's
        epsilon times the longer side of `a`.
    cond : float, optional
        SciPy's name for `rcond`.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    x, residuals, rank, s : Array
        All are lazy, and only those that you compute cost anything. `residuals` has the squared
        norm of each column of ``a @ x - b``, but is empty unless `a` is tall and of full rank.
        So its length may be unknown until it is computed. `s` has the singular values of `a`.
        If the shorter side is too long for one worker, the SVD of `a` is computed at the call.

    Raises
    ------
    numpy.linalg.LinAlgError
        As in `qr`.

    Examples
    --------
    >>> x, residuals, rank, s = gm.lstsq([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], [1.0, 2.0, 6.0])
    >>> gm.to_numpy(x).round(6), gm.to_numpy(residuals).round(6), int(rank)
    (array([0.5, 2.5]), array([1.5]), 2)
    """
    a, b = check.array(a, "a"), check.array(b, "b")
    if len(a.shape) != 2 or len(b.shape) not in (1, 2) or a.shape[0] != b.shape[0]:
        raise np.linalg.LinAlgError(  # as in NumPy; it is a ValueError
            f"Incompatible dimensions {a.shape} and {b.shape}: pass a matrix, "
            "and a vector or a matrix with as many rows"
        )
    if rcond is not None and cond is not None:
        raise ValueError("cond is another name for rcond; pass only one of them")
    cutoff = _cutoff(cond if rcond is None else rcond, max(a.shape))
    driver = partial(_least_squares.lstsq, rcond=cutoff)
    x, rank, s, *errors = driven(driver, check.tile(tile), False, a, b)
    real = np.finfo(dtype := check.solve_dtype(a.dtype, b.dtype)).dtype
    if errors:
        residuals = _if_equal(np.square(abs(errors[0])).sum(axis=0).astype(real), rank, a.shape[1])
    else:
        residuals = s[:0].astype(real)
    return (x[:, 0] if len(b.shape) == 1 else x).astype(dtype), residuals, rank, s.astype(real)


def _cutoff(rcond: object, longer_side: int) -> float:
    if rcond is None:
        return _EPSILON * longer_side
    value = check.scalar(rcond, "rcond")
    if np.iscomplexobj(value) or np.isnan(value):
        raise ValueError(f"rcond must be a real number or None; got {rcond!r}")
    return float(value) if 0 < value < 1 else _EPSILON / 2  # as in LAPACK


def _if_equal(values: Array, rank: Array, full: int) -> Array:
    """The values if the rank is full, and otherwise none."""
    chunks, meta = ((np.nan,),), meta_of(values)
    chosen: Array = kept(
        da.map_blocks(
            _all_or_none,
            value_of(values).rechunk(-1),
            value_of(rank),
            full,
            chunks=chunks,
            meta=meta,
        )
    )
    return chosen


def _all_or_none(values: Tile, rank: Tile, full: int) -> Tile:
    return values if int(rank) == full else values[:0]
