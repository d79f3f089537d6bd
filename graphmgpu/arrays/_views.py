"""The functions whose result shares its entries with their argument in NumPy, and so here."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided

from graphmgpu.arrays._cuda_code import in_cuda
from graphmgpu.arrays._gathering import selected, windowed
from graphmgpu.arrays._index import ParsedIndex, as_slice, parsed
from graphmgpu.arrays._mapping import broadcast, converted, filled, mapped
from graphmgpu.arrays._reshaping import reshaped, transposed
from graphmgpu.arrays._scattering import assigned
from graphmgpu.arrays._tiles import (
    NotLazy,
    by_tile,
    fitted,
    lazy,
    rechunked,
    require_numeric,
    shape_of,
    tiles_of,
)
from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.graph._array import Array, array_of, holding, value_of
from graphmgpu.graph._mixing import is_resident
from graphmgpu.graph._variable import Strides, View, row_major
from graphmgpu.program._dtypes import DType

Reading = Callable[[da.Array], da.Array]


def changeable(x: Array) -> Array:
    """A number never changes. NumPy makes an array of it, and views or changes that."""
    return array_of(holding(x)._variable) if x._is_number else x


def _view(x: Array, link: View, strides: Strides) -> Array:
    view = array_of(changeable(x)._variable.view(link, strides))
    view._is_number = x._is_number and not view.ndim
    return view


def _invertible(x: Array, read: Reading, back: Reading, strides: Strides) -> Array:
    return _view(x, View(read, lambda _, new: back(new)), strides)


def _read_only(x: Array, read: Reading, strides: Strides = None) -> Array:
    view = _view(x, View(read, lambda old, _: old), strides)
    view._variable.writeable = False
    return view


def _layout(shape: Sequence[int], strides: Sequence[int]) -> HostArray:
    """An array with a layout and no memory. Its entries must not be read."""
    return as_strided(np.empty(1, bool), shape, strides)


def indexed(x: Array, index: ParsedIndex) -> Array:
    """For a basic index."""
    assert index.basic is not None
    strides = None
    if x._variable.strides is not None:
        key = (as_slice(each) if isinstance(each, range) else each for each in index.basic)
        strides = _layout(x.shape, x._variable.strides)[(*key, ...)].strides
    link = View(
        lambda old: selected(old, index), lambda old, new: assigned(old, index, new), index.basic
    )
    return _view(changeable(x), link, strides)


def transpose(a: Any, axes: Any = None) -> Array:
    x = lazy(a)
    order = normalize_axis_tuple(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"axes don't match array: name each of its {x.ndim} axes once")
    back, strides = sorted(range(x.ndim), key=order.__getitem__), x._variable.strides
    strides = strides and tuple(strides[axis] for axis in order)
    return _invertible(x, partial(transposed, axes=order), partial(transposed, axes=back), strides)


def matrix_transpose(x: Any, /) -> Array:
    if (count := (x := lazy(x)).ndim) < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {count}")
    return transpose(x, (*range(count - 2), count - 1, count - 2))


def rearranged(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of NumPy's that only slices its first argument, reorders its axes and adds
    some. NumPy's own is called on a stand-in for each axis, whose entries move along that axis
    alone. The results' addresses and strides then tell what it has done.
    """

    def ours(a: Any, /, *others: Any, **options: Any) -> Any:
        x = changeable(lazy(a)) if function is np.expand_dims else lazy(a)
        others = tuple(np.asarray(each) if isinstance(each, da.Array) else each for each in others)
        lines = [np.empty((n, *[1] * (x.ndim - 1 - at)), bool) for at, n in enumerate(x.shape)]
        stand_ins = (np.broadcast_to(each, x.shape) for each in (np.zeros((), bool), *lines))
        found = [function(each, *others, **options) for each in stand_ins]
        if isinstance(found[0], list | tuple):
            return type(found[0])(_traced(x, lines, *each) for each in zip(*found, strict=True))
        return _traced(x, lines, *found)

    return ours


def _traced(x: Array, lines: list[HostArray], result: HostArray, *traces: HostArray) -> Array:
    if not isinstance(result, np.ndarray):  # NumPy has made a number of an array with no axes
        return holding(x)
    if not (result.size and x.ndim):
        return reshape(x[(slice(0),) * x.ndim] if x.ndim else x, result.shape)
    key, places = list[int | slice](), list[int]()
    for line, trace in zip(lines, traces, strict=True):
        start = trace.ctypes.data - line.ctypes.data
        if moving := [at for at, n in enumerate(trace.shape) if n > 1 and trace.strides[at]]:
            step, length = trace.strides[moving[0]], trace.shape[moving[0]]
            key.append(as_slice(range(start, start + step * length, step)))
            places += moving
        else:
            key.append(start)
    x = transpose(x[(*key, ...)], np.argsort(places).tolist())
    return reshape(x, result.shape)


