"""Errors for what cannot go on without a worker: dask would wait for ever, or not say why."""

import pickle
import time
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from dask.typing import Key
from distributed import Client, Scheduler, SchedulerPlugin, futures_of
from distributed.core import Status
from distributed.scheduler import TaskState
from tornado.ioloop import PeriodicCallback

from graphmgpu.runtime.dask._graphs import array_name
from graphmgpu.runtime.dask._placement import place_of
from graphmgpu.runtime.dask._reruns import PIVOTS_READ
from graphmgpu.runtime.dask._settings import FOREIGN_PATIENCE

#: The topic on which a worker gives up on tiles that it cannot get.
UNDELIVERED = "graphmgpu-undelivered"

#: In a forked child, the clients that its parent had open. They count as closed here.
inherited: WeakSet[Client] = WeakSet()

_REMEMBERED = 1000
_SILENT = 10  # seconds without a heartbeat, after which a worker may be on its way out


class Losses(SchedulerPlugin):
    name = "graphmgpu-losses"
    idempotent = True

    def __init__(self, patience: float | None) -> None:
        """None is for the user's own cluster. That may be meant to have no workers for a while, so
        nothing is timed until one has died.
        """
        self._patience = patience

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._names = {address: worker.name for address, worker in scheduler.workers.items()}
        self._last_lost: str | None = None
        self._gone_with: OrderedDict[str, str] = OrderedDict()  # workers, by the names of arrays
        self._stuck_since: dict[str | None, float] = {}
        self._timer = PeriodicCallback(self._look, 500)
        self._timer.start()

    async def close(self) -> None:
        self._timer.stop()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._names[worker] = scheduler.workers[worker].name

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._names.pop(worker, None)

    def transition(self, key: Key, start: str, finish: str, *_: Any, **__: Any) -> None:
        """Tell a task that runs again to check that its operands are as they were."""
        if finish in ("memory", "processing") and (state := self._scheduler.tasks.get(key)):
            place = place_of(state.run_spec)
            if place and (finish == "memory" or place.again is not None):
                place.again = f" after the loss of {self._last_lost}" if self._last_lost else ""

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == UNDELIVERED:
            self._undelivered(**msg)
        elif topic == PIVOTS_READ and (reader := self._scheduler.tasks.get(msg["reader"])):
            for place in filter(None, (place_of(each.run_spec) for each in reader.dependencies)):
                place.pivots = msg["digest"]
        elif topic == "all" and isinstance(msg, dict) and msg.get("action") == "remove-worker":
            self._last_lost = self._called(msg["worker"])
            self._remember(msg["lost-scattered-tasks"], self._last_lost)
            if self._patience is None and not msg["expected"]:
                self._patience = FOREIGN_PATIENCE

    def _called(self, address: str) -> str:
        return f"worker {self._names.get(address, '')} ({address})"

    def _remember(self, keys: Iterable[Key], worker: str) -> None:
        """dask is about to forget these, with all that depends on them."""
        lost, seen = [self._scheduler.tasks[key] for key in keys], set()
        while lost:
            if (state := lost.pop()) not in seen:
                seen.add(state)
                self._gone_with[array_name(state.key)] = worker
                lost.extend(state.dependents)
        while len(self._gone_with) > _REMEMBERED:
            self._gone_with.popitem(last=False)

    def gone_with(self, names: Collection[str]) -> str | None:
        return next((self._gone_with[name] for name in names if name in self._gone_with), None)

    def _undelivered(
        self, keys: Iterable[Key], sender: str, receiver: str, cause: str, memory: bool, **_: Any
    ) -> None:
        workers = self._scheduler.workers
        if sender not in workers or time.time() - workers[sender].last_seen > _SILENT:
            return  # once dask has removed it, its tiles are made anew
        tiles = filter(None, map(self._scheduler.tasks.get, keys))
        readers = {
            reader
            for tile in tiles
            for reader in tile.dependents
            if reader.processing_on and reader.processing_on.address == receiver
        }
        kind = MemoryError if memory else RuntimeError
        problem = f"{self._called(receiver)} cannot get a tile from {self._called(sender)}"
        self._fail(readers, kind(f"{problem}: {cause}"))

    def _look(self) -> None:
        if self._patience is None or self._scheduler.status != Status.running:
            return
        now, stuck = time.monotonic(), self._stuck()
        self._stuck_since = {cause: self._stuck_since.get(cause, now) for cause in stuck}
        for cause, since in list(self._stuck_since.items()):
            if now - since > self._patience:
                del self._stuck_since[cause]
                self._fail(stuck[cause], self._timed_out(cause))

    def _stuck(self) -> dict[str | None, list[TaskState]]:
        """Tasks by the paused worker that they wait for, or under None if it is a missing one."""
        scheduler, stuck = self._scheduler, defaultdict[str | None, list[TaskState]](list)
        workers = scheduler.workers
        paused = [at for at, w in workers.items() if w.status == Status.paused and not w.executing]
        for address in paused:
            stuck[address] += workers[address].processing
        if len(paused) == len(workers):
            stuck[min(paused, default=None)] += [*scheduler.unrunnable, *scheduler.queued]
        else:
            for state in scheduler.unrunnable:
                if place_of(state.run_spec) and (owners := state.worker_restrictions):
                    if (owner := min(owners)) in paused:
                        stuck[owner].append(state)
                    elif owner not in workers and owner not in scheduler.aliases:
                        stuck[None].append(state)
        return {cause: states for cause, states in stuck.items() if states}

    def _timed_out(self, paused: str | None) -> Exception:
        waited = f"{self._patience:g} s (worker_timeout)"
        if paused:
            worker = self._scheduler.workers[paused]
            return MemoryError(
                f"{self._called(paused)} has been paused for {waited}: it needs "
                f"{worker.memory.process} bytes, near its limit of {worker.memory_limit} bytes; "
                "raise memory.host"
            )
        return RuntimeError(f"no worker has come for these tasks in {waited}{self.last_loss()}")

    def last_loss(self) -> str:
        return f"; the last one lost was {self._last_lost}" if self._last_lost else ""

    def _fail(self, states: Iterable[TaskState], error: Exception) -> None:
        scheduler, stimulus = self._scheduler, f"graphmgpu-failed-{time.time()}"
        failure = {"exception": pickle.dumps(error), "exception_text": repr(error)}
        for state in list(states):
            if state.state in ("processing", "no-worker", "queued"):
                key, worker = state.key, state.processing_on
                following = scheduler.transition(key, "erred", stimulus, cause=key, **failure)
                if worker:
                    drop = {"op": "free-keys", "keys": [key], "stimulus_id": stimulus}
                    scheduler.worker_send(worker.address, drop)
                scheduler.transitions(following, stimulus)


