"""Where a dask worker is made to use our routes and to leave spilled tiles where they are.

dask still decides what is fetched, from whom and when. This replaces four methods of one worker,
which are not public API.
"""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from time import monotonic
from typing import Any
from weakref import ref

from dask.typing import Key
from distributed import Worker
from distributed.comm import Comm
from distributed.core import Status
from distributed.metrics import time
from distributed.worker_state_machine import (
    ExecuteFailureEvent,
    GatherDepFailureEvent,
    GatherDepNetworkFailureEvent,
    GatherDepSuccessEvent,
    StateMachineEvent,
)

from graphmgpu.runtime.dask._health import Health
from graphmgpu.runtime.dask._history import forget_finished, forget_former_inputs, trim_metrics
from graphmgpu.runtime.dask._links import Links
from graphmgpu.runtime.dask._losses import UNDELIVERED
from graphmgpu.runtime.dask._other_tasks import is_ours
from graphmgpu.runtime.dask._serialization import host_copies
from graphmgpu.runtime.dask._settings import WorkerSettings
from graphmgpu.runtime.dask._transport import Transport, until_made
from graphmgpu.runtime.device._recording import note, note_other_task, recorders
from graphmgpu.runtime.device._spans import Span
from graphmgpu.runtime.transfer._attempts import Attempts
from graphmgpu.runtime.transfer._handles import HANDLE_FROM_BYTES, is_plain_array
from graphmgpu.runtime.transfer._routes import DASK

logger = logging.getLogger(__name__)

_RUNNING = Status.running, Status.paused


def _unreachable(peer: str, total_nbytes: int) -> StateMachineEvent:
    return GatherDepNetworkFailureEvent(
        worker=peer, total_nbytes=total_nbytes, stimulus_id=f"unreachable-{time()}"
    )


def _is_ours(worker: Worker, key: Any) -> bool:
    return is_ours(getattr(worker.state.tasks.get(key), "run_spec", None))


def _is_news(reference: ref[Worker], record: logging.LogRecord) -> bool:
    """The error of one of our tasks is raised in the caller, who may well expect it. And a worker
    that is closing cuts off its own heartbeat and transfers.
    """
    worker, message = reference(), str(record.msg)
    if worker and message.startswith("Compute Failed") and isinstance(record.args, tuple):
        return not _is_ours(worker, record.args[0])
    cut_off = "during heartbeat" in message or "ended with CancelledError" in message
    return not (cut_off and worker and worker.status in (Status.closing, Status.closed))


