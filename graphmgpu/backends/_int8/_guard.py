"""The guard, which finds the moduli that prove each entry of a block product accurate enough.

It sees a product as rows of A and rows of B's transpose, so both operands are treated alike.
"""

from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.backends._int8._balance import scaled
from graphmgpu.backends._int8._repair import (
    NO_PROOF,
    NOT_FINITE,
    OUT_OF_RANGE,
    Verdict,
    cheapest,
    refusal,
)
from graphmgpu.backends._int8._residues import Moduli, moduli_for
from graphmgpu.program._dtypes import DType
from graphmgpu.program._emulation import Prices, usual_moduli

#: The proof is evaluated in floats. This factor covers 16 roundings in single precision.
_SAFETY = 1 + 2.0**-20
#: Magnitudes are clipped at this multiple of their row's mean, so that most keep several bits.
_CLIP = 6
#: Within this, a GPU can sum the squares of a row without scaling it first.
_WIDEST_EXPONENT = 400
#: The lowest bit of a row of zeros, which any scale leaves whole.
_NO_BIT = 2**20


def room_of(moduli: Moduli) -> float:
    """The greatest 2-norm of two rows of integers whose product these moduli can hold."""
    return sqrt(prod(moduli) / 2) / _SAFETY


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
    """What the guard knows of each row of an operand. An unusable row counts as one of zeros."""

    unusable: HostArray  # 0, or `NOT_FINITE` or `OUT_OF_RANGE`
    exponent: HostArray  # real and imaginary parts are all below 2**exponent
    lowest_bit: HostArray  # and they are all multiples of 2**lowest_bit
    whole: HostArray  # before any balancing, it held only whole numbers that the dtype holds
    sizes: Sizes  # of the entries' absolute values
    parts: tuple[Sizes, ...]  # of their real and their imaginary parts, if they are complex

    @property
    def nbytes(self) -> int:
        return 4 * self.exponent.nbytes + sum(x.nbytes for x in (self.sizes, *self.parts))

    def shift(self, moduli: Moduli) -> HostArray:
        """The power of two by which each row is multiplied before it is rounded. It is the largest
        at which the moduli can hold the product of any two rounded rows.
        """
        norms = np.where(self.sizes.nonzero, self.sizes.norm2, 1)
        return np.asarray(np.frexp(self.room(moduli) / norms)[1] - 1 - self.exponent)

    def room(self, moduli: Moduli) -> float:
        """The greatest 2-norm that a scaled row may have before it is rounded."""
        return room_of(moduli) - self.sizes.rounding * sqrt(self.sizes.magnitudes.shape[1])

    def spacing(self, moduli: Moduli) -> HostArray:
        """Each row is rounded to multiples of this. It is 0 where that changes nothing."""
        shift = self.shift(moduli)
        return np.where(self.lowest_bit + shift >= 0, 0, np.ldexp(1.0, -shift - self.exponent))

    def allows(self, moduli: Moduli, dtype: DType) -> bool:
        """Whole numbers are never rounded. Fewer moduli than usual may pass the bound with rounded
        rows too, but their errors would be larger than native ones.
        """
        exact = self.whole | (len(moduli) < usual_moduli(dtype))
        return self.room(moduli) > 0 and not self.spacing(moduli)[exact].any()

    @property
    def peak(self) -> HostArray:
        """The fewer entries stand out in a row, the larger this is, and the more rounding loses."""
        return np.asarray(self.sizes.norm2 / np.where(self.sizes.nonzero, self.sizes.norm1, 1))

    @property
    def norm_exponents(self) -> HostArray:
        """The 2-norm of each row that is not zero is below 2 to this power, and at least half."""
        return np.asarray((self.exponent + np.frexp(self.sizes.norm2)[1])[self.sizes.nonzero])


