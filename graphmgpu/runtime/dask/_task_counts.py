"""The part of a graph's tasks that has ended, on a cluster or in this process."""

from collections.abc import Collection, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from dask.callbacks import add_callbacks
from distributed import Client, Scheduler

from graphmgpu.runtime.dask._placement import place_of
from graphmgpu.runtime.dask._replicas import hold, make_room

_UNFINISHED = "waiting", "queued", "no-worker", "processing"
_ERRANDS = hold, make_room  # they take no time, and would outnumber the work
_PATIENCE = 1.0  # seconds; a scheduler does not answer while it takes in a graph


class TaskCount:
    """Another thread may call it while a graph runs. It gives None if it finds no graph."""

    def __init__(self, client: Client | None) -> None:
        self._client, self._groups = client, set[str]()
        self._local_state: dict[str, Any] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Inside the block, it sees a graph that runs with no cluster."""

        def keep(_graph: object, state: dict[str, Any]) -> None:
            self._local_state = state if is_listening else None

        is_listening = True  # dask may keep a callback too long if another thread computes too
        try:
            with add_callbacks((None, keep, None, None, None)):
                yield
        finally:
            is_listening, self._local_state = False, None

    def __call__(self) -> float | None:
        left, total = 0, 0
        if state := self._local_state:
            left = sum(len(state[kind]) for kind in ("ready", "waiting", "running"))
            total = left + len(state["finished"])
        elif client := self._client:
            # A lost scheduler is for the computation itself to report.
            with suppress(OSError, RuntimeError, CancelledError):
                question = client.run_on_scheduler, _counts, client.id, self._groups
                self._groups, left, total = client.sync(*question, callback_timeout=_PATIENCE)
        return 1 - left / total if left else None


def _counts(client: str, groups: set[str], dask_scheduler: Scheduler) -> tuple[set[str], int, int]:
    """The groups of tasks that a client waits for, their unfinished tasks, and all their tasks.
    Finding the groups visits every task, so the client passes them back with its next question.
    """
    if not _tasks_in(groups, dask_scheduler)[0]:
        groups = _awaited_groups(client, dask_scheduler)
    return groups, *_tasks_in(groups, dask_scheduler)


def _tasks_in(groups: Collection[str], scheduler: Scheduler) -> tuple[int, int]:
    found = [group.states for name in groups if (group := scheduler.task_groups.get(name))]
    left = sum(count for states in found for kind, count in states.items() if kind in _UNFINISHED)
    return left, sum(sum(states.values()) for states in found)


def _awaited_groups(client: str, scheduler: Scheduler) -> set[str]:
    """The search ends at kept results, whose history belongs to earlier jobs."""
    groups, waiting = set[str](), [*scheduler.clients[client].wants_what]
    seen = set(waiting)
    while waiting:
        if (task := waiting.pop()).who_wants and task.state not in _UNFINISHED:
            continue
        if not ((place := place_of(task.run_spec)) and place.function in _ERRANDS):
            groups.add(task.group.name)
        waiting += (new := task.dependencies - seen)
        seen |= new
    return groups
