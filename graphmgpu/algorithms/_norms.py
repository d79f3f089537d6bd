"""The norms of a matrix's columns, tile by tile."""

from functools import partial
from itertools import product
from math import prod

from graphmgpu.kernels._decompositions import on_copies
from graphmgpu.kernels._norms import DOUBLE, column_norms
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Effort
from graphmgpu.program.tiling._dense import for_rows
from graphmgpu.program.tiling._edges import Tiling


def norms_in_tiles(p: Program, x: Operand, order: int) -> None:
    """For each row of tiles, the two rows that `kernels._norms.column_norms` gives."""
    rows, columns = for_rows(p.options, x, range(x.shape[0])).edges
    X, pairs = p.input("x", x, rows, columns), tuple(range(0, 2 * len(rows), 2))
    R = p.result(Tiling((pairs, columns)), dtype=DOUBLE, on_device=False)
    for (i, pair), j in product(zip(X.rows, R.rows, strict=True), X.columns):
        size = prod(X[i, j].shape) * p.options.dtype.itemsize
        kernel = partial(on_copies, effort=Effort(scratch=size))
        arguments = partial(column_norms, order), p.options.dtype, X[i, j]
        p.call(R[pair, j], kernel, *arguments, effort=Effort(touched=8 * size, scratch=2 * size))
