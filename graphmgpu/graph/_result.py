"""Computing and persisting the results of operations."""

import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.utils import key_split
from distributed import Client, Future, as_completed, futures_of, wait

from graphmgpu.graph._collect import collect, computing
from graphmgpu.graph._executor import brief_executor, executor, is_brief, with_executor
from graphmgpu.graph._layers import plan_of
from graphmgpu.graph._lowering import tile_keys
from graphmgpu.graph._pickles import reduced
from graphmgpu.graph._repeats import counting_repeats
from graphmgpu.plan._fusion import is_small
from graphmgpu.plan._plan import Plan
from graphmgpu.runtime.dask._arrays import meta_of, new_array
from graphmgpu.runtime.dask._checkpoints import embedded_bytes
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.dask._failure import await_all, releasing_at_once
from graphmgpu.runtime.dask._graphs import Graph, Task, TaskRef, all_tasks, futures_in
from graphmgpu.runtime.dask._losses import require_open
from graphmgpu.runtime.dask._pauses import unbatched
from graphmgpu.runtime.dask._placement import as_one_task, needed_for
from graphmgpu.runtime.dask._worker import drain
from graphmgpu.runtime.device._device import retiring_in_this_thread
from graphmgpu.runtime.device._recording import running_worker
from graphmgpu.runtime.host._shared import SHARE_FROM_BYTES
from graphmgpu.runtime.host._watched import await_records, unguarded
from graphmgpu.runtime.tasks._copies import constant, to_host


def _direct_executor(plan: Plan, client: Client | None) -> Callable[..., Any] | None:
    """It takes the tasks as they are, where dask's optimizer would take longer than they."""
    left_to_dask = client.asynchronous if client else dask.config.get("scheduler", None)
    if left_to_dask or running_worker() or not is_brief(plan, client):
        return None
    return brief_executor(plan, client)


def _can_wait(options: dict[str, Any]) -> bool:
    client = current_client()
    return "scheduler" not in options and not (client and client.asynchronous)


@contextmanager
def _keeping(arrays: Sequence[da.Array]) -> Iterator[list[Future[Any]]]:
    """Collects the futures of a job on these arrays, and ends that job if the block fails. The
    exception would otherwise keep it running, as a notebook holds on to its frames.
    """
    futures: list[Future[Any]] = []
    with releasing_at_once(current_client()):
        try:
            yield futures
        except BaseException as error:
            earlier = {id(future) for x in arrays for future in futures_in(x.dask)}
            for future in futures:
                if id(future) not in earlier:
                    future.release()
            if isinstance(error, KeyboardInterrupt):  # it may have come before dask returned them
                traceback.clear_frames(error.__traceback__)
            raise


class Result(da.Array):
    __slots__ = ()

    @classmethod
    def _of(cls, x: da.Array) -> "Result":
        """A plain dask array, which nothing else holds, as one of this type."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self, super().__reduce__()[1])

    def __copy__(self) -> Any:
        return self.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:  # type: ignore[override]
        unknown = any(np.isnan(along).any() for along in self.chunks)
        return np.asarray(to_host(self.compute()) if unknown else collect(self, None), dtype)

    def _is_worth_collecting(self, plan: Plan) -> bool:
        """Whether NumPy tiles would reach the client sooner than through dask's own `compute`."""
        client = current_client() if self.ndim and plan.writer else None
        if client is None or client.asynchronous:
            return False
        context = context_of(client)
        shared = context.shares_memory and self.nbytes >= SHARE_FROM_BYTES
        return shared or is_small(plan.nodes, context.machine)

    def compute(self, **kwargs: Any) -> Any:
        plan = plan_of(self)
        if not kwargs and self._is_worth_collecting(plan):
            return collect(self, np.empty(self.shape, self.dtype))
        with counting_repeats([self], client := current_client()), computing(self, plan):
            if not (kwargs or client) and (get := _direct_executor(plan, None)):
                join, arguments = self.__dask_postcompute__()
                nested: Any = self.__dask_keys__()
                return join(get(all_tasks(self.dask), nested), *arguments)
            return super().compute(**with_executor(kwargs))

    def persist(self, **kwargs: Any) -> Any:
        """As dask's. But if an operand is read in place, it returns only when that has been read,
        so that the caller is free to change it.
        """
        require_open((plan := plan_of(self)).clients)
        if not unguarded(plan.sources) or not _can_wait(kwargs):
            return self._persist(plan, **kwargs)
        with _keeping([self]) as futures, computing(self, plan):
            futures += futures_of(held := self._persist(plan, **kwargs))
            if futures:
                wait(futures)
        return held

    def _persist(self, plan: Plan, **kwargs: Any) -> Any:
        with unbatched(client := current_client()):
            if client:
                await_records()
            if not kwargs and (get := _direct_executor(plan, client)):
                return _persisted_by(get, [self])[0]
            return super().persist(**with_executor(kwargs))

    def __dask_postpersist__(self) -> tuple[Any, tuple[Any, ...]]:
        """Keep the type through `persist`."""
        rebuild, arguments = super().__dask_postpersist__()

        def of_this_type(*inputs: Any, **options: Any) -> "Result":
            return self._of(rebuild(*inputs, **options))

        return of_this_type, arguments


