"""A process's device: it lends lanes to jobs, holds them to a budget and retires them."""

import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import prod
from threading import Condition, Lock

from dask.typing import Key
from distributed.utils import thread_state

from graphmgpu.backends._base import Backend, DType, Event, HostArray, Tile
from graphmgpu.plan._machine import over_budget
from graphmgpu.runtime._job import Job, Lane, Timing

logger = logging.getLogger(__name__)

_TIMINGS_KEPT = 10_000


class Device:
    """A task does not wait for its kernels. It queues them and returns, so that the scheduler and
    the next task work while the device does. A thread retires the job when its last event is
    done. There are few lanes, which keeps the host from running far ahead.
    """

    def __init__(self, backend: Backend, budget: int | None = None) -> None:
        self.backend = backend
        self.budget = budget
        self.timings: deque[Timing] = deque(maxlen=_TIMINGS_KEPT)
        self.working_bytes = 0  # in the buffers of running jobs
        self.peak_working_bytes = 0
        self._changed = Condition()
        self._free_lanes: list[Lane] | None = None
        self._draining = 0  # jobs that have returned and are not yet retired
        self._unfinished: dict[int, Event] = {}  # their buffers, by allocation
        self._retirement = ThreadPoolExecutor(backend.lanes, "graphmgpu-retire")
        self._inbound, self._outbound = backend.stream("copy"), backend.stream("copy")
        self._outbound_turn = Lock()
        if budget is not None:
            backend.limit(budget)

    @contextmanager
    def job(self) -> Iterator[Job]:
        ordered = self.backend.join_caller()
        job = Job(self.backend, self._take_lane(), self._allocate_for_job, self._unfinished)
        try:
            yield job
        finally:
            self._hand_over(job, wait=not (ordered and self.backend.asynchronous))

    def drain(self) -> None:
        """Wait until every job that has returned is retired."""
        with self._changed:
            self._changed.wait_for(lambda: not self._draining)

    def fetch(self, tile: Tile, target: HostArray) -> None:
        """Copy a tile to the host, waiting only for the job that makes it."""
        allocation = self.backend.allocation(tile)
        if allocation is None:
            target[...] = tile.get()
            return
        self.backend.join_caller()
        if event := self._unfinished.get(allocation):
            event.wait()
        with self._outbound_turn:
            self._outbound.download(tile, target)

    def receive(self, array: HostArray) -> Tile:
        """A finished copy of a host array, in the pool."""
        tile = self._allocate(array.shape, array.dtype)
        self._inbound.copy(tile, array)
        self._inbound.record().wait()
        return tile

    def _take_lane(self) -> Lane:
        with self._changed:
            if self._free_lanes is None:
                # All at once, so that no later run pays for a cuBLAS handle.
                new = self.backend.stream
                self._free_lanes = [
                    Lane(new("copy"), new("compute"), new("urgent"), new("copy"))
                    for _ in range(self.backend.lanes)
                ]
            self._changed.wait_for(lambda: self._free_lanes)
            return self._free_lanes.pop()

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Tile:
        try:
            return self.backend.empty(shape, dtype)
        except MemoryError:
            self.drain()  # those jobs may hold the last references to their inputs
            return self.backend.empty(shape, dtype)

    def _allocate_for_job(self, shape: tuple[int, ...], dtype: DType) -> Tile:
        size = prod(shape) * dtype.itemsize
        if self.budget is not None and self.working_bytes + size > self.budget:
            raise over_budget(self.working_bytes + size, self.budget)
        buffer = self._allocate(shape, dtype)
        with self._changed:
            self.working_bytes += size
            self.peak_working_bytes = max(self.peak_working_bytes, self.working_bytes)
        return buffer

    def _hand_over(self, job: Job, wait: bool) -> None:
        try:
            done = job.end()
        except BaseException:
            self._free(job.lane, sum(buffer.nbytes for buffer in job.buffers))
            raise
        allocations = [at for at in map(self.backend.allocation, job.buffers) if at]
        with self._changed:
            self._draining += 1
            self._unfinished.update(dict.fromkeys(allocations, done))
        arguments = job, getattr(thread_state, "key", None), done, allocations
        if wait:
            self._retire(*arguments)
        else:
            self._retirement.submit(self._retire, *arguments)

    def _retire(self, job: Job, key: Key | None, done: Event, allocations: list[int]) -> None:
        size = sum(buffer.nbytes for buffer in job.buffers)
        try:
            done.wait()
            for allocation in allocations:
                self._unfinished.pop(allocation, None)
            self.timings.append(job.release(key))
        except Exception:
            # CUDA errors stick to the context, so whatever reads the result raises this one too.
            logger.exception("The device failed while it ran %s", key)
        finally:
            self._free(job.lane, size, retired=True)

    def _free(self, lane: Lane, size: int, retired: bool = False) -> None:
        with self._changed:
            assert self._free_lanes is not None
            self._free_lanes.append(lane)
            self.working_bytes -= size
            self._draining -= retired
            self._changed.notify_all()
