"""Large integers as their residues, which fit in 8 bits, and back by the Chinese remainder theorem.

The large integers are held in float64. Every step is exact but for the last rounding of `joined`.
"""

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.program._dtypes import DType

Moduli = tuple[int, ...]

#: No two have a common factor.
REAL_MODULI: Moduli = (
    *(256, 255, 253, 251, 247, 241, 239, 233, 229, 227),
    *(223, 217, 211, 199, 197, 193, 191, 181, 179, 173),
)
#: Nor have these. Each is odd, and -1 has a square root modulo it.
COMPLEX_MODULI: Moduli = (
    *(241, 233, 229, 221, 205, 197, 193, 181, 173, 157, 149),
    *(137, 113, 109, 101, 97, 89, 73, 61, 53, 37, 29),
)
#: The base in which larger integers are written. A sum of one digit times one residue for each
#: modulus is below 2**53, so float64 holds it.
BASE = 2**40


def moduli_for(dtype: DType) -> Moduli:
    """A product takes the first few. They identify an integer below half their product in size."""
    return COMPLEX_MODULI if dtype.kind == "c" else REAL_MODULI


@cache
def root_of_minus_one(modulus: int) -> int:
    """With this r, the complex integer a + ib has the two residues a + rb and a - rb. Those of a
    product are the products of those of its factors, so it takes two real products.
    """
    return next(r for r in range(modulus) if (r * r + 1) % modulus == 0)


def part_factors(modulus: int) -> tuple[int, int]:
    """The real part is the first times the sum of the two residues, and the imaginary part is the
    second times their difference.
    """
    return pow(2, -1, modulus), pow(2 * root_of_minus_one(modulus), -1, modulus)


def reduced(x: HostArray, modulus: int) -> HostArray:
    """The residues from -128 to 127 of integers below 2**48 in size."""
    rest = x - modulus * np.rint(x / modulus)
    return np.asarray(rest.astype(np.int16).astype(np.int8))  # 128 becomes -128


def residues_of(x: HostArray, moduli: Moduli) -> HostArray:
    """One plane for each modulus, of integers below 2**78 in size."""
    high = np.rint(x / BASE)
    low = x - high * BASE
    return np.stack([reduced(high * (BASE % m) + low, m) for m in moduli])


def weights_of(moduli: Moduli) -> list[int]:
    """For each modulus, the integer that leaves 1 for it, and 0 for the others."""
    whole = prod(moduli)
    return [whole // m * pow(whole // m, -1, m) for m in moduli]


def part_weights(moduli: Moduli, part: int) -> list[int]:
    """The weights of the sums of a complex number's two residues, which give its real part, or for
    part 1 of their differences, which give its imaginary part.
    """
    pairs = zip(moduli, weights_of(moduli), strict=True)
    return [part_factors(m)[part] * weight % prod(moduli) for m, weight in pairs]


def digits_of(numbers: Sequence[int], moduli: Moduli) -> HostArray:
    """In `BASE`, the lowest first, in a column for each number up to the moduli's product."""
    places = [BASE**at for at in range(len(moduli)) if BASE**at <= prod(moduli)]
    return np.array([[x // place % BASE for x in numbers] for place in places], float)


def joined(residues: Sequence[HostArray], moduli: Moduli) -> HostArray:
    """The integers of the least size that have these residues. Those that float64 can hold are
    exact, and the others are within three quarters of their last place.
    """
    table = digits_of([prod(moduli), *weights_of(moduli)], moduli)
    digits = np.tensordot(table[:, 1:], np.array(residues, float), 1)
    multiples = np.rint(_value(digits) / prod(moduli))
    digits -= np.multiply.outer(table[:, 0], multiples)
    for at in range(len(digits) - 1):  # so that no lower digit can cancel a higher one
        carry = np.rint(digits[at] / BASE)
        digits[at] -= carry * BASE
        digits[at + 1] += carry
    return _value(digits)


def _value(digits: HostArray) -> HostArray:
    value: HostArray = digits[-1]
    for digit in digits[-2::-1]:
        value = value * BASE + digit
    return value
