"""Plays a graph through on a clock, with a queue for each GPU, bus, link and the scheduler."""

import heapq
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from itertools import count
from random import Random

from graphmgpu.program._hardware import Hardware
from graphmgpu.program._machine import running_bytes, stored_bytes
from graphmgpu.program._work import Work

#: Where bytes come from or go to, beside the workers' ranks.
HOST = -1

LAUNCH = 60e-6  # seconds of the host for a kernel or a copy with its events
_MOMENT = 1e-9  # seconds that only break ties
_MESSAGE = 50_000_000  # bytes, up to which dask asks a worker for several results at once


class _Worker:
    def __init__(self, lanes: int, budget: int) -> None:
        self.threads = lanes
        self.lanes = [0.0] * lanes  # a heap of the times at which they are free
        self.ready: list[tuple[float, int, Hashable]] = []
        self.room = stored_bytes(budget)
        self.reserve = running_bytes(budget)
        self.running = deque[int](maxlen=lanes)  # the bytes that the task in each lane allocates
        self.on_device: OrderedDict[Hashable, int] = OrderedDict()  # the longest unused first
        self.spilled: dict[Hashable, int] = {}
        self.replicas: set[Hashable] = set()  # of other workers' results
        self.awaited: dict[Hashable, list[Hashable]] = {}  # those to come, with the tasks that wait
        #: By sender, a heap of those that it has yet to ask for. It asks once at a time.
        self.wanted: dict[int, list[tuple[float, int, Hashable]]] = defaultdict(list)
        self.asking: dict[int, list[Hashable]] = {}
        self.uses: Counter[Hashable] = Counter()  # that are still to come


