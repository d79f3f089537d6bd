"""The signs that `kernels._signs` defines, for factors that have several tiles."""

from collections.abc import Callable
from functools import partial
from itertools import product
from math import inf, prod

import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.kernels._copies import altered
from graphmgpu.kernels._decompositions import on_copies
from graphmgpu.kernels._signs import FIELDS, leaders, turn_rows
from graphmgpu.kernels._structures import diagonal_numbers, keep_band
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Effort
from graphmgpu.program.tiling._edges import Tiling, edges_of


def leaders_of_tiles(p: Program, epsilon: float, vh: Operand) -> None:
    rows, columns = (edges_of(chunks or ()) for chunks in vh.chunks)
    V = p.input("vh", vh, rows, columns)
    R = p.result(Tiling((rows, tuple(range(0, FIELDS * len(columns), FIELDS)))))
    for i, (j, fields) in product(V.rows, zip(V.columns, R.columns, strict=True)):
        size = 2 * prod(V[i, j].shape) * vh.dtype.itemsize
        arguments = partial(leaders, epsilon, j.start), vh.dtype, V[i, j]
        p.call(R[i, fields], on_copies, *arguments, effort=Effort(touched=size, scratch=size))


def turned(
    p: Program, turn: Callable[..., None], epsilon: float, x: Operand, found: Operand
) -> None:
    """Vh after `turn_rows`, U after `turn_columns`, or eigenvectors after `turn_vectors`."""
    edges = tuple(edges_of(chunks or ()) for chunks in x.chunks)
    X, R = p.input("x", x, *edges), p.result(Tiling(edges))
    F = p.input("leaders", found, (0, found.shape[0]), (0, FIELDS))
    for i, j in product(R.rows, R.columns):
        vectors, entries = (i, j) if turn is turn_rows else (j, i)
        change = partial(turn, epsilon, entries.start), F[vectors, range(FIELDS)]
        effort = Effort() if p.options.on_device else None
        p.call(R[i, j], altered, X[i, j], *change, effort=effort)


def as_r_factor(p: Program, product_of_q: Operand) -> None:
    """R from Q^H A, without the rounding errors that lie below its diagonal or would leave an entry
    on it negative or complex.
    """
    edges = tuple(edges_of(chunks or ()) for chunks in product_of_q.chunks)
    X, R = p.input("x", product_of_q, *edges), p.result(Tiling(edges))
    for i, j in product(R.rows, R.columns):
        clean = [partial(_clean, i.start - j.start)] if j.start < i.stop else []
        effort = Effort() if clean and p.options.on_device else None
        p.call(R[i, j], altered, X[i, j], *clean, effort=effort)


def _clean(diagonal: int, tile: Tile) -> None:
    keep_band(diagonal, inf, tile)
    np.copyto(tile, np.maximum(tile.real, 0) + 0, where=diagonal_numbers(tile) == diagonal)
