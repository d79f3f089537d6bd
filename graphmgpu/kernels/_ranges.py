"""Exact scaling that keeps a least-squares problem away from overflow and underflow.

As in LAPACK's gelsd, only entries near an end of a double's range are scaled, and only a little, so
the solution of the scaled problem is in range whenever the true one is. A *shift* is the exponent
of the power of two by which a column is multiplied. The arrays are NumPy's or CuPy's.
"""

import numpy as np

from graphmgpu.backends._base import Stream, Tile

_LARGE, _SMALL, _SHIFT = 2.0**900, 2.0**-900, 128


@np.errstate(all="ignore")
def column_sizes(_: Stream, x: Tile) -> Tile:
    """The largest entry of each column, in one row."""
    if not x.size:
        return np.ones_like(x.real, shape=(1, x.shape[1]))
    return abs(x).max(axis=0, keepdims=True)


def column_shifts(stream: Stream, x: Tile) -> Tile:
    sizes = column_sizes(stream, x)
    return np.where(sizes > _LARGE, -_SHIFT, np.where(sizes < _SMALL, _SHIFT, 0))


def powers(shifts: Tile) -> Tile:
    """Two to the power of each shift. Those may have any dtype, as they travel in the job's."""
    exponents = shifts.real.astype(np.int32)
    return np.ldexp(np.ones_like(exponents, np.float64), exponents)
