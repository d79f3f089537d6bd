"""Substitution in a compiled loop. A CPU needs no order but the rows' own."""

from typing import Any

import numba
import numpy as np

from graphmgpu.backends._base import Allocator, HostArray, Tile
from graphmgpu.backends._sparse._base import Triangle


def _substitute(
    starts: HostArray, columns: HostArray, values: HostArray, lower: bool, unit: bool, x: HostArray
) -> None:
    n, width = x.shape
    for step in range(n):
        row = step if lower else n - 1 - step
        first, end = starts[row], starts[row + 1]
        pivot = end - 1 if lower else first
        if not unit:
            first, end = (first, pivot) if lower else (pivot + 1, end)
        if width == 1:  # the sum stays in a register
            total = x[row, 0]
            for entry in range(first, end):
                total -= values[entry] * x[columns[entry], 0]
            x[row, 0] = total if unit else total / values[pivot]
            continue
        for entry in range(first, end):
            value, column = values[entry], columns[entry]
            for k in range(width):
                x[row, k] -= value * x[column, k]
        for k in range(0 if unit else width):
            x[row, k] /= values[pivot]


_compiled: Any = numba.njit(nogil=True, error_model="numpy")(_substitute)


def _kept(array: HostArray, empty: Allocator | None) -> HostArray:
    if empty is None:
        return array
    copy: HostArray = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


class CpuPattern:
    def __init__(self, triangle: Triangle, empty: Allocator | None) -> None:
        self.indices = [_kept(array, empty) for array in triangle.rows[:2]]
        self.form = triangle.lower, triangle.unit
        self.nbytes = sum(array.nbytes for array in self.indices)

    def factor(self, triangle: Triangle, empty: Allocator | None) -> "CpuFactor":
        return CpuFactor(self, _kept(triangle.rows.values, empty))


class CpuFactor:
    def __init__(self, pattern: CpuPattern, values: HostArray) -> None:
        self._arguments = *pattern.indices, values, *pattern.form
        self.nbytes = values.nbytes

    def solve(self, b: Tile, x: Tile, conjugate: bool, empty: Allocator) -> None:
        if conjugate:
            np.conjugate(b, out=x)
        elif x is not b:
            x[...] = b
        _compiled(*self._arguments, x.reshape(len(x), -1))
        if conjugate:
            np.conjugate(x, out=x)
