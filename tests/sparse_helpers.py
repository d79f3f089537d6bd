"""Sparse matrices to test with, and SciPy's answers for them."""

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from helpers import random


def scattered(n, dtype="float64", seed=0, per_row=4):
    """Both triangles are filled and well conditioned, with or without their diagonal."""
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(0, max(n, 1), (2, n * per_row))
    off = rows != columns
    values = random(off.sum(), dtype, seed) / (4 * per_row)
    a = sp.coo_array((values, (rows[off], columns[off])), (n, n))
    diagonal = (1 + np.arange(n) % 3) * (1 + 0.5j if np.dtype(dtype).kind == "c" else 1)
    return sp.csr_array(a + sp.coo_array((diagonal, (np.arange(n),) * 2), (n, n))).astype(dtype)


def grid(side):
    """The 5-point Laplacian."""
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.csr_array(sp.kronsum(line, line))


def banded(n, width):
    offsets = range(-width, 1)
    values = [*random(width) / (2 * width), 2.0]
    return sp.csr_array(sp.diags_array(values, offsets=offsets, shape=(n, n)))


def interleaved(a, copies):
    """Independent copies of a matrix, whose rows take turns."""
    return sp.csr_array(sp.kron(a, sp.eye_array(copies, dtype=a.dtype), "csr"))


def reference(a, b, **options):
    dtype = np.result_type(a.dtype, b.dtype)
    if not b.size:
        return np.empty(b.shape, dtype)
    return scipy.linalg.solve_triangular(a.toarray(), b.astype(dtype), **options).astype(dtype)


def backward_error(t, x, b):
    """In extended precision, so that the residual adds no rounding of its own."""
    wide = t.astype(np.result_type(t.dtype, np.longdouble))
    residual = np.abs(wide @ x.astype(wide.dtype) - b).max()
    return float(residual / (abs(wide).sum(axis=1).max() * np.abs(x).max() + np.abs(b).max()))


def irregular(n, dtype="float64", seed=0):
    """Its rows have from no entries to nearly n, and two of the longest are neighbours."""
    rng = np.random.default_rng(seed)
    lengths = np.minimum(rng.pareto(0.8, n), n).astype(int)
    lengths[[0, 40, 41, n - 1]] = n - 1, n // 2, n - 7, n // 3
    columns = np.concatenate([rng.choice(n, length, replace=False) for length in lengths])
    values = random(len(columns), dtype, seed)
    return sp.csr_array((values, columns, np.append(0, lengths.cumsum())), (n, n))