def parts_of(x: HostArray, scales: HostArray | None = None) -> HostArray:
    """A stack in float64: x itself, or its real and its imaginary part, balanced by the scales."""
    parts = np.array([x.real, x.imag] if x.dtype.kind == "c" else [x], np.float64)
    return parts if scales is None else scaled(parts, scales)


def surveyed(x: HostArray, scales: HostArray | None = None) -> Survey:
    given = parts_of(x)
    whole = (given == np.rint(given)) & (abs(given) < 2.0 ** (np.finfo(x.dtype).nmant + 1))
    parts = given if scales is None else parts_of(x, scales)
    largest = abs(parts).max(axis=(0, 2))
    extreme = abs(np.frexp(largest)[1]) > _WIDEST_EXPONENT
    unusable = np.select([~np.isfinite(largest), extreme], [NOT_FINITE, OUT_OF_RANGE])
    parts[:, unusable > 0] = largest[unusable > 0] = 0
    exponent = np.frexp(largest)[1]
    each = tuple(_sizes_of(part[None], exponent) for part in parts if len(parts) > 1)
    sizes = _sizes_of(parts, exponent)
    return Survey(unusable, exponent, _lowest_bit(parts), whole.all(axis=(0, 2)), sizes, each)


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


def verdict_on(a: Survey, b: Survey, dtype: DType, normwise: bool, prices: Prices) -> Verdict:
    """The cheapest way to keep every emulated entry's error within 4 √k u times its yardstick.

    The real and the imaginary part of a complex product are each a sum of two real products, with
    2 k terms together. Unless the bound is `normwise`, each is held to it with a yardstick of its
    own. An entry that fails counts against its row or its column, whichever has the higher peak.
    """
    moduli, k = moduli_for(dtype), a.sizes.magnitudes.shape[1]
    sums = [[(a.sizes, b.sizes)]]
    if a.parts and not normwise:
        sums += [[*zip(a.parts, parts, strict=True)] for parts in (b.parts, b.parts[::-1])]
    allowed = [
        tolerance(len(pairs) * k, dtype) * sum(x.yardstick(y, normwise) for x, y in pairs)
        for pairs in sums
    ]
    counts = range(1, len(moduli) + 1)
    while counts and not all(x.allows(moduli[: counts.start], dtype) for x in (a, b)):
        counts = counts[1:]
    rows, columns = np.zeros_like(a.unusable), np.zeros_like(b.unusable)
    row_is_blamed = a.peak[:, None] >= b.peak
    for count in counts:
        alpha, beta = a.spacing(moduli[:count]), b.spacing(moduli[:count])
        errors = (sum(x.error(y, alpha, beta) for x, y in pairs) for pairs in sums)
        failed = (np.array([*errors]) > np.array(allowed)).any(axis=0)
        if not failed.any():
            break
        need = count + 1 if count < len(moduli) else NO_PROOF
        rows[(failed & row_is_blamed).any(axis=1)] = need
        columns[(failed & ~row_is_blamed).any(axis=0)] = need
    verdict = cheapest(
        np.maximum(rows, a.unusable), np.maximum(columns, b.unusable), counts, prices
    )
    if not (a.sizes.nonzero.any() and b.sizes.nonzero.any()):
        return verdict
    lowest, highest = (sum(end(x.norm_exponents) for x in (a, b)) for end in (min, max))
    return within_range(verdict, lowest, highest, dtype)


def within_range(verdict: Verdict, lowest: int, highest: int, dtype: DType) -> Verdict:
    """The verdict, unless a result could overflow or be subnormal. The exponents of the 2-norms of
    a row and a column add up to between `lowest` and `highest`. A result is below the product of
    the two norms, and is a multiple of at least 2 / P times that, for moduli whose product is P.
    """
    info, bits = np.finfo(dtype), prod(moduli_for(dtype)[: verdict.moduli]).bit_length()
    normal = highest < info.maxexp and lowest - 1 - bits >= info.minexp
    return verdict if normal or not verdict.moduli else refusal(OUT_OF_RANGE)
