"""Functions that need whole lanes: all entries along an axis, as a sort does.

The array is cut anew, so that each tile has whole lanes. NumPy's function then runs on each tile.
"""

import operator
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from graphmgpu.arrays._items import flat_unless, small
from graphmgpu.arrays._reductions import axes_of, sample_of
from graphmgpu.arrays._tiles import (
    Function,
    NotLazy,
    by_tile,
    fitted,
    lazy,
    rechunked,
    require_numeric,
    tiles_of,
)
from graphmgpu.backends._base import HostArray, Tile, is_cupy
from graphmgpu.graph._array import Array
from graphmgpu.graph._mixing import is_resident
from graphmgpu.program._dtypes import DType


def _over_lanes(
    function: Function, x: Array, lengths: dict[int, int], dtype: DType, in_cupy: bool
) -> da.Array:
    """`lengths` are those of the result, along the axes that must be whole."""
    if not x.size:
        raise NotLazy
    tiles, itemsize = tiles_of(x), max(x.itemsize, dtype.itemsize)
    chunks = tuple(
        (max(x.shape[at], lengths[at]),) if at in lengths else own
        for at, own in enumerate(tiles.chunks)
    )
    for on_device in {is_resident(tiles), is_resident(tiles) and in_cupy}:
        chunks = fitted(chunks, itemsize, on_device, [tiles], lengths)
    tiles = rechunked(
        tiles,
        tuple(x.shape[at : at + 1] if at in lengths else own for at, own in enumerate(chunks)),
    )
    chunks = tuple((lengths[at],) if at in lengths else own for at, own in enumerate(chunks))
    return by_tile(function, chunks, require_numeric(dtype), tiles, in_cupy=in_cupy, lanes=lengths)


def _transformed(function: Function, x: Array, axes: Sequence[int], in_cupy: bool) -> da.Array:
    """`function` counts its axes from the last, and so it can be tried on an empty stack."""
    axes = [*normalize_axis_tuple(axes, x.ndim, allow_duplicate=True)]
    sample = function(np.empty((0, *x.shape), x.dtype))
    return _over_lanes(
        function, x, {at: sample.shape[at + 1] for at in axes}, sample.dtype, in_cupy
    )


def sorting(function: Function) -> Function:
    """`sort` or `argsort`. Equal entries keep their order, whatever kind is asked for."""

    def ours(
        a: Any, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None
    ) -> Any:
        function(np.empty(0), kind=kind, order=order, stable=stable)
        x, axis = flat_unless(a, axis)
        call = partial(
            function, axis=axis - x.ndim, kind="stable" if function is np.argsort else None
        )
        return _transformed(call, x, [axis], in_cupy=x.dtype.kind != "c")

    return ours


def partitioning(function: Function) -> Function:
    def ours(
        a: Any, kth: Any, axis: int | None = -1, kind: Any = "introselect", order: Any = None
    ) -> Any:
        x, axis = flat_unless(a, axis)
        call = partial(
            function, kth=np.array(small(kth)), axis=axis - x.ndim, kind=kind, order=order
        )
        return _transformed(call, x, [axis], in_cupy=False)

    return ours


def _summarized(function: Function, x: Array, axis: Any, keepdims: bool, in_cupy: bool) -> Any:
    """`function` gives numbers of some shape for each lane. Their axes come first in the result."""
    axes, sample = axes_of(x, axis), sample_of(partial(function, axis=axis, keepdims=True), x)
    own = sample.shape[: sample.ndim - x.ndim]
    if not (axes and prod(own)):
        raise NotLazy
    call = partial(_summaries, function, axes)
    lengths = dict.fromkeys(axes, 1) | {axes[0]: prod(own)}
    result = np.moveaxis(lazy(_over_lanes(call, x, lengths, sample.dtype, in_cupy)), axes[0], 0)
    kept = (1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes)
    return result.reshape((*own, *kept))


def _summaries(function: Function, axes: tuple[int, ...], tile: HostArray) -> Any:
    """A lane's numbers take its place along its first axis."""
    shape = (1 if at in axes else n for at, n in enumerate(tile.shape))
    return function(tile, axis=axes, keepdims=True).reshape(-1, *shape).swapaxes(0, axes[0] + 1)


