"""Orders the tasks of a solve or a factorization by its critical path, and shares out their work.

Later tiles take more updates than earlier ones, so equal shares of the tiles are unequal shares of
the work. The remedy is list scheduling, with flops for time. It only sets priorities and owners;
dask runs the tasks.
"""

import heapq
from collections.abc import Sequence
from enum import Enum, auto
from itertools import accumulate

from graphmgpu.program._machine import Machine
from graphmgpu.program._steps import flops_of
from graphmgpu.program.passes._dependencies import Dependencies
from graphmgpu.program.passes._grouping import TileTask

#: How long a result takes to reach its readers, as a part of the mean task's time.
_DELAY = 0.75
#: A task is due at this point between its earliest and its latest start. Taking the latest would
#: leave too much for the end, when few tiles remain to share it.
_DUE = 0.25


class Order(Enum):
    TILE_BY_TILE = auto()  # as the algorithm gave them, or in a sweep along its critical path
    ROW_BY_ROW = auto()  # each panel serves a whole row of tiles before the next is needed
    ALL_TOGETHER = auto()  # each panel serves all tiles before the next is needed
    BALANCED = auto()  # by due times, and idle workers take over the updates of busy ones
    ONE_AT_A_TIME = auto()  # by due times, and a worker takes its tiles of a column in turn
    IN_STEP = auto()  # by earliest starts, so that all tiles take a panel at about the same time


class _TaskGraph:
    """Tasks are numbered so that each comes after those that it needs."""

    def __init__(self, tiles: Sequence[Sequence[TileTask]], deps: Dependencies) -> None:
        self.tasks = [task for tile in tiles for task in tile]
        firsts = list(accumulate(map(len, tiles), initial=0))
        self.needs = [
            {firsts[other + 1] - 1 for other in deps.tiles_read(task.reads())}
            | {first + part for part in task.sums}
            for first, tile in zip(firsts, tiles, strict=False)
            for task in tile
        ]
        self.readers: list[list[int]] = [[] for _ in self.tasks]
        for at, needs in enumerate(self.needs):
            for other in needs:
                self.readers[other].append(at)
        # Even a task with no arithmetic takes some time.
        self.flops = [
            1 + sum(flops_of(s, task.target.shape) for s in task.steps) for task in self.tasks
        ]
        self.delay = _DELAY * sum(self.flops) / len(self.flops)

    def due_times(self, due: float) -> list[float]:
        """From the longest chains of tasks that lead to each task, and on from it."""
        spans = [flops + self.delay for flops in self.flops]
        before, after = [0.0] * len(spans), [0.0] * len(spans)
        for at, needs in enumerate(self.needs):
            before[at] = max((before[other] + spans[other] for other in needs), default=0)
        for at in reversed(range(len(spans))):
            after[at] = spans[at] + max((after[other] for other in self.readers[at]), default=0)
        return [(1 - due) * head - due * tail for head, tail in zip(before, after, strict=True)]


class _ListSchedule:
    """An idle worker takes the most urgent of its own tasks that is ready. If there is none, it
    helps a worker of its host that has more left to do. A tile's final task never moves, so the
    result lies where every other operation expects it.
    """

    def __init__(self, graph: _TaskGraph, places: Sequence[int], machine: Machine) -> None:
        """`places` has each task's place in the order of urgency."""
        self._graph, self._speeds = graph, machine.speeds or (1,) * machine.workers
        self.owners = [task.owner for task in graph.tasks]
        self._left = [0.0] * machine.workers  # the time for a worker's tasks that have not begun
        for at, owner in enumerate(self.owners):
            self._left[owner] += self._time(at, owner)
        self._idle = set(range(machine.workers))
        self._missing = list(map(len, graph.needs))
        #: At which time a task becomes ready, or the worker that runs it becomes idle.
        self._events = [(0.0, at, False) for at, count in enumerate(self._missing) if not count]
        self._ends = [0.0] * len(places)
        self._now = 0.0
        # By rank, heaps of its final tasks and of its others that are ready.
        self._ready: list[tuple[list[tuple[int, int]], ...]] = [([], []) for _ in self._left]
        self._neighbours = list(map(machine.neighbours, range(machine.workers)))
        hosts = list(map(machine.host_of, range(machine.workers)))

        while self._events:
            self._now = self._events[0][0]
            while self._events and self._events[0][0] == self._now:
                _, at, ended = heapq.heappop(self._events)
                if ended:
                    self._idle.add(self.owners[at])
                else:
                    queue = self._ready[self.owners[at]][not graph.tasks[at].final]
                    heapq.heappush(queue, (places[at], at))
            for rank in [rank for rank in self._idle if any(self._ready[rank])]:
                self._start_first(rank, self._ready[rank])
            offering = {hosts[rank] for rank, (_, others) in enumerate(self._ready) if others}
            helpers = [(self._left[rank], rank) for rank in self._idle if hosts[rank] in offering]
            for _, rank in sorted(helpers):
                self._start_first(rank, self._offers(rank))

    def _time(self, at: int, rank: int) -> float:
        return self._graph.flops[at] / self._speeds[rank]

    def _offers(self, helper: int) -> list[list[tuple[int, int]]]:
        return [
            queue
            for rank in self._neighbours[helper]
            if (queue := self._ready[rank][1])
            and self._left[helper] + self._time(queue[0][1], helper) <= self._left[rank]
        ]

    def _start_first(self, rank: int, queues: Sequence[list[tuple[int, int]]]) -> None:
        if not any(queues):
            return
        _, at = heapq.heappop(min(filter(None, queues), key=lambda queue: queue[0]))
        self._left[self.owners[at]] -= self._time(at, self.owners[at])
        self.owners[at], self._ends[at] = rank, self._now + self._time(at, rank)
        self._idle.remove(rank)
        heapq.heappush(self._events, (self._ends[at], at, True))
        for reader in self._graph.readers[at]:
            self._missing[reader] -= 1
            if not self._missing[reader]:
                last = max(self._ends[other] for other in self._graph.needs[reader])
                heapq.heappush(self._events, (last + self._graph.delay, reader, False))


def balanced(
    tiles: Sequence[Sequence[TileTask]], deps: Dependencies, machine: Machine, order: Order
) -> list[TileTask]:
    """From the tasks of each tile, all of them with the most urgent first."""
    graph = _TaskGraph(tiles, deps)
    due = graph.due_times(0 if order is Order.IN_STEP else _DUE)
    numbers = sorted(range(len(due)), key=due.__getitem__)
    if order is not Order.BALANCED:
        return [graph.tasks[at] for at in numbers]
    places = sorted(range(len(due)), key=numbers.__getitem__)
    owners = _ListSchedule(graph, places, machine).owners
    return [graph.tasks[at]._replace(owner=owners[at]) for at in numbers]
