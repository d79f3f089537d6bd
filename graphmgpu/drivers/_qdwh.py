"""The orthonormal polar factor, by the dynamically weighted Halley iteration QDWH (Nakatsukasa,
Bai and Gygi, 2010). For a Hermitian matrix, that factor is the matrix's sign.

Each step maps every singular value x to x (a + b x²) / (1 + c x²), with the weights that bring an
interval from `low` to 1 nearest to 1. The weight c is kept below 100 here, so that each step can
take a Cholesky factorization in place of a QR, and still be backward stable.

Three steps take the values above a twentieth to 1. If few lie below that, they are deflated: their
subspace is found, and its polar factor is a far smaller problem of the same kind.
"""

from functools import partial
from math import ceil, inf, sqrt
from typing import Any

import numpy as np

from graphmgpu.drivers._basics import (
    add_diagonal,
    cholesky,
    decomposed,
    has_room,
    hermitian_product,
    solve_triangular,
)
from graphmgpu.drivers._blocks import hermitian_part, random, side_by_side
from graphmgpu.drivers._matrix import Matrix, options, wait
from graphmgpu.drivers._norms import column_norms, frobenius_norm, unit_scales, with_gram
from graphmgpu.drivers._orthonormal import orthonormalized
from graphmgpu.kernels import _decompositions

#: The weights are those for a `low` of at least this. Smaller values grow 19 times in a step.
_LEAST_LOW = 0.05
_MOST_STEPS = 60
#: The iteration and its callers keep about so many matrices of the full size at a time.
KEPT_MATRICES = 7
#: The squared distance of X^H X from the identity counts the singular values that are near 0.
#: They are deflated if they are at most this share of all. That takes a subspace with so many
#: dimensions for each, since many more are not yet 1 to the last digit.
_DEFLATED_SHARE, _DIMENSIONS = 0.02, 20
#: A larger share of all dimensions would cost more than another step.
_WIDEST = 0.2
_OVERSAMPLING = 8
#: So few columns take an SVD. They could not be deflated again, and might need many steps.
_NARROW = 128


def polar_factor(a: Matrix, *, hermitian: bool = False) -> Matrix:
    """U with A = U H, for a kept matrix that is not wide. It is orthonormal at any rank.

    The least singular value is not known. The distance of each Gram matrix from the identity shows
    how many lie below `low`, and near the end it gives a true bound.
    """
    n, epsilon = a.shape[1], float(np.finfo(options().dtype).eps)
    tidied = hermitian_part if hermitian else lambda x: x
    x, gram, _ = with_gram(tidied(_with_full_rank(a)), usually=1)
    norm, low, before = sqrt(_largest_eigenvalue(gram)), _LEAST_LOW, inf
    usual = np.arange(0.5, n) * (0.7 / n)  # for `explain`: a random matrix has as many near 0
    for _step in range(_MOST_STEPS):
        weights = _weights(low)
        x, norm = tidied(_halley_step(x, gram, norm, *weights)), 1
        low, usual = min(1, _mapped(low, *weights)), _mapped(usual, *weights)
        x, gram, distance = with_gram(x, usually=float(np.linalg.norm(1 - usual**2)))
        if distance**3 < 2 * epsilon:
            return _last_step(x, gram, hermitian, is_near=distance**2 < epsilon)
        # If more steps have not lessened their number, the small values are far below the rest.
        share = _WIDEST if distance > 0.99 * before else _DEFLATED_SHARE
        if distance**2 > n * (share + (1 - low**2) ** 2):
            low, before = _LEAST_LOW, distance
        elif (1 - low**2) ** 2 < epsilon:
            if v := _unconverged_subspace(gram, distance):
                x = _last_step(x, gram, hermitian, is_near=True)
                del gram
                x, is_done = _deflated(x, v, hermitian)
                if is_done:
                    return x
                x, gram, distance = with_gram(x, usually=0)
            low = _LEAST_LOW
        if distance < 1:
            low = max(low, sqrt(1 - distance))
    raise np.linalg.LinAlgError(f"the polar iteration has not converged in {_MOST_STEPS} steps")