def _persisted_by(get: Callable[..., Any], arrays: Sequence[Any]) -> list[Any]:
    keys, tasks = [tile_keys(x.name, x.chunks) for x in arrays], dict[Any, Any]()
    for x in arrays:
        tasks |= all_tasks(x.dask)
    made = get(needed_for(tasks, *chain(*keys)), keys)
    return [_holding(x, x.name, tiles) for x, tiles in zip(arrays, made, strict=True)]


def _holding(like: Any, name: str, tiles: Sequence[Any]) -> Any:
    layer = dict(zip(tile_keys(name, like.chunks), tiles, strict=True))
    return like._of(
        new_array(Graph({name: layer}, {name: set()}), name, like.chunks, meta_of(like))
    )


def _fused_by(get: Callable[..., Any], x: Any) -> Any:
    """A small array from one task of a cluster, where several would each cost a trip. It gets a new
    name, as one key must not stand for two different tasks.
    """
    (last,), tasks = tile_keys(x.name, x.chunks), all_tasks(x.dask)
    needed = [each for each in needed_for(tasks, last).values() if not isinstance(each, Future)]
    # The scheduler has to see the operands that travel in the graph, to bound a result's history.
    if len(needed) < 2 or any(map(embedded_bytes, needed)):
        return _persisted_by(get, [x])[0]
    (key,) = tile_keys(name := f"{key_split(x.name)}-{uuid.uuid4().hex}", x.chunks)
    fused = as_one_task(tasks | {key: Task(key, constant, TaskRef(last))}, key)
    return _holding(x, name, get(fused, [key]))


def finished(
    arrays: Sequence[da.Array], in_this_thread: bool = False, idle: bool = True
) -> list[da.Array]:
    """The arrays persisted, once their tasks have returned. Raises their errors. Unless it waits
    for the devices to be `idle` too, the caller can record more work while they finish.

    With no cluster, a few tasks can run `in_this_thread`, where an interrupt reaches them.
    """
    client = current_client()
    if client and client.asynchronous:
        raise RuntimeError("wait blocks until the workers are done; use a synchronous client")
    with _keeping(arrays) as futures, counting_repeats(arrays, client), ExitStack() as stack:
        plans = [*map(plan_of, arrays)]
        for pair in zip(arrays, plans, strict=True):
            stack.enter_context(computing(*pair))
        if client:
            await_records()
        else:
            stack.enter_context(retiring_in_this_thread())
        get = executor(None, brief=True) if in_this_thread and not client else None
        if plans and all(isinstance(x, Result) for x in arrays):
            get = get or _direct_executor(Plan.joining(plans), client)
        if not get:
            held = [*dask.persist(*arrays, **with_executor({}))]
        elif client and len(arrays) == 1 and arrays[0].npartitions == 1:
            held = [_fused_by(get, *arrays)]
        else:
            held = _persisted_by(get, arrays)
        if client:
            futures += (future for x in held for future in futures_in(x.dask))
            for future in as_completed(futures_of(held)):
                if future.status != "finished":
                    future.result()
        if idle and client:
            await_all(client, drain)
        elif idle:
            drain()
    return held
