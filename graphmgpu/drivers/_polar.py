"""The polar decomposition."""

from functools import partial

from graphmgpu.drivers._basics import decomposed, has_room
from graphmgpu.drivers._blocks import hermitian_part
from graphmgpu.drivers._matrix import Matrix, copied, job, options, wait
from graphmgpu.drivers._qdwh import KEPT_MATRICES, polar_factor
from graphmgpu.drivers._qr import qr
from graphmgpu.drivers._tall import suits_a_sketch, suits_one_device
from graphmgpu.kernels import _decompositions
from graphmgpu.runtime.dask._progress import stage

#: From this order on, a GPU takes less time for the polar iteration than for an SVD in one task.
_ITERATED_FROM = 2500


def polar(a: Matrix, *, left: bool = False) -> list[Matrix]:
    """U and H with A = U H, or with A = H U if H is on the `left`."""
    m, n = a.shape
    shape_of_h = (m, m) if left else (n, n)
    if suits_small_svd(a) and has_room(shape_of_h):
        return decomposed(partial(_decompositions.polar, left), a, a.shape, shape_of_h)
    tall = a if m >= n else a.H
    if suits_small_svd(a):  # only H is too large for one device
        u = polar(tall)[0]
    elif suits_a_sketch(tall):
        q, r = qr_before_svd(tall)
        u = q @ polar(r)[0]
    else:
        job().reserve(KEPT_MATRICES * m * n * options().dtype.itemsize)
        (a,) = wait(copied(a))
        with stage("finding the polar factor"):
            u = polar_factor(a if m >= n else a.H)
    u = u if m >= n else u.H
    return [u, hermitian_part(a @ u.H if left else u.H @ a)]


def suits_small_svd(a: Matrix) -> bool:
    """Whether one task is to make a matrix's SVD."""
    return suits_one_device(a) and not (options().machine.cuda and min(a.shape) >= _ITERATED_FROM)


def qr_before_svd(a: Matrix) -> list[Matrix]:
    """Of a tall matrix. If R will be computed at the call, so is Q, which shares its work."""
    (m, n), (q, r) = a.shape, qr(a)
    if suits_small_svd(r):
        return [q, r]
    job().reserve((m + KEPT_MATRICES * n) * n * options().dtype.itemsize)
    return wait(q, r)
