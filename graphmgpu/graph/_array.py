"""The array that operations return. The package `arrays` gives it NumPy's functions and methods."""

from collections.abc import Callable
from copy import copy
from functools import cache
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
from dask import config

from graphmgpu._imports import import_arrays
from graphmgpu.graph._display import as_html, as_text
from graphmgpu.graph._layers import stub, whole_graph, with_stub
from graphmgpu.graph._mixing import is_plain
from graphmgpu.graph._result import Result
from graphmgpu.graph._variable import Variable, row_major
from graphmgpu.program._operand import Operand
from graphmgpu.runtime.dask._arrays import new_array
from graphmgpu.runtime.dask._forwarding import Forwarding, forwarded
from graphmgpu.runtime.device._meta import device_meta


class Array(Forwarding, Result):
    """The dask array that every operation returns. Make one from any array with `asarray`.

    NumPy's operators, functions and methods give NumPy's answer on it, or raise an error. That
    includes changes in place and views. ``@``, `numpy.einsum` and the solvers of `numpy.linalg`
    run graphmgpu's operations. Host and device operands mix, and give device tiles.
    `numpy.asarray` computes it.

    Examples
    --------
    >>> x = gm.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> x[0] += 1
    >>> y = (x.T @ x + 1)[0]
    >>> y
    <graphmgpu.Array: 2 float64, 16 B in 1 tile, lazy, on the host>
    >>> np.asarray(y)
    array([14., 19.])
    """

    __slots__ = ("_is_number",)
    __module__ = "graphmgpu"  # for pickles

    _variable: Variable
    #: NumPy would give a scalar here. `+=` does not change one, but makes another.
    _is_number: bool

    def __new__(cls, *arguments: Any, **options: Any) -> "Array":
        return holding(da.Array(*arguments, **options))

    @classmethod
    def _of(cls, x: da.Array) -> "Array":
        return holding(x)

    dask = forwarded("dask", lambda self: whole_graph(self._variable.value))
    dtype = property(attrgetter("_variable.dtype"))
    ndim = property(attrgetter("_variable.ndim"))

    @property
    def shape(self) -> tuple[int, ...]:
        """If the shape depends on values that are still lazy, this computes them."""
        shape = self._variable.shape
        return self.compute_chunk_sizes().shape if shape is None else shape

    @shape.setter
    def shape(self, _: object) -> None:
        raise AttributeError("the shape cannot be set in place; write x = x.reshape(shape)")

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __repr__(self) -> str:
        return as_text(value_of(self))

    def _repr_html_(self) -> str:
        return as_html(value_of(self))

    def compute_chunk_sizes(self) -> "Array":
        if has_unknown_shape(self):
            (known := copy(value_of(self))).dask = self.dask
            self._variable.restate(with_stub(known.compute_chunk_sizes()))
        return self

    if TYPE_CHECKING:  # for the methods that are added
        copy: Callable[..., "Array"]

        def __getattr__(self, name: str) -> Any: ...

        @property
        def nbytes(self) -> int: ...


def has_unknown_shape(x: Array) -> bool:
    return x._variable.shape is None


def value_of(x: da.Array) -> da.Array:
    """A plain dask array with the values that `x` has now."""
    return x._variable.value if isinstance(x, Array) else x


#: The package is imported piece by piece, and no array may exist without NumPy's methods.
_add_methods = cache(import_arrays)


def array_of(variable: Variable, is_number: bool = False) -> Array:
    _add_methods()
    array = object.__new__(Array)
    array._variable, array._is_number = variable, is_number
    return array


def holding(x: da.Array) -> Array:
    """A new array, which shares no later change with `x`. Nothing may change a plain `x`."""
    variable = Variable(value_of(x), None)
    variable.strides = variable.shape and row_major(variable.shape)
    return array_of(variable, not variable.ndim)


def kept(x: Any) -> Any:
    """A dask array of NumPy or CuPy tiles as an `Array`."""
    return holding(copy(x)) if type(x) is da.Array and is_plain(x, any_dtype=True) else x


def laid_out_as(array: Array, source: Any) -> Array:
    """`array` is new, and stands for `source` in a program that was written for NumPy."""
    if isinstance(source, np.ndarray):
        array._variable.strides = tuple(step // source.itemsize for step in source.strides)
        array._is_number = False
    return array


def as_array(x: Operand) -> Array:
    """The result of an operation, for the caller."""
    return holding(plain(x))


def plain(x: Operand) -> da.Array:
    if config.get("array.query-planning", None):
        raise RuntimeError(
            "graphmgpu builds task graphs, which dask's array.query-planning does not accept; "
            "turn that setting off before dask.array is imported"
        )
    chunks = tuple([tuple(map(int, along)) for along in x.stored_chunks or ()])
    return new_array(stub(x.data), x.data.name, chunks, meta_for(x.ndim, x.dtype, x.on_device))


def meta_for(ndim: int, dtype: np.dtype[Any], on_device: bool) -> Any:
    return device_meta(ndim, dtype) if on_device else np.empty((0,) * ndim, dtype)
