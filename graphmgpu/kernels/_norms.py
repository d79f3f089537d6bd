"""Infinity norms and backward errors that neither overflow nor underflow.

A norm is kept as a fraction and a power of two. The norms of a matrix's rows are an array with a
column for each of these.
"""

from math import frexp, ldexp
from typing import Any

import numpy as np

from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.backends._sparse._base import Rows
from graphmgpu.program._dtypes import DType

DOUBLE = np.dtype(np.float64)


def row_norms(dtype: DType, rows: Tile) -> Tile:
    rows = rows.astype(dtype, copy=False).reshape(len(rows), -1)
    norms = np.zeros_like(rows, DOUBLE, shape=(len(rows), 2))
    if rows.size:
        parts = rows.view(rows.real.dtype)
        exponents = np.frexp(np.maximum(abs(parts).max(axis=1), np.finfo(dtype).tiny))[1]
        np.ldexp(parts, -exponents[:, None], out=parts)
        norms[:, 0], norms[:, 1] = abs(rows).sum(axis=1, dtype=DOUBLE), exponents
    return norms


@np.errstate(all="ignore")
def column_norms(order: int, _: object, tile: Tile) -> Tile:
    """Two rows: the largest size in each column, and its 1-norm or 2-norm divided by that."""
    sizes = abs(tile)
    largest = sizes.max(axis=0)
    sizes /= np.where(largest > 0, largest, 1).astype(sizes.dtype)
    if order == 2:
        sizes *= sizes
    return np.stack([largest.astype(DOUBLE), sizes.sum(axis=0, dtype=DOUBLE) ** (1 / order)])


def sparse_row_norms(a: Rows) -> HostArray:
    exponent = frexp(np.abs(a.values.view(a.values.real.dtype)).max(initial=0))[1]
    sizes, height = abs(times_power_of_two(a.values.dtype, a.values, -exponent)), len(a.starts) - 1
    rows = np.repeat(np.arange(height), np.diff(a.starts))
    sums = np.bincount(rows, sizes, height).astype(DOUBLE)
    return np.column_stack([sums, np.full_like(sums, exponent)])


def times_power_of_two(dtype: DType, x: Tile, exponent: Any) -> Tile:
    x = x.astype(dtype, order="C")
    parts = x.reshape(-1).view(x.real.dtype)
    np.ldexp(parts, np.int32(exponent), out=parts)
    return x


def _norm(rows: HostArray) -> tuple[float, int]:
    fractions, exponents = rows.reshape(-1, 2).T
    if not fractions.any():
        return 0.0, 0
    top = exponents[fractions != 0].max()
    return float(np.ldexp(fractions, (exponents - top).astype(np.int32)).max()), int(top)


def common_shift(*norms: HostArray) -> int:
    """The power of two for x and b that puts them, and a @ x, well inside the dtype's range."""
    (_, a), (_, x), (b_fraction, b) = map(_norm, norms)
    return a // 2 - max(a + x, b if b_fraction else a + x)


def error_from_norms(residual_rows: HostArray, *norms: HostArray) -> float:
    """The residual is that of the rescaled x and b."""
    (a, a_power), (x, x_power), (b, b_power) = map(_norm, norms)
    (residual, power), shift = _norm(residual_rows), common_shift(*norms)
    if a * x == 0:
        return float(np.sign(b))
    scale = ldexp(a * x, a_power + x_power + shift) + ldexp(b, b_power + shift)
    return ldexp(residual, power) / scale
