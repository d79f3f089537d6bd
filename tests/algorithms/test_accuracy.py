"""Inputs on which a plain method is far less accurate than LAPACK, or gives other signs."""

import warnings

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from hard_matrices import inner, precise
from helpers import FLOATS, positive, random

import graphmgpu as gm

pytestmark = pytest.mark.only_on_workers


def computed(*results):
    return [*map(gm.to_numpy, gm.wait(*results))]


def forms(a):
    """As it is, and stored on the devices, where its own Gram matrix is tried first."""
    return a, gm.wait(gm.to_device(a))


def distance(x, true):
    return np.linalg.norm(x - true) / np.linalg.norm(true)


def test_the_imaginary_part_of_a_solve_with_weak_damping(where, arithmetic):
    a, b = positive(96), random((96, 40))
    x = gm.to_numpy(gm.solve(a + 1e-14j * np.eye(96), b, tile=32))
    assert distance(x.imag, -1e-14 * np.linalg.solve(a, np.linalg.solve(a, b))) < 1e-14


def test_the_imaginary_part_of_a_factor_whose_first_row_is_large(where, arithmetic):
    a = positive(90, "complex128") + 1e6
    u = precise(gm.cholesky(a, tile=45))
    assert distance(inner(u, u).imag, a.imag) < 8 * np.finfo(float).eps


@pytest.mark.parametrize("noise", [0, 1])
def test_a_regression_on_an_intercept_a_year_and_a_dummy(where, noise):
    """Each row comes twice, with opposite residuals. The numbers are short, so b is exact."""
    rng, true = np.random.default_rng(noise), np.array([3.25, -0.375, 1.5])
    half = np.c_[np.ones(500_000), rng.integers(2000, 2021, 500_000), rng.random(500_000) < 0.3]
    residuals = noise * np.rint(rng.normal(size=len(half)) * 2**20) / 2**20
    a, b = np.r_[half, half], np.r_[half @ true + residuals, half @ true - residuals]
    for given in forms(a):
        assert distance(gm.to_numpy(gm.lstsq(given, b)[0]), true) < 3e-13


@pytest.mark.parametrize("long", ["one row", "all rows"])
def test_a_column_that_dominates_the_right_hand_side(where, long):
    half, true = np.rint(random((50_000, 6)) * 2**10), np.arange(1.0, 7)
    if long == "one row":
        half[0] = 2**40, 0, 0, 0, 0, 0
    else:
        half[:, 0] *= 2**20
    residuals = np.rint(random(len(half), seed=1) * 2**10)
    a, b = np.r_[half, half], np.r_[half @ true + residuals, half @ true - residuals]
    for given in forms(a):
        assert distance(gm.to_numpy(gm.lstsq(given, b)[0]), true) < 4e-15


def test_the_means_of_sorted_groups(where):
    a, true = np.repeat(np.eye(3), 100_000, axis=0), np.array([0.1, -1 / 3, np.pi])
    for given in forms(a):
        assert distance(gm.to_numpy(gm.lstsq(given, a @ true)[0]), true) < 4e-15


