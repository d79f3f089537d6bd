"""Collects the dask tasks of one program, and names them."""

import uuid
from collections.abc import Callable
from typing import Any

from dask.typing import Key
from distributed import Future

from graphmgpu.backends._base import Tile
from graphmgpu.program._steps import URGENT
from graphmgpu.runtime.dask._graphs import DataNode, Task, TaskRef
from graphmgpu.runtime.dask._placement import Placed, PlacedTask
from graphmgpu.runtime.tasks._copies import constant

#: An operand is put into each task that reads it, if all those copies stay below this.
_INLINE_BYTES = 2**17


class Tasks:
    def __init__(
        self,
        label: str,
        name: str,
        count: int,
        sources: tuple[object, ...],
        local: bool,
        checks: list[Key],
    ) -> None:
        """There will be about `count` tasks, which wait for the `checks`. `name` is that of the
        first result, and the others' names begin with `label`. `sources` and `local` are as in
        `Placed`.
        """
        self.name, self._count, self._sources, self._local = name, count, sources, local
        # Only results keep their names in each lowering, since fusion changes the other tasks.
        self._label, self._token = label, uuid.uuid4().hex
        self._checks: dict[str, Any] = {
            f"check_{at}": TaskRef(key) for at, key in enumerate(checks)
        }
        self.by_key: dict[Key, Any] = {}
        self._names: dict[str, str] = {}
        self._references: dict[Key, TaskRef] = {}

    def name_for(self, purpose: str) -> str:
        # Keys that share one string have it hashed and pickled once.
        if purpose not in self._names:
            self._names[purpose] = f"{self._label}-{purpose}-{self._token}"
        return self._names[purpose]

    def key(self, purpose: str, *index: int) -> Key:
        return (self.name_for(purpose), *index)

    def reference(self, key: Key) -> TaskRef:
        """The argument for a result. All its readers share one, so that it is pickled once."""
        if (reference := self._references.get(key)) is None:
            reference = self._references[key] = TaskRef(key)
        return reference

    def placed(
        self,
        key: Key,
        owner: int,
        priority: float | None,
        function: Callable[..., Any],
        *inputs: Any,
        **waits: Any,
    ) -> TaskRef:
        """A task for the worker of rank `owner`. Its function is not given what it `waits` for."""
        urgent = priority == URGENT
        priority = None if urgent else priority
        place = Placed(function, owner, priority, self._sources, urgent, self._local, self.name)
        self.by_key[key] = PlacedTask(key, place, *inputs, **waits, **self._checks)
        return self.reference(key)

    def unplaced(self, key: Key, function: Callable[..., Any], *arguments: Any) -> None:
        """A task that dask runs where its input is."""
        self.by_key[key] = Task(key, function, *arguments)

    def constant(self, key: Key, owner: int, value: object) -> None:
        """Other programs may have the same task, so it holds on to nothing of this one."""
        self.by_key[key] = PlacedTask(key, Placed(constant, owner, None, ()), value)

    def whole(self, array: Tile) -> object:
        """The argument for an array that is not cut, because the tasks run in this process."""
        if not array.size or not array.ndim:
            return array
        key = self.key("operand", id(array))
        self.by_key[key] = DataNode(key, array)
        return TaskRef(key)

    def can_inline(self, array: Tile) -> bool:
        return bool(array.nbytes * self._count <= _INLINE_BYTES)

    def kept(self, result: object) -> object:
        """The argument for a result that was persisted earlier."""
        if not isinstance(result, Future):
            return result
        self.by_key[result.key] = result
        return TaskRef(result.key)
