"""The SVD from the augmented matrix, with LAPACK's eigensolver and with cuSOLVER's."""

import numpy as np
import pytest
from helpers import FLOATS, random

import graphmgpu as gm
from graphmgpu.backends import _augmented
from graphmgpu.backends._batched import Batched

N = 90
SPECTRA = {
    "even": np.linspace(1, 2, N),
    "graded": np.geomspace(1, 1e-20, N),
    "low rank": np.arange(N) < 4,
    "one zero": np.arange(N) > 0,
    "just above rounding errors": np.where(np.arange(N) < 9, 1, 2e-15),
}


def matrices(rows, dtype):
    u, v = (np.linalg.qr(random((m, N), dtype, seed))[0] for seed, m in enumerate((rows, N)))
    yield from ((u * s @ v.T).astype(dtype) for s in SPECTRA.values())
    yield from (make((rows, N), dtype) for make in (np.zeros, np.ones))
    yield np.eye(rows, N, 1, dtype)


def residual(a, u, s, vh):
    return np.linalg.norm(u * s @ vh - a, axis=0).max()


def assert_is_svd(a, u, s, vh, values):
    expected, unit = np.linalg.svd(a, compute_uv=False), np.finfo(a.dtype).eps
    assert (np.diff(s) <= 0).all()
    assert not np.signbit(s).any()
    for found in s, values:
        assert abs(found - expected).max() <= 20 * unit * expected[0]
    lapacks = residual(a, *np.linalg.svd(a, full_matrices=False))
    assert residual(a, u, s, vh) <= max(10 * lapacks, 20 * unit * expected[0])
    for q in u, vh.T:
        assert abs(q.conj().T @ q - np.eye(len(s))).max() <= 50 * unit


@pytest.mark.parametrize("rows", [N, 2 * N])
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_spectrum(dtype, rows):
    for a in matrices(rows, dtype):
        assert_is_svd(a, *_augmented.svd(Batched(), a), _augmented.singular_values(Batched(), a))


def test_the_eigensolvers_errors_do_not_reach_the_residual():
    class Inexact(Batched):
        def eigh(self, a, vectors):
            w, z = super().eigh(a, vectors)
            return w, z + 1e-13 * random(z.shape)

    a = random((N, N))
    a[:, 1] += 1e6
    assert residual(a, *_augmented.svd(Inexact(), a)) <= 20 * np.finfo(float).eps * 1e6 * N**0.5


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [N, 2 * N])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_gpu_takes_it(monkeypatch, dtype, rows):
    monkeypatch.delattr("graphmgpu.backends._cuda._cusolver.SolverHandle.gesvd")
    for tall in matrices(rows, dtype):
        for a in tall, tall.T:
            assert_is_svd(a, *map(gm.to_numpy, gm.wait(*gm.svd(a), gm.svdvals(a))))
