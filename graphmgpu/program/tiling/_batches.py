"""Batches of independent rows, whose size follows the budget and not the number of rows."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from graphmgpu.program._limits import require_size
from graphmgpu.program._machine import Machine, running_bytes
from graphmgpu.program.tiling._edges import Edges, counts, follow, regular

#: If rows cross the bus, many batches hide that. If not, each only costs Python's time.
_BATCHES_PER_TASK, _RESIDENT_BATCHES_PER_TASK = 8, 2
#: Beyond this, larger batches only delay the first kernel and the last download.
_GPU_BATCH_BYTES = 2**30
_CPU_BATCH_BYTES = 2**26
#: Rows of less than this are not worth a task of their own.
_SMALLEST_TASK_BYTES = 2**20


class Batching(NamedTuple):
    rows: Edges  # one task for each tile
    batch: int  # rows in a call of the function
    owners: tuple[int, ...]
    working_bytes: int


def for_batches(
    count: int,
    in_bytes: int,
    scratch_bytes: int,
    out_bytes: int,
    held: bool,
    machine: Machine,
    chunks: Sequence[tuple[int, int]] = (),
    resident: bool = False,
) -> Batching:
    """Sizes are per row. `held` says that a task holds its input rows from start to end, and
    `chunks` gives the length and the owner of each piece in which they are stored. They are
    `resident` if they are on the GPUs, where the result then stays.
    """
    batches = _RESIDENT_BATCHES_PER_TASK if resident else _BATCHES_PER_TASK
    # Two input buffers, the scratch, the task's result, and what the function returns.
    per_row = max(1, 2 * in_bytes + scratch_bytes + (batches + 1) * out_bytes)
    # Half of the room is left for the function's own temporaries.
    room = running_bytes(machine.budget) // (2 * machine.lanes)
    room = min(room, machine.host_limit // (8 * machine.lanes))
    most = room if resident else _GPU_BATCH_BYTES if machine.cuda else _CPU_BATCH_BYTES
    batch = max(1, min(room, most) // per_row)

    tile = batch * batches
    if held:
        tile = min(tile, max(batch, machine.panel_bytes(True) // max(1, in_bytes)))
    if machine.workers > 1:
        share = ceil(count / (machine.workers * (4 if machine.speeds else 1)))
        tile = min(tile, max(1, share, _SMALLEST_TASK_BYTES // per_row))
    require_size(count // tile, remedy="raise memory.device")
    batch = max(1, min(batch, tile, count))
    rows, owners = _tiles(count, tile, chunks, machine)
    needed = batch * (2 * in_bytes + scratch_bytes + out_bytes) + min(tile, count) * out_bytes
    return Batching(rows, batch, owners, min(machine.lanes, len(owners)) * needed)


def _tiles(
    count: int, tile: int, chunks: Sequence[tuple[int, int]], machine: Machine
) -> tuple[Edges, tuple[int, ...]]:
    """Rows stay where they are, if there are several workers and each has some."""
    lengths = tuple(length for length, _ in chunks)
    if len({owner for _, owner in chunks}) == machine.workers > 1:
        rows, ends = follow(lengths, 0, tile), list(accumulate(lengths))
        return rows, tuple(chunks[bisect_right(ends, top)][1] for top in rows[:-1])
    rows = regular(count, tile)
    return rows, tuple(map(machine.owners(counts(rows)), range(len(rows) - 1)))
