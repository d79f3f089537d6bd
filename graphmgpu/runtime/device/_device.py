"""A process's device: it lends lanes to queues, holds them to a budget and retires them."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from math import prod
from threading import Condition, Lock, local
from weakref import WeakKeyDictionary

from dask.typing import Key

from graphmgpu.backends import _watchers
from graphmgpu.backends._base import Backend, Event, Role, Tile
from graphmgpu.program._dtypes import DType
from graphmgpu.program._machine import over_budget
from graphmgpu.runtime.device._cache import Cache
from graphmgpu.runtime.device._copy_engine import CopyEngine
from graphmgpu.runtime.device._gpu_lock import GpuLock
from graphmgpu.runtime.device._queue import Lane, Queue, Timing
from graphmgpu.runtime.device._recording import (
    Clock,
    note,
    recorders,
    running_key,
    running_worker,
    task_name,
)

logger = logging.getLogger(__name__)

_ROLES: tuple[Role, ...] = "copy", "compute", "urgent", "copy", "copy"  # of a lane's streams
_TIMINGS_KEPT = 1000
_PATIENCE = 30  # seconds for which an allocation waits for memory that others hold


class _Running(local):
    """The queue that this thread is queueing on each device."""

    def __init__(self) -> None:
        self.queues: WeakKeyDictionary[Device, Queue | None] = WeakKeyDictionary()
        #: Inside `retiring_in_this_thread`, the devices on which it has left queues.
        self.left_on: set[Device] | None = None


_running = _Running()


def is_queueing() -> bool:
    return any(_running.queues.values())


@contextmanager
def retiring_in_this_thread() -> Iterator[None]:
    """For a thread that runs many short tasks. Their queues stay until a lane or their memory is
    needed, or the block ends. Waking another thread for each would take longer than the tasks do.
    """
    if _running.left_on is not None:
        yield
        return
    left_on = _running.left_on = set[Device]()
    try:
        yield
    finally:
        _running.left_on = None
        for each in left_on:
            each.retire_in_background()


class Device:
    """A task does not wait for its kernels. It puts them in a queue and returns, so that the
    scheduler and the next task work while the device does. A thread retires the queue when its last
    event is done. There are few lanes, which keeps the host from running far ahead.

    One queue is filled at a time. Its kernels then run without a break, while the queue before it
    downloads and the queue after it uploads.
    """

    def __init__(
        self,
        backend: Backend,
        budget: int | None = None,
        spill_one: Callable[[], bool] = bool,
        select: Callable[[], None] | None = None,
    ) -> None:
        """`spill_one` moves a stored tile to the host, and is false if there is none. `select`
        makes this the device of a new thread.
        """
        self.backend = backend
        self.budget = budget
        self.timings: deque[Timing] = deque(maxlen=_TIMINGS_KEPT)
        self.working_bytes = 0  # in the buffers of running queues
        self.peak_working_bytes = 0
        self.cache = Cache()
        self._spill_one = spill_one
        self._queueing = Lock()
        self._pacing: Sequence[Event] = ()  # for the next queue's uploads
        self._lent = 0
        self._changed = Condition()
        self._free_lanes: list[Lane] | None = None
        self._draining = 0  # queues that have returned and are not yet retired
        self._unfinished: dict[int, Event] = {}  # their buffers, by allocation
        self._left: deque[Callable[[], None]] = deque()  # retire those that no thread waits for
        self._retirement = ThreadPoolExecutor(backend.lanes, "graphmgpu-retire", select)
        self.clock = Clock(backend.stream("copy"))
        self.copy_engine = CopyEngine(
            backend, partial(self._allocate, own_lanes=0), self._unfinished, self.clock
        )
        if budget is not None:
            backend.limit(budget)

    @contextmanager
    def queue(self, gpu_lock: GpuLock | None = None) -> Iterator[Queue]:
        outer = _running.queues.get(self)
        if outer and outer.shared:
            outer.next_task()
            yield outer
            return
        ordered = self.backend.join_caller()
        queue = self._nested_queue(outer) if outer else self._new_queue(gpu_lock)
        _running.queues[self] = queue
        try:
            with self.backend.named(task_name(running_key.get())):
                yield queue
                queue.finish_downloads()
        except BaseException:
            ordered = False  # so that no download lands after the task has failed
            raise
        finally:
            _running.queues[self] = outer
            self._hand_over(queue, wait=queue.nested or not (ordered and self.backend.asynchronous))

    def _nested_queue(self, outer: Queue) -> Queue:
        """For an operation that the function of `map_batches` calls. It borrows the lane of the
        queue around it, as it would wait for ever for another.
        """
        parts = self._allocate_for_queue, self._unfinished, lambda _: None
        queue = Queue(self.backend, self.cache, outer.lane, *parts, (), None)
        queue.nested = True
        return queue

    def _new_queue(self, gpu_lock: GpuLock | None) -> Queue:
        if self.backend.asynchronous:
            self._queueing.acquire()
        try:
            lane = self._take_lane()
        except BaseException:
            self._make_way(())
            raise
        parts = self._allocate_for_queue, self._unfinished, self._make_way
        return Queue(self.backend, self.cache, lane, *parts, self._pacing, gpu_lock)

    def _make_way(self, pacing: Sequence[Event]) -> None:
        if self.backend.asynchronous:
            self._pacing = pacing
            self._queueing.release()

    @property
    def bytes_in_use(self) -> int:
        """A CPU's tiles are dask's to count, and not part of the budget."""
        used = self.backend.used_bytes()
        return self.working_bytes + self.cache.nbytes if used is None else used

    def drain(self) -> None:
        """Wait until every queue that has returned is retired."""
        self._wait_until(lambda: not self._draining)

    def _wait_until(self, condition: Callable[[], object]) -> None:
        """Meanwhile it retires the queues that were left, the oldest first."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._left or condition())
                if condition():
                    return
                retire = self._left.popleft()
            retire()

    def retire_in_background(self) -> None:
        with self._changed:
            while self._left:
                self._retirement.submit(self._left.popleft())

    @contextmanager
    def lending(self) -> Iterator[None]:
        """While another process reads tiles, so that their memory is worth waiting for."""
        with self._changed:
            self._lent += 1
        try:
            yield
        finally:
            with self._changed:
                self._lent -= 1
                self._changed.notify_all()

    def _take_lane(self) -> Lane:
        with self._changed:
            if self._free_lanes is None:
                # All at once, so that no later run pays for a cuBLAS handle.
                new = self.backend.stream
                self._free_lanes = [
                    Lane(number, *map(new, _ROLES))
                    for number in reversed(range(self.backend.lanes))
                ]
        while True:
            self._wait_until(lambda: self._free_lanes)
            with self._changed:
                if self._free_lanes:
                    return self._free_lanes.pop()

    def _busy_lanes(self) -> int:
        return 0 if self._free_lanes is None else self.backend.lanes - len(self._free_lanes)

    def _allocate(self, shape: tuple[int, ...], dtype: DType, own_lanes: int) -> Tile:
        return self._with_room(partial(self.backend.empty, shape, dtype), own_lanes)

    def _with_room(self, attempt: Callable[[], Tile], own_lanes: int) -> Tile:
        """If the pool is full, wait for what others hold, spill, and clear the cache."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            # Looked at first, so that memory which comes back during the attempt gets another.
            draining, held = self._draining, self._lent or self._busy_lanes() > own_lanes
            try:
                return attempt()
            except MemoryError:
                if not self.backend.asynchronous:
                    raise
                if draining:
                    self.drain()  # those queues may hold the last references to their inputs
                elif not (self.cache.drop_derived() or self._spill_one()):
                    if held and time.monotonic() < deadline:
                        with self._changed:
                            self._changed.wait(0.1)
                    elif not self.cache.drop_one():
                        raise

    def make_room(self, size: int) -> None:
        """Free so many bytes for a queue that is about to allocate from the pool by itself."""
        self._with_room(partial(self.backend.require_room, size), own_lanes=1)

    def _allocate_for_queue(
        self, shape: tuple[int, ...], dtype: DType, queueing: bool, counted: bool
    ) -> Tile:
        size = prod(shape) * dtype.itemsize * counted
        if self.budget is not None and self.working_bytes + size > self.budget:
            raise over_budget(self.working_bytes + size, self.budget)
        while self._is_overfull(size) and (self.cache.drop_derived() or self.cache.drop_one()):
            pass
        # Only the queue that is queueing waits for other lanes, so no two wait for each other.
        buffer = self._allocate(shape, dtype, 1 if queueing else self.backend.lanes)
        with self._changed:
            self.working_bytes += size
            self.peak_working_bytes = max(self.peak_working_bytes, self.working_bytes)
        if recorders:
            _watchers.in_use(self.bytes_in_use)
        return buffer

    def _is_overfull(self, size: int) -> bool:
        """Whether an allocation would pass the budget of a CPU, which has no pool to refuse it."""
        if self.budget is None or self.backend.asynchronous:
            return False
        return self.working_bytes + self.cache.nbytes + size > self.budget

    def _hand_over(self, queue: Queue, wait: bool) -> None:
        try:
            done = queue.end()
        except BaseException:
            self._free(queue, sum(buffer.nbytes for buffer in queue.buffers))
            raise
        allocations = [at for at in map(self.backend.allocation, queue.buffers) if at]
        with self._changed:
            self._draining += 1
            self._unfinished.update(dict.fromkeys(allocations, done))
        worker = running_worker()
        task = running_key.get(), worker.address if worker else None
        retire = partial(self._retire, queue, *task, done, allocations)
        if wait:
            retire()
        elif _running.left_on is None or queue.joined:  # other workers wait for that lock
            self._retirement.submit(retire)
        else:
            _running.left_on.add(self)
            with self._changed:
                self._left.append(retire)
                self._changed.notify_all()

    def _retire(
        self, queue: Queue, key: Key | None, worker: str | None, done: Event, allocations: list[int]
    ) -> None:
        size = sum(buffer.nbytes for buffer in queue.buffers)
        try:
            done.wait()
            for allocation in allocations:
                self._unfinished.pop(allocation, None)
            self.timings.append(timing := queue.release(key))
            if recorders:
                moved = {"uploaded": timing.bytes_uploaded, "downloaded": timing.bytes_downloaded}
                spans = queue.spans(self.clock, task_name(key))
                note(spans, worker, queue.emulation, flops=timing.flops, **moved)
        except Exception:
            # CUDA errors stick to the context, so whatever reads the result raises this one too.
            logger.exception("The device failed while it ran %s", key)
        finally:
            self._free(queue, size, retired=True)

    def _free(self, queue: Queue, size: int, retired: bool = False) -> None:
        if queue.joined:
            queue.joined.leave()
        with self._changed:
            assert self._free_lanes is not None
            if not queue.nested:
                self._free_lanes.append(queue.lane)
            self.working_bytes -= size
            self._draining -= retired
            self._changed.notify_all()
