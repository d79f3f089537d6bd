"""Makes arrays that are like another, and matrices with a structure."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graphmgpu.api import _checks as check
from graphmgpu.api._data import to_device
from graphmgpu.arrays import _views
from graphmgpu.arrays._cuda_code import in_cuda
from graphmgpu.arrays._mapping import NUMBERS, converted, filled, mapped, same
from graphmgpu.arrays._searching import positions
from graphmgpu.arrays._tiles import NotLazy, lazy, require_numeric, tiles_of
from graphmgpu.backends._base import Tile
from graphmgpu.graph._array import Array, array_of, holding
from graphmgpu.graph._mixing import is_resident


def copy(a: Any, order: Any = "K", subok: bool = False) -> Array:
    result = _views.copy_of(holding(x := lazy(a)), x, order)
    result._is_number = False
    return result


def copy_method(a: Array, order: Any = "C") -> Array:
    return _views.copy_of(holding(a), a, order)


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
) -> Array:
    x = lazy(a)
    dtype = require_numeric(np.dtype(x.dtype if dtype is None else dtype))
    shape = x.shape if shape is None else check.shape(shape, "shape")
    own = tiles_of(x).chunks if len(shape) == x.ndim else ((),) * len(shape)
    chunks = tuple(
        along if sum(along) == n and along else (n,) for n, along in zip(shape, own, strict=True)
    )
    if isinstance(fill_value, NUMBERS):
        value = np.full((), fill_value, dtype)[()]
    else:
        value = np.broadcast_to(lazy(fill_value).astype(dtype), shape)
    result = holding(mapped(same, value, dtype=dtype, chunks=chunks, on_device=is_resident(x)))
    if shape == x.shape:
        _views.copy_of(result, x, order)
    elif order != "C" and len(shape) > 1:
        result._variable.strides = None
    return array_of(result._variable)


def like(value: int) -> Callable[..., Any]:
    """`zeros_like`, `ones_like` or `empty_like`."""

    def ours(
        a: Any, /, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None
    ) -> Array:
        return full_like(a, value, dtype, order, subok, shape)

    return ours


def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "C",
    *,
    device: Any = None,
    like: Array,
) -> Array:
    np.empty(0, order=order, device=device)  # which raises if they are wrong
    dtype = lazy(fill_value).dtype if dtype is None else dtype
    return full_like(like, fill_value, dtype, order, shape=shape)


def constant(value: int) -> Callable[..., Any]:
    """`zeros`, `ones` or `empty`."""

    def ours(
        shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Array
    ) -> Array:
        return full(shape, value, np.dtype(dtype), order, device=device, like=like)

    return ours


def asarray(a: Any, dtype: Any = None, *, like: Array) -> Any:
    return (x := lazy(a)).astype(x.dtype if dtype is None else dtype, copy=False)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = float,
    order: Any = "C",
    *,
    device: Any = None,
    like: Array,
) -> Any:
    if order != "C" or device not in (None, "cpu"):
        raise NotLazy
    m, n = check.shape((N, N if M is None else M), "the shape")
    rows, columns = np.arange(m)[:, None], np.arange(n) - operator.index(k)
    return converted(mapped(np.equal, rows, columns, on_device=is_resident(like)), np.dtype(dtype))


def triangle(upper: bool) -> Callable[..., Any]:
    def ours(m: Any, k: int = 0) -> Any:
        x = lazy(m)
        if not (x.size and x.ndim):
            raise NotLazy
        x = x if x.ndim > 1 else lazy(np.broadcast_to(x, x.shape * 2))
        sides = positions(x, -2) + k, positions(x, -1)
        return mapped(_where_in_order, x, *(sides if upper else sides[::-1]))

    return ours


@in_cuda("out0 = in1 <= in2 ? in0 : out0_type(0)")
def _where_in_order(x: Tile, left: Tile, right: Tile) -> Tile:
    return np.where(left <= right, x, x.dtype.type(0))


@in_cuda("out0 = in1 == in2 ? in0 : out0_type(0)")
def _where_equal(x: Tile, left: Tile, right: Tile) -> Tile:
    return np.where(left == right, x, x.dtype.type(0))


def diag(v: Any, k: int = 0) -> Any:
    x = lazy(v)
    if x.ndim not in (1, 2):
        raise ValueError(f"the array has {x.ndim} axes; pass a vector or a matrix")
    return np.diagonal(x, k) if x.ndim == 2 else diagflat(x, k)


def diagflat(v: Any, k: int = 0) -> Array:
    x = lazy(v).ravel()
    if not x.size:
        return holding(filled((abs(k),) * 2, 0, x.dtype, is_resident(x)))
    rows = lazy(np.pad(x, (max(-k, 0), max(k, 0))))[:, None]
    i = positions(rows, 0)
    return holding(mapped(_where_equal, rows, i + k, i.T))


def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij'; got {indexing!r}")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    on_device = any(map(is_resident, xi))
    vectors = (to_device(x) if on_device and not is_resident(x) else lazy(x) for x in xi)
    grids: Any = [
        x.reshape([-1 if at == axis else 1 for at in range(len(xi))])
        for x, axis in zip(vectors, axes, strict=True)
    ]
    grids = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(x.copy() if copy else x for x in grids)
