"""Batches of independent rows, whose size follows the budget and not the number of rows."""

from dataclasses import dataclass
from math import ceil

from graphmgpu.plan._machine import Machine, running_bytes
from graphmgpu.plan._tiling import Edges, regular

_BATCHES_PER_TASK = 8
#: Beyond this, larger batches only delay the first kernel and the last download.
_GPU_BATCH_BYTES = 2**30
_CPU_BATCH_BYTES = 2**26
#: Rows of less than this are not worth a task of their own.
_SMALLEST_TASK_BYTES = 2**20


@dataclass(frozen=True)
class BatchPlan:
    rows: Edges  # one task for each tile
    batch: int  # rows in a call of the function
    owners: tuple[int, ...]
    working_bytes: int


def plan_batches(
    count: int, in_bytes: int, scratch_bytes: int, out_bytes: int, held: bool, machine: Machine
) -> BatchPlan:
    """Sizes are per row. `held` says that a task holds its input rows from start to end."""
    # Two input buffers, the scratch, the task's result, and what the function returns.
    per_row = max(1, 2 * in_bytes + scratch_bytes + (_BATCHES_PER_TASK + 1) * out_bytes)
    # Half of the room is left for the function's own temporaries.
    room = running_bytes(machine.budget) // (2 * machine.lanes)
    room = min(room, machine.host_limit // (8 * machine.lanes))
    batch = max(1, min(room, _GPU_BATCH_BYTES if machine.cuda else _CPU_BATCH_BYTES) // per_row)

    tile = batch * _BATCHES_PER_TASK
    if held:
        tile = min(tile, max(batch, machine.panel_bytes(True) // max(1, in_bytes)))
    if machine.workers > 1:
        share = ceil(count / (machine.workers * (4 if machine.speeds else 1)))
        tile = min(tile, max(1, share, _SMALLEST_TASK_BYTES // per_row))
    batch = max(1, min(batch, tile, count))
    rows = regular(count, tile)
    tasks = len(rows) - 1
    owner = machine.ownership((tasks, 1)).owner
    needed = batch * (2 * in_bytes + scratch_bytes + out_bytes) + min(tile, count) * out_bytes
    owners = tuple(owner(i, 0) for i in range(tasks))
    return BatchPlan(rows, batch, owners, min(machine.lanes, tasks) * needed)
