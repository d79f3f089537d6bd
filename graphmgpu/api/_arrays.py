"""Making arrays that compose, and waiting for them."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from graphmgpu.algorithms import _diagonals
from graphmgpu.api import _checks as check
from graphmgpu.api._data import to_device
from graphmgpu.backends._base import is_cupy
from graphmgpu.graph._array import Array, as_array, kept, laid_out_as
from graphmgpu.graph._generated import formula_behind, generated
from graphmgpu.graph._loaded import lazy
from graphmgpu.graph._mixing import is_resident
from graphmgpu.graph._operand import operand
from graphmgpu.graph._result import finished
from graphmgpu.plan._data import Embedded
from graphmgpu.plan._recording import run
from graphmgpu.program._program import Options
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.tasks._frozen import frozen
from graphmgpu.runtime.tasks._generated import with_constants


def asarray(x: Any) -> Array:
    """`x` as an `Array`, on the devices if it is on one and otherwise in host memory.

    Parameters
    ----------
    x : array_like
        A NumPy, CuPy, dask, zarr, h5py or xarray array, nested lists, or any array with DLPack,
        such as PyTorch's and JAX's. It is taken with the value that it has now, as an operand is.

    Examples
    --------
    >>> a = gm.asarray([[2.0, 1.0], [1.0, 3.0]])
    >>> np.asarray(np.linalg.solve(a @ a + 1, [1.0, 2.0])).round(3)
    array([-0.033,  0.2  ])
    """
    x = check.array(x, "x")
    if is_cupy(x):
        resident: Array = to_device(x)
        return resident
    if not isinstance(x, da.Array):
        data = operand(x, context_of(current_client())).data
        x = laid_out_as(lazy(data.array if isinstance(data, Embedded) else data.source), x)
    array: Array = kept(x)
    return array


def from_function(
    func: Callable[..., Any],
    shape: Sequence[int],
    *,
    args: Sequence[Any] = (),
    dtype: DTypeLike = "float64",
    tile: int | None = None,
) -> Array:
    """A lazy matrix on the devices, whose blocks are ``func(i, j, *args)``.

    An operation makes each block when it reads it, on the worker that needs it, and makes it again
    for the next use. Persist the matrix to make each once.

    Parameters
    ----------
    func : callable
        `i` is a column of row numbers and `j` a row of column numbers. Its result must broadcast
        to their shape, and depend on its arguments alone. Arrays are CuPy's on a GPU. It is copied
        now, with the values that it refers to. For random entries, use `dask.array.random`.
    shape : pair of int
    args : sequence
        Its arrays are sent to each device once, whole, and `func` must not change them.
    dtype : dtype
    tile : int, optional
        As in `matmul`.

    Examples
    --------
    >>> x = np.array([0.0, 1.0, 3.0])
    >>> np.asarray(gm.from_function(lambda i, j, x: abs(x[i] - x[j]), (2, 3), args=(x,)))
    array([[0., 1., 3.],
           [1., 0., 2.]])
    """
    if not callable(func):
        raise TypeError(f"func must be a function, and comes first; got {type(func).__name__}")
    if len(extents := check.shape(shape, "shape")) != 2:
        raise ValueError(f"shape must be the numbers of rows and columns; got {shape!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, as in args=(x,); got {type(args).__name__}")
    kind, tile = check.dtype(dtype, "dtype"), check.tile(tile)
    constants = {at: x for at, x in enumerate(args) if not getattr(x, "shape", ())}
    function = frozen(
        partial(with_constants, func, constants), surely_used=(func, *constants.values())
    )
    arrays = [_on_one_tile(x) for at, x in enumerate(args) if at not in constants]
    return as_array(generated(function, extents, arrays, kind, tile))


def _on_one_tile(x: Any) -> da.Array:
    x = check.array(x, "an array in args")
    whole: Array = to_device(x, tile=max(1, prod(x.shape)))
    return whole.rechunk(-1) if whole.npartitions > 1 else whole


def add_diagonal(a: Any, value: Any) -> Array:
    """`a` with a number or a vector added to its diagonal. Its other tiles are not copied.

    The dtype is that of ``a + value``.

    Examples
    --------
    >>> np.asarray(gm.add_diagonal(np.ones((2, 3)), [1, 2]))
    array([[2., 1., 1.],
           [1., 3., 1.]])
    """
    a, values = check.array(a, "a"), check.array(value, "value")
    if len(a.shape) != 2:
        raise ValueError(f"a has shape {a.shape}; pass a matrix")
    if values.shape not in ((), (min(a.shape),)):
        raise ValueError(
            f"value has shape {values.shape}; pass a number, or a vector of {min(a.shape)} entries"
        )
    if type(value) in (int, float, complex):  # as in NumPy, these take the array's precision
        values = np.asarray(check.scale(value, "value", np.result_type(a.dtype, value)))
    a, values = asarray(a), values if values.shape else values[...][None]
    dtype = np.result_type(a.dtype, values.dtype).newbyteorder("=")
    if 0 in a.shape or any(0 in sizes for sizes in a.chunks):
        a = a.rechunk(tuple((*filter(None, sizes),) or (0,) for sizes in a.chunks))
    if origin := formula_behind(a):
        (function, _, _, tile, _, diagonals), arguments = origin
        arguments = (*arguments, _on_one_tile(values))
        return as_array(generated(function, a.shape, arguments, dtype, tile, diagonals + 1))
    context = context_of(current_client())
    options = Options(context.machine_for(dtype), dtype, on_device=is_resident(values))
    operands = operand(a, context), a.chunks, operand(values, context)
    return as_array(run("add-diagonal", options, _diagonals.add_diagonal, *operands))


def wait(*xs: Any) -> Any:
    """Compute the arrays together and keep them, as ``dask.persist`` does, but return only when the
    devices are done. Their errors are raised and their warnings are given here.

    Returns
    -------
    Array or tuple of Array
        One for each argument; a single one is not put in a tuple. A flag, such as the second
        result of `cho_factor`, is returned as it is, and so are None and a string.

    Examples
    --------
    >>> try:
    ...     factor = gm.wait(gm.cholesky(np.ones((2, 2))))
    ... except gm.LinAlgError:
    ...     factor = gm.wait(gm.cholesky(gm.add_diagonal(np.ones((2, 2)), 1e-6)))
    """
    if any(isinstance(x, tuple) for x in xs):
        raise TypeError("wait takes arrays; unpack a tuple of them, as in wait(*lu_factor(a))")
    arrays = {at: x for at, x in enumerate(xs) if not isinstance(x, bool | np.bool_ | str | None)}
    held = finished([kept(x) if isinstance(x, da.Array) else asarray(x) for x in arrays.values()])
    results = dict(enumerate(xs)) | dict(zip(arrays, held, strict=True))
    return results[0] if len(xs) == 1 else tuple(results.values())
