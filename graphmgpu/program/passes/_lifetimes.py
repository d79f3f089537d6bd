"""For how long a worker keeps each tile that it gets from another."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, slots=True)
class Replica:
    """A copy of a tile on a worker that does not own it."""

    size: int
    rank: int
    key: Any  # under which tasks read it
    held: bool = False  # it is the result of a task, and not only the input of some
    #: The replica on the same host from which this one is copied, and which it keeps alive.
    source: "Replica | None" = None
    #: By rank, how many of that worker's tasks must end before this can go.
    readers: dict[int, int] = field(default_factory=dict)
    alive: bool = True


class Lifetimes:
    """Follows one worker through its tasks. A tile crosses at its first use and stays until its
    room is needed, when the one that has been idle the longest goes. That span is the lifetime
    of its replica.
    """

    def __init__(self, capacity: int, slack: int) -> None:
        """Whenever replicas have to go, `slack` bytes more are freed than are needed."""
        self._room, self._slack = capacity, slack
        self._replicas: OrderedDict[Replica, None] = OrderedDict()

    def open(self, replica: Replica, reader: int, task: int) -> list[Replica]:
        """Start a lifetime before a task's `use`. Returns the replicas that must go first."""
        ended = []
        self._room -= replica.size
        wanted = self._slack if self._room < 0 else 0
        while self._room < wanted and self._replicas:
            idle = next(iter(self._replicas))
            if idle.readers.get(reader) == task:
                break  # one task's inputs are held together, whatever their size
            del self._replicas[idle]
            self._room += idle.size
            idle.alive = False
            ended.append(idle)
        self._replicas[replica] = None
        return ended

    def use(self, replica: Replica, reader: int, task: int) -> None:
        replica.readers[reader] = task
        self._replicas.move_to_end(replica)
