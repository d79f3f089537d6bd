"""The SVD from a Hermitian eigenproblem of twice the order (Golub and Kahan, 1965).

The augmented matrix [[0, R], [R^H, 0]] has the eigenvalues s and -s for each singular value s of R,
with the eigenvectors [u, v] and [u, -v]. cuSOLVER solves that several times as fast as its SVD.
The arrays are NumPy's or CuPy's, and no matrix is wide.
"""

import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._batched import Batched

#: It takes so many squares of the shorter side, with the eigensolver's workspace.
SQUARES = 26


def singular_values(batched: Batched, a: Tile) -> Tile:
    return _solved(batched, batched.r_factor(a) if len(a) > a.shape[1] else a, False)[0]


def svd(batched: Batched, a: Tile) -> tuple[Tile, Tile, Tile]:
    """Rounding errors mix the eigenvectors of s and -s where s is small, which leaves neither U nor
    V orthonormal. One step of orthogonal iteration mends each column with those before it. It also
    damps the eigensolver's errors in the leading vectors, which weigh most in the residual.
    """
    q, r = batched.qr(a) if len(a) > (n := a.shape[1]) else (None, a)
    s, z = _solved(batched, r, True)
    u = _orthonormal(batched, (r @ z[0, n:, n:])[:, ::-1])
    v = _orthonormal(batched, r.conj().T @ u)
    return u if q is None else q @ u, s, v.conj().T


def _solved(batched: Batched, r: Tile, vectors: bool) -> tuple[Tile, Tile]:
    n = len(r)
    augmented = np.zeros_like(r, order="C", shape=(1, 2 * n, 2 * n))
    augmented[0, :n, n:], augmented[0, n:, :n] = r, r.conj().T
    w, z = batched.eigh(augmented, vectors)
    return (w[0, : n - 1 : -1] - w[0, :n]) / 2, z


def _orthonormal(batched: Batched, x: Tile) -> Tile:
    q, r = batched.qr(x)
    return np.where(r.diagonal().real < 0, -q, q)
