"""Cuts the rows of a matrix into slices of similar work, however much their lengths differ.

A slice is one warp's share. It has at most 32 rows, and about `_SLICE` entries at most. A row that
is far longer than its neighbours is a slice by itself. So is a *long* row, of which several warps
first sum a piece each.
"""

import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.backends._sparse._base import Slices

#: A warp reads 256 entries at a time, so most slices take it one round.
_ROWS, _SLICE = 32, 224
#: One thread would sum a row of so many entries while the others of its warp wait.
_UNEVEN = 48
LONG = 1024  # as in common.cuh


def places_of_pieces(entries: int) -> int:
    """How many places there are for the sums of pieces, in a matrix of so many entries."""
    return entries // (LONG // 2) + 1


def slices_of(starts: HostArray) -> Slices:
    n, starts = len(starts) - 1, starts.astype(np.int64, copy=False)
    lengths, groups = np.diff(starts), starts[:-1:_ROWS]
    shares = (starts[:-1] - np.repeat(groups, _ROWS)[:n]) // _SLICE
    begins = np.ones(n + 1, bool)
    np.not_equal(shares[1:], shares[:-1], out=begins[1:n])
    means = np.repeat(np.diff(groups, append=starts[-1]) // _ROWS, _ROWS)[:n]
    alone = np.flatnonzero(lengths > (4 * means).clip(_UNEVEN, LONG))
    long = alone[lengths[alone] > LONG]
    begins[::_ROWS] = begins[alone] = begins[alone + 1] = True
    tops = np.flatnonzero(begins)
    offsets = starts[:-1] - np.repeat(starts[tops[:-1]], np.diff(tops))

    counts = -(-lengths[long] // LONG)
    rows = np.repeat(long, counts)
    numbers = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
    firsts = starts[rows] + numbers * LONG
    places = starts[rows] // (LONG // 2) + numbers  # a row has more half pieces than pieces
    pieces = np.stack([firsts, np.minimum(LONG, starts[rows + 1] - firsts), places], axis=1)
    return Slices(tops.astype(np.int32), starts[tops], offsets.astype(np.uint16), pieces)
