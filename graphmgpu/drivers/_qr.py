"""The QR factorization. R has no negative entry on its diagonal."""

from math import sqrt

import numpy as np

from graphmgpu.algorithms import _signs, _sketches
from graphmgpu.drivers._basics import corner, decomposed, solve_triangular
from graphmgpu.drivers._blocks import constant, random
from graphmgpu.drivers._matrix import Matrix, copied, job, options, run, wait
from graphmgpu.drivers._norms import column_norms, unit_scales
from graphmgpu.drivers._orthonormal import orthonormalized
from graphmgpu.drivers._tall import (
    ONE_STEP_FROM,
    checked,
    fused,
    gram,
    in_double_precision,
    is_nearly_singular,
    is_stored,
    preconditioner,
    small_cholesky,
    small_product,
    streamed_cholesky_qr,
    suits_a_sketch,
    suits_one_device,
)
from graphmgpu.kernels import _decompositions
from graphmgpu.plan._conditions import after, when
from graphmgpu.runtime.dask._progress import stage

#: Two Cholesky steps are enough if the Gram matrix's least eigenvalue is so many times its rounding
#: errors, which are about one epsilon for each column.
_MARGIN = 2**10
#: Shifted CholeskyQR keeps about so many matrices of the full size at a time.
_KEPT_MATRICES = 6


def qr(a: Matrix) -> list[Matrix]:
    m, n = a.shape
    if suits_one_device(a):  # Householder's method
        return decomposed(_decompositions.qr, a, (m, min(m, n)), (min(m, n), n))
    if m < n:
        q, _ = qr(corner(a, m, m))
        return [q, _r_for(q, a)]
    return randomized_cholesky_qr2(a) if suits_a_sketch(a) else shifted_cholesky_qr(a)


def _r_for(q: Matrix, a: Matrix) -> Matrix:
    return run("band", options(), _signs.as_r_factor, q.H @ a)


def shifted_cholesky_qr(a: Matrix) -> list[Matrix]:
    """A = Q R for a matrix that is not wide, of any size, condition and rank.

    Each column is scaled to a length near 1, so that its errors are small beside its own length,
    as Householder's are. Noise of the size of those errors then gives the matrix full rank.
    """
    (m, n), dtype = a.shape, options().dtype
    job().reserve(_KEPT_MATRICES * m * n * dtype.itemsize)
    (a,) = wait(copied(a))
    norms = column_norms(a)
    scales = unit_scales(norms)
    sizes = np.where(norms > 0, np.finfo(dtype).eps * norms * scales, 1) / sqrt(m)
    with stage("making orthonormal columns"):
        q = orthonormalized(a * constant(scales) + random(a.shape) * constant(sizes))
    return [q, *wait(_r_for(q, a))]


def randomized_cholesky_qr2(a: Matrix) -> list[Matrix]:
    """A = Q R for a tall matrix of any condition and rank.

    Randomized CholeskyQR (Balabanov, 2022) divides A by the R factor of its sketch. CholeskyQR2
    (Fukaya et al., 2014) then makes that quotient orthonormal. Each of the two is cut short if a
    Gram matrix shows that it would gain nothing.
    """
    least = min(ONE_STEP_FROM, _MARGIN * a.shape[1] * float(np.finfo(options().dtype).eps))
    own_gram = gram(a) if is_stored(a) else None
    is_ill = own_gram and is_nearly_singular(own_gram, least=least)

    def preconditioned() -> list[Matrix]:
        divisor, noise, r0 = preconditioner(a)
        b = solve_triangular(divisor, _with_noise(a, noise), side="right")
        return [b, checked(gram(b)), r0]

    b, g, r0 = when(is_ill, preconditioned, otherwise=[a, own_gram, None])
    c1 = small_cholesky(g)
    q1 = solve_triangular(c1, b, side="right")
    (r1,) = when(is_ill, lambda: [small_product(c1, r0)], otherwise=[c1])

    def second_step() -> list[Matrix]:
        """The first has lost the square of B's condition. This one loses nothing."""
        c2 = small_cholesky(gram(q1), second=True)
        return [solve_triangular(c2, q1, side="right"), small_product(c2, r1)]

    q, r = when(is_nearly_singular(g), second_step, otherwise=[q1, r1])
    return fused(q, r, of=[a])


def _with_noise(a: Matrix, noise: Matrix) -> Matrix:
    noisy = run("rows", options(), _sketches.with_noise, a, noise)
    # Rows that are not stored would otherwise be read long before they can be divided.
    return noisy if is_stored(a) else after(corner(noise, 1, 1, shown=()), noisy)


def r_factor(a: Matrix) -> Matrix:
    (m, n), dtype = a.shape, options().dtype
    if suits_one_device(a):
        return decomposed(_decompositions.r_factor, a, (min(m, n), n))[0]
    with in_double_precision():
        if m > n and suits_a_sketch(a):
            return fused(streamed_cholesky_qr(a, dtype=dtype)[0], of=[a])[0]
    return qr(a)[1]