def last_loss(dask_scheduler: Scheduler) -> str:
    """The end of a message, if a worker has been lost."""
    losses = dask_scheduler.plugins.get(Losses.name)
    return losses.last_loss() if isinstance(losses, Losses) else ""


def _gone_with(names: Collection[str], dask_scheduler: Scheduler) -> str | None:
    losses = dask_scheduler.plugins.get(Losses.name)
    return losses.gone_with(names) if isinstance(losses, Losses) else None


def any_closed(clients: Iterable[Client]) -> bool:
    return any(client.status in ("closing", "closed") for client in clients)


def require_open(clients: Collection[Client]) -> None:
    """Refuse to read results that are kept by these clients, if one of them has closed."""
    if any(client in inherited for client in clients):
        raise RuntimeError(
            "this array was persisted on a cluster of the process that forked this one, and only "
            "that process can read its tiles; call gm.to_numpy there, and use the result here"
        )
    if any_closed(clients):
        raise RuntimeError(
            "this array was persisted on a cluster that has closed, and its tiles went with it; "
            "compute it again from its operands"
        )


@contextmanager
def naming_losses(x: Any) -> Iterator[None]:
    """While `x` is computed. Of scattered data that was lost, dask says only "cancelled"."""
    try:
        yield
    except CancelledError as error:
        worker = None
        with suppress(Exception):
            futures = futures_of(x)
            names = {array_name(future.key) for future in futures}
            worker = futures[0].client.run_on_scheduler(_gone_with, names)
        if worker is None:
            raise
        raise RuntimeError(
            f"an operand was scattered to {worker}, which was lost, and cannot be rebuilt; "
            "scatter it again, or pass the NumPy array itself, which survives a worker"
        ) from error
