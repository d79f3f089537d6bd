"""Reductions. Their dtypes, masks, NaN and initial values are NumPy's."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from graphmgpu.algorithms._elementwise import Reduction
from graphmgpu.arrays._mapping import converted, reduced, term_of
from graphmgpu.arrays._tiles import (
    Function,
    NotLazy,
    lazy,
    require_numeric,
    tiles_of,
)
from graphmgpu.backends._base import Tile
from graphmgpu.backends._expression import Code, Fold, Term
from graphmgpu.graph._array import Array, holding
from graphmgpu.program._dtypes import DType, accumulator_dtype

AxisNumbers = tuple[int, ...]

_UNSET: Any = None


def sample_of(function: Function, x: Array, *arguments: Any, **options: Any) -> Any:
    """NumPy's result for an array with one entry. It has the right dtype, or raises."""
    if not x.size:
        raise NotLazy
    with np.errstate(all="ignore"):
        sample = np.asarray(function(np.ones((1,) * x.ndim, x.dtype), *arguments, **options))
    require_numeric(sample.dtype)
    return sample


def axes_of(x: Array, axis: Any) -> AxisNumbers:
    return normalize_axis_tuple(range(x.ndim) if axis is None or not x.ndim else axis, x.ndim)


def mask_of(x: Array, where: Any, skipping_nan: bool = False) -> Any:
    """Which entries count, or None if all do."""
    mask = None if where is True else np.broadcast_to(lazy(where), x.shape)
    if mask is not None and mask.dtype != bool:
        raise TypeError(f"where has dtype {mask.dtype}; pass booleans")
    if skipping_nan and x.dtype.kind in "fc":
        return x == x if mask is None else mask & (x == x)
    return mask


def _reduced(ufunc: np.ufunc, x: Any, axes: AxisNumbers, keepdims: bool, dtype: DType) -> Array:
    if not axes:
        return holding(converted(tiles_of(x), dtype))
    part = merging(ufunc, axes, dtype)
    return holding(reduced(part, Reduction(axes, bool(keepdims), part), tiles_of(x)))


def merging(ufunc: np.ufunc, axes: AxisNumbers, dtype: DType) -> Term:
    return term_of(partial(_reduce, ufunc, axes, dtype), Fold(axes, ufunc.__name__), dtype, 0)


def root_of_sum(x: Any, axes: AxisNumbers, keepdims: bool) -> Array:
    """Of real floats, in one operation."""
    part = merging(np.add, axes, wide := accumulator_dtype(x.dtype))
    root = term_of(np.sqrt, Code("sqrt", (wide,)), x.dtype, ~0)
    return holding(reduced(part, Reduction(axes, bool(keepdims), part, finish=root), tiles_of(x)))


def _reduce(ufunc: np.ufunc, axes: AxisNumbers, dtype: DType, tile: Tile) -> Tile:
    return ufunc.reduce(tile, axes, dtype, keepdims=True)


def _accumulating(function: Function, ufunc: np.ufunc, skipping_nan: bool = False) -> Function:
    def ours(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = _UNSET,
        where: Any = True,
    ) -> Any:
        x = lazy(a)
        dtype = sample_of(function, x, axis, dtype).dtype
        if (mask := mask_of(x, where, skipping_nan)) is not None:
            x = np.where(mask, x, x.dtype.type(ufunc.identity))
        x = x if np.can_cast(x.dtype, dtype) else x.astype(dtype)
        result = _reduced(ufunc, x, axes_of(x, axis), keepdims, accumulator_dtype(dtype))
        return _with_initial(ufunc, result, initial).astype(dtype)

    return ours


def _with_initial(ufunc: np.ufunc, x: Array, initial: Any) -> Any:
    return x if initial is _UNSET else ufunc(x, x.dtype.type(initial))


sum, nansum = _accumulating(np.sum, np.add), _accumulating(np.sum, np.add, True)
prod, nanprod = _accumulating(np.prod, np.multiply), _accumulating(np.prod, np.multiply, True)


def _selecting(function: Function, ufunc: np.ufunc) -> Function:
    def ours(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = _UNSET,
        where: Any = True,
    ) -> Any:
        x = lazy(a)
        sample_of(function, x, axis)
        if x.dtype.kind == "c" and ufunc in (np.fmax, np.fmin):
            raise NotLazy
        if where is not True:
            if initial is _UNSET:
                raise ValueError("where= needs initial= here, as the reduction has no identity")
            x = np.where(mask_of(x, where), x, x.dtype.type(initial))
        result = _reduced(ufunc, x, axes_of(x, axis), keepdims, x.dtype)
        return _with_initial(ufunc, result, initial)

    return ours


max, nanmax = _selecting(np.max, np.maximum), _selecting(np.max, np.fmax)
min, nanmin = _selecting(np.min, np.minimum), _selecting(np.min, np.fmin)


def _testing(function: Function, ufunc: np.ufunc) -> Function:
    def ours(
        a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        x = lazy(a)
        dtype = sample_of(function, x, axis).dtype
        x = (
            x
            if where is True
            else lazy(np.where(mask_of(x, where), x.astype(bool), ufunc.identity))
        )
        return _reduced(ufunc, x, axes_of(x, axis), keepdims, dtype)

    return ours


all, any = _testing(np.all, np.logical_and), _testing(np.any, np.logical_or)


def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return sum(lazy(a).astype(bool), axis, np.intp, keepdims=keepdims)
