"""Changes to some diagonals of a matrix, which copy only the tiles that those cross."""

from functools import partial
from itertools import product
from math import prod

from graphmgpu.backends._diagonals import add_to_diagonal
from graphmgpu.kernels._copies import altered
from graphmgpu.kernels._structures import keep_band
from graphmgpu.program._matrix import Block
from graphmgpu.program._operand import Chunks, Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Effort
from graphmgpu.program.tiling._dense import for_rows, for_square_copy
from graphmgpu.program.tiling._edges import Tiling, edges_of


def add_diagonal(p: Program, a: Operand, chunks: tuple[Chunks, ...], values: Operand) -> None:
    """A + diag(values), where one value stands for all."""
    edges = tuple(edges_of(own or given) for own, given in zip(a.chunks, chunks, strict=True))
    A, R = p.input("a", a, *edges), p.result(Tiling(edges))
    V = p.input("values", values, (0, values.shape[0]))
    for i, j in product(R.rows, R.columns):
        if on_it := range(max(i.start, j.start), min(i.stop, j.stop)):
            add = partial(add_to_diagonal, i.start - on_it.start, j.start - on_it.start)
            effort = _effort(p, R[i, j])
            p.call(R[i, j], altered, A[i, j], add, V[(on_it,)], effort=effort)
        else:
            p.call(R[i, j], altered, A[i, j])


def banded(p: Program, a: Operand, first: float, last: float) -> None:
    """A with zeros outside the diagonals from `first` to `last`, which count upwards."""
    square = a.shape[0] == a.shape[1]
    tiling = for_square_copy(p.options, a) if square else for_rows(p.options, a, range(a.shape[0]))
    A, R = p.input("a", a, *tiling.edges), p.result(Tiling(tiling.edges))
    for i, j in product(R.rows, R.columns):
        lowest, highest, corner = j.start - i.stop + 1, j.stop - i.start - 1, j.start - i.start
        if highest < first or last < lowest:
            p.zeros(R[i, j])
        elif first <= lowest and highest <= last:
            p.call(R[i, j], altered, A[i, j])
        else:
            keep = partial(keep_band, first - corner, last - corner)
            p.call(R[i, j], altered, A[i, j], keep, effort=_effort(p, R[i, j]))


def _effort(p: Program, tile: Block) -> Effort | None:
    """Tiles in host memory are left to the host's processor, as the bus would be slower."""
    return (
        Effort(touched=2 * prod(tile.shape) * tile.matrix.itemsize) if p.options.on_device else None
    )
