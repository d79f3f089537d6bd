"""Orthonormal bases of any size, by shifted CholeskyQR (Fukaya et al., 2020)."""

from collections.abc import Callable
from math import sqrt

import numpy as np

from graphmgpu.drivers._basics import add_diagonal, cholesky, solve_triangular
from graphmgpu.drivers._matrix import Matrix, options, wait
from graphmgpu.drivers._norms import frobenius_norm, with_gram

#: The shift is so many times the rounding errors that a Gram matrix usually has.
_SHIFT = 8
_MOST_STEPS = 30


def orthonormalized(x: Matrix, *, project: Callable[[Matrix], Matrix] | None = None) -> Matrix:
    """Q with X = Q R for an upper triangular R. X has full rank, at any condition.

    The shift lets each Cholesky factorization succeed. A step then divides the condition by about
    the root of 1 / epsilon, until one step without a shift is enough.

    If X lies in a subspace, give a function to `project` on that. Each step is then projected
    again, since it magnifies the rounding errors that lie outside the subspace too.
    """
    (m, n), epsilon = x.shape, float(np.finfo(options().dtype).eps)
    for step in range(_MOST_STEPS):
        x, gram, distance = with_gram(x, usually=0 if step else n)
        if distance < 0.5:
            return wait(solve_triangular(cholesky(gram), x, side="right"))[0]
        shift = _SHIFT * sqrt(m / n) * epsilon * float(frobenius_norm(gram))
        x = solve_triangular(cholesky(add_diagonal(gram, shift)), x, side="right")
        x = project(x) if project else x
    raise np.linalg.LinAlgError(f"the columns are not orthonormal after {_MOST_STEPS} steps")
