"""The guard, which proves that an emulated block product is accurate enough, or refuses it.

It sees a product as rows of A and rows of B's transpose, so both operands are treated alike.
"""

from bisect import bisect_left
from math import sqrt
from typing import NamedTuple

import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.backends._int8._residues import MODULI, product_of_moduli
from graphmgpu.program._dtypes import DType
from graphmgpu.program._emulation import usual_moduli

#: The proof is evaluated in floats. This factor covers 16 roundings in single precision.
_SAFETY = 1 + 2.0**-20
#: Magnitudes are clipped at this multiple of their row's mean, so that most keep several bits.
_CLIP = 6
#: Within this, a GPU can sum the squares of a row without scaling it first.
_WIDEST_EXPONENT = 400
#: The lowest bit of a row of zeros, which any scale leaves whole.
_NO_BIT = 2**20

NO_PROOF = "the error bound could not be proven"
NOT_FINITE = "an operand has NaN or infinity"
OUT_OF_RANGE = "values were too near to overflow or underflow"


class Refusal(Exception):
    """Its text says why a product must run natively."""


def room_of(count: int) -> float:
    """The greatest 2-norm of two rows of integers whose product `count` moduli can hold."""
    return sqrt(product_of_moduli(count) / 2) / _SAFETY


def tolerance(k: int, dtype: DType) -> float:
    """The error that is allowed, as a part of an entry's yardstick. One rounding unit is left for
    what joining the residues adds to the final rounding.
    """
    return (4 * sqrt(k) - 1) * float(np.finfo(dtype).eps) / 2 / _SAFETY


class Sizes(NamedTuple):
    """Of each row of an operand, or of its real or imaginary part. They are in the row's units of
    2**exponent, so that none can overflow.
    """

    nonzero: HostArray  # whether the row has any entry that is not zero
    norm1: HostArray
    norm2: HostArray
    #: |x[i, l]| is at least magnitudes[i, l] * step[i]. The magnitudes are int8.
    magnitudes: HostArray
    step: HostArray
    rounding: float  # the most that rounding to integers can change an entry

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if isinstance(part, np.ndarray))

    def yardstick(self, other: "Sizes", normwise: bool) -> HostArray:
        """A lower bound of |A| |B|, or with `normwise` the products of the rows' norms."""
        if normwise:
            return np.outer(self.norm2, other.norm2)
        products = self.magnitudes.astype(float) @ other.magnitudes.astype(float).T
        return np.asarray(products * np.outer(self.step, other.step))

    def error(self, other: "Sizes", spacing: HostArray, other_spacing: HostArray) -> HostArray:
        """The most that their product changes if each row is rounded to multiples of a spacing."""
        alpha = self.rounding * spacing * self.nonzero
        beta = other.rounding * other_spacing * other.nonzero
        k = self.magnitudes.shape[1]
        return np.outer(alpha, other.norm1 + k * beta) + np.outer(self.norm1, beta)


class Survey(NamedTuple):
    """What the guard knows of each row of an operand."""

    exponent: HostArray  # real and imaginary parts are all below 2**exponent
    lowest_bit: HostArray  # and they are all multiples of 2**lowest_bit
    sizes: Sizes  # of the entries' absolute values
    parts: tuple[Sizes, ...]  # of their real and their imaginary parts, if they are complex

    @property
    def nbytes(self) -> int:
        return 2 * self.exponent.nbytes + sum(x.nbytes for x in (self.sizes, *self.parts))

    def shift(self, count: int) -> HostArray:
        """The power of two by which each row is multiplied before it is rounded. It is the largest
        at which `count` moduli can hold the product of any two rounded rows.
        """
        norms = np.where(self.sizes.nonzero, self.sizes.norm2, 1)
        return np.asarray(np.frexp(self.room(count) / norms)[1] - 1 - self.exponent)

    def room(self, count: int) -> float:
        """The greatest 2-norm that a scaled row may have before it is rounded."""
        return room_of(count) - self.sizes.rounding * sqrt(self.sizes.magnitudes.shape[1])

    def spacing(self, count: int) -> HostArray:
        """Each row is rounded to multiples of this. It is 0 where that changes nothing."""
        shift = self.shift(count)
        return np.where(self.lowest_bit + shift >= 0, 0, np.ldexp(1.0, -shift - self.exponent))

    def whole(self, precision: int) -> HostArray:
        """Which rows hold only whole numbers below 2**precision."""
        return (self.lowest_bit >= 0) & (self.exponent <= precision)


