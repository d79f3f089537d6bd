"""How far a program looks ahead, and the order in which its tasks should run."""

from collections.abc import Sequence
from math import ceil

from graphmgpu.program._machine import Machine
from graphmgpu.program._matrix import Block
from graphmgpu.program._program import MatrixSteps
from graphmgpu.program.passes._balance import Order, balanced
from graphmgpu.program.passes._dependencies import Dependencies
from graphmgpu.program.passes._grouping import GroupingRule, TileTask
from graphmgpu.program.passes._memory import MemoryBudget
from graphmgpu.program.passes._owners import Owners, read_by_neighbours

#: If a worker has more tiles of each level than this, they fill its waits without look-ahead.
_ENOUGH_TILES = 4
#: A tile that is begun early takes its updates in about so many tasks, without and with helpers.
_EARLY_TASKS, _HELPED_EARLY_TASKS = 8, 32
#: With up to so many block columns, each update of LU gets a task. With more, two share one.
_FEW_COLUMNS = 48


def choose_strategy(
    machine: Machine, made: MatrixSteps, deps: Dependencies, owners: Owners, memory: MemoryBudget
) -> tuple[Order, GroupingRule]:
    workers, waits_for_host = machine.workers, made.policy.waits_for_host
    waits_for_peers = deps.sweeps and workers > 1 and owners.wait_for_each_other()
    look_ahead = 0
    if (waits_for_host or waits_for_peers) and deps.width <= _ENOUGH_TILES * workers:
        look_ahead = 1 if owners.staying else max(1, int(workers / deps.width))
    # If the tiles are too few to keep every worker busy, short tasks let later ones begin early.
    starved = look_ahead and not owners.staying and (waits_for_host or deps.width < workers)
    updates, roomy = len(made.tiling.inner) - 1, memory.has_room_for_partial_sums
    gated = waits_for_host and deps.sweeps and not roomy
    rule = GroupingRule(memory.staging, memory.panel_lengths, look_ahead, gated, memory.passing)
    short = max(2, ceil(updates / _EARLY_TASKS)) if starved and roomy else None

    # A product cannot move if it runs where its factor lies, or in a block that is streamed.
    if owners.staying or made.tiling.staging.streamed:
        return Order.TILE_BY_TILE, rule.at_most(short)
    if memory.in_place and waits_for_host and roomy:
        # Neighbours factor one after the other, and none should wait for a pair of their panels.
        look_ahead = len(machine.neighbours(0)) * (3 if machine.hosts else 2) // 4
        rule = rule.at_most(1 + (updates > _FEW_COLUMNS), look_ahead=look_ahead)
        return Order.IN_STEP, rule
    order, length = _crossing_once(machine, made, deps, owners, memory)
    rule = rule.at_most(length)
    if not (machine.is_large and waits_for_peers and roomy):
        return order, rule.at_most(short)
    # The workers are many and wait for each other, so their work is balanced.
    if waits_for_host or not (machine.hosts and look_ahead):
        short = max(2, ceil(updates / _HELPED_EARLY_TASKS))  # they gain more than a long look-ahead
        is_uneven = starved or made.matrix.triangular
        return Order.BALANCED, rule.at_most(short, look_ahead=2) if is_uneven else rule
    # Between hosts a task takes long to send and to feed, so older updates share longer tasks.
    if machine.has_many_hosts and _helpers_need_relays(machine, made, owners):
        return Order.ONE_AT_A_TIME, rule.at_most(8, look_ahead=2, doubling=True)
    return Order.BALANCED, rule.at_most(4, look_ahead=1, doubling=True)


def _crossing_once(
    machine: Machine, made: MatrixSteps, deps: Dependencies, owners: Owners, memory: MemoryBudget
) -> tuple[Order, int | None]:
    """The order, and any limit on a task's updates, with which each tile of the left factor
    crosses to a worker only once.
    """
    crosses = len(made.factors) == 2 and made.factors[0] is not made.matrix
    if not crosses or machine.workers == 1 or len(made.matrix.edges) > 2:
        return Order.TILE_BY_TILE, None
    first_column = {rank for at, rank in zip(deps.indices, owners.ranks, strict=True) if not at[1]}
    if length := memory.joint_length(len(first_column), len(made.tiling.inner) - 1 - deps.sweeps):
        return Order.ALL_TOGETHER, length
    by_rows = memory.left_must_cross_again or not deps.sweeps
    return Order.ROW_BY_ROW if by_rows else Order.TILE_BY_TILE, None


def _helpers_need_relays(machine: Machine, made: MatrixSteps, owners: Owners) -> bool:
    """A helper reads the same tiles as the worker that it helps, so their host needs a relay for
    them. Among more than two hosts that costs too many tasks, unless an input has relays anyway.
    """
    lines = read_by_neighbours((tile.steps for tile in made.tiles), owners.ranks, machine)
    return all(label == made.matrix.label for (label, _), _ in lines)


def ordered(
    tiles: Sequence[list[TileTask]], order: Order, deps: Dependencies, machine: Machine
) -> list[TileTask]:
    """From the tasks of each tile, all of them with the most urgent first."""
    if order is Order.ONE_AT_A_TIME:
        _one_at_a_time(tiles)
    if order in (Order.BALANCED, Order.ONE_AT_A_TIME, Order.IN_STEP):
        return balanced(tiles, deps, machine, order)
    numbers, levels = list(range(len(tiles))), deps.levels
    if deps.sweeps:
        # A tile on the critical path goes one level ahead of the others. Independent columns go in
        # groups, so that the finished ones can be dropped.
        grouped = order is Order.TILE_BY_TILE and deps.columns_are_independent
        groups = [at[-1] // (machine.workers * machine.lanes) * grouped for at in deps.indices]
        critical = deps.critical()
        numbers.sort(key=lambda at: (groups[at], levels[at] - critical[at], not critical[at]))
    tasks = [(at, task) for at in numbers for task in tiles[at]]

    def by_panels(pair: tuple[int, TileTask]) -> tuple[int, int, int]:
        """In a sweep, the tiles of one level count as a row."""
        at, task = pair
        level, row = (0, levels[at]) if deps.sweeps else (levels[at], deps.indices[at][0])
        return level, row if order is Order.ROW_BY_ROW else 0, task.last_update

    has_panels = deps.sweeps or len(tasks) > len(tiles)
    if order is Order.ALL_TOGETHER or (order is Order.ROW_BY_ROW and has_panels):
        tasks.sort(key=by_panels)
    return [task for _, task in tasks]


def _one_at_a_time(tiles: Sequence[list[TileTask]]) -> None:
    """Let a worker begin a tile only after its previous one in that column. A GPU runs tasks as
    they were queued, so long updates of the later tile would hold up the critical path.
    """
    previous: dict[tuple[int, range], Block] = {}
    for tasks in tiles:
        tile = tasks[-1].target
        if above := previous.get(column := (tasks[-1].owner, tile.spans[-1])):
            tasks[:] = (x._replace(after=(above,)) if x.start or not x.part else x for x in tasks)
        previous[column] = tile
