"""The tiles of stacks of small matrices, none of which is cut."""

from collections.abc import Sequence
from dataclasses import replace
from math import isqrt, prod

from graphmgpu.program._limits import require_size
from graphmgpu.program._machine import Machine, running_bytes
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Options
from graphmgpu.program.tiling._edges import Edges, Tiler, counts

#: With its temporary arrays, a task takes this multiple of the size of its operands and result.
COPIES = 4
#: Larger matrices are faster one by one than through batched routines.
_LARGEST_ORDER = 512
_MOST_ENTRIES = 2**22
#: A task on device operands takes at most so many matrices, and so many tasks fit the budget.
_MOST_MATRICES, _TASKS_IN_BUDGET = 2**20, 24


def is_batched(machine: Machine, tile: int | None, order: int, entries: int, itemsize: int) -> bool:
    """`entries` are those of one matrix's operands and result."""
    fits = COPIES * entries * itemsize * machine.lanes <= running_bytes(machine.budget)
    return fits and order <= min(_LARGEST_ORDER, tile or order) and entries <= _MOST_ENTRIES


def for_stack(
    options: Options, stack: tuple[int, ...], entries: int, operands: Sequence[Operand]
) -> tuple[Edges, ...]:
    """Where the axes of a stack are cut. `entries` are as in `is_batched`."""
    machine, budget, itemsize = options.machine, options.machine.budget, options.dtype.itemsize
    tiler = Tiler.choose(machine, None, itemsize, (2**14, 2**14), False)
    if machine.cuda and operands[0].on_device:
        # There is no upload to hide, and a GPU is done with a usual tile before dask has the next.
        room = min(running_bytes(budget) // machine.lanes, budget // _TASKS_IN_BUDGET)
        most = min(room // itemsize, _MOST_MATRICES * COPIES * entries)
        tiler = replace(tiler, side=max(tiler.side, isqrt(most)))
        if machine.workers == 1:
            operands = ()  # joining their chunks moves nothing between workers
    edges = tiler.stack_edges(stack, COPIES * entries, *operands)
    require_size(prod(counts(*edges)), remedy="raise memory.device")
    return edges
