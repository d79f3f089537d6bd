"""Hermitian matrices, and how well their eigenproblems are solved."""

import csv

import numpy as np
import scipy.linalg
from helpers import random

import graphmgpu as gm


def hermitian(shape, dtype="float64", seed=0):
    a = random((*np.atleast_1d(shape), np.atleast_1d(shape)[-1]), dtype, seed)
    return a + a.mT.conj()


def definite(shape, dtype="float64", seed=1):
    a = hermitian(shape, dtype, seed)
    return (a + (8 * a.shape[-1] ** 0.5 + 4) * np.eye(a.shape[-1])).astype(dtype)


def with_spectrum(values, dtype="float64"):
    q = np.linalg.qr(random((len(values),) * 2, np.result_type(dtype, float), 7))[0]
    a = (q * values) @ q.conj().T
    return ((a + a.conj().T) / 2).astype(dtype)


def glued_wilkinson(n):
    beside = np.where(np.arange(1, n) % 21, 1, 1e-12)
    return np.diag(abs(np.arange(n) % 21 - 10.0)) + np.diag(beside, 1) + np.diag(beside, -1)


def with_one_triangle(a, lower):
    """The other has NaNs, and the diagonal imaginary parts, none of which may be read."""
    is_read = np.tri(a.shape[-1], dtype=bool)
    a = np.where(is_read if lower else is_read.T, a, np.nan)
    return (a + 1j * np.eye(a.shape[-1])).astype(a.dtype) if a.dtype.kind == "c" else a


def computed(results):
    return [gm.to_numpy(x) for x in gm.wait(*results)]


def errors(a, w, v):
    """In rounding units: the largest residual, and how far `v` is from orthonormal."""
    unit, scale = np.finfo(v.dtype).eps, abs(a).max(initial=0) or 1
    a, w, v = (x.astype(np.result_type(x, float)) for x in (a, w, v))
    norm = abs(np.linalg.eigvalsh(a / scale)).max(initial=0) or 1
    residuals = np.linalg.norm((a / scale) @ v - v * (w / scale), axis=0) / norm
    gram = v.conj().T @ v - np.eye(v.shape[1])
    return np.array([residuals.max(initial=0), abs(gram).max(initial=0)]) / unit


def assert_signs(v):
    assert (abs(v).max(axis=-2, initial=0) <= v.real.max(axis=-2, initial=0) * (1 + 1e-4)).all()


def assert_as_accurate_as_lapack(a, results, numbers=slice(None)):
    (w, v), (values, vectors) = computed(results), scipy.linalg.eigh(a, driver="evd")
    theirs = values[numbers], vectors[:, numbers]
    assert [(x.shape, x.dtype) for x in (w, v)] == [(x.shape, x.dtype) for x in theirs]
    few = max(16, len(a) ** 0.5)  # rounding units; LAPACK makes no error in a diagonal matrix
    assert (errors(a, w, v) <= np.maximum(10 * errors(a, values, vectors), few)).all()
    near = 50 * np.finfo(a.dtype).eps * abs(values).max(initial=0)
    np.testing.assert_allclose(w, theirs[0], rtol=0, atol=near)
    assert (np.diff(w) >= 0).all()
    assert_signs(v)


def hard_spectra(n):
    return {
        "graded": with_spectrum(np.geomspace(1, 1e-18, n) * (-1) ** np.arange(n)),
        "clusters": with_spectrum(np.arange(n) % 3 + 1e-14 * random(n)),
        "one cluster": with_spectrum(1 + 1e-14 * random(n), "complex128"),
        "glued Wilkinson": glued_wilkinson(n),
        "projector": with_spectrum(1.0 * (np.arange(n) < n // 4), "float32"),
        "zero": np.zeros((n, n)),
        "identity": 3 * np.eye(n),
        "ones": np.ones((n, n)),
        "ones in single": np.ones((n, n), "complex64"),
        "faint coupling": np.diag(np.arange(n) + 1.0) + 1e-161 * hermitian(n),
        "diagonal": np.diag(np.arange(n) // 2 - n // 4 + 0.0),
        "huge": hermitian(n) * 1e160,
        "tiny": hermitian(n) * 1e-160,
        "tiny in single": hermitian(n, "complex64") * np.float32(1e-32),
    }


def real_matrices(folder, pytestconfig):
    """The Hermitian parts of those from applications that are small enough."""
    largest = 2500 if pytestconfig.getoption("--all-clusters") else 500
    with (folder / "MANIFEST.tsv").open() as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if int(row["n"]) <= largest]
    assert rows
    for row in rows:
        a = gm.load(folder / row["file"]).toarray()
        yield a + a.conj().T
