"""Runs the passes: from a tile program to its tasks."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from graphmgpu.program._dtypes import working_itemsize
from graphmgpu.program._matrix import Label, TiledMatrix
from graphmgpu.program._program import MatrixSteps, Program
from graphmgpu.program._steps import URGENT, Builtin, Call, RequireNonzero, Value
from graphmgpu.program.passes._balance import Order
from graphmgpu.program.passes._dependencies import Dependencies
from graphmgpu.program.passes._grouping import Grouping, TileTask
from graphmgpu.program.passes._memory import MemoryBudget
from graphmgpu.program.passes._owners import Line, Owners, read_by_neighbours
from graphmgpu.program.passes._priorities import choose_strategy, ordered


class Schedule(NamedTuple):
    calls: list[Call]
    tasks: list[TileTask]  # the most urgent first, and each after those that it needs
    working_bytes: int  # the most that a worker's running tasks allocate
    #: By rank, the most that it holds of other workers' tiles. Empty if dask decides that.
    replica_bytes: list[int]
    prefetched: set[Label]  # the matrices whose tiles are brought ahead of the tasks that read them
    #: The lines whose tiles come to a host through a relay, each with that host. None means all.
    relayed: set[tuple[Line, int]] | None
    read_matrices: list[TiledMatrix]


def schedule(program: Program) -> Schedule:
    """Raises MemoryError if the tasks do not fit a worker's budget.

    The matrices that steps make follow each other, and share the room for other workers' tiles.
    """
    program.verifier.finish(program.results)
    calls = [each for each in program.work if isinstance(each, Call)]
    matrices = [program.matrix_steps[label] for label in program.verifier.turns]
    parts = [_of_matrix(program, made, number, calls) for number, made in enumerate(matrices)]
    if len(parts) < 2:
        return parts[0] if parts else Schedule(calls, [], 0, [], set(), None, [])
    limits = (x.replica_bytes for x, made in zip(parts, matrices, strict=True) if made.factors)
    relayed = [x.relayed for x in parts if x.relayed is not None]
    return Schedule(
        calls,
        [task for x in parts for task in x.tasks],
        max(x.working_bytes for x in parts),
        [*map(min, zip(*limits, strict=False))],  # empty if any matrix leaves them to dask
        set.intersection(*(x.prefetched for x in parts)),
        set.union(*relayed) if len(relayed) == len(parts) else None,
        [*program.matrices.values()],
    )


def _of_matrix(program: Program, made: MatrixSteps, number: int, calls: list[Call]) -> Schedule:
    """The schedule of one matrix. It adds to `calls` those that its policy needs."""
    machine, matrix = program.options.machine, made.matrix
    deps = Dependencies(program, made)
    owners = Owners(machine, made, deps)
    memory = MemoryBudget(program, made, owners.staying)
    order, rule = choose_strategy(machine, made, deps, owners, memory)
    tiles = made.tiles
    if divisor := made.policy.divisor:
        # Every tile depends on the first ones, so those refuse a zero on the diagonal.
        check, first = _nonzero_check(program, made, divisor, memory, calls), min(deps.levels)
        tiles = [
            replace(tile, steps=[*tile.steps, check]) if level == first else tile
            for tile, level in zip(tiles, deps.levels, strict=True)
        ]
    pairs = zip(tiles, owners.ranks, strict=True)
    grouped = [Grouping(program, deps, rule, *each).tasks(owners) for each in pairs]
    tasks = ordered(grouped, order, deps, machine)
    if memory.passing:  # or the operand would stay until its other readers have ended
        tasks = [task._replace(priority=URGENT) for task in tasks]
    elif deps.sweeps or rule.look_ahead:  # otherwise dask's own order is the best
        turns, n = len(program.verifier.turns), len(tasks)
        # The priority is the last field. `_replace` would take several times as long.
        tasks = [TileTask(*x[:-1], (number + at / n) / turns) for at, x in enumerate(tasks)]

    dtype = matrix.operand.dtype
    itemsize = working_itemsize(dtype) if made.factors else dtype.itemsize
    working_bytes = min(machine.lanes, len(tasks)) * made.tiling.task_bytes(itemsize)
    machine.require(working_bytes)
    # A visit takes less time than a trip to the scheduler, and a prefetch would be one trip more.
    prefetched = set() if made.policy.visited else set(program.matrices)
    prefetched -= {matrix.label if owners.staying else None}
    read = [x for x in program.matrices.values() if x is not matrix or any(deps.boxes)]
    relayed = None
    # If tiles read each other, a relay also lets one cross while its reader waits for another.
    if machine.hosts and (order in (Order.ONE_AT_A_TIME, Order.IN_STEP) or not any(deps.boxes)):
        relayed = read_by_neighbours((t.steps for t in tasks), (t.owner for t in tasks), machine)
    return Schedule(calls, tasks, working_bytes, memory.replica_bytes, prefetched, relayed, read)


def _nonzero_check(
    p: Program, made: MatrixSteps, divisor: TiledMatrix, memory: MemoryBudget, calls: list[Call]
) -> RequireNonzero:
    """The step searches the divisor's diagonal itself if one task can hold that. Otherwise the
    owners of the diagonal tiles search them, in calls that are added to `calls`.
    """
    blocks, lengths = tuple(divisor[band, band] for band in divisor.columns), memory.panel_lengths
    if made.tiling.staging.streamed or (len(lengths) == 1 and len(blocks) <= lengths[0]):
        return RequireNonzero(blocks, ())
    by_owner, found = defaultdict(list), list[Value]()
    for block in blocks:
        by_owner[p.usual_owner(block)].append(block)
    for owner, own in by_owner.items():
        for at in range(0, len(own), lengths[owner]):
            some = own[at : at + lengths[owner]]
            arguments = divisor.label.on_device, [block.spans[0].start for block in some], *some
            found.append(value := Value("scan", (len(calls),)))
            calls.append(Call((value,), owner, Builtin.FIRST_ZERO, arguments))
    return RequireNonzero((), tuple(found))
