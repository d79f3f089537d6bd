"""Bounds the history of kept results.

dask remembers every task that led to a kept result, with its operands, so that it can make the
result again. That history may be far larger than the result, and in a loop it grows with each step.
So once it is several times as large, the scheduler keeps a copy of the result and forgets the rest.
"""

import asyncio
import time
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.protocol import Serialized
from distributed.protocol.serialize import merge_and_deserialize
from distributed.scheduler import TaskState
from distributed.system import MEMORY_LIMIT

from graphmgpu.backends._base import HostArray
from graphmgpu.runtime.dask._graphs import DataNode
from graphmgpu.runtime.dask._placement import Leases, Placed, PlacedTask, place_of
from graphmgpu.runtime.host._shared import Holder
from graphmgpu.runtime.host._sources import SentSource

#: How much larger a history must be. No single operation on matrices of one size comes to that.
_RATIO = 4
#: What the earlier steps of a loop count for. A task takes about as long as copying its bytes over
#: `_RATIO`, and an operand in shared memory holds descriptors, however small it is.
_TASK_BYTES, _SHARED_BYTES = 2**19, 2**27
#: For all copies together. Beyond it, a loop forgets its history and keeps no copy.
MOST_BYTES = MEMORY_LIMIT // 8
_DELAY = 0.1  # seconds, in which most results are fetched and dropped


@dataclass(eq=False)
class _Step:
    """The results of one graph."""

    keys: set[Key]
    earlier: set["_Step"] = field(default_factory=set)  # whose results it reads
    tasks: int = 0
    embedded: int = 0  # the bytes of operands inside its tasks
    shared: dict[object, int] = field(default_factory=dict)  # and of each in shared memory

    def add(self, task: Any) -> None:
        self.tasks += 1
        for source in place.sources if (place := place_of(task)) else ():
            if isinstance(source, SentSource) and isinstance(source.data, Holder):
                self.shared[source.mapped] = prod(source.shape) * source.dtype.itemsize
        self.embedded += embedded_bytes(task)


def embedded_bytes(task: Any) -> int:
    """Of the operands that an entry of a graph brings with it."""
    if task is None or getattr(task, "dependencies", None):
        return 0
    values = [task.value] if isinstance(task, DataNode) else getattr(task, "args", [task])
    return sum(x.nbytes for x in values if hasattr(type(x), "strides"))