def for_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `atleast_2d` takes its arguments."""
    one = rearranged(function)

    def ours(*arrays: Any) -> Any:
        views = tuple(function(x) if isinstance(x, np.ndarray) else one(x) for x in arrays)
        return views if len(views) > 1 else views[0]

    return ours


def sharing(function: Callable[..., Any]) -> Callable[..., Any]:
    """`shares_memory` or `may_share_memory`."""

    def ours(a: Any, b: Any, /, max_work: Any = None) -> bool:
        if isinstance(a, Array) and isinstance(b, Array) and a._variable.is_related_to(b._variable):
            if a is not b:
                raise TypeError(
                    f"{function.__name__} cannot tell whether two views of one array overlap; "
                    "compare their indices, or take the .copy() of one"
                )
            return bool(a.size) and not a._is_number
        return False

    return ours


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    return tuple(np.moveaxis(lazy(x), axis, 0))


def _axes_in(x: Array, order: str | None) -> list[int]:
    """From the slowest to the fastest, in one of NumPy's orders."""
    axes, strides, order = [*range(x.ndim)], x._variable.strides, (order or "C").upper()
    if order not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be 'C' or 'F'; got {order!r}")
    if order in "CF" or sum(n > 1 for n in x.shape) < 2 or not x.size:
        return axes[::-1] if order == "F" else axes
    if strides is None or not all(strides[at] for at in axes if x.shape[at] > 1):
        raise ValueError(
            f"order={order!r} depends on the layout that NumPy would give this array, which is not "
            "known here; pass order='C' or order='F'"
        )
    if order == "K":
        return sorted(axes, key=lambda axis: -abs(strides[axis]))
    return axes[::-1] if _layout(x.shape, strides).flags.f_contiguous else axes


def reshape(a: Any, /, shape: Any, order: str | None = "C", *, copy: bool | None = None) -> Array:
    x = lazy(a)
    shape = np.empty(x.shape, []).reshape(shape, order=order).shape  # type: ignore[arg-type]
    if order in ("F", "f") or _axes_in(x, order) != [*range(x.ndim)]:
        return transpose(reshape(transpose(x), shape[::-1], copy=copy))
    read, strides = partial(reshaped, shape=shape), x._variable.strides
    if not copy:
        with_gaps = row_major(tuple(n + 1 for n in x.shape))  # which no reshape can merge
        try:
            layout = _layout(x.shape, with_gaps if strides is None else strides)
            new = layout.reshape(shape, copy=False).strides
        except ValueError:
            if strides is None:
                return array_of(x._variable.perhaps_view(read(value_of(x))))
            if copy is not None:
                raise
        else:
            return _invertible(
                x, read, partial(reshaped, shape=x.shape), None if strides is None else new
            )
    return array_of(holding(read(value_of(x)))._variable)


def ravel(a: Any, order: str | None = "C") -> Array:
    x = transpose(a := lazy(a), _axes_in(a, order))
    if (strides := x._variable.strides) is None:
        return array_of(x._variable.perhaps_view(reshaped(value_of(x), (x.size,))))
    return reshape(x, -1, copy=None if _layout(x.shape, strides).flags.c_contiguous else True)


def flatten(a: Array, order: str | None = "C") -> Array:
    return holding(ravel(a, order))


def real(val: Any) -> Array:
    x = lazy(val)
    return _part(x, np.real, _with_real) if x.dtype.kind == "c" else x


def imag(val: Any) -> Array:
    if (x := lazy(val)).dtype.kind == "c":
        return _part(x, np.imag, _with_imag)
    return _read_only(x, lambda old: filled(x.shape, 0, x.dtype, is_resident(old)))


def _part(x: Array, part: Callable[[Tile], Tile], put: Callable[[Tile, Tile], Tile]) -> Array:
    strides = x._variable.strides and tuple(2 * step for step in x._variable.strides)
    return _view(x, View(partial(mapped, part), partial(mapped, put)), strides)


@in_cuda("out0 = out0_type(convert<out0_type>(in1).real(), in0.imag())")
def _with_real(z: Tile, values: Tile) -> Tile:
    (z := z.copy()).real = values
    return z


