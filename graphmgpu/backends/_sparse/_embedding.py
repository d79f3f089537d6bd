"""The sparse random matrix of a sketch, in NumPy or CuPy.

Its numbers are hashes of their places. So any part of it can be made by itself, and comes out the
same on every device.
"""

import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._sparse._base import Rows

ENTRIES_PER_COLUMN = 8

#: The constants of the SplitMix64 generator.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)
#: Where the numbers of `uniform_like` begin, beyond those of any sketch.
_APART = 2**62


def _hashes(first: int, count: int, like: Tile) -> Tile:
    return _mixed(np.arange(count, dtype=np.uint64, like=like) + np.uint64(first + 1))


def _mixed(x: Tile) -> Tile:
    x *= np.uint64(_STEP)
    for shift, factor in _ROUNDS:
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def _uniform(hashes: Tile) -> Tile:
    """From -1 to 1 and never 0, by their upper halves."""
    return ((hashes >> np.uint64(32)).astype(np.float64) + 0.5) / 2**31 - 1


def uniform_like(x: Tile) -> Tile:
    return _uniform(_hashes(_APART, x.size, x)).reshape(x.shape)


def uniform_at(seed: int, i: Tile, j: Tile) -> Tile:
    """Entries of an endless random matrix, by their row and column numbers."""
    rows = _mixed(i.astype(np.uint64) + np.uint64(_APART + (seed << 40)))
    return _uniform(_mixed(rows + j.astype(np.uint64)))


def embedding(height: int, first: int, rows: Tile) -> Rows:
    """The columns that meet some `rows` of a matrix, of which the first has the number `first`.

    A column has a norm near 1. Its entries differ in size, so that whole numbers do not cancel.
    """
    hashes = _hashes(first * ENTRIES_PER_COLUMN, len(rows) * ENTRIES_PER_COLUMN, rows)
    places = (hashes.astype(np.uint32) % np.uint32(height)).astype(np.min_scalar_type(height))
    order = places.argsort(kind="stable")
    starts = np.searchsorted(places[order], np.arange(height + 1, dtype=places.dtype, like=rows))
    values = _uniform(hashes[order])
    values = (values + np.sign(values)) / (ENTRIES_PER_COLUMN * 7 / 3) ** 0.5
    columns = order // ENTRIES_PER_COLUMN
    return Rows(starts.astype(np.int64), columns.astype(np.int32), values.astype(rows.dtype))
