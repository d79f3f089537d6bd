"""The tasks that build one tile of a result, in terms shared by every operation."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from graphmgpu.plan._machine import Machine
from graphmgpu.plan._ownership import Ownership
from graphmgpu.plan._tiling import Edges, Layout, counts, widest


class Panel(NamedTuple):
    """Steps of the inner dimension that one worker takes in one task."""

    owner: int
    steps: Sequence[int]


class Run(NamedTuple):
    """One task: it adds up `sums` and the products of `steps` in a buffer of its own."""

    tile: tuple[int, ...]
    part: int  # its number among the runs of its tile
    owner: int
    steps: Sequence[int]
    sums: tuple[int, ...]  # the parts whose partial sums it takes over
    seeded: bool  # it starts from the addend or right-hand side; true for one run of a tile
    final: bool  # its result is the tile


@dataclass(frozen=True)
class Plan:
    edges: tuple[Edges, ...]  # of the result: stack axes, rows, columns
    inner: Edges
    depth: int  # thickness of staged panels
    runs: tuple[Run, ...]  # each after those it depends on, the most urgent first
    working_bytes: int  # the most that a worker's running tasks allocate


def chain(tile: tuple[int, ...], owner: int, panels: Sequence[Panel], merge: bool) -> list[Run]:
    """Runs in which each worker carries one partial sum through its panels, and `owner` adds
    them up. With `merge`, that last run also takes the last panel.
    """
    runs: list[Run] = []
    latest: dict[int, int] = {}
    for worker, steps in panels[:-1] if merge else panels:
        sums = (latest[worker],) if worker in latest else ()
        latest[worker] = len(runs)
        runs.append(Run(tile, len(runs), worker, steps, sums, worker == owner and not sums, False))
    steps = panels[-1].steps if merge else ()
    last = Run(tile, len(runs), owner, steps, tuple(latest.values()), owner not in latest, True)
    return [*runs, last]


def split(owner: int, steps: Sequence[int], length: int) -> list[Panel]:
    return [Panel(owner, steps[at : at + length]) for at in range(0, len(steps), length)]


def share(steps: Iterable[int], owner_of: Callable[[int], int], length: int) -> list[Panel]:
    """Panels that give each step to the worker that `owner_of` names."""
    shares = defaultdict(list)
    for step in steps:
        shares[owner_of(step)].append(step)
    return [panel for owner, own in shares.items() for panel in split(owner, tuple(own), length)]


def owners(
    rows: Edges, columns: Edges, transposed: bool, workers: int
) -> Callable[[int, int], int]:
    """Who owns each tile of a matrix, which may be stored as its transpose."""
    if not transposed:
        return Ownership.of(counts(rows, columns), workers).owner
    stored = Ownership.of(counts(columns, rows), workers)
    return lambda i, j: stored.owner(j, i)


def panel_length(
    left: Layout, right: Layout, edges: Sequence[Edges], inner: Edges, machine: Machine
) -> int:
    """How many steps' input tiles one task may hold."""
    *stack, rows, columns = map(widest, edges)
    step = prod(stack) * widest(inner) * (rows * left.held_itemsize + columns * right.held_itemsize)
    on_device = all(x.on_device for x in (left, right) if x.held_itemsize)
    return max(1, machine.panel_bytes(on_device) // max(1, step))


def working_bytes(
    edges: Sequence[Edges], depth: int, itemsize: int, tasks: int, machine: Machine
) -> int:
    """Per running task, an accumulator and two staging buffers for each operand."""
    *stack, rows, columns = map(widest, edges)
    entries = prod(stack) * (rows * columns + 2 * depth * (rows + columns))
    return min(machine.lanes, tasks) * entries * itemsize
