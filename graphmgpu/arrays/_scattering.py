"""Makes a plain dask array in which some entries have new values. Other tiles are not copied."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from dask.typing import Key

from graphmgpu.arrays._cuda_code import in_cuda
from graphmgpu.arrays._gathering import (
    Part,
    counted,
    gathered,
    nonzero_counts,
    parts_of,
    parts_of_range,
    sliced,
)
from graphmgpu.arrays._index import ParsedIndex, Points
from graphmgpu.arrays._mapping import broadcast, converted, mapped, moved, same
from graphmgpu.arrays._reshaping import reshaped, transposed
from graphmgpu.arrays._tiles import (
    Chunking,
    from_tasks,
    indices_of,
    name_for,
    rechunked,
    require_few,
    shape_of,
    tile_of,
    tiles_of,
)
from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.graph._mixing import is_resident
from graphmgpu.runtime.dask._graphs import Alias, Task, literal


def _new_values(x: da.Array, values: Any, shape: tuple[int, ...]) -> Any:
    """A number, or an array on the side of `x` with as many axes as `shape`. It has x's dtype."""
    if not hasattr(values, "dtype") or isinstance(values, np.ndarray | np.generic):
        given, values = values, np.empty(np.shape(values), x.dtype)
        values[...] = given  # with NumPy's conversions and errors
        if not values.ndim:
            return values[()]
    own = shape_of(values := tiles_of(values))
    padded = (*(1,) * len(shape), *own)[len(own) :]
    if prod(padded) != prod(own) or any(
        m not in (1, n) for m, n in zip(padded, shape, strict=True)
    ):
        raise ValueError(f"could not broadcast input array from shape {own} into shape {shape}")
    return reshaped(moved(converted(values, x.dtype), is_resident(x)), padded)


def assigned(x: da.Array, index: ParsedIndex, values: Any) -> da.Array:
    values = _new_values(x := tiles_of(x), values, index.shape)
    if 0 in index.shape:
        return x
    if isinstance(values, da.Array):
        values = _by_selector(values, index)
    if index.basic is not None and [each.picked for each in index.selectors] == [
        *map(range, x.shape)
    ]:
        if getattr(values, "chunks", None) == x.chunks:
            return tiles_of(values)
        return mapped(same, values, dtype=x.dtype, chunks=x.chunks, on_device=is_resident(x))

    x, axis, parts = transposed(x, index.order), 0, list[list[Part]]()
    meshed = sum(not isinstance(each.picked, range) for each in index.selectors)
    for at, (picked, _) in enumerate(index.selectors):
        varies = isinstance(values, da.Array) and values.shape[at] > 1
        if isinstance(picked, range):
            if picked.step < 0 and varies:
                values = sliced(values, *[slice(None)] * at, slice(None, None, -1))
            parts.append(parts_of_range(picked, x.chunks[axis]))
            axis += 1
        else:
            meshed -= 1
            own, order = _parts_of_points(picked, x.chunks[axis:][: len(picked)], meshed)
            if varies and not np.array_equal(order, np.arange(values.shape[at])):
                values = gathered(values, at, (order,))
            parts.append(own)
            axis += len(picked)
    return transposed(_scattered(x, parts, values), np.argsort(index.order).tolist())


def _by_selector(values: da.Array, index: ParsedIndex) -> da.Array:
    """With one axis for each selector. Its length is 1 if the values are broadcast along it."""
    shape, lengths = [*shape_of(values)], []
    for _, axes in index.selectors:
        own = slice(axes.start, axes.stop)
        if prod(shape[own]) > 1:
            shape[own] = index.shape[own]
        lengths.append(prod(shape[own]))
    return reshaped(broadcast(values, tuple(shape)), tuple(lengths))


def _parts_of_points(points: Points, chunks: Chunking, later: int) -> tuple[list[Part], HostArray]:
    """Of equal points the last one counts, as in NumPy. The indices form an open mesh with those
    of the `later` selectors of points.
    """
    flat = np.ravel_multi_index(points, [*map(sum, chunks)])
    last = np.sort(len(flat) - 1 - np.unique(flat[::-1], return_index=True)[1])
    parts, order = parts_of(tuple(at[last] for at in points), chunks)
    shape = (-1, *[1] * later)
    return [p._replace(key=tuple(at.reshape(shape) for at in p.key)) for p in parts], last[order]


def assigned_where(x: da.Array, mask: Any, values: Any) -> da.Array:
    """For a mask of the same shape. It is computed now, unless all entries get one value."""
    x = tiles_of(x)
    if np.size(values) == 1:
        value = _new_values(x, values, ())
        return mapped(_replaced, x, moved(tiles_of(mask), is_resident(x)), value)
    flat, mask, counts = counted(x, mask) if x.size else (x, mask, [])
    values = _new_values(x, values, (sum(counts),))
    parts = [Part((at,), (tile_of(mask, [at]),), count) for at, count in nonzero_counts(counts)]
    if not parts:
        return x
    return rechunked(reshaped(_scattered(flat, [parts], values, mask), shape_of(x)), x.chunks)


@in_cuda("out0 = in1 ? convert<out0_type>(in2) : convert<out0_type>(in0)")
def _replaced(x: Tile, mask: Tile, value: Any) -> Tile:
    return np.where(mask, value, x)


def _scattered(x: da.Array, parts: Sequence[list[Part]], values: Any, *masks: da.Array) -> da.Array:
    """`values` has an axis for each list of parts, along which it is in their order."""
    require_few(x.npartitions)
    inputs = [x, *masks]
    if isinstance(values, da.Array):
        lengths = (tuple(part.length for part in own) for own in parts)
        chunks = tuple(own if n > 1 else (1,) for own, n in zip(lengths, values.shape, strict=True))
        inputs.append(values := rechunked(values, chunks))
    name = name_for("setitem", *inputs, values, [[part[:2] for part in own] for own in parts])
    tasks: dict[Key, Any] = {
        (name, *at): Alias((name, *at), (x.name, *at)) for at in indices_of(x.chunks)
    }
    for numbered in product(*map(enumerate, parts)):
        chunk = tuple(at for _, part in numbered for at in part.chunk)
        index = (at if masks else literal(at) for _, part in numbered for at in part.key)
        own = values
        if isinstance(values, da.Array):
            own = tile_of(
                values, (at % n for (at, _), n in zip(numbered, values.numblocks, strict=True))
            )
        tasks[name, *chunk] = Task((name, *chunk), _put, tile_of(x, chunk), own, *index)
    return from_tasks(name, tasks, x.chunks, x.dtype, inputs)


def _put(tile: Tile, values: Any, *index: Any) -> Tile:
    tile = np.copy(tile)
    tile[index] = values
    return tile
