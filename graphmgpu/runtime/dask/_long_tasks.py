"""Lets a task that runs for long say how far it is, and stop once nobody wants its result."""

import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress

from distributed import Client

from graphmgpu.runtime.dask._progress import stage
from graphmgpu.runtime.device._recording import running_key, running_worker

_PATIENCE = 1.0  # seconds for which the bar waits for the workers
_parts_done: dict[str, float] = {}


@contextmanager
def following(client: Client | None) -> Iterator[str]:
    """Gives a name for the task. Meanwhile the progress bar shows what that task reports."""
    name = uuid.uuid4().hex

    def part_done() -> float | None:
        if client is None:
            return _part_done(name)
        with suppress(OSError, RuntimeError, CancelledError):
            parts = client.sync(client.run, _part_done, name, callback_timeout=_PATIENCE)
            return max(filter(None, parts.values()), default=None)
        return None

    with stage("") as own:
        own.part_done = part_done
        yield name


def _part_done(name: str) -> float | None:
    return _parts_done.get(name)


@contextmanager
def reporting(name: str) -> Iterator[Callable[[float], None]]:
    """The task's side. dask cannot stop a thread, so each report asks whether it would like to."""
    worker = running_worker()
    keys = (running_key.get(), worker.get_current_task()) if worker else ()

    def report(part: float) -> None:
        _parts_done[name] = min(1.0, part)
        states = (worker.state.tasks.get(key) for key in keys if worker and key)
        if any(each and each.state == "cancelled" for each in states):
            raise RuntimeError("the iteration has been stopped, as nobody waits for it any more")

    try:
        yield report
    finally:
        _parts_done.pop(name, None)
