"""The orthonormal polar factor, by the dynamically weighted Halley iteration QDWH (Nakatsukasa,
Bai and Gygi, 2010). For a Hermitian matrix, that factor is the matrix's sign.

Each step maps every singular value x to x (a + b x²) / (1 + c x²), with the weights that bring an
interval from `low` to 1 nearest to 1. The weight c is kept below 100 here, so that each step can
take a Cholesky factorization in place of a QR, and still be backward stable.
"""

from math import sqrt

import numpy as np

from graphmgpu.drivers._basics import add_diagonal, cholesky, solve_triangular
from graphmgpu.drivers._blocks import hermitian_part, random, side_by_side
from graphmgpu.drivers._matrix import Matrix, options, wait
from graphmgpu.drivers._norms import column_norms, frobenius_norm, unit_scales, with_gram

#: The weights are those for a `low` of at least this. Smaller values grow 19 times in a step.
_LEAST_LOW = 0.05
_MOST_STEPS = 60
#: The iteration and its callers keep about so many matrices of the full size at a time.
KEPT_MATRICES = 7


def polar_factor(a: Matrix, *, hermitian: bool = False) -> Matrix:
    """U with A = U H, for a kept matrix that is not wide. It is orthonormal at any rank.

    The least singular value is only guessed. The distance of each Gram matrix from the identity
    shows whether the guess was too high, and near the end it gives a true bound.
    """
    n, epsilon = a.shape[1], float(np.finfo(options().dtype).eps)
    tidied = hermitian_part if hermitian else lambda x: x
    x, gram, _ = with_gram(tidied(_with_full_rank(a)), usually=1)
    norm = sqrt(_largest_eigenvalue(gram))
    low = guess = 0.04 / n  # few random matrices have a smaller singular value
    for _step in range(_MOST_STEPS):
        (x, low), norm = _halley_step(x, gram, low, norm), 1
        expected = sqrt(n) * (1 - low**2)
        x, gram, distance = with_gram(tidied(x), usually=expected)
        if distance**3 < 2 * epsilon:
            return wait(tidied(_last_step(x, gram, is_near=distance**2 < epsilon)))[0]
        if distance > expected + sqrt(epsilon):
            low = guess
        if distance < 1 - sqrt(epsilon):
            low = max(low, sqrt(1 - distance))
    raise np.linalg.LinAlgError(f"the polar iteration has not converged in {_MOST_STEPS} steps")


def _largest_eigenvalue(gram: Matrix) -> float:
    """An estimate by the power method, with a margin. If it is too low, that costs only a step."""
    z = gram @ (gram @ (gram @ random((gram.shape[0], 1))))
    before, after = column_norms(side_by_side(z, gram @ z))
    return 1.4 * float(after / before)


def _last_step(x: Matrix, gram: Matrix, *, is_near: bool) -> Matrix:
    """X / sqrt(I + E) by its series, for X^H X = I + E. The first term is Newton and Schulz's step.
    This also mends the rounding errors of the steps before.
    """
    e = add_diagonal(gram, -1)
    return x + x @ (e * -0.5 if is_near else e * -0.5 + (e.H @ e) * 0.375)


def _with_full_rank(a: Matrix) -> Matrix:
    """A multiple of A with a norm near 1, plus noise of the size of its rounding errors."""
    norm = frobenius_norm(a)
    scale, epsilon = unit_scales(norm), np.finfo(options().dtype).eps
    size = epsilon * norm * scale if norm else 1
    return a * float(scale) + random(a.shape) * float(size / sqrt(a.shape[0] * a.shape[1]))


def _halley_step(x: Matrix, gram: Matrix, low: float, norm: float) -> tuple[Matrix, float]:
    """The step for X / `norm`, and what it makes of `low`."""
    a, b, c = _weights(max(low, _LEAST_LOW))
    r = cholesky(add_diagonal(gram, norm**2 / c))
    y = solve_triangular(r, solve_triangular(r, x, side="right"), trans="C", side="right")
    x = b / c / norm * x + (a - b / c) * norm / c * y
    return x, min(1, low * (a + b * low**2) / (1 + c * low**2))


def _weights(low: float) -> tuple[float, float, float]:
    d = (4 * (1 - low**2) / low**4) ** (1 / 3)
    a = sqrt(1 + d) + sqrt(2 - d + 2 * (2 - low**2) / (low**2 * sqrt(1 + d)))
    return a, (a - 1) ** 2 / 4, (a + 1) ** 2 / 4 - 1
