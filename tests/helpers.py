"""Random operands in every form, and the checks that all results must pass."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import scipy.linalg
import scipy.sparse
from hypothesis import strategies as st

import graphmgpu as gm
from graphmgpu.backends._base import is_cupy
from graphmgpu.graph._layers import plan_of

FLOATS = ["float32", "float64", "complex64", "complex128"]

extents = st.sampled_from([7, 13, 1, 2, 16, 23, 37, 0, 5, 30])
tiles = st.sampled_from([5, 8, 16, None, 64])
seeds = st.integers(0, 2**16)


def random(shape, dtype="float64", seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.2)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(0 if dtype.kind == "u" else -9, 10, shape, dtype))
    values = rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values, dtype)


def triangle(n, dtype="float64", seed=0):
    """A full matrix whose triangles are well conditioned, with or without their diagonal."""
    a = random((n, n), dtype, seed) / max(n, 1)
    return (a + np.diag(1 + np.arange(n) % 3)).astype(dtype)


def positive(n, dtype="float64", seed=0):
    a = triangle(n, dtype, seed)
    product = a @ a.conj().T  # rounding leaves its diagonal slightly complex
    return ((product + product.conj().T) / 2).astype(dtype)


def _ones(a):
    return np.ones((a.shape[0], 2))


def _band(a):
    return scipy.sparse.csr_array(np.eye(a.shape[0]) + np.eye(a.shape[0], k=1) / 2)


def _error(a):
    return abs(a @ _ones(a) - 1).sum(axis=1).max() / (2 * abs(a).sum(axis=1).max() + 2)


#: Every operation as a function of one positive definite matrix: ours, and NumPy's or SciPy's.
OPERATIONS = {
    "to_device": (gm.to_device, lambda a: a),
    "matmul": (lambda a: gm.matmul(a, _ones(a)), lambda a: a @ _ones(a)),
    "gemm": (lambda a: gm.gemm(_ones(a), _ones(a).T, a), lambda a: a + 2),
    "map_batches": (lambda a: gm.map_batches(np.negative, a), np.negative),
    "solve_triangular": (
        lambda a: gm.solve_triangular(a, a),
        lambda a: scipy.linalg.solve_triangular(a, a),
    ),
    "cholesky": (gm.cholesky, scipy.linalg.cholesky),
    "lu_factor": (lambda a: gm.lu_factor(a)[0], lambda a: scipy.linalg.lu_factor(a)[0]),
    "solve": (lambda a: gm.solve(a, _ones(a)), lambda a: np.linalg.solve(a, _ones(a))),
    "inv": (gm.inv, np.linalg.inv),
    "slogdet": (lambda a: gm.slogdet(a, assume_a="her")[1], lambda a: np.linalg.slogdet(a)[1]),
    "qr": (lambda a: abs(gm.qr(a, "r")), lambda a: abs(np.linalg.qr(a, "r"))),
    "svd": (lambda a: gm.svd(a).S, lambda a: np.linalg.svd(a).S),
    "polar": (lambda a: gm.polar(a)[1], lambda a: a),
    "eigh": (lambda a: gm.eigh(a)[0], np.linalg.eigvalsh),
    "pinv": (gm.pinv, np.linalg.inv),
    "expm": (lambda a: gm.expm(a) / 1e4, lambda a: scipy.linalg.expm(a) / 1e4),
    "lstsq": (lambda a: gm.lstsq(a, _ones(a))[0], lambda a: np.linalg.solve(a, _ones(a))),
    "backward_error": (lambda a: gm.backward_error(a, _ones(a), _ones(a)), _error),
    "sparse matmul": (lambda b: gm.matmul(_band(b), b), lambda b: _band(b) @ b),
    "sparse solve": (
        lambda b: gm.solve_triangular(_band(b), b),
        lambda b: np.linalg.solve(_band(b).toarray(), b),
    ),
}


def held(x, tile=5):
    return gm.to_device(x, tile=tile).persist()


def hosted(values):
    array = gm.host_empty(values.shape, values.dtype)
    array[...] = values
    return array


@dataclass(frozen=True)
class Form:
    """One way of handing an array to an operation."""

    kind: str
    seed: int

    def of(self, array):
        rng = np.random.default_rng(self.seed)
        if self.kind == "fortran":
            return np.array(array, order="F")
        if self.kind == "reversed":
            return np.flip(np.flip(array).copy()) if array.ndim else array
        if self.kind == "swapped":
            return array.astype(array.dtype.newbyteorder())
        if self.kind == "transposed":
            return Form("chunked", self.seed).of(array.T.copy()).T
        if self.kind == "chunked":
            # Ragged chunks, some of them empty.
            cuts = [
                np.sort(rng.integers(0, n + 1, rng.integers(3) if n else 0)) for n in array.shape
            ]
            chunks = [
                np.diff([0, *at, n]).tolist() for at, n in zip(cuts, array.shape, strict=True)
            ]
            return da.from_array(array, tuple(map(tuple, chunks)))
        if self.kind == "hosted":
            return hosted(array)
        if self.kind == "device":
            return gm.to_device(array, tile=int(rng.choice([8, 11, 64])))
        return array


KINDS = ["numpy", "device", "hosted", "chunked", "transposed", "fortran", "reversed", "swapped"]
forms = st.builds(Form, st.sampled_from(KINDS), seeds)


def _kind_of(tile):
    return is_cupy(tile), tile.dtype, tile.shape


def assert_matches(result, expected, on_device=False, tolerance=None):
    """The values are right, and every tile is what the array declares."""
    assert isinstance(result, da.Array)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert is_cupy(result._meta) == on_device
    result = result.persist()
    parts = result.to_delayed().flat
    if on_device:
        kinds = dask.compute(*map(dask.delayed(_kind_of), parts))
    else:  # fetching a tile takes less time than a task
        kinds = map(_kind_of, dask.compute(*parts))
    for index, kind in zip(np.ndindex(result.numblocks), kinds, strict=True):
        shape = tuple(sizes[at] for sizes, at in zip(result.chunks, index, strict=True))
        assert kind == (on_device, result.dtype, shape)
    got = gm.to_numpy(result)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
        return
    tolerance = tolerance or 50 * np.finfo(expected.dtype).eps
    scale = max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def cluster_of(backend, workers, budget=None, **settings):
    memory = {"memory": {"device": budget}, "dashboard": "off"}
    return gm.Cluster({"backend": backend, "workers": workers} | memory | settings)


def shared_files(pid="self"):
    """The inodes of the library's shared memory that a process has open or mapped."""
    with open(f"/proc/{pid}/maps") as maps:
        found = {int(line.split()[4]) for line in maps if "memfd:graphmgpu" in line}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if "memfd:graphmgpu" in os.readlink(link):
                found.add(link.stat().st_ino)
    return found


def short_logs():
    """dask's logs are bounded. Short ones fill before a test begins to measure."""
    logs = "admin.log-length", "admin.low-level-log-length", "diagnostics.computations.max-history"
    return dask.config.set({f"distributed.{log}": 10 for log in logs})


def operations_in(x):
    """The labels of our operations behind an array, after the passes."""
    return [node.label for node in plan_of(x).nodes if hasattr(node, "label")]


def narrow_kernel(n, dtype):
    """A Gaussian kernel, whose entries span hundreds of decades."""
    squares = np.subtract.outer(*[np.linspace(0, 1, n)] * 2) ** 2
    return np.exp((-800 + 40j if np.dtype(dtype).kind == "c" else -800) * squares).astype(dtype)


def assert_normwise(c, a, b):
    """The bound of `normwise`, and one unit for the final rounding, on some rows."""
    a, c = a[::23], c[::23]
    norms = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
    error = abs(c - a.astype(np.clongdouble) @ b) / norms
    assert error.max() <= (4 * len(b) ** 0.5 + 1) * np.finfo(c.dtype).eps / 2
