"""Gives `Array` NumPy's protocols, operators, methods and attributes. All lead to the table."""

import math
import operator
import sys
from collections.abc import Iterator
from functools import wraps
from typing import Any, NoReturn

import dask.array as da
import numpy as np
from dask.array.core import load_store_chunk

from graphmgpu.api._sparse_matrix import computed_like
from graphmgpu.arrays import _stores, _views
from graphmgpu.arrays._client import leaves, require_client_memory
from graphmgpu.arrays._dispatch import dispatch, takes_like
from graphmgpu.arrays._items import Flat
from graphmgpu.arrays._table import UNLISTED, WAYS
from graphmgpu.arrays._tiles import Function, declared, lazy, require_room, tiles_of
from graphmgpu.backends._base import is_cupy
from graphmgpu.backends._sparse._rows import is_sparse
from graphmgpu.graph._array import Array, has_unknown_shape, holding, value_of
from graphmgpu.graph._mixing import is_plain, is_resident
from graphmgpu.graph._result import Result
from graphmgpu.runtime.dask._arrays import before_overwriting, meta_of

ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}
COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}
UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}

#: These packages are written for dask's arrays, which have no views and no changes in place.
_DASKS = {"dask", "dask_glm", "dask_image", "dask_ml"}
#: dask's methods take these to shape their graphs. They change no value.
_TUNING = "split_every", "merge_chunks", "limit", "method"


def _method(function: Function) -> Function:
    setattr(Array, function.__name__, function)
    return function


def _is_foreign(x: Any) -> bool:
    """Whether it is another library's array that knows how to hold ours, as xarray's does."""
    if isinstance(x, np.ndarray | da.Array) or not hasattr(type(x), "__array_ufunc__"):
        return False
    return not (is_cupy(x) or is_sparse(x) or type(x).__module__.startswith("pandas"))


@_method
def __array_function__(self: Array, function: Any, types: Any, arguments: Any, options: Any) -> Any:
    if not all(
        issubclass(t, np.ndarray | da.Array) or t.__module__.startswith("cupy") for t in types
    ):
        return NotImplemented
    shown = f"{function.__module__}.{function.__name__}"
    name = shown.removeprefix("numpy.")
    ours = (arguments, options | {"like": self}) if takes_like(name) else None
    return dispatch(name, function, arguments, options, shown=shown, ours=ours)


@_method
def __array_ufunc__(self: Array, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
    if any(map(_is_foreign, (*inputs, *options.get("out", ())))):
        return NotImplemented
    return _ufunc(ufunc, method, getattr(ufunc, method), inputs, inputs, options, options)


def _ufunc(
    ufunc: Any,
    method: str,
    numpys: Function,
    inputs: tuple[Any, ...],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    keywords: dict[str, Any],
) -> Any:
    """`inputs` and `options` are for the ufunc, and `arguments` and `keywords` for `numpys`."""
    name = ufunc.__name__
    shown = f"numpy.{name}" + f".{method}" * (method != "__call__")
    if ufunc.signature:
        name = name if getattr(np, name, None) is ufunc else "unlisted"
        options = options | {"out": options["out"][0]} if "out" in options else options
        return dispatch(name, numpys, arguments, keywords, shown=shown, ours=(inputs, options))
    ours = (ufunc, *inputs), options
    return dispatch(f"ufunc.{method}", numpys, arguments, keywords, shown=shown, ours=ours)


def _operator(
    numpys: Function, ufunc: np.ufunc, reflected: bool = False, in_place: bool = False
) -> Function:
    def method(self: Array, *others: Any) -> Any:
        # dask and its relatives count on `x += y` making a new array, as it does for dask's own.
        rebinding = in_place and (self._is_number or _is_called_by_dask())
        if (
            rebinding
            or any(map(_is_foreign, others))
            or (ufunc is np.multiply and _repeats(self, *others))
        ):
            return NotImplemented
        arguments = (*others, self) if reflected else (self, *others)
        own, inputs = _as_numpy_powers(*arguments) if ufunc is np.power else (ufunc, arguments)
        return _ufunc(
            own, "__call__", numpys, inputs, arguments, {"out": (self,)} if in_place else {}, {}
        )

    return method


def _repeats(x: Array, other: Any) -> bool:
    """Whether `x * other` repeats a sequence, as it does for one of NumPy's integers."""
    return x._is_number and x.dtype.kind in "iu" and isinstance(other, list | tuple | str)


def _is_called_by_dask() -> bool:
    """Whether dask, or a library such as dask-ml, has called the method that asks."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] in _DASKS


def _as_numpy_powers(base: Any, exponent: Any) -> tuple[np.ufunc, tuple[Any, ...]]:
    """NumPy's `**` takes some exponents to other ufuncs."""
    if isinstance(base, Array) and type(exponent) in (int, float) and not base._is_number:
        inexact, given = base.dtype.kind in "fc", (type(exponent), exponent)
        if given == (int, 2):
            return np.square, (base,)
        if inexact and given in ((int, -1), (float, 0.5)):
            return np.sqrt if exponent > 0 else np.reciprocal, (base,)
    return np.power, (base, exponent)


for _name, _own in (ARITHMETIC | COMPARISONS | UNARY).items():
    setattr(Array, f"__{_name}__", _operator(getattr(operator, f"__{_name}__"), _own))
for _name, _own in ARITHMETIC.items():
    setattr(
        Array, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), _own, reflected=True)
    )
    setattr(
        Array, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__"), _own, in_place=True)
    )
