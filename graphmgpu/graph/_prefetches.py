"""Brings a tile to a worker once for all its uses there, and not before there is room.

A prefetch is a task named `fetch`, whose result dask frees after its last use. If it needs the
memory of an earlier one, it depends on a `room` task that follows that one's last use.

Where there are relays, one among GPUs copies from that of the previous host if there is one. Tasks
read a tile directly from the owner or the relay on their own host, and wait for `room` themselves.
A scheduler plugin drops such a copy after its last reader on that worker, or at the `room` task
that names it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from dask.typing import Key

from graphmgpu.graph._tasks import Tasks
from graphmgpu.program._machine import Machine
from graphmgpu.program._steps import URGENT
from graphmgpu.program.passes._lifetimes import Lifetimes, Replica
from graphmgpu.runtime.dask._graphs import TaskRef
from graphmgpu.runtime.dask._replicas import hold, make_room


class HeldTile(NamedTuple):
    """A task's result, and the rank that is expected to have it."""

    key: Key
    size: int
    owner: int


class _Receiver:
    def __init__(self, lifetimes: Lifetimes) -> None:
        self.lifetimes = lifetimes
        self.replicas: dict[Key, Replica] = {}  # the latest of each tile
        self.tasks: list[tuple[TaskRef, Sequence[TaskRef]]] = []  # each with the sums that it takes
        self.markers: list[TaskRef] = []
        self.passed = [0]  # at the start and at each marker, how many of the tasks have ended
        self.gate: list[TaskRef] = []  # the latest marker that made room


