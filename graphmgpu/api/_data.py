"""Moving arrays onto the devices and back."""

from collections.abc import Sequence
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT
from numpy.typing import DTypeLike

from graphmgpu.algorithms._copies import distribute
from graphmgpu.api import _checks as check
from graphmgpu.api._sparse_matrix import SparseMatrix
from graphmgpu.backends._base import HostArray, is_cupy
from graphmgpu.backends._sparse._rows import is_sparse
from graphmgpu.graph._array import Array, as_array, has_unknown_shape, laid_out_as
from graphmgpu.graph._collect import collect
from graphmgpu.graph._operand import operand
from graphmgpu.plan._recording import run
from graphmgpu.program._program import Options
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.host._mapped import file_behind
from graphmgpu.runtime.host._shared import try_sharing
from graphmgpu.runtime.host._watched import await_writable


def host_empty(shape: int | Sequence[int], dtype: DTypeLike = "float64") -> HostArray:
    """An uninitialized NumPy array that this host's workers read and write in place.

    As an operand it is not copied, and neither are views of it: leave it unchanged until the
    result has been computed. If you change it after the call, computing that result raises. An
    array of 256 MiB or more may be read-only for a moment after the call, and while a result is
    computed from it. It takes its memory at once. As the ``out`` of `to_numpy`, the devices write
    straight into it.

    Parameters
    ----------
    shape : int or tuple of int
    dtype : dtype
        A numeric one.

    Returns
    -------
    numpy.ndarray
        Row-major. It does not depend on a cluster, and lives as long as any view of it.

    Raises
    ------
    MemoryError
        If it is larger than this host's memory.

    Examples
    --------
    >>> a, c = gm.host_empty((2, 2)), gm.host_empty((2, 2))
    >>> a[:] = [[1, 2], [3, 4]]
    >>> gm.to_numpy(gm.matmul(a, a), out=c)
    array([[ 7., 10.],
           [15., 22.]])
    """
    extents, kind = check.shape(shape, "shape"), check.dtype(dtype, "dtype")
    size = prod(extents) * kind.itemsize
    if size > MEMORY_LIMIT:
        raise MemoryError(
            f"the array needs {size} bytes ({format_bytes(size)}) and this host has {MEMORY_LIMIT} "
            f"bytes ({format_bytes(MEMORY_LIMIT)}); use a memory map or a zarr array"
        )
    shared = try_sharing(extents, kind) if size else None
    return shared.array(in_place=True) if shared else np.empty(extents, kind)


def to_device(x: Any, *, tile: int | None = None) -> Any:
    """`x` in tiles on the devices that own them. A sparse `x` gives a `SparseMatrix`.

    Parameters
    ----------
    x : array_like
        Any operand that `matmul` takes.
    tile : int, optional
        The side of a tile. The default suits `matmul` and `solve_triangular` on this cluster.

    Returns
    -------
    Array
        Lazy; ``persist()`` keeps the tiles on the devices. They are CuPy arrays, or NumPy arrays
        on CPU workers.

    Examples
    --------
    >>> a = gm.to_device(np.ones((4, 4)), tile=2).persist()
    >>> a.chunks
    ((2, 2), (2, 2))
    >>> np.asarray(a @ np.arange(4.0))
    array([6., 6., 6., 6.])
    """
    if isinstance(x, SparseMatrix):
        return x if tile is None else SparseMatrix(x.to_scipy(), tile=tile)
    if is_sparse(x):
        return SparseMatrix(x, tile=tile)
    x, tile = check.array(x, "x"), check.tile(tile)
    context = context_of(current_client())
    data = operand(x, context)
    options = Options(context.machine_for(data.dtype), data.dtype, tile)
    return laid_out_as(as_array(run("to-device", options, distribute, data)), x)


def to_numpy(x: Any, out: HostArray | None = None) -> HostArray:
    """Compute `x` tile by tile into a NumPy array.

    Unlike ``x.compute()``, this never joins the tiles on a worker, and it gives NumPy for tiles
    of either kind.

    Parameters
    ----------
    x : array_like
        Usually a dask array.
    out : numpy.ndarray, optional
        A writable array or memory map of `x`'s shape, whose dtype is of the same kind or a wider
        one. An array from `host_empty` is the fastest. If it is also an operand, the result is
        built in a second array first. If the computation fails, part of it may have been written.

    Returns
    -------
    numpy.ndarray
        `out`, or a new array.

    Examples
    --------
    >>> gm.to_numpy(gm.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0]))
    array([3., 7.])
    """
    if isinstance(x, Array) and out is None and has_unknown_shape(x):
        return np.asarray(x)  # as the residuals of `lstsq` are
    x = check.array_of_any_dtype(x, "x")
    if out is not None:
        _check_out(out, x)
    if isinstance(x, da.Array):
        return collect(x, out)
    values = x.get() if is_cupy(x) else x[...]
    if out is None:
        return np.array(values, order="C")
    if place := file_behind(out):
        place.reserve()
        if (own := file_behind(np.asarray(values))) and own.overlaps(place):
            values = np.array(values)  # NumPy cannot see that two maps are of one file
    out[...] = values
    return out


def _check_out(out: object, x: Any) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array or memory map; got {type(out).__name__}")
    if out.shape != x.shape:
        raise ValueError(f"out has shape {out.shape}; give it the result's shape, {x.shape}")
    if not np.can_cast(x.dtype, out.dtype, "same_kind"):
        raise TypeError(f"out has dtype {out.dtype}; give it the result's dtype, {x.dtype}")
    await_writable(out)
    if not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array, or open the map with mode 'r+'")
