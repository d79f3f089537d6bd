"""Compute a dask array into host memory, tile by tile."""

import uuid
from collections.abc import Callable
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import slices_from_chunks
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph
from dask.local import get_sync
from distributed import Client, as_completed, futures_of

from graphmgpu.backends._base import HostArray
from graphmgpu.runtime._mapped import file_behind
from graphmgpu.runtime._placement import Task, TaskRef
from graphmgpu.runtime._shared import SharedArray, has_descriptors_to_spare
from graphmgpu.runtime._site import current_client, site_of
from graphmgpu.runtime._tasks import store_tile, to_host
from graphmgpu.runtime._window import Box

#: Below this, a result is not worth the descriptor that shared memory costs while it lives.
_SHARE_FROM_BYTES = 2**24


def collect(x: da.Array, out: HostArray | None) -> HostArray:
    """Workers write each tile where it belongs, if they can reach that memory, and then drop it.
    Otherwise the client fetches each tile as it is finished.
    """
    client = current_client() or next((future.client for future in futures_of(x)), None)
    if client is None:
        out = np.empty(x.shape, x.dtype) if out is None else out
        # Other processes would write into their own copy of `out`.
        scheduler = "sync" if get_scheduler() is get_sync else "threads"
        _compute(_writes(x, out), scheduler)
        return out

    if site_of(client).shares_memory:
        if out is not None and (file := file_behind(out, writable=True)):
            _compute(_writes(x, file), client)
            return out
        worth_sharing = x.nbytes >= _SHARE_FROM_BYTES and not x.dtype.hasobject
        if out is None and worth_sharing and has_descriptors_to_spare():
            shared = SharedArray(tuple(map(int, x.shape)), x.dtype)
            _compute(_writes(x, shared.mapped), client)
            return shared[...]

    out = np.empty(x.shape, x.dtype) if out is None else out
    _fetch(client, x, out)
    return out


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


def _writes(x: da.Array, target: Any) -> da.Array:
    return _per_tile(x, store_tile, lambda box: (target, box))


def _compute(writes: da.Array, scheduler: Client | str) -> None:
    # Going through the keys leaves out the step in which dask joins the tiles.
    keys = writes.__dask_keys__()
    get_scheduler(scheduler=scheduler)(writes.__dask_optimize__(writes.dask, keys), keys)


def _fetch(client: Client, x: da.Array, out: HostArray) -> None:
    boxes = _boxes(x)
    # Nothing else refers to these futures, so a worker lets go of each tile once it is stored.
    finished = as_completed(futures_of(client.persist(_per_tile(x, to_host, lambda _: ()))))
    try:
        for future in finished:
            store_tile(future.result(), out, boxes[future.key[1:]])
            future.release()
    finally:
        finished.clear()