class Hooks:
    def __init__(self, worker: Worker, cuda: bool, settings: WorkerSettings) -> None:
        self._worker = worker
        self._transport = Transport(worker, cuda)
        self.links = Links(worker, self._transport, settings.peer_access)
        self._attempts = Attempts(settings.patience)
        self._health = Health(worker)
        self.bytes_by_route: Counter[str] = Counter()
        vars(worker).update(gather_dep=self._gather_dep, execute=self._execute)
        worker.handlers["get_data"] = self._get_data
        self._dasks_compute_task = worker.stream_handlers["compute-task"]
        worker.stream_handlers["compute-task"] = self._compute_task
        for name in "distributed.worker", "distributed.worker.state_machine":
            logging.getLogger(name).addFilter(partial(_is_news, ref(worker)))

    def remove(self) -> None:
        worker = self._worker
        del worker.gather_dep, worker.execute
        worker.handlers["get_data"] = worker.get_data
        worker.stream_handlers["compute-task"] = self._dasks_compute_task
        self._health.close()
        self.links.close()
        self._transport.close()

    async def _gather_dep(
        self, peer: str, to_gather: Collection[Key], total_nbytes: int, *, stimulus_id: str
    ) -> StateMachineEvent:
        """dask tries for ever after a network error, and hangs after any other. So each counts as
        the first kind here, until the scheduler is asked to fail the tasks that need the tiles.
        """
        worker, event = self._worker, await self._fetch(peer, to_gather, total_nbytes, stimulus_id)
        if isinstance(event, GatherDepSuccessEvent):
            self._attempts.succeeded(peer)
        failed = isinstance(event, GatherDepNetworkFailureEvent | GatherDepFailureEvent)
        if not failed or worker.status not in _RUNNING:
            return event
        error = event.exception_text if isinstance(event, GatherDepFailureEvent) else None
        if error:
            await self._health.check()
        if self._attempts.exhausted(peer, unreachable=error is None):
            cause = error or "it cannot be reached; workers need open ports between each other"
            memory = cause.partition("(")[0].endswith("MemoryError")
            about = {"keys": list(to_gather), "sender": peer, "receiver": worker.address}
            worker.log_event(UNDELIVERED, about | {"cause": cause, "memory": memory})
        return _unreachable(peer, total_nbytes)

    async def _fetch(
        self, peer: str, to_gather: Collection[Key], total_nbytes: int, stimulus_id: str
    ) -> StateMachineEvent:
        worker = self._worker
        if worker.status in _RUNNING:
            try:
                if total_nbytes < HANDLE_FROM_BYTES:
                    worker.rpc.reuse(peer, await self._transport.connect(peer))  # it fails sooner
                elif (await self.links.route_from(peer)).route != DASK:
                    return await self._borrow(peer, to_gather, total_nbytes)
            except OSError:
                return _unreachable(peer, total_nbytes)
            except Exception as error:
                # dask's own attempt either works or reports the failure in the way dask expects.
                logger.info("Fetching from %s through dask, after %r", peer, error)
        start = monotonic()
        event = await type(worker).gather_dep(
            worker, peer, to_gather, total_nbytes, stimulus_id=stimulus_id
        )
        if isinstance(event, GatherDepSuccessEvent):
            stop = monotonic()
            span = Span(start, stop, "messages", "peer", "tile", stop - start)
            self._count(DASK, total_nbytes, event.data, span)
        return event

    async def _borrow(
        self, peer: str, keys: Collection[Key], total_nbytes: int
    ) -> StateMachineEvent:
        worker, start = self._worker, time()
        route, data = await self.links.borrow(peer, keys)
        worker._update_metrics_received_data(
            start=start, stop=time(), data=data, cause=worker._get_cause(keys), worker=peer
        )
        self._count(route, total_nbytes, data)
        return GatherDepSuccessEvent(
            worker=peer, total_nbytes=total_nbytes, data=data, stimulus_id=f"borrowed-{time()}"
        )

    def _count(self, route: str, total_nbytes: int, data: Mapping[Key, Any], *spans: Span) -> None:
        self.bytes_by_route[route] += total_nbytes
        tiles = filter(is_plain_array, data.values())
        if recorders and (size := sum(tile.nbytes for tile in tiles)):
            note(spans, self._worker.address, from_peers=size)

    async def _get_data(
        self,
        comm: Comm,
        keys: Collection[Key],
        who: str | None = None,
        serializers: list[str] | None = None,
    ) -> Any:
        """A transport that reads device memory must not find a tile half made."""
        on_device = getattr(self._worker.data, "device", {})
        if any(key in on_device for key in keys):
            await self._health.check()  # a client would get the error, and not ask again
        for key in keys:
            await until_made(on_device.get(key))
        return await self._worker.get_data(comm, keys, who, serializers)

    def _compute_task(self, **message: Any) -> None:
        forget_former_inputs(self._worker, message["key"], message["who_has"])
        self._dasks_compute_task(**message)

    async def _execute(self, key: Key, *, stimulus_id: str) -> StateMachineEvent:
        worker, start = self._worker, monotonic()
        with host_copies(ours := _is_ours(worker, key)):
            event = await type(worker).execute(worker, key, stimulus_id=stimulus_id)
        if not ours:
            note_other_task(start, worker.address)
        trim_metrics(worker)
        forget_finished(worker)
        if isinstance(event, ExecuteFailureEvent):
            await self._health.check()
        return event
