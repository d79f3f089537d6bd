"""Strassen's scheme (1969), which multiplies matrices of 2 by 2 parts in 7 products and not 8.

It only adds, subtracts and multiplies, so on residues it is exact, and changes no bit of a result.
"""

from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from graphmgpu.backends._base import HostArray


class Scheme(NamedTuple):
    """Product p is the sum of `left[p, i, k]` A[i, k], times that of `right[p, j, k]` B[k, j].
    C[i, j] is the sum of `result[p, i, j]` times product p. All coefficients are 0, 1 or -1.
    """

    left: HostArray
    right: HostArray
    result: HostArray


_ONE_LEVEL = np.array(
    [  # left, right, result
        [[[1, 0], [0, 1]], [[1, 0], [0, 1]], [[1, 0], [0, 1]]],
        [[[0, 0], [1, 1]], [[1, 0], [0, 0]], [[0, 0], [1, -1]]],
        [[[1, 0], [0, 0]], [[0, 0], [1, -1]], [[0, 1], [0, 1]]],
        [[[0, 0], [0, 1]], [[-1, 1], [0, 0]], [[1, 0], [1, 0]]],
        [[[1, 1], [0, 0]], [[0, 0], [0, 1]], [[-1, 1], [0, 0]]],
        [[[-1, 0], [1, 0]], [[1, 0], [1, 0]], [[0, 0], [0, 1]]],
        [[[0, 1], [0, -1]], [[0, 1], [0, 1]], [[1, 0], [0, 0]]],
    ]
).swapaxes(0, 1)


@cache
def scheme_of(levels: int) -> Scheme:
    """7**levels products, for matrices of 2**levels by 2**levels parts."""
    plain = np.ones((1, 1, 1), int)
    return Scheme(*(reduce(np.kron, [table] * levels, plain) for table in _ONE_LEVEL))
