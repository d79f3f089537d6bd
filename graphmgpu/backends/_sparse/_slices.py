"""Cuts the rows of a matrix into slices of similar work, however much their lengths differ.

A slice is one warp's share. It has at most 32 rows, and about `_SLICE` entries at most. A *long*
row is a slice by itself, and several warps first sum a piece of it each.
"""

import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.backends._sparse._base import Slices

_ROWS, _SLICE = 32, 512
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
    long = np.flatnonzero(lengths > LONG)
    begins[::_ROWS] = begins[long] = begins[long + 1] = True
    tops = np.flatnonzero(begins)
    offsets = starts[:-1] - np.repeat(starts[tops[:-1]], np.diff(tops))

    counts = -(-lengths[long] // LONG)
    rows = np.repeat(long, counts)
    numbers = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
    firsts = starts[rows] + numbers * LONG
    places = starts[rows] // (LONG // 2) + numbers  # a row has more half pieces than pieces
    pieces = np.stack([firsts, np.minimum(LONG, starts[rows + 1] - firsts), places], axis=1)
    return Slices(tops.astype(np.int32), starts[tops], offsets.astype(np.uint16), pieces)
