"""Balancing: A B is (A D)(D⁻¹ B), and with powers of two in D that is exact.

Rounding keeps the largest entries of each row of A and of each column of B. A product fails the
guard if the small entries of one meet the large entries of the other, and D evens those out.
"""

from functools import partial

import numpy as np

from graphmgpu.backends._base import HostArray, Stream, Tile
from graphmgpu.backends._engine import Product

#: No entry is scaled by more than 2 to this power, so one that was in range cannot overflow.
_WIDEST = 300
#: Balancing is tried only if it is estimated to lower the error bound so many times, which saves
#: two moduli.
_LEAST_GAIN = 256
#: A scaled entry that is not zero is raised to this, so that it cannot underflow. That is far below
#: what rounding changes in any row that the guard accepts. convert.cu repeats it.
_LEAST_ENTRY = 2.0**-1000


@np.errstate(all="ignore")
def balancing(stream: Stream, product: Product) -> HostArray | None:
    """The diagonal of D, with which each column of A and that row of B have about one 2-norm. None
    says that it would not help.
    """
    p, q = (_column_norms(stream, x) for x in (product.a.array, product.b.array.T))
    known = (p > 0) & (q > 0) & np.isfinite(p) & np.isfinite(q)
    exponents = np.where(known, np.rint((np.log2(q) - np.log2(p)) / 2), 0)
    scales = np.exp2(exponents.clip(-_WIDEST, _WIDEST))
    p, q, d = p[known], q[known], scales[known]
    helps = known.any() and _bound(p, q) >= _LEAST_GAIN * _bound(p * d, q / d)
    return np.asarray(scales) if helps else None


def _bound(a: HostArray, b: HostArray) -> float:
    """The guard's error bound for a row and a column with these entries, but for a factor."""
    return float(np.linalg.norm(a) * b.sum() + a.sum() * np.linalg.norm(b))


def _column_norms(stream: Stream, x: Tile) -> HostArray:
    squares = stream.call(partial(np.sum, axis=0), stream.column_squares(x))
    stream.download(squares, on_host := np.empty(x.shape[1]))
    return np.sqrt(on_host)


@np.errstate(all="ignore")
def scaled(x: HostArray, scales: HostArray) -> HostArray:
    """Of float64 numbers, along their last axis."""
    return np.where(x == 0, 0, np.copysign(np.maximum(abs(x * scales), _LEAST_ENTRY), x))
