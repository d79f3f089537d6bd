"""Reductions. Their dtypes, masks, NaN and initial values are NumPy's."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from graphmgpu.algorithms._elementwise import Reduction
from graphmgpu.arrays._cuda_code import in_cuda
from graphmgpu.arrays._mapping import converted, mapped, reduced, term_of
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
_MERGED_BY: dict[Function, str] = {
    np.sum: "add",
    np.prod: "multiply",
    np.max: "maximum",
    np.min: "minimum",
    np.any: "bitwise_or",
    np.all: "bitwise_and",
}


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


def _mask(x: Array, where: Any, skipping_nan: bool = False) -> Any:
    """Which entries count, or None if all do."""
    mask = None if where is True else np.broadcast_to(lazy(where), x.shape)
    if mask is not None and mask.dtype != bool:
        raise TypeError(f"where has dtype {mask.dtype}; pass booleans")
    if skipping_nan and x.dtype.kind in "fc":
        return x == x if mask is None else mask & (x == x)
    return mask


def _reduced(function: Function, x: Any, axes: AxisNumbers, keepdims: bool, dtype: DType) -> Array:
    tiles = tiles_of(x)
    if not axes:
        return holding(converted(tiles, dtype))
    in_dtype = {"dtype": dtype} if function in (np.sum, np.prod) else {}
    on_host = partial(function, axis=axes, keepdims=True, **in_dtype)
    part = term_of(on_host, Fold(axes, _MERGED_BY[function]), dtype, 1)
    return holding(reduced(part, Reduction(axes, bool(keepdims), part), tiles))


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
        if (mask := _mask(x, where, skipping_nan)) is not None:
            x = np.where(mask, x, x.dtype.type(ufunc.identity))
        x = x if np.can_cast(x.dtype, dtype) else x.astype(dtype)
        result = _reduced(function, x, axes_of(x, axis), keepdims, accumulator_dtype(dtype))
        return _with_initial(ufunc, result, initial).astype(dtype)

    return ours


def _with_initial(ufunc: np.ufunc, x: Array, initial: Any) -> Any:
    return x if initial is _UNSET else ufunc(x, x.dtype.type(initial))


sum, nansum = _accumulating(np.sum, np.add), _accumulating(np.sum, np.add, True)
prod, nanprod = _accumulating(np.prod, np.multiply), _accumulating(np.prod, np.multiply, True)


def _selecting(function: Function, ufunc: np.ufunc, beyond_all: float | None = None) -> Function:
    """`beyond_all` loses against every number. If it is given, it takes the place of NaN."""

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
        axes, reduce = axes_of(x, axis), partial(_reduced, keepdims=keepdims)
        if where is not True:
            if initial is _UNSET:
                raise ValueError("where= needs initial= here, as the reduction has no identity")
            x = np.where(_mask(x, where), x, x.dtype.type(initial))
        if beyond_all is None or x.dtype.kind in "biu":
            return _with_initial(ufunc, reduce(function, x, axes, dtype=x.dtype), initial)
        if x.dtype.kind == "c":
            raise NotLazy
        best = reduce(function, np.where(x == x, x, beyond_all), axes, dtype=x.dtype)
        found = reduce(np.any, x == x, axes, dtype=np.dtype(bool))
        return _with_initial(ufunc, np.where(found, best, np.nan), initial)  # type: ignore[arg-type]

    return ours


max, nanmax = _selecting(np.max, np.maximum), _selecting(np.max, np.fmax, -np.inf)
min, nanmin = _selecting(np.min, np.minimum), _selecting(np.min, np.fmin, np.inf)


def _testing(function: Function, neutral: bool) -> Function:
    def ours(
        a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        x = lazy(a)
        dtype = sample_of(function, x, axis).dtype
        x = x if where is True else lazy(np.where(_mask(x, where), x.astype(bool), neutral))
        return _reduced(function, x, axes_of(x, axis), keepdims, dtype)

    return ours


all, any = _testing(np.all, True), _testing(np.any, False)


def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return sum(lazy(a).astype(bool), axis, np.intp, keepdims=keepdims)


def _inexact(dtype: DType) -> DType:
    if dtype.kind not in "fc":
        raise NotLazy  # NumPy truncates at each step
    return accumulator_dtype(dtype)


def averaging(skipping_nan: bool) -> Function:
    def ours(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Any:
        x = lazy(a)
        dtype, axes = sample_of(np.mean, x, axes_of(x, axis), dtype).dtype, axes_of(x, axis)
        mask, wide = _mask(x, where, skipping_nan), _inexact(dtype)
        total = sum(x, axes, wide, keepdims=keepdims, where=True if mask is None else mask)
        if mask is None:
            return (total / math.prod(x.shape[at] for at in axes)).astype(dtype)
        with np.errstate(invalid="ignore"):
            return (total / sum(mask, axes, keepdims=keepdims)).astype(dtype)

    return ours


def spreading(root: bool, skipping_nan: bool) -> Function:
    """The variance or its root, in one pass: each tile gives its count, its mean and its squared
    deviations, and those are pooled (Chan, Golub and LeVeque, 1979).
    """

    def ours(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        correction: Any = None,
    ) -> Any:
        x = lazy(a)
        if x.dtype.kind == "c" and dtype is not None:
            raise NotLazy
        dtype, axes = sample_of(np.var, x, axes_of(x, axis), dtype).dtype, axes_of(x, axis)
        wide = np.result_type(_inexact(dtype), x.dtype if x.dtype.kind in "fc" else np.float32)
        if (mask := _mask(x, where, skipping_nan)) is None:
            inputs = [tiles_of(x)]
        else:  # this gives both the same chunks, on the same side
            zeroed = mapped(np.where, mask, x, x.dtype.type(0))
            inputs = [zeroed, mapped(_second, zeroed, mask)]
        if not math.isfinite(lost := float(ddof if correction is None else correction)):
            raise NotLazy
        with np.errstate(all="ignore"):
            finish = _finish(lost, root, skipping_nan and x.dtype.kind in "fc", wide, dtype)
            pooled = term_of(partial(_pooled, axes), Fold(axes), wide, 3)
            moments = term_of(partial(_moments, axes, wide), Fold(axes), wide, len(inputs))
        return reduced(moments, Reduction(axes, bool(keepdims), pooled, finish, (3,)), *inputs)

    return ours


@in_cuda("out0 = in1")
def _second(_: Tile, tile: Tile) -> Tile:
    return tile


def _moments(axes: AxisNumbers, dtype: DType, tile: Tile, mask: Tile | None = None) -> Tile:
    add = partial(np.sum, axis=axes, keepdims=True)
    total = add(tile, dtype=dtype)
    if mask is None:
        count = np.full_like(total, math.prod(tile.shape[at] for at in axes))
    else:
        count = add(mask).astype(dtype)
    mean = total / np.maximum(count.real, 1)
    squares = _squared(tile.astype(dtype, copy=False) - mean)
    return np.stack(
        [count, mean, add(squares if mask is None else np.where(mask, squares, 0)).astype(dtype)]
    )


def _pooled(axes: AxisNumbers, counts: Tile, means: Tile, squares: Tile) -> Tile:
    add = partial(np.sum, axis=axes, keepdims=True)
    counts = counts.real
    mean = add(counts / np.maximum(count := add(counts), 1) * means)
    between = np.where(counts > 0, counts * _squared(means - mean), 0)
    return np.stack([count.astype(mean.dtype), mean, add(squares + between)])


def _finish(lost: float, root: bool, skipping_nan: bool, wide: DType, dtype: DType) -> Term:
    """`lost` is the number of degrees of freedom that the mean has taken."""
    real = np.finfo(wide).dtype
    statements = f"""auto freedom = in0 - out0_type({lost!r});
    out0 = freedom > 0 ? in2 / freedom : {"0" if skipping_nan else "in2"} / out0_type(0);
    {"out0 = sqrt(out0)" * root}"""
    code = Code(statements, (real, wide, real), result=real)
    return term_of(partial(_spread, lost, root, skipping_nan), code, dtype, 3)


def _spread(
    lost: float, root: bool, skipping_nan: bool, count: Tile, _: Tile, squares: Tile
) -> Tile:
    freedom = count.real - lost
    variance = squares.real / np.maximum(freedom, 0)
    variance = np.where(freedom > 0, variance, np.nan) if skipping_nan else variance
    return np.sqrt(variance) if root else variance


def _squared(x: Tile) -> Tile:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x
