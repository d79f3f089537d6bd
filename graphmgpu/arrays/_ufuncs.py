"""Ufuncs, with their keywords and their methods."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphmgpu.arrays import _reductions, _scans
from graphmgpu.arrays._cuda_code import code_of_ufunc, loop_of
from graphmgpu.arrays._mapping import NUMBERS, converted, mapped, stand_in, taken
from graphmgpu.arrays._results import delivered
from graphmgpu.arrays._tiles import NotLazy, lazy, tiles_of
from graphmgpu.graph._array import holding
from graphmgpu.program._dtypes import DType

_LOGICAL = {np.logical_and, np.logical_or, np.logical_xor, np.logical_not}


def call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: tuple[Any, ...] = (),
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    subok: bool = True,
) -> Any:
    inputs, targets = tuple(map(taken, inputs)), out or (None,) * ufunc.nout
    if not all(each is None or hasattr(each, "dtype") for each in targets):
        raise TypeError("out must be an array, or a tuple of arrays")
    empty = tuple(None if each is None else np.empty(0, each.dtype) for each in targets)
    ufunc(*map(stand_in, inputs), out=empty, dtype=dtype, casting=casting)  # it checks the dtypes
    loop = loop_of(ufunc, inputs, dtype)
    if dtype is not None:
        inputs = tuple(map(_as, inputs, loop))
    elif ufunc in _LOGICAL and any(map(np.iscomplexobj, inputs)):
        inputs = tuple(_as(x, np.dtype(bool)) for x in inputs)
        loop = loop_of(ufunc, inputs)

    results = []
    with np.errstate(all=None if where is True else "ignore"):
        for at, target in enumerate(targets):
            own = loop[ufunc.nin + at]
            if target is not None and np.can_cast(own, target.dtype, "same_kind"):
                own = target.dtype.newbyteorder("=")  # the same tasks convert the result
            results.append(_output(ufunc, at, inputs, own))
    for at, target in enumerate(targets):
        if target is not None:
            new = results[at]
            if where is not True:
                new = np.where(lazy(where), holding(converted(new, target.dtype)), target)
            results[at] = delivered(new, target)
    return tuple(results) if ufunc.nout > 1 else results[0]


def _as(x: Any, dtype: DType) -> Any:
    if isinstance(x, NUMBERS):
        return np.asarray(x).astype(dtype)[()]
    return converted(tiles_of(x), dtype)


def _output(ufunc: np.ufunc, at: int, inputs: tuple[Any, ...], dtype: DType) -> Any:
    if ufunc is np.divmod:
        ufunc = (np.floor_divide, np.remainder)[at]
    if (
        ufunc is np.conjugate
        and dtype == inputs[0].dtype
        and dtype.kind in "fc"
        and np.ndim(inputs[0]) == 2
    ):
        x = tiles_of(inputs[0])  # a product reads through dask's conjugate, which then never runs
        return x.conj() if dtype.kind == "c" else x
    if ufunc.nout == 1:
        return mapped(ufunc, *inputs, dtype=dtype)
    code = code_of_ufunc(ufunc, inputs, at)
    return mapped(partial(_one_of, at, ufunc), *inputs, code=code, dtype=dtype)


def _one_of(at: int, ufunc: np.ufunc, *inputs: Any) -> Any:
    return ufunc(*inputs)[at]


def outer(ufunc: np.ufunc, a: Any, b: Any, /, **options: Any) -> Any:
    a, b = lazy(a), lazy(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, **options)


_REDUCTIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: _reductions.sum,
    np.multiply: _reductions.prod,
}
_SELECTIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.maximum: _reductions.max,
    np.minimum: _reductions.min,
    np.fmax: _reductions.nanmax,
    np.fmin: _reductions.nanmin,
    np.logical_and: _reductions.all,
    np.logical_or: _reductions.any,
}


def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    **options: Any,
) -> Any:
    if ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](array, axis, dtype, keepdims=keepdims, **options)
    logical = ufunc in _LOGICAL
    if ufunc not in _SELECTIONS or dtype is not None or (logical and "initial" in options):
        raise NotLazy
    return _SELECTIONS[ufunc](array, axis, keepdims=keepdims, **options)


def accumulate(
    ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None, out: Any = None
) -> Any:
    if ufunc not in (np.add, np.multiply, np.maximum, np.minimum) or axis is None:
        raise NotLazy
    return _scans.scanned(ufunc, lazy(array), axis, dtype)
