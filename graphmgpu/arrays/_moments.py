"""Means and variances, each in one pass. Their dtypes, masks and NaN are NumPy's."""

import math
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from graphmgpu.algorithms._elementwise import Reduction
from graphmgpu.arrays._cuda_code import code_of_ufunc, in_cuda
from graphmgpu.arrays._mapping import mapped, reduced, term_of
from graphmgpu.arrays._reductions import AxisNumbers, axes_of, mask_of, merging, sample_of
from graphmgpu.arrays._tiles import Function, NotLazy, lazy, tiles_of
from graphmgpu.backends._base import Tile
from graphmgpu.backends._expression import Code, Fold
from graphmgpu.graph._array import Array
from graphmgpu.program._dtypes import BOOL, DType, accumulator_dtype

#: The same as `_spread`.
_SPREAD = """auto freedom = in0 - in2;
out0 = freedom > 0 ? in1 / freedom : (in4 ? 0 : in1) / out0_type(0);
if (in3) out0 = sqrt(out0)"""


def _inexact(dtype: DType) -> DType:
    if dtype.kind not in "fc":
        raise NotLazy  # NumPy truncates at each step
    return accumulator_dtype(dtype)


def _with_mask(x: Array, mask: Any) -> list[da.Array]:
    """The entries, with 0 for those that do not count, and the mask if there is one."""
    if mask is None:
        return [tiles_of(x)]
    zeroed = mapped(np.where, mask, x, x.dtype.type(0))
    return [zeroed, mapped(_second, zeroed, mask)]  # which has the same chunks, on the same side


@in_cuda("out0 = in1")
def _second(_: Tile, tile: Tile) -> Tile:
    return tile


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
        mask, wide = mask_of(x, where, skipping_nan), _inexact(dtype)
        inputs = _with_mask(x if np.can_cast(x.dtype, wide) else x.astype(wide), mask)
        quotient = np.divide, code_of_ufunc(np.divide, [wide.type()] * 2), dtype
        if mask is None:
            part, count = merging(np.add, axes, wide), math.prod(x.shape[at] for at in axes)
            mean = Reduction(axes, bool(keepdims), part, (), term_of(*quotient, ~0, 0), (count,))
            return reduced(part, mean, *inputs)
        with np.errstate(invalid="ignore"):
            part = term_of(partial(_tally, axes, wide), fold := Fold(axes, "Tally", 2), wide, 0, 1)
            added = term_of(partial(_added, axes), fold._replace(merges_parts=True), wide, 0)
        mean = Reduction(axes, bool(keepdims), added, (2,), term_of(*quotient, ~1, ~0))
        return reduced(part, mean, *inputs)

    return ours


def _tally(axes: AxisNumbers, dtype: DType, tile: Tile, mask: Tile) -> Tile:
    add = partial(np.sum, axis=axes, keepdims=True)
    return np.stack([add(mask).astype(dtype), add(tile, dtype=dtype)])


def _added(axes: AxisNumbers, tallies: Tile) -> Tile:
    return tallies.sum(tuple(at + 1 for at in axes), keepdims=True)


def spreading(root: bool, skipping_nan: bool) -> Function:
    """The variance or its root: each tile gives its count, its mean and its squared deviations, and
    those are pooled (Chan, Golub and LeVeque, 1979).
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
        inputs, real = _with_mask(x, mask_of(x, where, skipping_nan)), np.finfo(wide).dtype
        lost = float(ddof if correction is None else correction)
        fold, code = Fold(axes, "Moments", 3), Code(_SPREAD, (real,) * 3 + (BOOL,) * 2, result=real)
        with np.errstate(all="ignore"):
            part = term_of(partial(_moments, axes, wide), fold, wide, *range(len(inputs)))
            pooled = term_of(partial(_pooled, axes), fold._replace(merges_parts=True), wide, 0)
        finish = term_of(_spread, code, dtype, ~0, ~2, 0, 1, 2)
        numbers = lost, root, skipping_nan and x.dtype.kind in "fc"
        return reduced(
            part, Reduction(axes, bool(keepdims), pooled, (3,), finish, numbers), *inputs
        )

    return ours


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


def _pooled(axes: AxisNumbers, moments: Tile) -> Tile:
    add = partial(np.sum, axis=axes, keepdims=True)
    counts, means, squares = moments[0].real, moments[1], moments[2]
    mean = add(counts / np.maximum(count := add(counts), 1) * means)
    between = np.where(counts > 0, counts * _squared(means - mean), 0)
    return np.stack([count.astype(mean.dtype), mean, add(squares + between)])


def _spread(count: Tile, squares: Tile, lost: float, root: bool, skipping_nan: bool) -> Tile:
    """`lost` is the number of degrees of freedom that the mean has taken."""
    freedom = count.real - lost
    variance = squares.real / np.maximum(freedom, 0)
    variance = np.where(freedom > 0, variance, np.nan) if skipping_nan else variance
    return np.sqrt(variance) if root else variance


def _squared(x: Tile) -> Tile:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x