def median(function: Function) -> Function:
    def ours(
        a: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Any:
        x = lazy(a)
        return _summarized(
            function, x, axis, keepdims, function is np.median and x.dtype.kind != "c"
        )

    return ours


def quantile(function: Function) -> Function:
    def ours(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Any:
        q = q if type(q) in (int, float) else np.array(small(q))
        if np.ndim(q) > 1 and function in (np.nanquantile, np.nanpercentile):
            raise NotLazy  # NumPy does not always put the axes of q first
        x, numpys = lazy(a), partial(function, q=q, method=method)
        linear = function in (np.quantile, np.percentile) and method == "linear"
        if not (linear and x.dtype.char in "fd"):
            return _summarized(numpys, x, axis, keepdims, in_cupy=False)
        shares = np.divide(q, 100) if function is np.percentile else np.asarray(q)
        either = partial(_quantiles, numpys, shares)
        return _summarized(either, x, axis, keepdims, in_cupy=shares.dtype.kind == "f")

    return ours


def _quantiles(numpys: Function, shares: HostArray, tile: Tile, axis: Any, keepdims: bool) -> Tile:
    if is_cupy(tile):
        return _interpolated(shares.ravel(), tile, axis)
    return numpys(tile, axis=axis, keepdims=keepdims)


def _interpolated(shares: HostArray, tile: Tile, axes: tuple[int, ...]) -> Tile:
    """The quantiles of each lane, along a new first axis. CuPy's own pass over NaN."""
    length = prod(tile.shape[at] for at in axes)
    lanes = np.sort(np.moveaxis(tile, axes, tuple(range(-len(axes), 0))).reshape(-1, length))
    below = np.floor(places := shares * (length - 1)).astype(np.intp)
    low, high = lanes[:, below], lanes[:, np.minimum(below + 1, length - 1)]
    part = np.asarray(places - below, like=tile)
    between = np.where(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part))
    return np.where(np.isnan(lanes[:, -1:]), np.nan, between).T


def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = lazy(f)
    axes = axes_of(x, axis)
    steps: list[Any] = [v if type(v) in (int, float) else np.array(small(v))[()] for v in varargs]
    if not axes or (len(steps) not in (0, len(axes)) and (len(steps) > 1 or np.ndim(steps[0]))):
        raise NotLazy
    steps = steps if len(steps) == len(axes) else (steps or [1.0]) * len(axes)
    results = [
        _transformed(partial(_gradient, step, at - x.ndim, edge_order), x, [at], in_cupy=False)
        for at, step in zip(axes, steps, strict=True)
    ]
    return tuple(results) if len(results) > 1 else results[0]


def _gradient(step: Any, axis: int, edge_order: Any, tile: HostArray) -> Any:
    return np.gradient(tile, step, axis=axis, edge_order=edge_order)


def _has_fft(x: Array) -> bool:
    """Whether CuPy transforms it in NumPy's precision."""
    return bool(x.dtype != np.float16)


def fft(function: Function) -> Function:
    def ours(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
        x = lazy(a)
        (axis,) = normalize_axis_tuple(axis, x.ndim)
        n = None if n is None else operator.index(n)
        return _transformed(
            partial(function, n=n, axis=axis - x.ndim, norm=norm), x, [axis], _has_fft(x)
        )

    return ours


def fftn(function: Function, usual_axes: tuple[int, ...] | None = None) -> Function:
    def ours(
        a: Any, s: Any = None, axes: Any = usual_axes, norm: Any = None, out: Any = None
    ) -> Any:
        x = lazy(a)
        axes = range(-len(x.shape if s is None else s), 0) if axes is None else axes
        if not (axes := normalize_axis_tuple(axes, x.ndim, allow_duplicate=True)):
            raise NotLazy
        plain = len({*axes}) == len(axes) and (s is None or -1 not in s)
        call = partial(
            function, s=s and tuple(s), axes=tuple(at - x.ndim for at in axes), norm=norm
        )
        return _transformed(call, x, axes, _has_fft(x) and plain)

    return ours