@in_cuda("out0 = out0_type(in0.real(), convert<out0_type>(in1).real())")
def _with_imag(z: Tile, values: Tile) -> Tile:
    (z := z.copy()).imag = values
    return z


def conjugate(a: Array, /) -> Array:
    """The method, which gives a real array itself."""
    result: Array = np.conjugate(a) if a.dtype.kind == "c" else a  # type: ignore[assignment]
    return result


def astype(
    x: Array,
    /,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: Any = True,
    copy: Any = True,
) -> Array:
    dtype = np.dtype(dtype)
    if not np.can_cast(x.dtype, require_numeric(dtype), casting):
        raise TypeError(f"cannot cast {x.dtype} to {dtype} by the rule {casting!r}; relax casting=")
    result = copy_of(holding(converted(value_of(x), dtype)), x, order)
    if copy or dtype != x.dtype:
        return result
    strides = x._variable.strides
    if order == "K" or (strides is not None and strides == result._variable.strides):
        return x
    return array_of(x._variable.perhaps_view(value_of(x)), x._is_number)


def copy_of(new: Array, x: Array, order: Any) -> Array:
    """`new`, with the layout that NumPy gives a copy of `x` in an order."""
    new._is_number = x._is_number
    try:
        axes = _axes_in(x, order)
    except ValueError:
        new._variable.strides = None
    else:
        steps = row_major(tuple(x.shape[axis] for axis in axes))
        new._variable.strides = tuple(steps[axes.index(axis)] for axis in range(x.ndim))
    return new


def view(a: Array, dtype: Any = None) -> Array:
    if isinstance(dtype, type) and issubclass(dtype, np.ndarray):
        raise NotLazy
    new = a.dtype if dtype is None else require_numeric(np.dtype(dtype))
    read, back = partial(_reinterpreted, dtype=new), partial(_reinterpreted, dtype=a.dtype)
    return _invertible(a, read, back, a._variable.strides if new.itemsize == a.itemsize else None)


def _reinterpreted(x: da.Array, dtype: DType) -> da.Array:
    if x.dtype == dtype:
        return x
    x = tiles_of(x)
    if x.itemsize == dtype.itemsize:
        return by_tile(partial(_bits_as, dtype), x.chunks, dtype, x)
    if not x.ndim or shape_of(x)[-1] * x.itemsize % dtype.itemsize:
        raise ValueError(f"the last axis must hold a whole number of {dtype}; reshape the array")
    if any(n * x.itemsize % dtype.itemsize for n in x.chunks[-1]):
        rows = (*x.chunks[:-1], shape_of(x)[-1:])
        x = rechunked(x, fitted(rows, x.itemsize, is_resident(x), [x], [x.ndim - 1]))
    chunks = (*x.chunks[:-1], tuple(n * x.itemsize // dtype.itemsize for n in x.chunks[-1]))
    return by_tile(partial(_bits_as, dtype), chunks, dtype, x)


def _bits_as(dtype: DType, tile: Tile) -> Tile:
    return tile.ravel().view(dtype)


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    result = _diagonal(lazy(a), offset, axis1, axis2)
    result._variable.writeable = False
    return result


def _diagonal(x: Any, offset: int, axis1: int, axis2: int) -> Array:
    *_, length = np.diagonal(np.broadcast_to(0, x.shape), offset, axis1, axis2).shape
    x, at = np.moveaxis(x, (axis1, axis2), (-2, -1)), np.arange(length)
    index = parsed((..., at + max(0, -offset), at + max(0, offset)), x.shape)
    strides = x._variable.strides
    link = View(lambda old: selected(old, index), lambda old, new: assigned(old, index, new))
    return _view(x, link, strides and (*strides[:-2], sum(strides[-2:])))


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Array:
    x = changeable(lazy(array))
    strides = x._variable.strides
    layout = np.broadcast_to(_layout(x.shape, strides or (0,) * x.ndim), shape)
    return _read_only(
        x, partial(broadcast, shape=layout.shape), None if strides is None else layout.strides
    )


def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = [x if isinstance(x, np.ndarray) else changeable(lazy(x)) for x in args]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else np.broadcast_to(x, shape) for x in arrays)


def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False
) -> Array:
    x = lazy(x)
    np.lib.stride_tricks.sliding_window_view(np.broadcast_to(0, x.shape), window_shape, axis)
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis).tolist()

    def read(old: da.Array) -> da.Array:
        for at, size in zip(axes, np.atleast_1d(window_shape).tolist(), strict=True):
            old = windowed(tiles_of(old), normalize_axis_index(at, x.ndim), size)
        return old

    return _read_only(x, read)
