"""The singular value decomposition. `kernels._signs` says which signs its vectors get."""

from functools import partial

import numpy as np

from graphmgpu.algorithms._copies import ResultType
from graphmgpu.drivers._basics import decomposed, has_room, on_one_device
from graphmgpu.drivers._eigh import eigh
from graphmgpu.drivers._matrix import Matrix, copied, options, wait, with_options
from graphmgpu.drivers._polar import polar, qr_before_svd, suits_small_svd
from graphmgpu.drivers._qr import r_factor
from graphmgpu.drivers._signs import signed_singular_vectors
from graphmgpu.drivers._splitting import Subset
from graphmgpu.drivers._tall import is_long, suits_one_device
from graphmgpu.kernels import _decompositions
from graphmgpu.kernels._eigen import Problem
from graphmgpu.program._dtypes import DType
from graphmgpu.program._steps import Effort


def svd(a: Matrix) -> list[Matrix]:
    """U, S and V^H. A long matrix is first reduced to its R factor."""
    if suits_small_svd(a):
        return _small_svd(a)
    tall = a if (is_tall := a.shape[0] >= a.shape[1]) else a.H
    if not is_long(a):
        u, s, v = _by_polar_factor(tall, vectors=True)
        u, vh = (u, copied(v.H)) if is_tall else (v, copied(u.H))
        u, vh = signed_singular_vectors(u, vh)
        return wait(u, s, vh)
    q, r = qr_before_svd(tall)
    u, s, vh = svd(r if is_tall else r.H)
    if is_tall:
        return [q @ u, s, vh]
    u, vh = signed_singular_vectors(u, vh @ q.H)
    return [u, s, vh]


def singular_values(a: Matrix, *, lazy: bool = False) -> Matrix:
    """If they are to be `lazy`, they are so wherever a worker has room, though that is slower."""
    tall = a if a.shape[0] >= a.shape[1] else a.T
    if is_long(a) and not suits_one_device(a):
        a = tall = r_factor(tall)
    if not (suits_one_device(a) if lazy else suits_small_svd(a)):
        return _by_polar_factor(tall, vectors=False)[0]
    values = ResultType((min(a.shape),), np.finfo(options().dtype).dtype)
    return decomposed(_decompositions.singular_values, a, values)[0]


def _by_polar_factor(a: Matrix, *, vectors: bool) -> list[Matrix]:
    """U, S and V, or S alone, of a matrix that is not wide. This is QDWH-SVD (Nakatsukasa and
    Higham, 2013): with A = P H and H = V S V^H, U is P V.
    """
    n, dtype = a.shape[1], options().dtype
    with with_options(dtype=_working_dtype(a)):
        p, h = polar(a)
        w, *v = eigh(h * -1, problem=Problem(vectors=vectors), wanted=Subset(range(n)))
        gives = [ResultType((n,), np.finfo(dtype).dtype)]
        (s,) = on_one_device(_decompositions.negated_without_sign, w, gives=gives, effort=Effort())
        if not vectors:
            return wait(s)
        u = p @ v[0]
    return [u, s, *v] if u.dtype == dtype else [copied(u), s, copied(v[0])]


def _small_svd(a: Matrix) -> list[Matrix]:
    (m, n), dtype = a.shape, options().dtype
    k, info = min(m, n), np.finfo(dtype)
    gives = ResultType((m, k), dtype), ResultType((k,), info.dtype), ResultType((k, n), dtype)
    with with_options(dtype=_working_dtype(a)):
        return decomposed(partial(_decompositions.svd, float(info.eps)), a, *gives)


def _working_dtype(a: Matrix) -> DType:
    """It has double precision if one worker has room, as NumPy's SVD has. In single precision,
    cuSOLVER loses ten rounding units.
    """
    wide = np.result_type(options().dtype, float)
    return wide if has_room(a.shape, dtype=wide) else options().dtype
