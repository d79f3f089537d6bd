"""The norms of `numpy.linalg`."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from graphmgpu.api._decompositions import svd
from graphmgpu.arrays._reductions import axes_of, root_of_sum
from graphmgpu.arrays._tiles import NotLazy, lazy
from graphmgpu.graph._array import Array


def _inexact(x: Any) -> Any:
    x = lazy(x)
    if not x.size:
        raise NotLazy
    return x if x.dtype.kind in "fc" else x.astype(float)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = _inexact(x)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if (ord is None and axis is None) or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError("a norm is of a vector or a matrix; pass one or two axes as axis")
    result = _of_matrices(np.moveaxis(x, axes, (-2, -1)), "fro" if ord is None else ord)
    return np.expand_dims(result, axes) if keepdims else result


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = _inexact(x)
    if isinstance(ord, str):
        raise ValueError(f"ord={ord!r} is for matrices; pass a number for vectors")
    options = {"axis": axes_of(x, axis), "keepdims": keepdims}
    if ord in (2, None):
        squares = np.square(abs(x) if x.dtype.kind == "c" else x)
        return root_of_sum(squares, axes_of(x, axis), keepdims)
    sizes = abs(x)
    if ord in (np.inf, -np.inf):
        return sizes.max(**options) if ord > 0 else sizes.min(**options)
    if ord in (0, 1):
        return (sizes if ord else sizes != 0).sum(dtype=sizes.dtype, **options)
    power = sizes.dtype.type(ord)
    return (sizes**power).sum(**options) ** (1 / power)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


def _of_matrices(x: Array, ord: Any) -> Any:
    if ord in ("fro", "f"):
        return vector_norm(x, axis=(-2, -1))
    if ord in ("nuc", 2, -2):
        values = svd(x, compute_uv=False)
    elif ord in (1, -1, np.inf, -np.inf):
        values = abs(x).sum(-2 if abs(ord) == 1 else -1)
    else:
        raise ValueError(f"ord must be 'fro', 'nuc', or ±1, ±2 or ±inf for matrices; got {ord!r}")
    return values.sum(-1) if ord == "nuc" else values.max(-1) if ord > 0 else values.min(-1)
