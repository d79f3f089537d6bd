"""`eigsh`, and `svd` with k."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import FLOATS, held, random
from scipy.sparse import linalg
from sparse_helpers import grid, scattered

import graphmgpu as gm

in_one_place = pytest.mark.only_on_workers()
pytestmark = pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning")


def with_values(shape, values, dtype="float64", seed=0):
    """The matrix, and its right singular vectors."""
    u, v = (np.linalg.qr(random((n, len(values)), dtype, seed + n)).Q for n in shape)
    return (u * values @ v.conj().T).astype(dtype), v


def assert_triplets(a, k, tolerance, **options):
    u, s, vh = map(np.asarray, gm.svd(a, k=k, **options))
    a = a.toarray() if sp.issparse(a) else np.asarray(a)
    assert (u.shape, vh.shape, u.dtype, s.dtype) == (
        (len(a), k),
        (k, a.shape[1]),
        a.dtype,
        a.real.dtype,
    )
    exact, rounding = np.linalg.svdvals(a), 100 * np.finfo(a.dtype).eps
    for left in a @ vh.conj().T - u * s, a.conj().T @ u - vh.conj().T * s:
        assert np.linalg.norm(left / (exact[0] or 1), axis=0).max() <= tolerance + rounding
    np.testing.assert_allclose(s, exact[:k], atol=(tolerance + rounding) * exact[0])
    for q in u, vh.T:
        np.testing.assert_allclose(q.conj().T @ q, np.eye(k), atol=rounding)
    leaders = np.take_along_axis(vh, abs(vh).argmax(axis=1)[:, None], 1)
    assert not leaders.imag.any()
    assert (leaders.real > 0).all()
    return vh


@in_one_place
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(150, 110), (110, 150)])
def test_triplets_of_a_flat_spectrum(where, shape, dtype):
    assert_triplets(random(shape, dtype), 4, 1e-4)
    assert_triplets(sp.csr_array(scattered(150, dtype)[: shape[0], : shape[1]]), 3, 1e-4)


@in_one_place
@pytest.mark.parametrize("first", [1, 1e6])
def test_a_gap_of_a_tenth_gives_the_subspace(where, first):
    values = np.r_[first, np.ones(4), np.linspace(0.9, 0.8, 195)]
    a, v = with_values((300, 200), values)
    assert np.linalg.svdvals(assert_triplets(a, 5, 1e-4) @ v[:, :5]).min() > 0.999


@pytest.mark.parametrize("tile", [None, 25])
def test_triplets_anywhere(where, tile):
    a, _ = with_values((30, 45), 0.2 ** np.arange(30), "complex128")
    assert_triplets(held(a, 25), 2, 1e-9, tol=1e-9, tile=tile)
    assert_triplets(sp.csr_array(a), 2, 1e-4, tile=tile)


@in_one_place
@pytest.mark.parametrize(
    "a",
    [
        np.zeros((40, 30)),
        np.ones((40, 30)),
        np.eye(40, 30),
        np.diag(np.r_[3.0, 2.0, np.zeros(60)]),
        random((5, 9)),
        random((70, 60)) * 1e250,
        random((70, 60)) * 1e-250,
        random((70, 60), "float32") * 1e-25,
        with_values((90, 80), 10.0 ** -np.arange(0, 20, 0.25))[0],
    ],
)
def test_any_rank_and_scale(where, a):
    assert_triplets(a, 5, 0, tol=0)


@in_one_place
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("which", ["LM", "LA", "SA"])
def test_eigenpairs(where, which, dtype):
    a = random((120, 120), dtype)
    exact, rounding = np.linalg.eigvalsh(a := a + a.conj().T), 3000 * np.finfo(dtype).eps
    wanted = exact[{"LM": -abs(exact), "LA": -exact, "SA": exact}[which].argsort()[:4]]
    w, v = map(np.asarray, gm.eigsh(a, 4, which=which))
    assert (w.dtype, v.dtype) == (exact.dtype, dtype)
    np.testing.assert_allclose(w, np.sort(wanted), atol=rounding)
    np.testing.assert_allclose(a @ v, v * w, atol=rounding)
    np.testing.assert_allclose(v.max(axis=0), abs(v).max(axis=0))


@in_one_place
def test_multiple_eigenvalues_are_found_as_often_as_they_occur(where):
    a = sp.csr_array(sp.kron(sp.eye_array(3), grid(7)))
    for given in a, gm.to_device(a), linalg.aslinearoperator(a) if not where.client else a:
        w = gm.eigsh(given, 9, which="SA", return_eigenvectors=False)
        np.testing.assert_allclose(w, np.linalg.eigvalsh(a.toarray())[:9])


def test_eigenpairs_spread_over_the_workers(where):
    a = sp.diags_array(0.1 ** np.arange(50))
    w, v = map(np.asarray, gm.eigsh(gm.to_device(a, tile=20), 2))
    np.testing.assert_allclose(w, [0.1, 1])
    np.testing.assert_allclose(v, np.eye(50)[:, [1, 0]], atol=1e-13)


@in_one_place
def test_the_seed_decides_the_result(where):
    a = random((200, 150))
    first, again, other = (np.asarray(gm.svd(a, k=3, seed=seed).U) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert 0 < abs(first - other).max() < 0.01


@in_one_place
def test_a_missed_tolerance_warns(where):
    with pytest.warns(gm.LinAlgWarning, match="svd has not converged: a residual is still"):
        gm.svd(grid(20), k=2, maxiter=1, tol=1e-12)
    with pytest.warns(gm.LinAlgWarning, match="eigsh has not converged.*Hermitian"):
        gm.eigsh(random((20, 20)), 2)
    with pytest.raises(np.linalg.LinAlgError, match="an infinity or a NaN"):
        gm.eigsh(np.diag([1, 2, np.nan] * 9), 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: gm.eigsh(a[1:]), "square"),
        (lambda a: gm.eigsh(a, 9), "k must be at most"),
        (lambda a: gm.eigsh(a, which="SM"), "which"),
        (lambda a: gm.eigsh(a, tol=-1), "tol"),
        (lambda a: gm.svd(a, k=1, maxiter=0), "maxiter"),
        (lambda a: gm.svd(a[None], k=1), "one matrix"),
        (lambda a: gm.svd(a, tol=0.1), "pass k"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.eye(8))


def test_a_refusal_of_k_does_not_offer_none():
    with pytest.raises(ValueError, match="k must be at least 1; got 0"):
        gm.eigsh(np.eye(3), 0)
