"""Running sums and products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from dask.typing import Key

from graphmgpu.arrays._items import flat_unless
from graphmgpu.arrays._mapping import converted
from graphmgpu.arrays._reductions import sample_of
from graphmgpu.arrays._tiles import (
    applied,
    from_tasks,
    indices_of,
    lazy,
    name_for,
    tile_of,
    tiles_of,
)
from graphmgpu.backends._base import Tile, is_cupy
from graphmgpu.graph._array import Array
from graphmgpu.runtime.dask._graphs import Task, TaskRef
from graphmgpu.runtime.tasks._copies import host_tile


def scanned(ufunc: np.ufunc, x: Array, axis: int, dtype: Any) -> Any:
    """`ufunc.accumulate`. Each tile goes on from the last entries of the one before it."""
    dtype, axis = sample_of(ufunc.accumulate, x, axis, dtype).dtype, axis % x.ndim
    tiles = converted(tiles_of(x), dtype)
    name, tasks = name_for(f"accumulate-{ufunc.__name__}", tiles, axis), dict[Key, Any]()
    has_kernel = ufunc in (np.add, np.multiply)
    call = partial(applied, partial(_continued, ufunc, axis), dtype, has_kernel, (axis,))
    for index in indices_of(tiles.chunks):
        shape = tuple(along[at] for along, at in zip(tiles.chunks, index, strict=True))
        before = [TaskRef((name, *index[:axis], index[axis] - 1, *index[axis + 1 :]))]
        inputs = tile_of(tiles, index), *before * bool(index[axis])
        tasks[name, *index] = Task((name, *index), call, shape, *inputs)
    return from_tasks(name, tasks, tiles.chunks, dtype, [tiles], has_kernel)


def _continued(ufunc: np.ufunc, axis: int, tile: Tile, before: Tile | None = None) -> Tile:
    if before is not None:
        tile, lines = tile.copy(), (slice(None),) * axis
        tile[(*lines, slice(1))] = ufunc(
            before[(*lines, slice(-1, None))], tile[(*lines, slice(1))]
        )
    if not is_cupy(tile):
        # NumPy walks down each column, which the cache cannot hold if the pitch is a power of two.
        *others, width = tile.shape
        (own := host_tile((*others, width | 1), tile.dtype)[..., :width])[...] = tile
        return ufunc.accumulate(own, axis=axis, dtype=tile.dtype, out=own)
    from graphmgpu.backends._cuda import _kernels

    return _kernels.scan(ufunc, tile.astype("f") if tile.dtype == np.float16 else tile, axis)


def running(ufunc: np.ufunc, skipping_nan: bool = False) -> Callable[..., Any]:
    def ours(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
        x, axis = flat_unless(a, axis)
        if skipping_nan and x.dtype.kind in "fc":
            x = lazy(np.where(x == x, x, ufunc.identity))
        return scanned(ufunc, x, axis, dtype)

    return ours