class Simulation:
    def __init__(
        self, graph: Mapping[Hashable, Work], outputs: Collection[Hashable], hardware: Hardware
    ) -> None:
        machine = hardware.machine
        self._graph, self._outputs, self._hardware = graph, outputs, hardware
        self._workers = [
            _Worker(machine.lanes, machine.seen_by(rank).budget) for rank in range(machine.workers)
        ]
        self._events: list[tuple[float, int, Callable[..., None], tuple[Hashable, ...]]] = []
        self._numbers, self._random = count(), Random(0)
        self._free_at: dict[tuple[str, int], float] = defaultdict(float)
        self._done: dict[Hashable, float] = {}  # a task can return before its kernels end
        self._dependents: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._missing: dict[Hashable, int] = {}
        self._needed: Counter[Hashable] = Counter()

        #: Seconds for which each resource is in use, by its kind and number.
        self.busy: dict[tuple[str, int], float] = defaultdict(float)
        self.moved: Counter[tuple[int, int]] = Counter()  # bytes, by sender and receiver
        self.spilled = 0  # the most bytes that any worker has in host memory for want of room
        self.tasks = sum(not (work.ready or work.free) for work in graph.values())
        inputs = sum(len(work.inputs) for work in graph.values())
        self._now = hardware.scheduling.before_start(self.tasks, inputs)
        self.busy["scheduler", 0] = self._now
        self._set_up()
        while self._events:
            self._now, _, handle, arguments = heapq.heappop(self._events)
            handle(*arguments)
        self.seconds = max([self._now, *self._done.values()])

    def _set_up(self) -> None:
        for key, work in self._graph.items():
            waits = [other for other in work.inputs if not self._graph[other].ready]
            self._needed.update(work.inputs)
            self._workers[work.rank].uses.update(() if work.passes_on else work.inputs)
            for other in waits:
                self._dependents[other].append(key)
            self._missing[key] = len(waits)
            if work.ready:
                self._done[key] = 0
                self._store(key, work.rank, charged=False)
        waiting = (key for key, work in self._graph.items() if not work.ready)
        first = [key for key in waiting if not self._missing[key]]
        self._assign(self._now, sorted(first, key=lambda key: self._graph[key].priority))

    def _assign(self, time: float, keys: Iterable[Hashable]) -> None:
        """Tasks reach their workers. Those hear of them in no particular order, so the most urgent
        is not always the first to ask for a tile that several need.
        """
        delays = defaultdict[int, float](lambda: self._random.random() * _MOMENT)
        for key in keys:
            self._at(time + delays[self._graph[key].rank], self._fetch, key)

    def _at(self, time: float, handle: Callable[..., None], *arguments: Hashable) -> None:
        heapq.heappush(self._events, (time, next(self._numbers), handle, arguments))

    def _use(self, kind: str, number: int, earliest: float, seconds: float) -> float:
        """Queue for a resource. Returns the time at which it is done."""
        self._free_at[kind, number] = max(self._free_at[kind, number], earliest) + seconds
        self.busy[kind, number] += seconds
        return self._free_at[kind, number]

    def _fetch(self, key: Hashable) -> None:
        """A task reaches its worker, which lists the inputs that it lacks."""
        work = self._graph[key]
        worker = self._workers[work.rank]
        worker.uses.update(work.inputs if work.passes_on else ())
        for other in () if work.free else work.inputs:
            source = self._graph[other]
            if source.rank == work.rank or other in worker.replicas:
                continue
            if other not in worker.awaited:
                wish = work.priority, next(self._numbers), other
                heapq.heappush(worker.wanted[source.rank], wish)
                self._at(self._now, self._ask, source.rank, work.rank)
            worker.awaited.setdefault(other, []).append(key)
            self._missing[key] += 1
        if not self._missing[key]:
            self._arrive(key)

    def _ask(self, sender: int, receiver: int) -> None:
        worker = self._workers[receiver]
        if sender in worker.asking or not (wanted := worker.wanted[sender]):
            return
        keys = worker.asking[sender] = [heapq.heappop(wanted)[2]]
        size = self._graph[keys[0]].size
        while wanted and (size := size + self._graph[wanted[0][2]].size) <= _MESSAGE:
            keys.append(heapq.heappop(wanted)[2])
        made = max((self._done[key] for key in keys if self._graph[key].size), default=0)
        self._at(max(self._now, made), self._send, sender, receiver)

    def _send(self, sender: int, receiver: int) -> None:
        hardware, keys = self._hardware, self._workers[receiver].asking[sender]
        kind, rate = hardware.link(sender, receiver)
        if any(key in self._workers[sender].spilled for key in keys):
            rate = min(rate, hardware.workers[receiver].rates.bus / 2)
        size = sum(self._graph[key].size for key in keys)
        self.moved[sender, receiver] += size
        ends = (f"{kind} out", sender), (f"{kind} in", receiver)
        # A message without tiles slips in between the packets of others.
        sent = max(self._use(*end, self._now, size / rate) for end in ends) if size else self._now
        self._at(sent + hardware.exchange, self._receive, sender, receiver)

    def _receive(self, sender: int, receiver: int) -> None:
        worker = self._workers[receiver]
        for other in worker.asking.pop(sender):
            worker.replicas.add(other)
            self._store(other, receiver)
            for key in worker.awaited.pop(other):
                self._missing[key] -= 1
                if not self._missing[key]:
                    self._arrive(key)
        self._ask(sender, receiver)

    def _arrive(self, key: Hashable) -> None:
        work = self._graph[key]
        worker = self._workers[work.rank]
        heapq.heappush(worker.ready, (work.priority, next(self._numbers), key))
        # Later, so that all that become ready at this moment compete.
        self._at(self._now, self._dispatch, key)

    def _dispatch(self, like: Hashable) -> None:
        worker = self._workers[self._graph[like].rank]
        while worker.threads and worker.ready:
            worker.threads -= 1
            key = heapq.heappop(worker.ready)[2]
            work = self._graph[key]
            inputs_done = max(map(self._done.__getitem__, work.inputs), default=0)
            if work.uses_device:
                returns, done = self._run(work, inputs_done)
            else:
                returns, done = max(self._now, inputs_done * work.peeks), inputs_done
            self._done[key] = done
            self._at(returns, self._finish, key)

    def _run(self, work: Work, inputs_done: float) -> tuple[float, float]:
        """When a task returns, and when its device is done with it."""
        worker, (_, _, gpu, rates) = self._workers[work.rank], self._hardware.workers[work.rank]
        # Running tasks that need more than their reserve push tiles out.
        worker.running.append(work.buffers + work.size * work.on_device)
        self._spill(work.rank, max(0, sum(worker.running) - worker.reserve), charged=True)
        begin = max(self._now, heapq.heappop(worker.lanes))
        upload = work.upload + self._unspill(work)
        self.moved[HOST, work.rank] += upload
        self.moved[work.rank, HOST] += work.download
        queued = begin + work.launches * LAUNCH
        up, down = upload / (rates.bus * work.bus_share), work.download / rates.bus
        if not self._hardware.machine.cuda:
            returns = done = queued + work.kernel_seconds + up + down
            self.busy["compute", gpu] += work.kernel_seconds / self._hardware.machine.lanes
        else:
            head = up if not work.kernel_seconds else min(up, work.head / rates.bus)
            start = max(self._use("upload", gpu, begin, head) if up else begin, inputs_done)
            if work.kernel_seconds:
                start = max(start, self._free_at["compute", gpu])
            # The buffers are few, so the rest of the upload cannot run ahead of the kernels.
            fed = self._use("upload", gpu, start, up - head) if up > head else start
            done = max(fed, queued)
            if work.kernel_seconds:
                done = max(done, self._use("compute", gpu, start, work.kernel_seconds))
                self._free_at["compute", gpu] = done
            returns = max(queued, fed if up else 0)
            if down:
                first = done - work.early * (done - start)
                returns = done = max(
                    self._use("download", gpu, first, down), done + work.tail * down
                )
        heapq.heappush(worker.lanes, done)
        return returns, done

    def _unspill(self, work: Work) -> int:
        """The bytes that a task uploads of its spilled inputs."""
        worker, size = self._workers[work.rank], 0
        if spilled := [key for key in work.inputs if key in worker.spilled]:
            held = sum(self._graph[key].size for key in work.inputs if self._graph[key].on_device)
            for key in spilled:
                read = worker.spilled[key] * work.device_bytes // max(1, held)
                if worker.spilled[key] <= worker.room or not self._hardware.machine.streams_spilled:
                    read = worker.spilled.pop(key)
                    self._put(key, read, work.rank, charged=True)
                size += read
        for key in work.inputs:
            if key in worker.on_device:
                worker.on_device.move_to_end(key)
        return size

    def _finish(self, key: Hashable) -> None:
        work, scheduling = self._graph[key], self._hardware.scheduling
        worker = self._workers[work.rank]
        worker.threads += 1
        for other in work.inputs:
            source = self._graph[other]
            worker.uses[other] -= 1
            self._needed[other] -= 1
            if source.rank != work.rank and not worker.uses[other]:
                self._drop(other, work.rank)
            if not (self._needed[other] or source.ready or other in self._outputs):
                self._drop(other, source.rank)
        for other in work.drops:
            self._drop(other, work.rank)
        self._store(key, work.rank)
        heard = (
            self._now if work.free else self._use("scheduler", 0, self._now, scheduling.per_task)
        )
        self._done[key] = max(self._done[key], self._now if work.passes_on else 0)
        for other in self._dependents[key]:
            self._missing[other] -= 1
        free = (other for other in self._dependents[key] if not self._missing[other])
        self._assign(heard + scheduling.hop, free)
        self._at(self._now, self._dispatch, key)
        self._at(heard, _nothing)

    def _store(self, key: Hashable, rank: int, charged: bool = True) -> None:
        work = self._graph[key]
        if not (work.on_device and self._hardware.machine.cuda):
            return
        if work.spilled and rank == work.rank:
            self._workers[rank].spilled[key] = work.size
        else:
            self._put(key, work.size, rank, charged)

    def _put(self, key: Hashable, size: int, rank: int, charged: bool) -> None:
        self._workers[rank].on_device[key] = size
        self._workers[rank].room -= size
        self._spill(rank, 0, charged)

    def _spill(self, rank: int, wanted: int, charged: bool) -> None:
        """Spill the tiles that were unused the longest, until so many bytes are free."""
        worker, (_, _, gpu, rates) = self._workers[rank], self._hardware.workers[rank]
        while worker.room < wanted and worker.on_device and self._hardware.clustered:
            old, old_size = worker.on_device.popitem(last=False)
            worker.spilled[old] = old_size
            worker.room += old_size
            self.spilled = max(self.spilled, sum(worker.spilled.values()))
            if charged:
                self.moved[rank, HOST] += old_size
                made = max(self._now, self._done[old])
                gone = self._use("download", gpu, made, old_size / rates.bus)
                # It happens on the worker's event loop, so no task starts meanwhile.
                worker.lanes[:] = [max(free, gone) for free in worker.lanes]

    def _drop(self, key: Hashable, rank: int) -> None:
        worker = self._workers[rank]
        worker.room += worker.on_device.pop(key, 0)
        worker.spilled.pop(key, None)
        worker.replicas.discard(key)


def _nothing() -> None:
    """Keeps the clock running until the scheduler has heard of a task."""