def parts_of(x: HostArray) -> HostArray:
    """A stack in float64: x itself, or its real and its imaginary part."""
    return np.array([x.real, x.imag] if x.dtype.kind == "c" else [x], np.float64)


def surveyed(x: HostArray) -> Survey:
    parts = parts_of(x)
    if not np.isfinite(parts).all():
        raise Refusal(NOT_FINITE)
    exponent = np.frexp(abs(parts).max(axis=(0, 2)))[1]
    if (abs(exponent) > _WIDEST_EXPONENT).any():
        raise Refusal(OUT_OF_RANGE)
    each = tuple(_sizes_of(part[None], exponent) for part in parts if len(parts) > 1)
    return Survey(exponent, _lowest_bit(parts), _sizes_of(parts, exponent), each)


def _sizes_of(parts: HostArray, exponent: HostArray) -> Sizes:
    sizes = np.hypot.reduce(abs(np.ldexp(parts, -exponent[:, None])))
    norm1 = sizes.sum(axis=1)
    mean = norm1 / np.count_nonzero(sizes, axis=1).clip(1)
    step = (np.minimum(_CLIP * mean, sizes.max(axis=1)) / 127).clip(np.finfo(float).tiny)
    magnitudes = np.floor(sizes / step[:, None]).clip(None, 127).astype(np.int8)
    norm2, rounding = np.linalg.norm(sizes, axis=1), sqrt(len(parts)) / 2
    return Sizes(np.asarray(parts.any(axis=(0, 2))), norm1, norm2, magnitudes, step, rounding)


def _lowest_bit(parts: HostArray) -> HostArray:
    fraction, exponent = np.frexp(parts)
    bits = np.ldexp(fraction, 53).astype(np.int64)
    lowest = exponent - 54 + np.frexp(bits & -bits)[1]
    return np.asarray(lowest.min(axis=(0, 2), where=bits != 0, initial=_NO_BIT))


def moduli_needed(a: Survey, b: Survey, dtype: DType, normwise: bool) -> int:
    """The fewest moduli that keep every entry's error within 4 √k u times its yardstick.

    The real and the imaginary part of a complex product are each a sum of two real products, with
    2 k terms together.
    Unless the bound is `normwise`, each is held to it with a yardstick of its own.
    """
    info, k = np.finfo(dtype), a.sizes.magnitudes.shape[1]
    sums = [[(a.sizes, b.sizes)]]
    if a.parts and not normwise:
        sums += [[*zip(a.parts, parts, strict=True)] for parts in (b.parts, b.parts[::-1])]
    allowed = [
        tolerance(len(pairs) * k, dtype) * sum(x.yardstick(y, normwise) for x, y in pairs)
        for pairs in sums
    ]

    def suffices(count: int) -> bool:
        if a.room(count) <= 0:
            return False
        alpha, beta = a.spacing(count), b.spacing(count)
        if alpha[a.whole(info.nmant + 1)].any() or beta[b.whole(info.nmant + 1)].any():
            return False
        # Fewer may pass the bound too, but their errors would be larger than native ones.
        if count < usual_moduli(dtype) and (alpha.any() or beta.any()):
            return False
        errors = (sum(x.error(y, alpha, beta) for x, y in pairs) for pairs in sums)
        return all(np.all(error <= most) for error, most in zip(errors, allowed, strict=True))

    counts = range(1, len(MODULI) + 1)
    if (at := bisect_left(counts, True, key=suffices)) == len(counts):
        raise Refusal(NO_PROOF)
    _require_normal_range(a, b, counts[at], dtype)
    return counts[at]


def _require_normal_range(a: Survey, b: Survey, count: int, dtype: DType) -> None:
    """Each result is a multiple of 2**-(the two shifts), and no larger than the two norms."""
    if not (a.sizes.nonzero.any() and b.sizes.nonzero.any()):
        return
    info = np.finfo(dtype)
    least = -sum(x.shift(count)[x.sizes.nonzero].max() for x in (a, b))
    most = sum((x.exponent + np.frexp(x.sizes.norm2)[1])[x.sizes.nonzero].max() for x in (a, b))
    if least < info.minexp or most >= info.maxexp:
        raise Refusal(OUT_OF_RANGE)
