"""How a worker's budget is spent: on running tasks, their inputs, and tiles from other workers."""

from math import ceil, prod

from graphmgpu.program._blocking import Extents, workspace_for
from graphmgpu.program._emulation import may_pay
from graphmgpu.program._machine import Machine, running_bytes, stored_bytes, workspace_bytes
from graphmgpu.program._matrix import TiledMatrix
from graphmgpu.program._program import MatrixSteps, Program
from graphmgpu.program.tiling._edges import Tiling, counts, widest

#: Every tile may be begun early if the workers can keep this multiple of the result's size, which
#: counts an input of that size too, unless the result is made in place.
_ROOM_FOR_PARTIAL_SUMS, _ROOM_IN_PLACE = 2.3, 1.1
#: So many tiles, each smaller than this, are left to dask: their prefetches would make
#: the graph several times as large, and take seconds.
_MANY_TILES = 2048
_SMALL_TILE_BYTES = 2**23
#: A task takes at most so many bytes of an operand that is computed as it is read.
_PASSING_BYTES = 2**25
#: A workspace of this size holds the converted operands of a product of the largest tiles.
_LARGEST_ENGINE_BYTES = 24 * 2**30


def engine_bytes(program: Program, tiling: Tiling, replica_bytes: int = 0) -> int:
    """The workspace of the product engine: what the job leaves of a GPU's budget, within limits.
    Free memory has no say in it, so that a tile comes out the same each time that it is computed.
    """
    machine = program.options.machine
    running = machine.lanes * tiling.task_bytes(program.options.dtype.itemsize)
    tiles = sum(x.operand.held_bytes for x in program.matrices.values() if x.operand.on_device)
    return spare_bytes(machine, running, min(tiles, tiles // machine.workers + replica_bytes))


def spare_bytes(machine: Machine, running: int, held: int) -> int:
    """What an engine may take beside the buffers of running tasks and the tiles that are held."""
    left = machine.budget - workspace_bytes(machine.budget) - running
    sixteenth = machine.budget // 16
    spare = max(left - held - sixteenth, min(left, sixteenth), 0)
    return min(spare, machine.budget // 3, _LARGEST_ENGINE_BYTES)


def planned_workspace(program: Program, room: int, *largest: Extents) -> int:
    """The part of that room which emulating these products takes, and any smaller ones."""
    machine, dtype = program.options.machine, program.options.dtype
    if not machine.cuda or machine.arithmetic == "native" or dtype.char not in "fdFD":
        return 0
    always = machine.arithmetic == "emulated"
    emulated = (x for x in largest if may_pay(*x[:3]) or (always and all(x[:3])))
    return max((workspace_for(x, dtype, room) for x in emulated), default=0)


class MemoryBudget:
    """Divides the budget for the products result[i, j] += left[i, k] right[k, j] of a program."""

    def __init__(self, program: Program, made: MatrixSteps, staying: TiledMatrix | None) -> None:
        self._machine = machine = program.options.machine
        self._result, self._factors = result, factors = made.matrix, made.factors
        tiling, stays = made.tiling, result.operand.on_device == machine.cuda
        #: A factorization reads each tile of its input once, so the input may spill to make room.
        self.in_place = machine.has_many_gpus and stays and factors[:1] == [result]
        self._result_bytes = prod(result.operand.shape) * result.operand.dtype.itemsize
        self._sums_bytes = self._result_bytes // (1 + result.triangular)

        *stack, rows, columns = map(widest, result.edges)
        thickness = prod(stack) * widest(tiling.inner)
        itemsizes = [*(matrix.operand.held_itemsize for matrix in factors), 0, 0]
        self._left_tile = thickness * rows * itemsizes[0]
        self._right_tile = thickness * columns * itemsizes[1]
        on_device = all(x.operand.on_device for x in factors if x.operand.held)
        ranks = [machine.seen_by(rank) for rank in range(machine.workers)]

        #: Whether the operand that stays is computed as it is read, and should soon be dropped.
        self.passing = bool(staying and staying.operand.lazy and result not in factors)
        pair = max(1, self._left_tile + self._right_tile)
        room = [each.panel_bytes(on_device) for each in ranks]
        room = [min(size, _PASSING_BYTES) for size in room] if self.passing else room
        #: By rank, how many products' tiles one task may hold.
        self.panel_lengths = [max(1, size // pair) for size in room]
        if tiling.staging.streamed or self._keeps_its_factors(program.live):
            self.panel_lengths = [len(tiling.inner)] * machine.workers

        small = prod(stack) * rows * columns * result.operand.dtype.itemsize < _SMALL_TILE_BYTES
        limited = factors and not (small and prod(counts(*result.edges)) > _MANY_TILES)
        zeros = result.operand.held_bytes // 2 * result.triangular  # they take no memory
        own = (sum(x.operand.held_bytes for x in program.matrices.values()) - zeros) // len(ranks)
        # On many GPUs, a worker's running tasks may take more than is kept for them.
        running = machine.lanes * tiling.task_bytes(result.operand.dtype.itemsize)
        excess = max(0, running - running_bytes(machine.budget)) * machine.has_many_gpus
        own, kept = own + excess, self.in_place * (excess + self._sums_bytes // len(ranks))
        #: By rank, the bytes that it may hold of other workers' tiles. Empty if dask decides that.
        self.replica_bytes = [each.replica_bytes(on_device, own, kept) for each in ranks if limited]
        engine = engine_bytes(program, tiling, max(self.replica_bytes, default=0))
        depth = tiling.staging.depth if tiling.staging.streamed else widest(tiling.inner)
        workspace = (
            0 if stack else planned_workspace(program, engine, Extents(rows, columns, depth))
        )
        self.staging = tiling.staging._replace(
            engine_bytes=engine * machine.cuda, workspace=workspace
        )

    def _keeps_its_factors(self, live: float) -> bool:
        """Tiles of the result that stay in memory anyway cost a task nothing to hold."""
        machine, result = self._machine, self._result
        if not (machine.cuda and self._factors and self._factors[0] is result):
            return False
        if result.operand.on_device:
            needed = min(1, live) * result.operand.held_bytes
            return machine.workers == 1 and machine.can_keep(needed)
        return result.operand.held_bytes <= machine.host_limit // 2

    @property
    def has_room_for_partial_sums(self) -> bool:
        """Whether every tile of the result may be begun early."""
        machine, needed = self._machine, _ROOM_FOR_PARTIAL_SUMS * self._result_bytes
        needed = _ROOM_IN_PLACE * self._sums_bytes if self.in_place else needed
        in_host = min(stored_bytes(machine.budget), machine.host_limit // 4)
        return machine.can_keep(needed) if machine.cuda else needed <= machine.workers * in_host

    @property
    def left_must_cross_again(self) -> bool:
        """Whether the left operand, a triangle, is too large for a worker to keep all of it."""
        held = self._factors[0].operand.held_bytes // 2
        return held > min(self.replica_bytes, default=held)

    def joint_length(self, grid_rows: int, updates: int) -> int | None:
        """The panel length with which all tiles should advance together, if they should.

        Finishing one tile after the other, a worker needs its columns of the right operand again
        for every row. If they come from other workers and are too many to keep, it is better to
        keep the partial sums and see each panel once. `grid_rows` workers share a column.
        """
        machine = self._machine
        if not self.replica_bytes:
            return None
        room = min(self.replica_bytes)
        across = ceil(len(self._result.columns) * grid_rows / machine.workers)
        right = across * self._right_tile * (grid_rows - 1) // grid_rows
        is_cut = machine.hosts and updates > min(self.panel_lengths)  # and would wait for relays
        if updates * (right + self._left_tile * (2 if right else 1)) <= room and not is_cut:
            return None
        if machine.cuda and self._result_bytes // machine.workers > stored_bytes(machine.budget):
            return None  # the sums would spill at every update
        return max(1, min(room // (2 * (right + self._left_tile)), *self.panel_lengths))
