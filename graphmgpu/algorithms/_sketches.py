"""The operations of randomized CholeskyQR. `kernels._preconditioners` explains the method."""

from collections import defaultdict
from itertools import chain, product

from graphmgpu.backends._base import Tile
from graphmgpu.backends._sparse._embedding import ENTRIES_PER_COLUMN
from graphmgpu.kernels import _preconditioners
from graphmgpu.kernels._copies import altered
from graphmgpu.kernels._preconditioners import sketched
from graphmgpu.program._limits import Size
from graphmgpu.program._matrix import Block, TiledMatrix
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Effort, Value
from graphmgpu.program.tiling._dense import for_pass, for_rows
from graphmgpu.program.tiling._edges import Edges, Tiling, counts, widest

_SKIPPING = "All passes over the matrix are counted, though a well-conditioned one skips some."


def sketch_height(columns: int) -> int:
    return 2 * columns + 32


def size_of_pass(rows: Edges, columns: Edges) -> Size:
    """A pass over a tall matrix counts as many products of tiles as its Gram matrix would take."""
    down, across = counts(rows, columns)
    return Size(down * across, down * across**2 // 2)


def sketch(p: Program, a: Operand) -> None:
    """S A, for a sparse random S. Each worker sums over the tiles that it has."""
    rows, columns = for_pass(p.options, a).edges
    height, itemsize = sketch_height(a.shape[1]), p.options.dtype.itemsize
    A = p.input("a", a, rows, columns)
    Y = p.result(Tiling(((0, height), columns), size=size_of_pass(rows, columns)))
    scratch = (widest(rows) + 2 * height) * widest(columns) * itemsize
    p.options.machine.require(2 * scratch)
    # A GPU has two chains of sums, so that one uploads while dask hands the other its next task.
    chains = p.options.machine.lanes if p.options.machine.cuda and not a.on_device else 1
    for j in Y.columns:
        tile, sums = Y[Y.rows[0], j], defaultdict[int, list[Value]](list)
        for i in A.rows:
            own, touched = sums[p.usual_owner(A[i, j])], ENTRIES_PER_COLUMN * len(i) * len(j)
            effort = Effort(2 * touched, touched * itemsize, scratch)
            if i is A.rows[-1]:
                p.call(tile, sketched, i.start, A[i, j], *chain(*sums.values()), effort=effort)
            else:
                inputs = i.start, A[i, j], *([own.pop(0)] if len(own) == chains else [])
                value, form = Value("so-far", (i.start, j.start)), p.form_of(tile)
                own.append(p.call(value, sketched, *inputs, form=form, effort=effort))


def noise_in(noise: TiledMatrix, rows: range, columns: range) -> Block | None:
    """What is added to a block of A, if that is among the first rows."""
    own = range(rows.start, min(rows.stop, noise.operand.shape[0]))
    return noise[own, columns] if own else None


def is_nearly_singular(p: Program, sums: Operand, least: float) -> None:
    """Whether a Gram matrix, scaled to a unit diagonal, may have an eigenvalue below `least`. It
    may have the projections of right-hand sides beside it.
    """
    n, width = sums.shape
    G, result = p.input("sums", sums, (0, n), (0, width)), p.result(Tiling(()), on_device=False)[()]
    effort = Effort(n**3 // 3, scratch=2 * n * width * sums.dtype.itemsize, caveat=_SKIPPING)
    arguments = least, sums.on_device, G[range(n), range(width)]
    p.call(result, _preconditioners.is_nearly_singular, *arguments, effort=effort)


def with_noise(p: Program, a: Operand, noise: Operand) -> None:
    """A, after the noise has been added to its first rows."""
    tiling = for_rows(p.options, a, range(a.shape[0]))
    A, R = p.input("a", a, *tiling.edges), p.result(tiling)
    N = p.input("noise", noise, (0, noise.shape[0]), tiling.edges[1])
    for i, j in product(R.rows, R.columns):
        change = (_add_to_top, own) if (own := noise_in(N, i, j)) else ()
        effort = Effort() if p.options.on_device else None
        p.call(R[i, j], altered, A[i, j], *change, owner=p.usual_owner(R[i, j]), effort=effort)


def _add_to_top(tile: Tile, values: Tile) -> None:
    tile[: len(values)] += values
