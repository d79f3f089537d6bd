"""dask pauses after it has sent a message, so that the next ones go in a batch. A chain of short
tasks, or a loop of small calls, then advances no faster than those pauses allow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Client, Scheduler, SchedulerPlugin
from distributed.batched import BatchedSend

from graphmgpu.program._machine import FEW_WORKERS

#: dask's own pauses, in seconds.
_TO_WORKER, _FROM_CLIENT = 0.005, 0.01


class ShortPauses(SchedulerPlugin):
    """Few workers are sent too little to need batches."""

    name = "graphmgpu-pauses"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.add_worker(scheduler)

    def add_worker(self, scheduler: Scheduler, *_: Any, **__: Any) -> None:
        for stream in scheduler.stream_comms.values():
            stream.interval = _TO_WORKER if len(scheduler.workers) > FEW_WORKERS else 0


@contextmanager
def unbatched(client: Client | None) -> Iterator[None]:
    """Meanwhile the client sends each message at once. Otherwise a call's graph would wait behind
    the message that released the previous result.
    """
    _pause_for(0, client)
    try:
        yield
    finally:
        _pause_for(_FROM_CLIENT, client)


def _pause_for(seconds: float, client: Client | None) -> None:
    def change(stream: BatchedSend) -> None:
        stream.interval, stream.next_deadline = seconds, None
        stream.waker.set()

    if client and client.loop and client.status == "running":
        client.loop.add_callback(change, client.scheduler_comm)