class Checkpoints(SchedulerPlugin):
    name = "graphmgpu-checkpoints"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._steps: dict[Key, _Step] = {}
        self._copied: dict[Key, int] = {}  # the bytes kept for each result that has no history
        self._has_news = False
        self._looking: asyncio.Task[None] | None = None
        generate = scheduler._generate_taskstates

        def without_histories(*, dsk: dict[Key, Any], **others: Any) -> Any:
            """A client that still has the lazy result may send its tasks again."""
            for key in self._copied.keys() & dsk.keys():
                dsk[key] = scheduler.tasks[key].run_spec
            return generate(dsk=dsk, **others)

        scheduler._generate_taskstates = without_histories  # type: ignore[method-assign, assignment]

    def restart(self, scheduler: Scheduler) -> None:
        self._steps.clear()
        self._copied.clear()

    async def close(self) -> None:
        if self._looking:
            self._looking.cancel()

    def update_graph(
        self, scheduler: Scheduler, *, keys: set[Key], tasks: list[Key], **_: Any
    ) -> None:
        step, is_ours = _Step({key for key in keys if key not in self._steps}), False
        for key in tasks if step.keys else ():
            if key in self._steps:
                step.earlier.add(self._steps[key])
            else:
                step.add(task := scheduler.tasks[key].run_spec)
                is_ours = is_ours or place_of(task) is not None
        if is_ours or step.earlier:
            self._steps.update(dict.fromkeys(step.keys, step))

    def transition(self, key: Key, start: str, finish: str, *_: Any, **__: Any) -> None:
        if key not in self._steps:
            return
        if finish == "forgotten":
            self._steps.pop(key).keys.discard(key)
            self._copied.pop(key, None)
        elif finish in ("memory", "released"):
            self._has_news = True
            self._looking = self._looking or asyncio.create_task(self._look())

    async def _look(self) -> None:
        try:
            while self._has_news:
                await asyncio.sleep(_DELAY)
                self._has_news = False
                # The latest first, as forgetting its history may do for the others.
                for step in dict.fromkeys(reversed(self._steps.values())):
                    await self._consider(step)
        finally:
            self._looking = None

    def _states(self, step: _Step) -> list[TaskState]:
        return [self._scheduler.tasks[key] for key in step.keys]

    async def _consider(self, step: _Step) -> None:
        states = self._states(step) if step.tasks else []
        if not (states and all(map(_is_array_in_memory, states))):
            return
        size, inherited = sum(state.nbytes for state in states), self._inherited_bytes(step)
        if step.embedded + sum(step.shared.values()) + inherited <= _RATIO * size:
            return
        if size + sum(self._copied.values()) <= MOST_BYTES:
            await self._copy(step)
        elif inherited > _RATIO * size:
            self._forget_history(step, dict.fromkeys(step.keys, (_lost,)), copied=False)

    def _inherited_bytes(self, step: _Step) -> int:
        """Of the earlier steps that no client has kept."""
        seen, waiting, total, shared = {step}, [*step.earlier], 0, dict[object, int]()
        while waiting:
            if (other := waiting.pop()) not in seen:
                seen.add(other)
                if other.keys and not any(state.who_wants for state in self._states(other)):
                    total += other.tasks * _TASK_BYTES + other.embedded
                    shared |= other.shared
                    waiting += other.earlier
        only_theirs = shared.keys() - step.shared.keys()
        return total + sum(max(_SHARED_BYTES, shared[each]) for each in only_theirs)

    async def _copy(self, step: _Step) -> None:
        scheduler, keys = self._scheduler, [*step.keys]
        scheduler.client_desires_keys(keys, self.name)
        try:
            reply: Any = await scheduler.gather(keys)
            copies = reply.get("data", {})
            if not all(isinstance(copy, Serialized) for copy in copies.values()):
                step.tasks = 0  # the workers are in this process, and cannot be lost alone
            elif copies and step.keys and all(map(_is_array_in_memory, self._states(step))):
                self._forget_history(step, _restoring(copies), copied=True)
        finally:
            if self.name in scheduler.clients:
                scheduler.client_releases_keys(keys, self.name)

    def _forget_history(self, step: _Step, calls: dict[Key, Any], copied: bool) -> None:
        """`calls` has the function and the arguments that are to give each result from now on."""
        unused, leases = dict[Key, Any](), self._scheduler.plugins[Leases.name]
        assert isinstance(leases, Leases)
        for state in self._states(step):
            function, *arguments = calls[state.key]
            owner = place.owner if (place := place_of(state.run_spec)) else 0
            state.run_spec = PlacedTask(state.key, Placed(function, owner, None, ()), *arguments)
            leases.release(state.key)
            self._copied[state.key] = state.nbytes * copied
            unused |= {each.key: "forgotten" for each in _detach(state)}
        step.earlier, step.shared, step.tasks, step.embedded = set(), {}, 0, 0
        self._scheduler.transitions(unused, f"{self.name}-{time.time()}")


def _is_array_in_memory(state: TaskState) -> bool:
    return state.state == "memory" and str(state.type).startswith(("numpy.", "cupy."))


def _restoring(copies: dict[Key, Serialized]) -> dict[Key, Any]:
    return {
        key: (_restored, copy.header, [np.frombuffer(frame, np.uint8) for frame in copy.frames])
        for key, copy in copies.items()
    }


def _restored(header: dict[str, Any], frames: list[HostArray]) -> Any:
    return merge_and_deserialize(header, [frame.data for frame in frames])


def _lost() -> None:
    raise RuntimeError(
        "a kept array was lost with its worker, and cannot be rebuilt: it comes from a long loop, "
        "and the scheduler had no room for a copy; run the loop again, and gm.save it now and then"
    )


def _detach(state: TaskState) -> list[TaskState]:
    """Returns the inputs that nothing else needs."""
    inputs = list(state.dependencies)
    state.dependencies.clear()
    state.group.dependencies.clear()
    for each in inputs:
        each.dependents.discard(state)
    return [each for each in inputs if not (each.dependents or each.who_wants)]