class Prefetches:
    """Left to itself, dask fetches the inputs of every ready task at once, each from its owner.

    Here a replica of a tile is the result of a `hold` task on its reader. On a large machine those
    would be most of the graph, so there a tile has at most one on each other host, which is its
    relay. Tasks read a tile directly from its relay, or from its owner if it has none.

    If a replica needs the room of an earlier one, it waits for a marker that follows the last task
    which reads that one.
    """

    def __init__(
        self, tasks: Tasks, machine: Machine, capacities: Sequence[int], most_bytes: int
    ) -> None:
        """`most_bytes` is the size of all tiles that might cross."""
        #: Whether any replica has to be dropped before the program ends.
        self.tight = most_bytes > min(capacities)
        #: Prefetches get the priority of the task for which they are added.
        self.priority: float | None = None
        #: Whether a tile from another host gets a prefetch even if it needs no relay.
        self.ahead = False
        self._tasks, self._machine = tasks, machine
        # Making room for several replicas at once takes fewer markers.
        self._receivers = [
            _Receiver(Lifetimes(room, slack=room // 4 * machine.is_large)) for room in capacities
        ]
        self._relays: dict[tuple[Key, int], Replica] = {}  # by tile and host
        self._neighbours = list(map(machine.neighbours, range(machine.workers)))
        self._relayed = [0] * machine.workers  # bytes, by rank
        self._reads_directly = False  # the task that is being planned
        self._made = 0

    def bring(self, tile: HeldTile, rank: int, relayed: bool) -> Key:
        """The key under which the next task of this rank finds the tile."""
        if tile.owner == rank:
            return tile.key
        receiver = self._receivers[rank]
        replica, task = receiver.replicas.get(tile.key), len(receiver.tasks) + 1
        if not (replica and replica.alive and (replica.source or replica).alive):
            replica = receiver.replicas[tile.key] = self._open(tile, rank, task, relayed)
        receiver.lifetimes.use(replica, rank, task)
        if source := replica.source:
            self._receivers[source.rank].lifetimes.use(source, rank, task)
        self._reads_directly |= not replica.held
        key: Key = replica.key
        return key

    def _open(self, tile: HeldTile, rank: int, task: int, relayed: bool) -> Replica:
        machine, replica = self._machine, Replica(tile.size, rank, tile.key)
        crosses = (host := machine.host_of(rank)) != machine.host_of(tile.owner)
        if not machine.is_large or (self.ahead and crosses and not relayed):
            replica.held = True
        elif relayed and crosses:
            relay = self._relays.get((tile.key, host))
            if not (relay and relay.alive):
                key = self._upstream(tile, rank, task)
                relay = Replica(tile.size, self._next_relay(rank, tile.size), key, held=True)
                self._relays[tile.key, host] = self._begin(relay, rank, task)
            if relay.rank == rank:
                return relay
            replica.source, replica.key = relay, relay.key
        return self._begin(replica, rank, task)

    def _upstream(self, tile: HeldTile, reader: int, task: int) -> Key:
        """What a new relay copies. Among GPUs that is the previous host's relay, if there is one,
        so that a tile goes round the hosts in a ring and its owner's link carries it only once.
        """
        hosts = self._machine.hosts
        before = self._relays.get((tile.key, (hosts[reader] - 1) % (max(hosts) + 1)))
        if not (self._machine.has_many_gpus and before and before.alive):
            return tile.key
        self._receivers[before.rank].lifetimes.use(before, reader, task)
        key: Key = before.key
        return key

    def _next_relay(self, reader: int, size: int) -> int:
        """The reader itself, unless it has relayed more than twice as much as a neighbour."""
        loads = self._relayed
        least = min(self._neighbours[reader], key=loads.__getitem__)
        rank = reader if loads[reader] <= 2 * loads[least] else least
        loads[rank] += size
        return rank

    def _begin(self, replica: Replica, reader: int, task: int) -> Replica:
        rank, receiver = replica.rank, self._receivers[replica.rank]
        if ended := receiver.lifetimes.open(replica, reader, task):
            self._make_room(rank, ended)
        if replica.held:
            # Tiles cross in the order of their tasks, so an urgent one would delay earlier needs.
            inputs = self._tasks.reference(replica.key), *receiver.gate
            replica.key = self._add("fetch", rank, self.priority, hold, *inputs).key
        return replica

    def _make_room(self, rank: int, ended: Sequence[Replica]) -> None:
        receiver, needed = self._receivers[rank], {rank: 0}
        for replica in ended:
            for reader, count in replica.readers.items():
                needed[reader] = max(count, needed.get(reader, 0))
        count = needed.pop(rank)
        others = [self._marker_after(*each) for each in needed.items()]
        dropped = tuple(replica.key for replica in ended if not replica.held)
        if dropped or others or count > receiver.passed[-1]:
            self._mark(rank, count, dropped, others)
        receiver.gate = receiver.markers[-1:]

    def _marker_after(self, rank: int, count: int) -> TaskRef:
        """The first marker that follows so many tasks of a rank."""
        receiver = self._receivers[rank]
        if count > receiver.passed[-1]:
            self._mark(rank, count, (), ())
        return receiver.markers[bisect_left(receiver.passed, count) - 1]

    def _mark(
        self, rank: int, count: int, dropped: tuple[Key, ...], others: Sequence[TaskRef]
    ) -> None:
        receiver = self._receivers[rank]
        tasks = receiver.tasks[receiver.passed[-1] : count]
        # dask keeps a marker's inputs until it runs, so it names only the last of a chain of sums.
        taken = {each.key for _, sums in tasks for each in sums}
        after = *receiver.markers[-1:], *(x for x, _ in tasks if x.key not in taken), *others
        receiver.markers.append(self._add("room", rank, URGENT, make_room, dropped, *after))
        receiver.passed.append(max(count, receiver.passed[-1]))

    def gate(self, rank: int) -> list[TaskRef]:
        """What the next task of this rank has to wait for, beside the tiles brought for it."""
        return self._receivers[rank].gate if self._reads_directly else []

    def served(self, rank: int, task: TaskRef, sums: Sequence[TaskRef]) -> None:
        """Say which task the tiles brought to a rank since the last call were for."""
        self._receivers[rank].tasks.append((task, sums))
        self._reads_directly = False

    def _add(self, purpose: str, rank: int, *task: Any) -> TaskRef:
        self._made += 1
        return self._tasks.placed(self._tasks.key(purpose, self._made), rank, *task)