@pytest.mark.parametrize(("rows", "noise"), [(20_000, 0), (20_000, 1), (5_000, 0), (5_000, 1)])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_few_rows_of_great_weight(where, dtype, rows, noise):
    half, true = random((rows // 2, 20), dtype), random(20, dtype, 1)
    residuals = noise * random(len(half), dtype, 2)
    heavy = 1e12 * random((3, 20), dtype, 3)
    a = np.r_[heavy, half, half]
    b = np.r_[heavy @ true, half @ true + residuals, half @ true - residuals]
    limit = 1e-14 if rows > 2**18 // 20 else 10 * distance(np.linalg.lstsq(a, b)[0], true)
    for given in forms(a):
        assert distance(gm.to_numpy(gm.lstsq(given, b)[0]), true) < limit


@pytest.mark.parametrize(("of_a", "of_b"), [(1e-100, 1e-250), (1e100, 1e250)])
def test_projections_that_would_leave_the_range(where, of_a, of_b):
    a = random((300, 5))
    stored = gm.wait(gm.to_device(a * of_a, tile=150))
    x = gm.to_numpy(gm.lstsq(stored, a.sum(axis=1) * of_b, tile=150)[0])
    np.testing.assert_allclose(x, of_b / of_a, rtol=1e-13)


@pytest.mark.parametrize(
    ("dtype", "rows", "dummies"),
    [
        ("float32", 2_000_000, 0),
        ("float32", 300_000, 2),
        ("float64", 300_000, 2),
        ("complex64", 300_000, 1),
    ],
)
def test_long_sums_of_equal_terms(where, dtype, rows, dummies):
    groups = np.arange(rows)[:, None] * 5 // rows == np.arange(dummies)
    a = np.c_[np.ones(rows), 0.1 * groups, random(rows, dtype)].astype(dtype)
    unit, gram = np.finfo(dtype).eps, inner(precise(a), precise(a))
    sizes = np.sqrt(np.outer(gram.diagonal(), gram.diagonal()))
    for given in forms(a):
        q, r, alone = map(precise, computed(*gm.qr(given), gm.qr(given, "r")))
        assert abs(inner(q, q) - np.eye(len(r))).max() < 8 * unit
        assert abs((inner(alone, alone) - gram) / sizes).max() < 8 * unit


def test_collinear_dummies_with_many_rows(where):
    groups = np.random.default_rng(0).integers(3, size=100_000)
    a = np.c_[np.ones(len(groups)), np.eye(3)[groups]]
    x, _, rank, _ = gm.lstsq(a, a @ [3.0, 0, 1, 2])
    x, rank, q, r = computed(x, rank, *gm.qr(a))
    assert (rank, distance(x, [3, 0, 1, 2]) < 1e-14, distance(q @ r, a) < 1e-15) == (3, True, True)


@pytest.mark.parametrize(("condition", "reads"), [(1, 2), (1e3, 3), (1e9, 4)])
def test_each_step_of_refinement_reads_the_matrix_once(where, tmp_path, condition, reads):
    def entries(i, j):
        with (tmp_path / "sizes").open("a") as log:
            print(i.size * j.size, file=log)
        return np.cos(i * (j + 1.0)) + (condition - 1)

    gm.wait(
        gm.lstsq(gm.from_function(entries, (400, 9), dtype="float64"), random(400), tile=100)[0]
    )
    assert round(np.loadtxt(tmp_path / "sizes").sum() / 3600) == reads


@pytest.mark.parametrize("phase", [1, -1, 1j])
def test_a_determinant_whose_running_product_leaves_the_range(where, phase):
    entries = np.geomspace(1 / 9, 9, 1500) * phase
    for diagonal in entries, entries[::-1]:
        np.testing.assert_allclose(gm.to_numpy(gm.det(np.diag(diagonal))), 1, rtol=1e-12)
    small = np.array([np.diag([1e-160, 3e-162, 1e300, phase * 1e22])] * 2)
    np.testing.assert_allclose(gm.to_numpy(gm.det(small)), 3 * phase, rtol=1e-15)


CONDITIONED = {
    "solve": lambda a, **how: gm.solve(a, a[:, 0], tile=16, **how),
    "inv": gm.inv,
    "stack": lambda a, **how: gm.solve(a[None], a[None, :, :1], **how),
    "small stack": lambda a, **how: gm.solve(a[None, -9:, -9:], a[None, -9:, -1:], **how),
}


@pytest.mark.parametrize("call", CONDITIONED)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f4", 1e35), ("f4", 2e37), ("f4", 1e-35), ("c8", 1e35), ("f8", 1e306), ("f8", 1e-303)],
)
def test_the_warning_about_the_condition_at_any_scale(where, call, dtype, scale):
    good, unit = positive(40, np.result_type(dtype, float)), np.finfo(dtype).eps
    bad = good.copy()
    bad[-1], bad[:, -1] = 0, 0
    bad[-1, -1] = unit / 50
    with warnings.catch_warnings(action="error", category=gm.LinAlgWarning):
        for assume_a in "gen", "pos":
            gm.wait(CONDITIONED[call]((good * scale).astype(dtype), assume_a=assume_a))
            with pytest.raises((gm.LinAlgWarning, gm.LinAlgError)):
                gm.wait(CONDITIONED[call]((bad * scale).astype(dtype), assume_a=assume_a))
        bad = (random((40, 4)) @ random((4, 40), seed=1) * (scale / 4)).astype(dtype)
        with pytest.raises((gm.LinAlgWarning, gm.LinAlgError)):
            gm.wait(CONDITIONED[call](bad))


def assert_signs(vh):
    largest = np.take_along_axis(vh, abs(vh).argmax(axis=-1)[..., None], -1)
    assert (largest.real > 0).all()
    assert not largest.imag.any()


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(120, 6), (6, 120), (9, 9)])
def test_signs_do_not_depend_on_the_tiles(where, dtype, shape):
    a, found = random(shape, dtype, 3), []
    for given, tile in (a, None), (a, 40), (da.from_array(a, 17), 4), (forms(a)[1], 60):
        results = *gm.qr(given, tile=tile), gm.qr(given, "r", tile=tile), *gm.svd(given, tile=tile)
        found.append(q_r_alone_u_s_vh := computed(*results))
        _, r, alone, u, s, vh = q_r_alone_u_s_vh
        assert all(
            (x.diagonal().real > 0).all() and not x.diagonal().imag.any() for x in (r, alone)
        )
        assert_signs(vh)
        assert distance(u * s @ vh, a) < 20 * np.finfo(dtype).eps
        for x, first in zip(found[-1], found[0], strict=True):
            assert distance(x, first) < 1e3 * np.finfo(dtype).eps