def _unconverged_subspace(gram: Matrix, distance: float) -> Matrix | None:
    """An orthonormal basis for the range of E², with X^H X = I + E, or None if that is too wide.
    Outside that range, a step of Newton and Schulz leaves only rounding errors. This is the
    randomized range finder, with its test on new vectors (Halko, Martinsson and Tropp, 2011).
    """
    n, epsilon = gram.shape[0], float(np.finfo(options().dtype).eps)
    width = ceil(min(_DIMENSIONS * distance**2, _WIDEST * n)) + _OVERSAMPLING
    if 2 * width > n:
        return None
    (e,) = wait(add_diagonal(gram, -1))
    v = orthonormalized(e @ (e @ random((n, width), seed=2)))
    missed = random((n, _OVERSAMPLING), seed=3)
    for _power in range(2):  # projecting each product keeps its rounding errors out of the test
        missed = e @ missed
        missed = missed - v @ (v.H @ missed)
    return v if frobenius_norm(missed, usually=0) <= 10 * epsilon * (distance + 1) else None


def _deflated(x: Matrix, v: Matrix, hermitian: bool) -> tuple[Matrix, bool]:
    """X with X V replaced by its polar factor, and whether that is orthonormal.

    Where X V is tiny, its polar factor magnifies rounding errors. Those that lie in the range of
    the rest of X are removed, and so are those that are not Hermitian. That may shorten columns.
    """
    (y,) = wait(x @ v)
    if (width := v.shape[1]) <= _NARROW and has_room(y.shape):
        u = decomposed(partial(_decompositions.polar, False), y, y.shape, (width, width))[0]
        u = _last_step(u, u.H @ u, False, is_near=True)
    else:
        u = polar_factor(y)
    z = x.H @ u
    (z,) = wait(z - v @ (v.H @ z))
    (x,) = wait(x + (u - x @ z - y) @ v.H)
    removed = frobenius_norm(z, usually=0)
    if hermitian:
        removed += frobenius_norm(x - x.H, usually=0)
        (x,) = wait(hermitian_part(x))
    return x, removed**2 < np.finfo(options().dtype).eps


def _largest_eigenvalue(gram: Matrix) -> float:
    """An estimate by the power method, with a margin. If it is too low, that costs only a step."""
    z = gram @ (gram @ (gram @ random((gram.shape[0], 1))))
    before, after = column_norms(side_by_side(z, gram @ z))
    return 1.4 * float(after / before)


def _last_step(x: Matrix, gram: Matrix, hermitian: bool, *, is_near: bool) -> Matrix:
    """X / sqrt(I + E) by its series, for X^H X = I + E. The first term is Newton and Schulz's step.
    This also mends the rounding errors of the steps before.
    """
    e = add_diagonal(gram, -1)
    series = e * -0.5 if is_near else e * -0.5 + (e.H @ e) * 0.375
    return wait(x + (hermitian_product(x, series) if hermitian else x @ series))[0]


def _with_full_rank(a: Matrix) -> Matrix:
    """A multiple of A with a norm near 1, plus noise of the size of its rounding errors."""
    norm = frobenius_norm(a)
    scale, epsilon = unit_scales(norm), np.finfo(options().dtype).eps
    size = epsilon * norm * scale if norm else 1
    return a * float(scale) + random(a.shape) * float(size / sqrt(a.shape[0] * a.shape[1]))


def _halley_step(x: Matrix, gram: Matrix, norm: float, a: float, b: float, c: float) -> Matrix:
    """The step for X / `norm`."""
    r = cholesky(add_diagonal(gram, norm**2 / c))
    y = solve_triangular(r, solve_triangular(r, x, side="right"), trans="C", side="right")
    return b / c / norm * x + (a - b / c) * norm / c * y


def _mapped(x: Any, a: float, b: float, c: float) -> Any:
    """What a step makes of singular values."""
    return x * (a + b * x**2) / (1 + c * x**2)


def _weights(low: float) -> tuple[float, float, float]:
    d = (4 * (1 - low**2) / low**4) ** (1 / 3)
    a = sqrt(1 + d) + sqrt(2 - d + 2 * (2 - low**2) / (low**2 * sqrt(1 + d)))
    return a, (a - 1) ** 2 / 4, (a + 1) ** 2 / 4 - 1