for _name in "__divmod__", "__rdivmod__":
    setattr(Array, _name, _operator(divmod, np.divmod, reflected=_name != "__divmod__"))


def _by_dask(inherited: Function, x: Array, *arguments: Any, **options: Any) -> Any:
    result = inherited(value_of(x), *arguments, **options)
    if type(result) is da.Array and is_plain(result):
        return holding(declared(result, result.dtype, is_resident(x) or is_resident(result)))
    return result


def _numpy_method(name: str) -> Function:
    dasks = None if name == "__setitem__" else getattr(da.Array, name, None)

    def numpys(x: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(x, name)(*arguments, **options)

    def method(self: Array, *arguments: Any, **options: Any) -> Any:
        if dasks and _is_called_by_dask():  # its functions count on their own methods' meaning
            return _by_dask(dasks, self, *arguments, **options)
        options = {key: value for key, value in options.items() if key not in _TUNING}
        return dispatch(f"ndarray.{name}", numpys, (self, *arguments), options)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


def _refused(name: str, remedy: str) -> property:
    def refuse(*_: object) -> None:
        raise AttributeError(f".{name} is not available. {remedy}")

    return property(refuse, refuse)


def _part(function: Function) -> property:
    return property(function, lambda self, new: operator.setitem(function(self), ..., lazy(new)))


_ATTRIBUTES = {
    "T": property(_views.transpose),
    "mT": property(np.matrix_transpose),
    "real": _part(np.real),
    "imag": _part(np.imag),
    "flat": property(Flat, lambda self, values: Flat(self).__setitem__(slice(None), values)),
}
#: dask's attributes that mean the same as NumPy's.
SHARED = "dtype", "itemsize", "nbytes", "ndim", "shape", "size"

for _name in "__getitem__", "__setitem__", *(each for each in dir(np.ndarray) if each[0] != "_"):
    _listed = WAYS.get(f"ndarray.{_name}", UNLISTED).functions.get(f"ndarray.{_name}")
    if _name in _ATTRIBUTES:
        setattr(Array, _name, _ATTRIBUTES[_name])
    elif callable(getattr(np.ndarray, _name)) and not isinstance(_listed, str):
        setattr(Array, _name, _numpy_method(_name))
    elif _name not in SHARED:
        setattr(Array, _name, _refused(_name, str(_listed or "Use `np.asarray(x)`.")))


class _NoNamespace:
    """That of dask would lead libraries such as xarray past NumPy's functions, and so past ours."""

    def __get__(self, *_: object) -> NoReturn:
        raise AttributeError("a graphmgpu array has no namespace; use NumPy's own functions")


Array.__array_namespace__ = _NoNamespace()  # type: ignore[method-assign, assignment]


def _keeping(inherited: Function) -> Function:
    @wraps(inherited)
    def method(self: Array, *arguments: Any, **options: Any) -> Array:
        require_room(result := inherited(tiles_of(self), *arguments, **options))
        return holding(result)

    return method


for _name in "moment", "rechunk", "topk":
    setattr(Array, _name, _keeping(getattr(da.Array, _name)))
for _writer in _stores.store, _stores.to_zarr, _stores.to_hdf5:
    _method(_writer)
before_overwriting(_stores.check_dasks_overwriting)


@_method
def map_blocks(self: Array, func: Function, *arguments: Any, **options: Any) -> Any:
    """As dask's, but `func` gets copies of the tiles, so that it may work in place."""
    arrays: tuple[Any, ...] = self, *arguments
    if func is load_store_chunk:  # the caller is `dask.array.store`
        arrays = _stores.for_dasks_store(self, arguments[0]), *arguments
    elif not _is_called_by_dask():
        arrays = tuple(_copied(x) if isinstance(x, Array) else x for x in arrays)
    return da.map_blocks(func, *arrays, **options)


def _copied(x: Array) -> da.Array:
    tiles: da.Array = da.map_blocks(np.copy, value_of(x), meta=meta_of(x))
    return tiles


@_method
def __array__(self: Array, dtype: Any = None, copy: bool | None = None) -> Any:
    if copy is False:
        raise ValueError(
            "a graphmgpu array has no memory to share; take a copy with a = np.asarray(x), "
            "and if you change that, write it back with x[...] = a"
        )
    if not has_unknown_shape(self):
        require_client_memory(self.nbytes, "this array")
    return Result.__array__(self, dtype)


@_method
def matvec(self: Array, x: Any) -> Any:
    """``self @ x`` computed now, in NumPy or CuPy as `x` is, for those libraries' solvers."""
    return computed_like(x, self @ x)


@_method
def rmatvec(self: Array, x: Any) -> Any:
    """The same for the conjugate transpose."""
    return computed_like(x, (self.T @ x.conj()).conj())


@_method
def __copy__(self: Array) -> Any:
    return self.copy("K")


@_method
def __deepcopy__(self: Array, memo: object) -> Any:
    return self.copy("K")


@_method
def __iter__(self: Array) -> Iterator[Any]:
    return (self[at] for at in range(len(self)))


@_method
def __contains__(self: Array, value: Any) -> bool:
    return bool((self == value).any())


@_method
def item(self: Array, *index: Any) -> Any:
    """As `numpy.ndarray.item`."""
    index = tuple(leaves(index))
    if not index and self.size != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar; pass an index")
    return np.asarray(self.flat[index[0]] if len(index) == 1 else self[index]).item()


def _number(x: Array, use: str) -> Any:
    if x.ndim:
        raise TypeError(f"{use} takes an array with no axes; this has shape {x.shape}, so index it")
    return np.asarray(x)[()]


@_method
def __index__(self: Array) -> int:
    if self.dtype.kind not in "iu":
        raise TypeError(f"an index must be an integer; convert this {self.dtype} with int()")
    return operator.index(_number(self, "an integer argument"))


@_method
def __format__(self: Array, specification: str) -> str:
    return (
        format(_number(self, "format"), specification)
        if specification or not self.ndim
        else str(self)
    )


@_method
def __str__(self: Array) -> str:
    return repr(self) if self.ndim else str(_number(self, "str"))


@_method
def __round__(self: Array, digits: int | None = None) -> Any:
    return round(_number(self, "round"), digits)


for _rounding in math.floor, math.ceil, math.trunc:
    setattr(
        Array,
        f"__{_rounding.__name__}__",
        lambda self, f=_rounding: f(_number(self, f.__name__).item()),
    )
