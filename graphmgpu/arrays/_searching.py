"""Finds the positions of entries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from graphmgpu.arrays._items import flat_unless
from graphmgpu.arrays._mapping import mapped
from graphmgpu.arrays._tiles import NotLazy, by_tile, fitted, lazy, rechunked, tiles_of
from graphmgpu.backends._base import Tile, is_cupy
from graphmgpu.backends._reductions import any_of
from graphmgpu.graph._array import Array, holding
from graphmgpu.graph._mixing import is_resident
from graphmgpu.program.tiling._edges import edges_of

_POSITION = np.dtype(np.intp)


def positions(x: Array, axis: int) -> Array:
    """Each entry's position along an axis, in a shape that broadcasts against the array."""
    # The tasks of dask's own `arange` cannot run on workers that have an older dask.
    chunks, meta = (tiles_of(x.compute_chunk_sizes()).chunks[axis],), np.empty(0, _POSITION)
    vector = holding(da.map_blocks(_positions_in_tile, chunks=chunks, dtype=_POSITION, meta=meta))
    result: Array = vector[(slice(None), *[None] * (x.ndim - 1 - axis % x.ndim))]
    return result


def _positions_in_tile(block_info: Any) -> Any:
    return np.arange(*block_info[None]["array-location"][0], dtype=_POSITION)


def flatnonzero(a: Any) -> Any:
    mask = lazy(a).astype(bool).ravel()
    if not mask.size:
        raise NotLazy
    return np.where(mask, positions(mask, 0), 0)[mask]


def nonzero(a: Any) -> tuple[Any, ...]:
    if not (x := lazy(a)).ndim:
        raise NotLazy
    rest, found = flatnonzero(x), []
    for length in x.shape[:0:-1]:
        rest, last = np.divmod(rest, length)
        found.append(last)
    for each in (rest, *found) if found else ():
        each._variable.strides = None  # NumPy's are the columns of one matrix
    return rest, *found[::-1]


def argwhere(a: Any) -> Any:
    return np.stack(nonzero(a), 1)


def first_extreme(extreme: Callable[..., Any], skipping_nan: bool = False) -> Callable[..., Any]:
    """`argmax` or `argmin`, for `numpy.max` or `numpy.min`. As in NumPy, NaN beats all numbers,
    and the first of equal entries wins.
    """

    def ours(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        x, along = flat_unless(a := lazy(a), axis)
        if not x.size or (skipping_nan and x.dtype.kind == "c"):
            raise NotLazy
        numbers = None
        if skipping_nan and x.dtype.kind == "f":
            numbers = (x == x).any(along)
            x = np.where(x == x, x, -np.inf if extreme is np.max else np.inf)  # type: ignore[assignment]
        found = holding(_first_of_all(extreme, tiles_of(x), along))
        if numbers is not None:
            found = holding(mapped(_among_numbers, found, numbers))
        kept = [1 if axis is None or at == along else n for at, n in enumerate(a.shape)]
        return found.reshape(kept) if keepdims else found

    return ours


def _first_of_all(extreme: Callable[..., Any], x: da.Array, axis: int) -> da.Array:
    """Each tile gives its best entry and that one's position. One task then compares those."""
    before, after, count = x.chunks[:axis], x.chunks[axis + 1 :], x.numblocks[axis]
    each = (*before, *[(1,) * count] * (count > 1), *after)
    within = by_tile(partial(_first_in_tile, extreme, axis), each, _POSITION, x, lanes=[axis])
    if count == 1:
        return within
    best = by_tile(partial(np.take_along_axis, axis=axis), each, x.dtype, x, within)
    itemsize = max(x.itemsize, _POSITION.itemsize)
    chunks = fitted((*before, (count,), *after), itemsize, is_resident(x), [x], [axis])
    choose = partial(_first_among_tiles, extreme, axis, edges_of(x.chunks[axis]))
    inputs = rechunked(best, chunks), rechunked(within, chunks)
    return by_tile(choose, chunks[:axis] + chunks[axis + 1 :], _POSITION, *inputs)


def _first_among_tiles(
    extreme: Callable[..., Any], axis: int, edges: tuple[int, ...], best: Tile, within: Tile
) -> Tile:
    winners = np.expand_dims(_first_in_tile(extreme, axis, best), axis)
    return np.asarray(edges, like=within)[winners] + np.take_along_axis(within, winners, axis)


def _first_in_tile(extreme: Callable[..., Any], axis: int, tile: Tile) -> Tile:
    if is_cupy(tile) and tile.dtype.kind in "fc":  # CuPy finds any one of several NaNs
        best = extreme(tile, axis=axis, keepdims=True)
        if tile.dtype.kind == "c" or any_of(best != best):
            return ((tile == best) | (tile != tile)).argmax(axis)
    return (np.argmax if extreme is np.max else np.argmin)(tile, axis)


def _among_numbers(found: Tile, numbers: Tile) -> Tile:
    if not numbers.all():
        raise ValueError("All-NaN slice encountered; replace NaN with nan_to_num, and use argmax")
    return found
