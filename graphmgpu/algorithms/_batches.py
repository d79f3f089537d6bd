"""The user's function over batches of independent rows."""

from collections.abc import Callable
from math import prod
from typing import Any

from graphmgpu.kernels import _batches
from graphmgpu.kernels._batches import RowType
from graphmgpu.program._machine import Machine
from graphmgpu.program._matrix import spans_of
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Effort
from graphmgpu.program.tiling._batches import for_batches
from graphmgpu.program.tiling._edges import Tiling

_CAVEAT = "The time of map_batches's function is not known, and is left out."


def batches(
    p: Program,
    function: Callable[..., Any],
    x: Operand,
    scratch: tuple[RowType, ...],
    out_shape: tuple[int, ...],
    *scalars: Operand,
) -> None:
    """The function gets the values of `scalars`, which are in host memory, after its buffers."""
    machine, (count, *row_shape) = p.options.machine, x.shape
    row, out = prod(row_shape) * x.dtype.itemsize, prod(out_shape) * p.options.dtype.itemsize
    extra = sum(prod(shape) * dtype.itemsize for shape, dtype in scratch)
    chunks = _row_chunks(x, machine)
    cut = for_batches(count, row, extra, out, x.held, machine, chunks, x.on_device and x.held)
    machine.require(cut.working_bytes)

    X = p.input("x", x, cut.rows, *((0, n) for n in row_shape))
    R = p.result(Tiling((cut.rows, *((0, n) for n in out_shape))))
    values = [p.input(f"scalar{at}", each)[()] for at, each in enumerate(scalars)]
    # On a GPU, the arrays that the function allocates may take as much again.
    per_row = 2 * row + extra + machine.cuda * (2 * row + extra + out)
    for i, owner in zip(spans_of(cut.rows), cut.owners, strict=True):
        buffers = min(len(i), cut.batch) * per_row
        effort = Effort(scratch=buffers, tail=min(1, cut.batch / max(1, len(i))), caveat=_CAVEAT)
        arguments = function, cut.batch, x.dtype, scratch, X[i, *map(range, row_shape)], *values
        p.call(
            R[i, *map(range, out_shape)], _batches.batches, *arguments, owner=owner, effort=effort
        )


def _row_chunks(x: Operand, machine: Machine) -> list[tuple[int, int]]:
    """The length and owner of each chunk, if chunks are whole rows."""
    if x.stored_chunks is None or x.axes[0] != 0 or not x.shape[0]:
        return []
    lengths, *others = x.stored_chunks
    if any(len(chunks) > 1 for chunks in others):
        return []
    owner = machine.owners(tuple(map(len, x.stored_chunks)))
    return [(length, owner(i, *(0 for _ in others))) for i, length in enumerate(lengths)]
