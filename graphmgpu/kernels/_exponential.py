"""The matrix exponential, by scaling and squaring (Al-Mohy and Higham, 2009).

exp(A) is r(A / 2^s) squared s times, where r is the Padé approximant of degree 13. The method is
written with NumPy's functions, so it takes a stack in NumPy or CuPy, and a `gm.Array` too.
"""

from collections.abc import Callable
from math import comb, factorial, log2, perm
from typing import Any, NamedTuple

import numpy as np

from graphmgpu.backends._base import Stream, Tile
from graphmgpu.backends._batched import Batched, Outcome
from graphmgpu.kernels._decompositions import require_finite
from graphmgpu.kernels._structures import diagonal_numbers

_DEGREE = 13
#: The coefficients of the approximant's numerator.
_B = [comb(_DEGREE, k) / perm(2 * _DEGREE, k) for k in range(_DEGREE + 1)]
#: Up to this norm, the approximant's backward error is below a rounding unit of a double.
_THETA = 4.25
#: The logarithm of that error's leading coefficient, in rounding units.
_LOG_ERROR = 53 + log2(
    factorial(_DEGREE) ** 2 / (factorial(2 * _DEGREE) * factorial(2 * _DEGREE + 1))
)


class Tools(NamedTuple):
    """What differs between the kinds of arrays."""

    identity: Any  # of booleans
    solve: Callable[[Any, Any], Any]
    kept: Callable[[Any], Any] = lambda x: x  # computes a lazy array
    #: Computes one number for each matrix, in the form with which arithmetic is the fastest.
    read: Callable[[Any], Any] = lambda x: x


def of_stack(batched: Batched, a: Tile) -> Outcome:
    tools = Tools(diagonal_numbers(a) == 0, lambda q, p: batched.getrs(*batched.getrf(q), p, "N"))
    return Outcome(exponential(a, tools))


def of_one(_: Stream, a: Tile) -> Tile:
    return exponential(a, Tools(diagonal_numbers(a) == 0, np.linalg.solve))


def exponential(a: Any, tools: Tools) -> Any:
    """Each number below belongs to one matrix, and broadcasts against it."""
    kept, read, real = tools.kept, tools.read, np.finfo(a.dtype).dtype
    require_finite(norm := read(_norm(a)))
    powers = _even_powers(a, kept)
    # For a matrix that is far from normal, this is much less than its norm.
    size = np.maximum(read(_norm(powers[1])) ** (1 / 4), read(_norm(powers[2])) ** (1 / 6))
    is_in_range = np.isfinite(size)
    s = np.ceil(np.log2(np.maximum(np.where(is_in_range, size, norm) / _THETA, 1)))
    s = _against_cancellation(s, a, norm, tools)
    if not (most := int(s.max())):
        return kept(_pade(a, powers, tools))
    factor = np.exp2(-s).astype(real)
    if is_in_range.all():
        powers = [kept(x * factor**k * factor**k) for k, x in enumerate(powers, 1)]
    else:
        powers = _even_powers(a * factor, kept)
    x = kept(_pade(a * factor, powers, tools))
    # Each squaring would double the errors on a triangle's diagonal, whose exponential is known.
    is_triangular = read(_is_zero(np.tril(a, -1)) | _is_zero(np.triu(a, 1)))
    diagonal = kept(np.diagonal(a, 0, -2, -1)[..., None]) if is_triangular.any() else None
    for done in range(1, most + 1):
        x = x @ x if done <= s.min() else np.where(done <= s, x @ x, x)
        if diagonal is not None:
            exact = np.exp(diagonal * np.exp2(np.minimum(done - s, 0)).astype(real))
            x = np.where(tools.identity & is_triangular, exact, x)
        x = kept(x)
    return x


def _norm(x: Any) -> Any:
    """The 1-norm."""
    return abs(x).sum(axis=-2, dtype=float, keepdims=True).max(axis=-1, keepdims=True)


def _is_zero(x: Any) -> Any:
    return abs(x).max(axis=(-2, -1), keepdims=True) == 0


def _even_powers(a: Any, kept: Callable[[Any], Any]) -> list[Any]:
    a2 = kept(a @ a)
    a4 = kept(a2 @ a2)
    return [a2, a4, kept(a4 @ a2)]


def _against_cancellation(s: Any, a: Any, norm: Any, tools: Tools) -> Any:
    """More squarings, if the error bound fails for the sizes of A's entries. Powers that are small
    only by cancellation have large rounding errors.
    """
    if (norm <= _THETA * np.exp2(s)).all():
        return s
    norm = np.maximum(norm, _THETA)
    sizes = tools.kept(abs(a) / norm)
    sums = sizes.sum(axis=-2, keepdims=True)
    for _ in range(2 * _DEGREE):
        sums = sums @ sizes
    of_power = np.log2(np.maximum(tools.read(sums.max(-1, keepdims=True)), np.finfo(float).tiny))
    return np.maximum(s, np.ceil(np.log2(norm) + (_LOG_ERROR + of_power) / (2 * _DEGREE)))


def _pade(a: Any, powers: list[Any], tools: Tools) -> Any:
    a2, a4, a6 = powers

    def polynomial(b: list[float]) -> Any:
        """In A², of degree 6."""
        high = a6 @ (b[6] * a6 + b[5] * a4 + b[4] * a2)
        return high + b[3] * a6 + b[2] * a4 + b[1] * a2 + b[0] * tools.identity.astype(a.dtype)

    odd, even = tools.kept(a @ polynomial(_B[1::2])), tools.kept(polynomial(_B[::2]))
    return tools.solve(even - odd, even + odd)
