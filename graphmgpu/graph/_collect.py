"""Compute a dask array into host memory, tile by tile."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import psutil
from dask.array.core import slices_from_chunks
from dask.typing import Key
from distributed import Client, as_completed, wait

from graphmgpu.backends import _host
from graphmgpu.backends._base import HostArray
from graphmgpu.graph._executor import executor, is_brief
from graphmgpu.graph._layers import lower, plan_of
from graphmgpu.graph._lowering import tile_keys
from graphmgpu.graph._repeats import counting_repeats
from graphmgpu.plan._plan import Plan
from graphmgpu.runtime.dask._arrays import optimized
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.dask._failure import (
    await_writers,
    releasing_at_once,
    stop_writers,
)
from graphmgpu.runtime.dask._graphs import Graph, Task, TaskRef, all_tasks, array_name, new_graph
from graphmgpu.runtime.dask._interrupts import interrupts_kept
from graphmgpu.runtime.dask._losses import naming_losses, require_open
from graphmgpu.runtime.dask._pauses import unbatched
from graphmgpu.runtime.dask._placement import as_one_task, needed_for
from graphmgpu.runtime.dask._progress import counting_tasks
from graphmgpu.runtime.dask._warnings import warnings_about
from graphmgpu.runtime.device._recording import running_worker
from graphmgpu.runtime.host._files import is_within_reach
from graphmgpu.runtime.host._forks import as_result
from graphmgpu.runtime.host._gate import Gate, Gated
from graphmgpu.runtime.host._mapped import MappedArray, file_behind
from graphmgpu.runtime.host._memfd import InMemory
from graphmgpu.runtime.host._running import as_task
from graphmgpu.runtime.host._shared import (
    SHARE_FROM_BYTES,
    Holder,
    SharedArray,
    shared_pool,
    try_sharing,
)
from graphmgpu.runtime.host._sources import place_behind, place_of_source
from graphmgpu.runtime.host._targets import Target, ZarrTarget
from graphmgpu.runtime.host._watched import guarding
from graphmgpu.runtime.tasks._copies import store_tile, to_host, to_shared
from graphmgpu.runtime.tasks._declared import Declared
from graphmgpu.runtime.tasks._views import Box

#: Below this, a result is not worth the descriptors that shared memory costs while it lives.
_KEPT_SHARED_FROM_BYTES = 2**24


class _Request(NamedTuple):
    """What is handed to dask."""

    name: str  # of its last tasks
    tasks: Mapping[Key, Any]
    keys: list[Key]
    brief: bool


class _Delivery(NamedTuple):
    """An array, and where its tiles go."""

    x: da.Array
    plan: Plan
    target: Any


def collect(x: da.Array, out: HostArray | None) -> HostArray:
    """Workers write each tile where it belongs, if they can reach that memory. Otherwise they
    write to shared memory that this process copies, or this process fetches each tile.
    """
    plan = plan_of(x)
    if out is not None and (place := place_behind(out)):
        require_open(plan.clients)
        if (futures := plan.futures) and not running_worker():
            with counting_tasks(_client_of(plan)):
                wait(futures)  # their tasks may still be reading `out`
        is_read = any(place.overlaps(each) for each in map(place_of_source, plan.sources) if each)
        result = _in_second_array(x) if is_read else None
        if not isinstance(place, InMemory):
            place.reserve()
        if result is not None:
            _host.copy(out, result)
            return out
    client = _client_of(plan)
    with counting_repeats([x], client), computing(x, plan, int(x.nbytes)):
        context = context_of(client)
        try:
            return _collect(x, plan, out, client)
        except FileNotFoundError:
            if not context.shares_memory or context_of(client).shares_memory:
                raise
        return _collect(
            x, plan, out, client
        )  # a worker of another host has joined, and was given a tile


def _in_second_array(x: da.Array) -> HostArray:
    if x.nbytes > (free := psutil.virtual_memory().available):
        raise MemoryError(
            f"out is also an operand, so the result needs a second array of {x.nbytes} bytes, and "
            f"this host has {free} bytes free; pass another file as out"
        )
    return collect(x, None)


@contextmanager
def computing(x: da.Array, plan: Plan, size: int = 0) -> Iterator[None]:
    """Encloses every computation that the caller waits for. It delivers `size` bytes."""
    require_open(plan.clients)
    with (
        warnings_about(plan.names),
        interrupts_kept(),
        naming_losses(x),
        releasing_at_once(client := current_client()),
        guarding(plan.sources),
        unbatched(client),
        counting_tasks(client or next(iter(plan.clients), None), size),
    ):
        yield


def write_tiles(*pairs: tuple[da.Array, Target | HostArray]) -> None:
    """Computes the arrays in one graph, each into its target. The workers write their tiles if they
    can reach all targets, and otherwise this process does. A memory map must be of a file that is
    given up after a failure, as workers may then still write to it.
    """
    deliveries = [_Delivery(x, plan_of(x), target) for x, target in pairs]
    client = next(filter(None, (_client_of(each.plan) for each in deliveries)), None)
    size = sum(int(each.x.nbytes) for each in deliveries)
    with counting_repeats([x for x, _ in pairs], client), ExitStack() as stack:
        for x, plan, _ in deliveries:
            stack.enter_context(computing(x, plan, size))
        if client is None:
            _compute(_stores(deliveries, None), None)
            return
        reached = [each._replace(target=_for_workers(each.target, client)) for each in deliveries]
        if all(each.target is not None for each in reached):
            stores = _stores(reached, client)
            _write(stores, client, stop=lambda: await_writers(client, stores.name))
        else:
            _fetch(client, deliveries, to_host)


def _for_workers(target: Target | HostArray, client: Client) -> object:
    """The target in a form that the workers can write, or None."""
    shares_memory = context_of(client).shares_memory
    if isinstance(target, ZarrTarget):
        return target if shares_memory or is_within_reach(target, client) else None
    if shares_memory and isinstance(target, np.ndarray):
        return file_behind(target, writable=True) if target.size else target
    return None


def _client_of(plan: Plan) -> Client | None:
    if (client := current_client()) or running_worker():
        return client
    return next(iter(plan.clients), None)


def _collect(x: da.Array, plan: Plan, out: HostArray | None, client: Client | None) -> HostArray:
    in_place = None if out is None else SharedArray.behind(out)
    if client is None:
        out = np.empty(x.shape, x.dtype) if out is None else out
        _compute(_writes(x, plan, in_place.mapped if in_place else out, None), None)
        return out

    shape, size = tuple(map(int, x.shape)), 0 if x.dtype.hasobject else x.nbytes
    shares_memory = context_of(client).shares_memory
    if shares_memory and out is not None:
        target = in_place.mapped if in_place else file_behind(out, writable=True)
        if target and (gate := Gate.new()):
            writes = _writes(x, plan, gate.before(target), client)
            _write(writes, client, in_place, lambda: stop_writers(client, gate))
            return out
    if shares_memory and size >= SHARE_FROM_BYTES:
        kept = out is None and size >= _KEPT_SHARED_FROM_BYTES
        if (kept or size <= shared_pool.limit) and (shared := try_sharing(shape, x.dtype)):
            _write(_writes(x, plan, shared.mapped, client), client, shared)
            if kept:
                return as_result(shared)
            out = np.empty(shape, x.dtype) if out is None else out
            _host.copy(out, shared.array())
            return out
    out = np.empty(shape, x.dtype) if out is None else out
    _fetch(client, [_Delivery(x, plan, out)], to_shared if shares_memory and size else to_host)
    return out


def _write(
    writes: _Request,
    client: Client,
    memory: SharedArray | None = None,
    stop: Callable[[], bool] | None = None,
) -> None:
    """dask lets the tasks that have started run on after a failure. If the target is the caller's,
    `stop` keeps them from writing to it, and says whether it could.
    """
    try:
        _compute(writes, client)
    except BaseException as error:
        if memory:
            memory.abandon()
        stopped = False
        try:
            stopped = stop is None or stop()
        finally:  # the caller may interrupt this wait too
            if not stopped:
                error.add_note("A worker has not stopped in time, and may still write to `out`.")
        raise


def _request(plan: Plan, graph: Graph, keys: list[Key], client: Client | None) -> _Request:
    name = array_name(keys[0])
    if brief := len(keys) == 1 and is_brief(plan, client):
        tasks = (as_one_task if client else needed_for)(all_tasks(graph), keys[0])
        return _Request(name, tasks, keys, brief)
    return _Request(name, optimized(graph, keys), keys, brief)


def _per_tile(
    deliveries: Sequence[_Delivery],
    client: Client | None,
    function: Callable[..., Any],
    extra: Callable[[_Delivery, Box], Any],
) -> _Request:
    """A key has the number of its delivery, and then the index of its tile."""
    name, tasks = f"to-numpy-{uuid.uuid4().hex}", dict[Key, Any]()
    for at, each in enumerate(deliveries):
        for index, box in _boxes(each.x).items():
            key: Key = (name, at, *index)
            tasks[key] = Task(key, function, TaskRef((each.x.name, *index)), *extra(each, box))
    graph = new_graph(name, tasks, {each.x.name: lower(each.plan) for each in deliveries})
    return _request(deliveries[0].plan, graph, [*tasks], client)


def _boxes(x: da.Array) -> dict[tuple[int, ...], Box]:
    return dict(zip(product(*map(range, x.numblocks)), slices_from_chunks(x.chunks), strict=True))


def _writes(
    x: da.Array, plan: Plan, target: HostArray | MappedArray | Gated, client: Client | None
) -> _Request:
    """An operation of ours downloads straight into the target. Other tiles are copied there, and so
    are small results.
    """
    plain = isinstance(target, MappedArray | Gated) or type(target) in (np.ndarray, np.memmap)
    worth_it = x.nbytes >= SHARE_FROM_BYTES or x.npartitions > 1
    if plain and worth_it and target.dtype == x.dtype and plan.writer:
        (result,) = (writer := plan.written()).results()
        plan = Plan(result.data.name, [*plan.nodes[:-1], writer])
        keys = tile_keys(plan.name, result.stored_chunks)
        return _request(plan, lower(plan, target), keys, client)
    return _stores([_Delivery(x, plan, target)], client)


def _stores(deliveries: Sequence[_Delivery], client: Client | None) -> _Request:
    return _per_tile(
        deliveries, client, _store, lambda each, box: (each.target, box, _declared(each.x, box))
    )


def _store(*arguments: Any) -> None:
    with as_task():
        store_tile(*arguments)


def _declared(x: da.Array, box: Box) -> Declared:
    return Declared(tuple(span.stop - span.start for span in box), x.dtype)


def _compute(request: _Request, client: Client | None) -> None:
    # Going through the keys leaves out the step in which dask joins the tiles.
    with warnings_about([request.name]):  # an operation that writes to the target has a new name
        executor(client, request.brief)(request.tasks, request.keys)


def _fetch(client: Client, deliveries: Sequence[_Delivery], packed: Callable[..., Any]) -> None:
    boxes = [_boxes(each.x) for each in deliveries]
    request = _per_tile(deliveries, client, packed, lambda *_: ())
    # Nothing else refers to these futures, so a worker lets go of each tile once it is stored.
    futures = executor(client, wait=False)(request.tasks, request.keys)
    finished = futures if len(futures) == 1 else as_completed(futures)
    del futures
    try:
        for future in finished:
            try:
                tile = future.result()
                tile = tile[...] if isinstance(tile, Holder | MappedArray) else tile
                (x, _, out), box = deliveries[at := future.key[1]], boxes[at][future.key[2:]]
                store_tile(tile, out, box, _declared(x, box))
            finally:
                future.release()
    finally:
        finished.clear()
