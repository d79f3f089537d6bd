"""The blocks in which one GPU's two-stage eigensolver works, and what it costs."""

from math import isqrt
from typing import NamedTuple

from graphmgpu.program._dtypes import DType

_LARGEST_GROUP = 2048


def pitch_of(n: int) -> int:
    """The entries from one row to the next. cuBLAS is faster if each row starts a cache line."""
    return n + -n % 32


class Blocking(NamedTuple):
    #: The diagonals that the band has below its main one. It is a power of two, from 8.
    width: int
    #: The rest of the matrix is updated once for so many columns, which is a multiple of `width`.
    delay: int
    #: So many reflectors of the band, or sweeps of bulges, are applied to the eigenvectors at once.
    #: It is `width` times a power of two.
    group: int
    #: Divide and conquer leaves tridiagonal matrices of this order to cuSOLVER.
    leaf: int

    @classmethod
    def of(cls, n: int, dtype: DType) -> "Blocking":
        """Two blocks of the band have to fit the registers of a thread block. A larger group or
        delay makes fewer and faster products, but takes more arithmetic to prepare them.
        """
        width = 32 if dtype.itemsize > 8 else 64
        powers = (1 << size.bit_length() for size in (n // 24, 10 * isqrt(n)))
        delay, group = (min(max(width, power), _LARGEST_GROUP) for power in powers)
        return cls(width, delay, group, 256)

    @property
    def merged(self) -> int:
        """Divide and conquer multiplies in blocks of so many rows and columns."""
        return 4 * self.group

    def scratch(self, n: int, columns: int, dtype: DType) -> int:
        """The bytes that it takes beside the matrix and so many eigenvectors."""
        real = dtype.itemsize // (2 if dtype.kind == "c" else 1)
        # Those of the tridiagonal matrix are real, and they are all needed.
        apart = n * n * real if columns and (columns < n or real < dtype.itemsize) else 0
        leaves = 8 * n * self.leaf * 8  # in doubles, with cuSOLVER's workspace
        return apart + leaves + (6 * n + 16 * self.group) * self.group * dtype.itemsize

    def flops(self, n: int, columns: int, dtype: DType) -> int:
        """Without the deflation in divide and conquer, which depends on the matrix."""
        parts, merges = 4 if dtype.kind == "c" else 1, 4 * n**3 // 3
        if not columns:
            return parts * merges
        # The band takes as many as the merges. Dense blocks of the bulges' reflectors take twice as
        # many as the band's reflectors, and they have to be formed.
        return merges + parts * (merges + 6 * n * n * (columns + self.group))
