"""Functions of matrices, and NumPy's that rest on a decomposition."""

import numpy as np
import pytest
import scipy.linalg
from helpers import assert_matches, held, positive, random

import graphmgpu as gm


@pytest.mark.parametrize(("dtype", "tile"), [("float32", None), ("complex128", 8)])
def test_the_inverse_square_root(where, dtype, tile):
    a = positive(20, dtype)
    root = gm.to_numpy(gm.hermitian_function(np.tril(a), lambda w: w**-0.5, tile=tile))
    assert root.dtype == dtype
    np.testing.assert_allclose(root @ a @ root, np.eye(20), atol=100 * np.finfo(dtype).eps)


def test_a_complex_function_of_a_real_stack(where):
    a = np.array([positive(6, seed=seed) for seed in range(3)])
    result = gm.hermitian_function(held(np.triu(a)), lambda w: np.exp(1j * w), lower=False)
    assert_matches(result, scipy.linalg.expm(1j * a), where.cuda)


EXPONENTS = {
    "small": random((12, 12)) / 100,
    "large": random((12, 12), "complex128") * 3,
    "single": random((12, 12), "float32"),
    "whole numbers": random((12, 12), "int32"),
    "zero": np.zeros((12, 12)),
    "far from normal": np.kron(np.array([[1, 1e9], [0, -1]]), np.eye(6)),
    "a stiff triangle": np.triu(random((12, 12)), 1) + np.diag(1 - np.geomspace(1, 1e7, 12) + 0.5),
    "a rate matrix": 40 * (np.eye(12, k=1) + np.eye(12, k=-11) - np.eye(12)),
    "cancelling powers": np.kron(np.array([[30, 900], [-1, -30]]), np.eye(6)) + np.eye(12) / 3,
    "powers that overflow": np.diag(np.float32([-1e12, 1] * 6)),
}


@pytest.mark.parametrize("kind", EXPONENTS)
@pytest.mark.parametrize("tile", [None, 8])
def test_the_exponential(kind, tile):
    a = EXPONENTS[kind]
    dtype = a.dtype if a.dtype.kind in "fc" else np.dtype(float)
    expected = scipy.linalg.expm(a.astype(np.result_type(a, float))).astype(dtype)
    tolerance = np.finfo(dtype).eps * (2000 if kind == "cancelling powers" else 200)
    assert_matches(gm.expm(a, tile=tile), expected, tolerance=tolerance)


@pytest.mark.parametrize(("shape", "tile"), [((2, 3, 5, 5), None), ((12, 12), 8)])
def test_the_exponential_on_the_devices(where, shape, tile):
    """The matrices of the stack need from no squaring to several."""
    a = random(shape) * (np.array([1e-3, 1, 20])[:, None, None] if tile is None else 1)
    a = a - a.mT
    assert_matches(gm.expm(held(a, 8), tile=tile), scipy.linalg.expm(a), where.cuda, 1e-13)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_an_exponential_that_is_too_large_for_batched_routines(where, dtype, monkeypatch):
    monkeypatch.setattr("graphmgpu.program.tiling._stacks._LARGEST_ORDER", 4)
    a = np.triu(random((30, 30), dtype)) * 3
    tolerance = 100 * np.finfo(dtype).eps
    assert_matches(gm.expm(a), scipy.linalg.expm(a), tolerance=tolerance)
    a[3, 20] = np.inf
    with pytest.raises(gm.LinAlgError, match="infinity"):
        gm.expm(a)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0), (1, 1)])
def test_the_exponential_of_hardly_any_entries(shape):
    assert_matches(gm.expm(np.ones(shape)), np.exp(np.ones(shape)))


@pytest.mark.parametrize("shape", [(9, 5), (5, 9), (2, 6, 6), (90, 4), (45, 40), (0, 3)])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_the_pseudoinverse(little_room, shape, dtype):
    a = random((*shape[:-1], 3), dtype) @ random((3, shape[-1]), dtype, 1)
    inverse, rank = gm.pinv(a, return_rank=True, tile=50)
    assert_matches(inverse, scipy.linalg.pinv(a))
    assert_matches(rank, np.full(shape[:-2], min(3, *shape[-2:])))


def test_the_tolerances_of_the_pseudoinverse(where):
    a = held(np.diag([4.0, 2, 1, 0.5]))
    for options, rank in ({"rtol": 0.3}, 2), ({"atol": 0.7}, 3), ({"atol": 1, "rtol": 0.3}, 1):
        expected = np.diag([0.25, 0.5, 1, 2] * (np.arange(4) < rank))
        assert_matches(gm.pinv(a, **options), expected, where.cuda)


@pytest.mark.parametrize(("lower", "dtype"), [(False, "complex128"), (True, "float32")])
@pytest.mark.parametrize("stack", [(), (2,)])
def test_the_inverse_from_a_cholesky_factor(where, lower, dtype, stack):
    a = np.broadcast_to(positive(20, dtype), (*stack, 20, 20))
    c, _ = scipy.linalg.cho_factor(a, lower)  # its other triangle is not zero
    c = np.where(np.tri(20, dtype=bool) if lower else np.tri(20, dtype=bool).T, c, np.nan)
    assert_matches(gm.cho_inverse((c, lower), tile=None if stack else 8), np.linalg.inv(a))
    c[..., 9, 9] = 0
    with pytest.raises(gm.LinAlgError, match="row 9"):
        gm.wait(gm.cho_inverse((c, lower), tile=None if stack else 8))


def test_that_inverse_skips_the_zeros():
    assert gm.explain(gm.cho_inverse((np.eye(400), False), tile=20)).flops < 0.8 * 400**3
    assert gm.cho_inverse((np.eye(0), False)).compute().shape == (0, 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.linalg.eigh(x, "u").eigenvalues,
        lambda x: np.linalg.eigvalsh(x.astype(int)),
        lambda x: np.linalg.svd(x, hermitian=True).S,
        lambda x: np.linalg.svd(x, compute_uv=False, hermitian=True),
        lambda x: np.linalg.pinv(x, [0.5, 1e-3]),
        lambda x: np.linalg.pinv(x, hermitian=True, rtol=None),
        lambda x: np.linalg.matrix_rank(x, [1, 2]),
        lambda x: np.linalg.matrix_rank(x[0, :, :2] @ x[0, :2]),
        lambda x: np.linalg.matrix_rank(x[0, 0]),
        lambda x: np.linalg.cond(x),
        lambda x: np.linalg.cond(x, np.inf),
        lambda x: np.linalg.cond(0 * x[0], -2),
        lambda x: np.linalg.cond(0 * x[0], 1),
    ],
)
def test_numpys_functions(call):
    a = random((2, 6, 6))
    result = call(gm.asarray(a))
    assert isinstance(result, gm.Array)
    assert_matches(result, np.asarray(call(a)), tolerance=1e-12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: gm.hermitian_function(a, 2), TypeError, "func must be a function"),
        (lambda a: gm.hermitian_function(a, np.sum), ValueError, "one number for each"),
        (lambda a: gm.expm(a[:2]), ValueError, "square"),
        (lambda a: gm.wait(gm.expm(a + np.nan)), gm.LinAlgError, "NaN"),
        (lambda a: gm.expm(a + np.inf, tile=2), gm.LinAlgError, "NaN"),
        (lambda a: gm.pinv(a, rtol=-1), ValueError, "rtol"),
        (lambda a: gm.cho_inverse(a), TypeError, r"cho_inverse\(\(c, True\)\)"),
        (lambda a: np.linalg.eigh(gm.asarray(a), "x"), ValueError, "UPLO"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.eye(3))
