"""Exact scaling that keeps a least-squares problem away from overflow and underflow.

As in LAPACK's gelsd, only entries near an end of a double's range are scaled, and only a little, so
the solution of the scaled problem is in range whenever the true one is. The arrays are NumPy's or
CuPy's.
"""

import numpy as np

from graphmgpu.backends._base import Stream, Tile

_LIMIT, _SCALE = 2.0**900, 2.0**128


@np.errstate(all="ignore")
def column_sizes(_: Stream, x: Tile) -> Tile:
    """The largest entry of each column, in one row."""
    if not x.size:
        return np.ones_like(x.real, shape=(1, x.shape[1]))
    return abs(x).T.max(axis=1)[None]  # along axis 0, CuPy compiles for 2 s if x is one column


def column_scales(stream: Stream, x: Tile) -> Tile:
    """The power of two by which each column is to be multiplied. It is 1 for a column of zeros."""
    sizes = column_sizes(stream, x)
    is_tiny = (sizes > 0) & (sizes < 1 / _LIMIT)
    return np.where(sizes > _LIMIT, 1 / _SCALE, np.where(is_tiny, _SCALE, 1.0))
