"""Ownership and priorities that survive dask's optimizer.

Layer annotations are lost when an array is optimized, and fusion renames keys. So a task carries
its own place and refuses to be fused, and a scheduler plugin applies the place when the graph
arrives.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import psutil
from dask.typing import Key
from dask.utils import funcname
from distributed import Scheduler, SchedulerPlugin
from distributed.comm import get_address_host
from distributed.scheduler import TaskState
from distributed.stealing import fast_tasks

from graphmgpu.runtime.dask._graphs import Task, aliased
from graphmgpu.runtime.dask._reruns import earlier_pivots
from graphmgpu.runtime.dask._warnings import running_operation
from graphmgpu.runtime.device._recording import running_key
from graphmgpu.runtime.host._running import as_task
from graphmgpu.runtime.host._shared import Holder
from graphmgpu.runtime.host._sources import SentSource
from graphmgpu.runtime.tasks._views import part_of

#: The topic on which clients hear that a worker has come or gone.
WORKERS_CHANGED = "graphmgpu-workers"

_AHEAD = 2**32  # of any place in dask's order


@dataclass(eq=False)
class Placed:
    """A function with the rank of the worker that must run it."""

    function: Callable[..., Any]
    owner: int
    #: Its priority within its operation, from 0 (first) to 1. None leaves that to dask.
    priority: float | None
    #: The arrays in shared memory or in files that the task may read.
    sources: tuple[object, ...]
    #: It takes no time and others wait for it, so it goes before all real work.
    urgent: bool = False
    #: It may use memory or files that only the scheduler's own host has.
    local: bool = False
    #: The name of its operation's first result.
    operation: str = ""
    #: Set by the scheduler once the task has run: why it may be running again.
    again: str | None = None
    #: Set by the scheduler too, if the task has factored a block column whose pivots were read.
    pivots: str | None = None

    def __call__(self, *arguments: Any, needed: object = True, **waited_for: Any) -> Any:
        """If the task is not `needed`, the function `instead` among its keywords is called."""
        pivots, operation = earlier_pivots.set(self.pivots), running_operation.set(self.operation)
        try:
            with as_task(self.again):
                return self.function(*arguments) if needed else waited_for["instead"]()
        finally:
            earlier_pivots.reset(pivots)
            running_operation.reset(operation)

    def __repr__(self) -> str:
        return funcname(self.function)


class PlacedTask(Task):
    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True

    def __dask_tokenize__(self) -> Key:
        """Its key is unique. Hashing its arguments would take longer than building it did."""
        return self.key

    def __call__(self, values: Any = ()) -> Any:
        token = running_key.set(self.key)
        try:
            return super().__call__(values)
        finally:
            running_key.reset(token)


def place_of(task: object) -> Placed | None:
    return task.func if isinstance(task, Task) and isinstance(task.func, Placed) else None


def needed_for(tasks: dict[Key, Any], *results: Key) -> dict[Key, Any]:
    """Those of the tasks and data that lead to some results."""
    needed, keys = dict[Key, Any](), [*results]
    while keys:
        if (key := keys.pop()) not in needed and key in tasks:
            task = needed[key] = tasks[key]
            keys += task.dependencies if isinstance(task, Task) else filter(None, [aliased(task)])
    return needed


def as_one_task(graph: dict[Key, Any], key: Key) -> dict[Key, Any]:
    """What leads to one result, with its tasks fused unless several workers are to run them."""
    needed = needed_for(graph, key)
    tasks = [task for task in needed.values() if isinstance(task, Task)]
    places = [place for task in tasks if (place := place_of(task))]
    if len(tasks) == 1 or len({place.owner for place in places}) != 1:
        return needed
    whole = Task.fuse(*tasks)
    assert isinstance(whole, Task)
    sources = {id(source): source for place in places for source in place.sources}
    local = any(place.local for place in places)
    place = Placed(whole.func, places[0].owner, None, (*sources.values(),), local=local)
    data = {other: value for other, value in needed.items() if not isinstance(value, Task)}
    return data | {key: PlacedTask(key, place, *whole.args)}


class Placement(SchedulerPlugin):
    """Restricts each placed task to the worker that has its rank.

    A worker keeps its rank for life. The ranks of a lost worker pass to the others until a new
    one takes its rank, so that no task waits for an address that will never return.
    """

    name = "graphmgpu-placement"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        workers = sorted(scheduler.workers.values(), key=lambda w: (len(str(w.name)), str(w.name)))
        self.ranks: list[str | None] = [worker.address for worker in workers]
        # A set would not do: a task that is sent again is equal to its forgotten predecessor.
        self._bound: WeakValueDictionary[Key, TaskState] = WeakValueDictionary()
        self._near = set(filter(_is_on_this_host, scheduler.workers))
        self._had_near = bool(self._near)

    def update_graph(self, scheduler: Scheduler, *, tasks: list[Key], **_: Any) -> None:
        operations: dict[str, list[tuple[TaskState, float]]] = defaultdict(list)
        fresh = []
        for state in map(scheduler.tasks.__getitem__, tasks):
            # A restriction stands, whether the user asked for it or an earlier graph brought it.
            if _restricted(state):
                continue
            if getattr(state.run_spec, "func", None) is part_of:
                _keep_beside_input(state)
            if (place := place_of(state.run_spec)) is None:
                continue
            fresh.append(state)
            if place.priority is not None:
                operations[place.operation].append((state, place.priority))
        self._bound.update({state.key: state for state in fresh})
        self._bind(fresh)
        for operation in operations.values():
            _prioritize(operation)
        for state in fresh:
            if state.priority and (place := place_of(state.run_spec)) and place.urgent:
                state.priority = (*state.priority[:-1], state.priority[-1] - _AHEAD)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if _is_on_this_host(worker):
            self._near.add(worker)
            self._had_near = True
        if None in self.ranks:
            self.ranks[self.ranks.index(None)] = worker
        else:
            self.ranks.append(worker)
        self._rebind(scheduler)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._near.discard(worker)
        self.ranks = [None if address == worker else address for address in self.ranks]
        self._rebind(scheduler)

    def _rebind(self, scheduler: Scheduler) -> None:
        # A running task keeps its worker. It is bound again if that worker is lost.
        self._bind(x for x in self._bound.values() if x.state not in ("processing", "forgotten"))
        for worker in list(scheduler.running):
            runnable = scheduler.bulk_schedule_unrunnable_after_adding_worker(worker)
            scheduler.transitions(runnable, f"graphmgpu-rebind-{time.time()}")
        scheduler.log_event(WORKERS_CHANGED, len(scheduler.workers))

    def _bind(self, states: Iterable[TaskState]) -> None:
        for state in states:
            if place := place_of(state.run_spec):
                state.worker_restrictions = {self.address_of(place.owner, place.local)}

    def address_of(self, rank: int, local: bool = False) -> str:
        def can_run(address: str | None) -> bool:
            return address is not None and (address in self._near or not (local and self._had_near))

        if self.ranks and can_run(address := self.ranks[rank % len(self.ranks)]):
            return str(address)
        able = list(filter(can_run, self.ranks))
        return str(able[rank % len(able)]) if able else "a worker that has yet to join"


def _is_on_this_host(address: str) -> bool:
    own = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
    return (host := get_address_host(address)) in own or host.startswith("127.")


class Leases(SchedulerPlugin):
    """Frees shared memory when the last task that could read it is forgotten.

    Garbage collection would not: the scheduler's message logs refer to tasks long after that.
    """

    name = "graphmgpu-leases"
    idempotent = True

    def __init__(self) -> None:
        self._files: dict[Key, list[object]] = {}

    def update_graph(self, scheduler: Scheduler, *, tasks: list[Key], **_: Any) -> None:
        holders: set[Holder] = set()
        for key in tasks:
            place = place_of(scheduler.tasks[key].run_spec)
            if place and place.sources and key not in self._files:
                data = (each.data for each in place.sources if isinstance(each, SentSource))
                shared = [each for each in data if isinstance(each, Holder)]
                self._files[key] = [holder.lease for holder in shared]
                holders.update(shared)
        for holder in holders:
            holder.lease = None

    def transition(self, key: Key, start: str, finish: str, *_: Any, **__: Any) -> None:
        if finish == "forgotten":
            self.release(key)

    def release(self, key: Key) -> None:
        self._files.pop(key, None)

    def restart(self, scheduler: Scheduler) -> None:
        self._files.clear()

    async def close(self) -> None:
        self._files.clear()


def rank_map(dask_scheduler: Scheduler) -> list[str]:
    """The address of the worker that runs each rank's tasks, for as many ranks as workers."""
    placement = dask_scheduler.plugins[Placement.name]
    assert isinstance(placement, Placement)
    return [placement.address_of(rank) for rank in range(len(dask_scheduler.workers))]


def _keep_beside_input(state: TaskState) -> None:
    """dask deals out many tasks with few inputs to any workers, unless they have a restriction.
    Under a loose one that no worker meets, it goes by their inputs. It never steals a fast task.
    """
    state.worker_restrictions, state.loose_restrictions = {"beside its input"}, True
    fast_tasks.add(state.prefix.name)


def _restricted(state: TaskState) -> bool:
    return bool(state.worker_restrictions or state.host_restrictions or state.resource_restrictions)


def _prioritize(operation: list[tuple[TaskState, float]]) -> None:
    """Put an operation's tasks in their order, where dask had put the last of them.

    Tasks that consume the early tiles then outrank the operation, and free those tiles at once.
    """
    last = max(state.priority[-1] for state, _ in operation if state.priority)
    for state, priority in operation:
        if state.priority:
            state.priority = (*state.priority[:-1], last + priority)