@pytest.mark.parametrize("dtype", FLOATS)
def test_signs_in_a_stack_and_without_full_rank(where, dtype):
    stack, low = random((2, 3, 7, 4), dtype), random((40, 2), dtype) @ random((2, 200), dtype)
    assert_signs(gm.to_numpy(gm.svd(stack).Vh))
    for r in gm.qr(stack).R, gm.qr(stack, "r"), gm.qr(low, tile=90).R, gm.qr(low.T, tile=90).R:
        diagonal = gm.to_numpy(r).diagonal(0, -2, -1)
        assert not np.signbit(diagonal.real).any()
        assert not diagonal.imag.any()


def test_entries_of_equal_size_take_the_sign_of_the_first(where):
    """The principal axes of two standardized variables are the diagonals."""
    a = random((300, 2)) @ [[1, 0.5], [0.5, 1]]
    a = (a - a.mean(axis=0)) / a.std(axis=0)
    for tile in None, 50, 70, 110:
        vh = gm.to_numpy(gm.svd(a, tile=tile).Vh)
        np.testing.assert_allclose(vh * 2**0.5, [[1, 1], [1, -1]])
    assert_signs(gm.to_numpy(gm.svd([[2.0, 1.0], [1.0, 2.0]]).Vh))


def test_leading_triplets_that_are_fetched_apart(where):
    a = random((90, 3)) @ random((3, 200), seed=1)
    u, s, vh = map(gm.to_numpy, gm.svd(a, k=3, tile=100))
    assert_signs(vh)
    assert distance(u * s @ vh, a) < 1e-14


def test_a_preconditioner_of_one_triangle():
    a = scipy.sparse.csr_array(positive(6))
    with pytest.warns(RuntimeWarning, match="only in its upper triangle, and ic0 reads the lower"):
        gm.preconditioner(scipy.sparse.triu(a), "ic0")
    with warnings.catch_warnings(action="error"):
        for whole in a, scipy.sparse.tril(a), scipy.sparse.eye_array(6):
            gm.preconditioner(whole, "ic0")
        for t in scipy.sparse.tril(a), scipy.sparse.triu(a):
            np.testing.assert_allclose(gm.preconditioner(t, "ilu0") @ (t @ np.ones(6)), 1)


def _ones(*shape):
    return np.broadcast_to(1.0, shape)


@pytest.mark.parametrize(
    "call",
    [
        lambda: gm.qr(_ones(3000, 30), tile=1),
        lambda: gm.qr(_ones(30, 6000), "r", tile=1),
        lambda: gm.svd(_ones(100_000, 3), tile=1),
        lambda: gm.svd(_ones(60_000, 30), k=3, tile=1),
        lambda: gm.lstsq(_ones(3000, 30), _ones(3000), tile=1),
        lambda: gm.lstsq(_ones(3000, 3), _ones(3000, 600), tile=1),
        lambda: gm.solve(_ones(305, 305), _ones(305, 105), assume_a="pos", tile=1),
        lambda: gm.solve(_ones(990, 990), _ones(990), assume_a="sym", tile=1),
        lambda: gm.inv(_ones(210, 210), tile=1),
        lambda: gm.cho_solve((_ones(200, 200), False), _ones(200, 200), tile=1),
        lambda: gm.lu_solve((_ones(200, 200), np.arange(200)), _ones(200, 200), tile=1),
        lambda: gm.slogdet(_ones(990, 990), assume_a="sym", tile=1),
        lambda: gm.cholesky(_ones(5000, 40, 40), tile=2),
    ],
)
def test_too_many_tiles_are_refused_before_anything_is_built(monkeypatch, call):
    monkeypatch.delattr("graphmgpu.graph._lowering.Lowering")
    with pytest.raises(ValueError, match="pass a larger tile="):
        call()
