"""QDWH, and its deflation of the singular values that are the last to converge."""

import numpy as np
import pytest
from helpers import random

import graphmgpu as gm
from graphmgpu._cli._imagined import imagined_job
from graphmgpu.api._jobs import driven
from graphmgpu.cluster._description import described
from graphmgpu.drivers import _qdwh
from graphmgpu.drivers._matrix import copied, wait
from graphmgpu.report._explanation import on_described

N = 200
BULK = np.linspace(0.1, 1, N)
SPECTRA = {
    "as of a random matrix": np.linspace(1e-3, 1, N),
    "one zero": np.r_[0, BULK[1:]],
    "three zeros": np.r_[0, 0, 0, BULK[3:]],
    "a tenth are zeros": np.r_[np.zeros(N // 10), BULK[N // 10 :]],
    "three graded": np.r_[1e-4, 1e-9, 1e-14, BULK[3:]],
    "a cluster that the subspace cannot hold": np.r_[0, np.full(N // 3, 0.04), BULK[N // 3 + 1 :]],
}


def polar_factor(a, hermitian):
    """With its flops, over the cube of the order."""

    def driver(x):
        return _qdwh.polar_factor(wait(copied(x))[0], hermitian=hermitian)

    with gm.profile() as profile:
        u = gm.to_numpy(driven(driver, None, False, a)[0])
    return u, profile.devices[0].flops / a.shape[1] ** 3


@pytest.mark.parametrize("kind", SPECTRA)
@pytest.mark.parametrize(
    ("dtype", "rows", "hermitian"), [("d", N, True), ("F", N, True), ("D", N + 30, False)]
)
def test_few_small_singular_values(kind, dtype, rows, hermitian):
    left = np.linalg.qr(random((rows, N), np.result_type(dtype, float), 1))[0]
    right = left if hermitian else np.linalg.qr(random((N, N), left.dtype, 2))[0]
    a = ((left * SPECTRA[kind] * (-1) ** np.arange(N)) @ right.conj().T).astype(dtype)
    a = (a + a.conj().T) / 2 if hermitian else a
    u, unit = polar_factor(a, hermitian)[0].astype(left.dtype), np.finfo(dtype).eps
    h = u.conj().T @ a
    assert np.linalg.norm(u.conj().T @ u - np.eye(N), 2) < 40 * unit
    assert np.linalg.norm(u @ (h + h.conj().T) / 2 - a, 2) < 40 * unit
    assert np.linalg.eigvalsh(h + h.conj().T)[0] > -50 * unit
    assert not hermitian or (u == u.conj().T).all()


@pytest.mark.parametrize("seed", range(4))
def test_a_laplacian(seed):
    """It has a zero for each component. Steps for their sake would add up the same errors."""
    edges = np.triu(np.random.default_rng(seed).random((N, N)) < 4 / N, 1) * 1.0
    a = np.diag((edges + edges.T).sum(axis=1)) - edges - edges.T
    h = (u := polar_factor(a, False)[0]).T @ a
    assert np.linalg.norm(u @ (h + h.T) / 2 - a, 2) < 40 * np.finfo(float).eps * np.linalg.norm(
        a, 2
    )


def test_a_random_matrix_takes_three_steps_as_explain_says():
    n, hardware = 400, described({"workers": 1})
    cubes = polar_factor(random((n, n)), False)[1]
    assert cubes < 16  # a fourth step would add 3.3
    x = imagined_job("polar", 16384, 16384, np.dtype(float), True, hardware.machine)
    # The polar decomposition has one more product, for H.
    assert on_described(x, hardware, False).flops / 16384**3 == pytest.approx(cubes + 2, rel=0.08)


def test_an_explained_job_waits_where_its_driver_does(monkeypatch):
    """So the four parts of this spectrum, which take an hour each, are solved side by side."""
    monkeypatch.setattr("graphmgpu.drivers._eigh.flops_of", lambda *_: 3600 * 10**13)
    card = {"device_memory": "4 GiB", "float64": "10 TFLOP/s"}
    hardware = described({"workers": 4, "hardware": card})
    x = imagined_job("eigh", 16000, 16000, np.dtype(float), True, hardware.machine)
    assert 3600 <= on_described(x, hardware, False).seconds < 2 * 3600
