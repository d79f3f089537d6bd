"""The largest singular values and their vectors."""

import numpy as np

from graphmgpu.drivers._basics import corner
from graphmgpu.drivers._matrix import Matrix, job
from graphmgpu.drivers._qr import qr
from graphmgpu.drivers._svd import svd
from graphmgpu.graph._operand import private

_POWER_STEPS = 4
_FEWEST_EXTRA_COLUMNS = 10


def leading_svd(a: Matrix, *, k: int, seed: int) -> list[Matrix]:
    """The k largest singular values and their vectors, by randomized subspace iteration (Halko,
    Martinsson and Tropp, 2009).
    """
    shape = a.shape[1], min(k + max(k, _FEWEST_EXTRA_COLUMNS), *a.shape)
    start = private(np.random.default_rng(seed).standard_normal(shape, np.float32), job().context)
    q, _ = qr(a @ Matrix.of(start))
    for _step in range(_POWER_STEPS):
        z, _ = qr(a.H @ q)
        q, _ = qr(a @ z)
    u, s, vh = svd(q.H @ a)
    return [
        q @ corner(u, shape[1], k),
        corner(s.as_columns(), k, 1, shown=(0,)),
        corner(vh, k, shape[0]),
    ]
