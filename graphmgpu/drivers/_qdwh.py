"""The orthonormal polar factor, by the dynamically weighted Halley iteration QDWH (Nakatsukasa,
Bai and Gygi, 2010). For a Hermitian matrix, that factor is the matrix's sign.

Each step maps every singular value x to x (a + b x²) / (1 + c x²), with the weights that bring an
interval from `low` to 1 nearest to 1. The weight c is kept below 100 here, so that each step can
take a Cholesky factorization in place of a QR, and still be backward stable.
"""

from math import inf, sqrt

import numpy as np

from graphmgpu.drivers._basics import add_diagonal, cholesky, solve_triangular
from graphmgpu.drivers._blocks import hermitian_part, random
from graphmgpu.drivers._matrix import Matrix, options, wait
from graphmgpu.drivers._norms import frobenius_norm, unit_scales, with_gram

#: The weights are those for a `low` of at least this. Smaller values grow 19 times in a step.
_LEAST_LOW = 0.05
_MOST_STEPS = 60
#: The iteration and its callers keep about so many matrices of the full size at a time.
KEPT_MATRICES = 7


def polar_factor(a: Matrix, *, hermitian: bool = False) -> Matrix:
    """U with A = U H, for a kept matrix that is not wide. It is orthonormal at any rank."""
    n, tolerance = a.shape[1], sqrt(np.finfo(options().dtype).eps)
    x = _with_full_rank(a)
    x, gram, _ = with_gram(hermitian_part(x) if hermitian else x, usually=1)
    bound = float(frobenius_norm(gram))  # of the largest singular value's square
    x, gram = x * bound**-0.5, gram * (1 / bound)
    low = guess = 0.02 * n**-1.25  # few random matrices have a smaller singular value
    distance = inf
    for _step in range(_MOST_STEPS):
        x, low = _halley_step(x, gram, low)
        x, before, expected = (
            hermitian_part(x) if hermitian else x,
            distance,
            sqrt(n) * (1 - low**2),
        )
        x, gram, distance = with_gram(x, usually=expected)
        # In single precision, the rounding errors of a very large matrix may exceed the tolerance.
        if distance < tolerance or before / 2 < distance < 0.01:
            x = x - (x @ add_diagonal(gram, -1)) * 0.5  # a step of Newton and Schulz
            return wait(hermitian_part(x) if hermitian else x)[0]
        if distance > expected + tolerance:  # some singular values were below `low`
            low = guess
        if distance < 1 - tolerance:
            low = max(low, sqrt(1 - distance))
    raise np.linalg.LinAlgError(f"the polar iteration has not converged in {_MOST_STEPS} steps")


def _with_full_rank(a: Matrix) -> Matrix:
    """A multiple of A with a norm near 1, plus noise of the size of its rounding errors."""
    norm = frobenius_norm(a)
    scale, epsilon = unit_scales(norm), np.finfo(options().dtype).eps
    size = epsilon * norm * scale if norm else 1
    return a * float(scale) + random(a.shape) * float(size / sqrt(a.shape[0] * a.shape[1]))


def _halley_step(x: Matrix, gram: Matrix, low: float) -> tuple[Matrix, float]:
    a, b, c = _weights(max(low, _LEAST_LOW))
    r = cholesky(add_diagonal(gram, 1 / c))
    y = solve_triangular(r, solve_triangular(r, x, side="right"), trans="C", side="right")
    return b / c * x + (a - b / c) / c * y, min(1, low * (a + b * low**2) / (1 + c * low**2))


def _weights(low: float) -> tuple[float, float, float]:
    d = (4 * (1 - low**2) / low**4) ** (1 / 3)
    a = sqrt(1 + d) + sqrt(2 - d + 2 * (2 - low**2) / (low**2 * sqrt(1 + d)))
    return a, (a - 1) ** 2 / 4, (a + 1) ** 2 / 4 - 1
