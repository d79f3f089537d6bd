"""Compute a dask array into host memory, tile by tile."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import slices_from_chunks
from dask.base import get_scheduler
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.local import get_sync
from distributed import Client, as_completed, futures_of, wait

from graphmgpu.algorithms._layer import rebuilder, shared_inputs
from graphmgpu.backends import _host
from graphmgpu.backends._base import HostArray
from graphmgpu.runtime._failure import until_dropped, until_written
from graphmgpu.runtime._losses import naming_losses
from graphmgpu.runtime._mapped import MappedArray, file_behind
from graphmgpu.runtime._placement import Task, TaskRef
from graphmgpu.runtime._progress import progress
from graphmgpu.runtime._shared import (
    SHARE_FROM_BYTES,
    Holder,
    SharedArray,
    shared_pool,
    try_sharing,
)
from graphmgpu.runtime._site import current_client, site_of
from graphmgpu.runtime._stored import ZarrFolder, is_within_reach
from graphmgpu.runtime._tasks import store_tile, to_host, to_shared
from graphmgpu.runtime._window import Box

#: Below this, a result is not worth the descriptors that shared memory costs while it lives.
_KEPT_SHARED_FROM_BYTES = 2**24


def collect(x: da.Array, out: HostArray | None) -> HostArray:
    """Workers write each tile where it belongs, if they can reach that memory. Otherwise they
    write to shared memory that this process copies, or this process fetches each tile.
    """
    client = _client_of(x)
    with naming_losses(x):
        site = site_of(client)
        try:
            return _collect(x, out, client)
        except FileNotFoundError:
            if not site.shares_memory or site_of(client).shares_memory:
                raise
        return _collect(x, out, client)  # a worker of another host has joined, and was given a tile


def write_tiles(x: da.Array, target: ZarrFolder) -> None:
    """The workers write their tiles if they can reach the target, and otherwise this process."""
    client, writes = _client_of(x), _per_tile(x, store_tile, lambda box: (target, box))
    with naming_losses(x):
        if client is None:
            _compute(writes, _in_this_process())
        elif site_of(client).shares_memory or is_within_reach(target, client):
            _write(writes, client)
        else:
            _fetch(client, x, target, to_host)


def _client_of(x: da.Array) -> Client | None:
    return current_client() or next((future.client for future in futures_of(x)), None)


def _in_this_process() -> str:
    """Other processes would write into their own copy of an array."""
    return "sync" if get_scheduler() is get_sync else "threads"


def _collect(x: da.Array, out: HostArray | None, client: Client | None) -> HostArray:
    in_place = None if out is None else SharedArray.behind(out)
    if out is not None and in_place:
        if futures := futures_of(x):
            wait(futures)  # their tasks may still be reading `out`
        if in_place.mapped.inode in shared_inputs(x):
            _host.copy(out, collect(x, None))
            return out
    if client is None:
        out = np.empty(x.shape, x.dtype) if out is None else out
        _compute(_writes(x, in_place.mapped if in_place else out), _in_this_process())
        return out

    shape, size = tuple(map(int, x.shape)), 0 if x.dtype.hasobject else x.nbytes
    shares_memory = site_of(client).shares_memory
    if shares_memory and out is not None:
        target = in_place.mapped if in_place else file_behind(out, writable=True)
        if target:
            _write(_writes(x, target), client, in_place)
            return out
    if shares_memory and size >= SHARE_FROM_BYTES:
        kept = out is None and size >= _KEPT_SHARED_FROM_BYTES
        if (kept or size <= shared_pool.limit) and (shared := try_sharing(shape, x.dtype)):
            _write(_writes(x, shared.mapped), client, shared)
            if kept:
                return shared.array()
            out = np.empty(shape, x.dtype) if out is None else out
            _host.copy(out, shared.array())
            return out
    out = np.empty(shape, x.dtype) if out is None else out
    _fetch(client, x, out, to_shared if shares_memory and size else to_host)
    return out


def _write(writes: da.Array, client: Client, memory: SharedArray | None = None) -> None:
    try:
        _compute(writes, client)
    except BaseException:
        # dask lets the tasks that have started run on, and they write to the caller's memory.
        if memory:
            memory.abandon()
        with suppress(Exception):
            client.run_on_scheduler(until_dropped, writes.name)
            client.run(until_written, writes.name, on_error="ignore")
        raise


def _per_tile(x: da.Array, function: Callable[..., Any], extra: Callable[[Box], Any]) -> da.Array:
    name = f"to-numpy-{uuid.uuid4().hex}"
    tasks: dict[Any, Task] = {
        (name, *index): Task((name, *index), function, TaskRef((x.name, *index)), *extra(box))
        for index, box in _boxes(x).items()
    }
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=[x])  # type: ignore[list-item]
    return da.Array(graph, name, x.chunks, x.dtype)


def _boxes(x: da.Array) -> dict[tuple[int, ...], Box]:
    return dict(zip(product(*map(range, x.numblocks)), slices_from_chunks(x.chunks), strict=True))


def _writes(x: da.Array, target: HostArray | MappedArray) -> da.Array:
    """An operation of ours downloads straight into the target. Other tiles are copied there."""
    plain = isinstance(target, MappedArray) or type(target) in (np.ndarray, np.memmap)
    if plain and target.dtype == x.dtype and (rebuild := rebuilder(x)):
        return rebuild(sink=target)
    return _per_tile(x, store_tile, lambda box: (target, box))


def _compute(writes: da.Array, scheduler: Client | str) -> None:
    # Going through the keys leaves out the step in which dask joins the tiles.
    keys = writes.__dask_keys__()
    graph = writes.__dask_optimize__(writes.dask, keys)
    client = None if isinstance(scheduler, str) else scheduler
    with progress("computing", int(writes.nbytes), graph, client):
        get_scheduler(scheduler=scheduler)(graph, keys)


def _fetch(client: Client, x: da.Array, out: Any, packed: Callable[..., Any]) -> None:
    boxes = _boxes(x)
    tiles = _per_tile(x, packed, lambda _: ())
    graph = tiles.__dask_optimize__(tiles.dask, keys := list(flatten(tiles.__dask_keys__())))
    # Nothing else refers to these futures, so a worker lets go of each tile once it is stored.
    finished = as_completed(client.get(graph, keys, sync=False))
    try:
        with progress("computing", int(x.nbytes), graph, client):
            for future in finished:
                tile = future.result()
                tile = tile[...] if isinstance(tile, Holder | MappedArray) else tile
                store_tile(tile, out, boxes[future.key[1:]])
                future.release()
    finally:
        finished.clear()
