"""Balancing: A B is (A D)(D⁻¹ B), and with powers of two in D that is exact.

Rounding keeps the largest entries of each row of A and of each column of B. A product fails the
guard if the small entries of one meet the large entries of the other, and D evens those out.
"""

import numpy as np

from graphmgpu.backends._base import HostArray, Stream, Tile
from graphmgpu.backends._engine import Product

#: No entry is scaled by more than 2 to this power, so one that was in range cannot overflow.
_WIDEST = 300
#: Balancing is tried only if it is estimated to lower the error bound so many times, which saves
#: two moduli.
_LEAST_GAIN = 256
_GROUPS = 8
#: A scaled entry that is not zero is raised to this, so that it cannot underflow. That is far below
#: what rounding changes in any row that the guard accepts. convert.cu repeats it.
_LEAST_ENTRY = 2.0**-1000


@np.errstate(all="ignore")
def balancing(stream: Stream, product: Product) -> HostArray | None:
    """The diagonal of D, with which each column of A and that row of B are of like size. None
    says that it would not help.
    """
    p, q = (_column_sizes(stream, x) for x in (product.a.array, product.b.array.T))
    # What meets only zeros is made as small as it may be.
    exponents = np.nan_to_num(np.rint((np.log2(q) - np.log2(p)) / 2))
    scales: HostArray = np.exp2(exponents.clip(-_WIDEST, _WIDEST))
    return scales if _bound(p, q) > _LEAST_GAIN * _bound(p * scales, q / scales) else None


def _bound(a: HostArray, b: HostArray) -> float:
    """The guard's error bound for a row and a column with these entries, but for a factor."""
    return float(np.linalg.norm(a) * b.sum() + a.sum() * np.linalg.norm(b))


def _column_sizes(stream: Stream, x: Tile) -> HostArray:
    """Each column's least 2-norm in any group of rows in which it is not zero, or else 0. So a few
    rows that stand out, or have a NaN, do not count.
    """

    def grouped(squares: Tile) -> Tile:
        count = min(_GROUPS, len(squares))
        return squares[: len(squares) // count * count].reshape(-1, count, x.shape[1]).sum(axis=0)

    sums = stream.call(grouped, stream.column_squares(x))
    stream.download(sums, on_host := np.empty(sums.shape))
    least = on_host.min(axis=0, where=on_host > 0, initial=np.inf)
    return np.sqrt(np.where(least < np.inf, least, 0))


@np.errstate(all="ignore")
def scaled(x: HostArray, scales: HostArray) -> HostArray:
    """Of float64 numbers, along their last axis."""
    return np.where(x == 0, 0, np.copysign(np.maximum(abs(x * scales), _LEAST_ENTRY), x))
