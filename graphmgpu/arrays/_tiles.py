"""Cuts results into tiles that fit the budget, and makes dask arrays from tasks on tiles.

These functions take and give plain dask arrays, which nothing changes.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from math import ceil, isnan, prod
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.typing import Key
from dask.utils import format_bytes, funcname

from graphmgpu.api._arrays import asarray
from graphmgpu.backends._base import Tile, is_cupy
from graphmgpu.backends._host import in_threads, slabs_of
from graphmgpu.graph._array import kept, meta_for, value_of
from graphmgpu.graph._executor import LAUNCHES
from graphmgpu.graph._mixing import is_resident
from graphmgpu.program._dtypes import DType, is_supported
from graphmgpu.program._limits import require_size
from graphmgpu.program._machine import Machine
from graphmgpu.program.tiling._edges import even, sizes
from graphmgpu.runtime.dask._arrays import new_array
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.dask._graphs import Task, TaskRef, new_graph
from graphmgpu.runtime.tasks._copies import from_host, host_tile, to_host

Function = Callable[..., Any]
Chunking = tuple[tuple[int, ...], ...]

#: The size of a tile where no operand suggests one, in host memory and on a GPU.
_USUAL_BYTES = {False: 2**27, True: 2**29}


class NotLazy(Exception):
    """The workers cannot compute this call, so NumPy is to compute it on the client."""


def require_numeric(dtype: DType) -> DType:
    if not (is_supported(dtype) and dtype.isnative):
        raise NotLazy
    return dtype


def lazy(x: Any) -> Any:
    """An `Array`. It is not declared as one, as NumPy's annotations admit only NumPy's arrays."""
    if isinstance(x, da.Array):
        return kept(x)
    if not hasattr(x, "dtype") and not is_supported((x := np.asarray(x)).dtype):
        raise NotLazy
    return asarray(x)


def tiles_of(x: Any) -> da.Array:
    """The present value of an array, with chunks of known sizes. Empty chunks are dropped, since
    some of dask's functions fail on those, and some are wrong.
    """
    known = type(x) is da.Array and not isnan(x.size)
    value: da.Array = x if known else value_of(lazy(x).compute_chunk_sizes())
    if not value.size or all(map(all, value.chunks)):
        return value
    return rechunked(value, tuple(tuple(filter(None, along)) for along in value.chunks))


def shape_of(x: da.Array) -> tuple[int, ...]:
    return tuple(map(int, x.shape))


def entries_in_tile(x: da.Array) -> int:
    return int(prod(x.chunksize))


def require_few(tasks: int) -> None:
    require_size(tasks, remedy="give the arrays larger chunks with rechunk, or with tile=")


def _machine() -> Machine:
    return context_of(current_client()).machine


def require_room(x: da.Array) -> None:
    machine, size = _machine(), entries_in_tile(x) * x.itemsize
    allowed = machine.budget if is_resident(x) or not machine.cuda else machine.host_limit
    if size > allowed:
        raise MemoryError(
            f"a tile of this result needs {size} bytes ({format_bytes(size)}), and a worker is "
            f"allowed {allowed} bytes ({format_bytes(allowed)}); rechunk into smaller chunks"
        )


def fitted(
    chunks: Chunking,
    itemsize: int,
    on_device: bool,
    like: Iterable[da.Array] = (),
    whole: Collection[int] = (),
) -> Chunking:
    """The chunks, cut where a tile would be too large. A tile may be `like` those of the operands.
    The axes that must stay `whole` are not cut, and the call is not lazy if they are too long.
    """
    largest = _machine().panel_bytes(on_device) // 2
    limit = min(largest // 2, _USUAL_BYTES[on_device])
    for x in like:
        own = entries_in_tile(x) * x.itemsize * (is_resident(x) == on_device)
        limit = max(limit, own, min(largest, entries_in_tile(x) * itemsize))
    sides = [max(along) for along in chunks]
    free = [axis for axis in range(len(chunks)) if axis not in whole]
    while (size := prod(sides) * itemsize) > limit and any(sides[axis] > 1 for axis in free):
        longest = max(free, key=sides.__getitem__)
        sides[longest] = ceil(sides[longest] / 2)
    if whole and size > max(limit, largest):
        raise NotLazy
    cut = tuple(map(_cut, chunks, sides))
    require_few(prod(map(len, cut)))
    return cut


def _cut(along: tuple[int, ...], most: int) -> tuple[int, ...]:
    if max(along) <= most:
        return along
    return tuple(part for size in along for part in sizes(even(size, most)))


def rechunked(x: da.Array, chunks: Chunking) -> da.Array:
    if x.chunks == chunks:
        return x
    return declared(da.rechunk(x, chunks, method="tasks"), x.dtype, is_resident(x))


def declared(x: da.Array, dtype: DType, on_device: bool) -> da.Array:
    """dask guesses what its results' tiles are, and is sometimes wrong about CuPy's."""
    return new_array(x.dask, x.name, x.chunks, meta_for(x.ndim, dtype, on_device))


def name_for(label: str, *arguments: Any) -> str:
    """As in dask, equal calls get one name, and so are computed once."""
    return f"{label.strip('_').replace('_', '-')}-{tokenize(*arguments)}"


def from_tasks(
    name: str,
    tasks: dict[Key, Any],
    chunks: Chunking,
    dtype: DType,
    inputs: Sequence[da.Array],
    in_cupy: bool = True,
) -> da.Array:
    """The tiles are where those of the first input are. `in_cupy` is as in `applied`."""
    on_device = is_resident(inputs[0])
    origin = LAUNCHES if on_device and in_cupy else None
    graph = new_graph(name, tasks, {x.name: x.dask for x in inputs}, origin)
    return da.Array(graph, name, chunks, meta=meta_for(len(chunks), dtype, on_device))


def tile_of(x: da.Array, index: Iterable[int]) -> TaskRef:
    return TaskRef((x.name, *index))


def indices_of(chunks: Chunking) -> Iterable[tuple[int, ...]]:
    return np.ndindex(*map(len, chunks))


def by_tile(
    function: Callable[..., Any],
    chunks: Chunking,
    dtype: DType,
    *arrays: da.Array,
    in_cupy: bool = True,
    lanes: Collection[int] = (),
) -> da.Array:
    """Each tile of the result is a function of one tile of each array. Tiles correspond by their
    places in row-major order, and the function's result is reshaped to its chunk.
    """
    require_few(arrays[0].npartitions)
    name = name_for(funcname(function), function, chunks, dtype, *arrays)
    call, tasks = partial(applied, function, dtype, in_cupy, (*lanes,)), dict[Key, Any]()
    for index, *own in zip(*map(indices_of, (chunks, *(x.chunks for x in arrays))), strict=True):
        shape = tuple(along[at] for along, at in zip(chunks, index, strict=True))
        tasks[name, *index] = Task((name, *index), call, shape, *map(tile_of, arrays, own))
    return from_tasks(name, tasks, chunks, dtype, arrays, in_cupy)


def applied(
    function: Callable[..., Any],
    dtype: DType,
    in_cupy: bool,
    lanes: tuple[int, ...],
    shape: tuple[int, ...],
    *tiles: Tile,
) -> Tile:
    """Unless the function is right `in_cupy`, device tiles visit the worker's host for it. If it
    takes each lane along some axes by itself, the host shares those `lanes` out among its threads.
    """
    inputs = tiles if in_cupy else [*map(to_host, tiles)]
    slabs = slabs_of(inputs[0].shape, lanes) if lanes and not is_cupy(inputs[0]) else []
    if not slabs:
        with np.errstate(all="ignore"):
            result = function(*inputs).astype(dtype, copy=False).reshape(shape)
    else:
        result = host_tile(shape, dtype)
        whole = result if result.ndim == inputs[0].ndim else np.expand_dims(result, lanes)

        @np.errstate(all="ignore")
        def fill(slab: tuple[slice, ...]) -> None:
            whole[slab] = function(*(x[slab] for x in inputs)).reshape(whole[slab].shape)

        in_threads(fill, slabs)
    return result if inputs[0] is tiles[0] else from_host(result)
