"""QR, the SVD and least squares."""

import csv
import os
import signal

import dask
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from distributed import get_task_stream
from helpers import FLOATS, assert_matches, cluster_of, eventually, forms, random, seeds
from hypothesis import given, settings
from hypothesis import strategies as st

import graphmgpu as gm
from graphmgpu.algorithms._sketches import sketch_height
from graphmgpu.backends._sparse._embedding import embedding
from graphmgpu.kernels._preconditioners import second_cholesky

#: With a tile, those that are far from square go through a sketch.
SHAPES = [(90, 7), (7, 90), (130, 23), (60, 1), (1, 60), (12, 12), (20, 9), (0, 4), (4, 0)]
shapes, floats = st.sampled_from(SHAPES), st.sampled_from(FLOATS)
tiles = st.sampled_from([20, 50, None])
#: An example is several chains of operations.
fewer_examples = settings(max_examples=settings().max_examples // 2)
#: For tests of accuracy, on which CPU workers have no bearing.
not_on_cpu_workers = pytest.mark.only_on_workers()


def computed(*results):
    return [gm.to_numpy(x) for x in dask.persist(*results)]


def conditioned(shape, values, dtype):
    u, v = (np.linalg.qr(random((n, len(values)), dtype, n))[0] for n in shape)
    return ((u * values) @ v.conj().T).astype(dtype)


def errors(a, left, right):
    """In rounding units: how far `left` is from orthonormal, and `left @ right` from `a`."""
    unit, scale = np.finfo(left.dtype).eps, abs(a).max(initial=0) or 1
    a, left, right = (x.astype(np.result_type(x, float)) for x in (a, left, right))
    gram = left.conj().T @ left - np.eye(left.shape[1])
    residual = np.linalg.norm(left @ (right / scale) - a / scale)
    return np.array([abs(gram).max(initial=0), residual / (np.linalg.norm(a / scale) or 1)]) / unit


def assert_as_accurate_as_numpy(a, tile, given=None):
    given = a if given is None else given
    q, r, alone = computed(*gm.qr(given, tile=tile), gm.qr(given, "r", tile=tile))
    theirs = np.linalg.qr(a)
    assert [(x.shape, x.dtype) for x in (q, r, alone)] == [
        (x.shape, x.dtype) for x in (*theirs, theirs.R)
    ]
    assert not np.tril(r, -1).any()
    assert not np.tril(alone, -1).any()
    assert (errors(a, q, r) <= np.maximum(10 * errors(a, *theirs), 10)).all()

    u, s, vh, values = computed(
        *gm.svd(given, tile=tile), gm.svd(given, compute_uv=False, tile=tile)
    )
    theirs = np.linalg.svd(a, full_matrices=False)
    assert [(x.shape, x.dtype) for x in (u, s, vh)] == [(x.shape, x.dtype) for x in theirs]
    limit = np.maximum(10 * errors(a, theirs.U, theirs.S[:, None] * theirs.Vh), 10)
    assert (errors(a, u, s[:, None] * vh) <= limit).all()
    assert (errors(a.T, vh.T, (u * s).T) <= limit.max()).all()
    near = 30 * np.finfo(a.dtype).eps * theirs.S.max(initial=0)
    for ours in s, values, np.linalg.svd(alone, compute_uv=False):
        exact = theirs.S.copy()
        for at in np.flatnonzero(abs(ours - exact) > near):  # NumPy's values have errors too
            v = theirs.Vh[at].conj().astype(np.clongdouble)
            exact[at] = np.linalg.norm(a @ v) / np.linalg.norm(v)
        np.testing.assert_allclose(ours, exact, rtol=0, atol=near)


def assert_solves_as_numpy(a, b, tile, rcond=None, given=None, tolerance=None):
    results = computed(*gm.lstsq(*given or (a, b), rcond, tile=tile))
    x, residuals, rank, s = np.linalg.lstsq(a, b, rcond)
    assert results[2] == rank
    tolerance = tolerance or 200 * np.finfo(x.dtype).eps
    for ours, theirs in zip([*results[:2], results[3]], (x, residuals, s), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert abs(ours - theirs).max(initial=0) <= tolerance * abs(theirs).max(initial=1)


@fewer_examples
@given(shapes, floats, tiles, forms, seeds)
def test_factors(where, shape, dtype, tile, form, seed):
    a = random(shape, dtype, seed)
    assert_as_accurate_as_numpy(a, tile, form.of(a))


@fewer_examples
@given(shapes, floats, st.sampled_from([(), (1,), (19,), (0,)]), tiles, forms, forms, seeds)
def test_least_squares(where, shape, dtype, width, tile, form, other, seed):
    a, b = random(shape, dtype, seed), random((shape[0], *width), dtype, seed + 1)
    assert_solves_as_numpy(a, b, tile, given=(form.of(a), other.of(b)))


def test_a_right_hand_side_that_is_a_vector_in_tiles(where):
    a, b = random((200, 6)), random(200, seed=1)
    assert_solves_as_numpy(a, b, 50, given=[gm.wait(gm.to_device(x, tile=50)) for x in (a, b)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("condition", [1, 1e4, 1e8, 1e12, 1e16])
@not_on_cpu_workers
def test_any_condition(where, dtype, condition):
    a = conditioned((400, 40), np.geomspace(1, 1 / condition, 40), dtype)
    assert_as_accurate_as_numpy(a, 200)


def stored(a, tile):
    """Of such a matrix, the Gram matrix is tried before a sketch."""
    return gm.wait(gm.to_device(a, tile=tile))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("condition", [1, 1.6, 10, 1e5, 1e6, 1e16])
@not_on_cpu_workers
def test_a_stored_matrix_of_any_condition(where, dtype, condition):
    a = conditioned((400, 40), np.geomspace(1, 1 / condition, 40), dtype)
    assert_as_accurate_as_numpy(a, 200, stored(a, 200))


@pytest.mark.parametrize("scale", [1, 1e-250, 1e-150, 1e150, 1e250, np.geomspace(1e-5, 1e5, 12)])
@pytest.mark.parametrize("wide", [False, True])
@not_on_cpu_workers
def test_a_stored_matrix_of_any_scale(where, scale, wide):
    a = random((300, 12)) * scale
    a, b = (a.T, a[0]) if wide else (a, a.sum(axis=1))
    assert_as_accurate_as_numpy(a, 150, stored(a, 150))
    x = gm.to_numpy(gm.lstsq(stored(a, 150), b, tile=150)[0])
    assert abs(a @ x - b).max() < 1e-13 * abs(b).max()


@pytest.mark.only_on_workers(1)
def test_a_lone_worker_runs_the_chain_as_one_task(where, client):
    if where.workers > 1:
        pytest.skip("is about a lone worker")
    a, b = conditioned((900, 20), np.geomspace(1, 1e-9, 20), "float64"), random(900)
    x = stored(a, 300)
    q, r = gm.qr(x, tile=300)
    with get_task_stream() as stream:
        held = gm.wait(q, r)
    assert len(stream.data) == 1 + q.npartitions + r.npartitions
    assert errors(a, *map(gm.to_numpy, held)).max() < 10
    assert_solves_as_numpy(a, b, 300, given=(x, b), tolerance=1e-5)
    assert_solves_as_numpy(a, b, 300, given=(2 * x - x, stored(b, 300) + 0), tolerance=1e-5)
    assert gm.explain(q).flops > 6 * 900 * 20**2


@pytest.mark.only_on_workers(1, 3)
def test_a_well_conditioned_matrix_skips_the_passes_that_it_does_not_need(where):
    def passes(condition):
        a = conditioned((900, 20), np.geomspace(1, 1 / condition, 20), "float64")
        x = stored(a, 300)
        with gm.profile() as profile:
            q, r = gm.wait(*gm.qr(x, tile=300))
        assert errors(a, gm.to_numpy(q), gm.to_numpy(r)).max() < 10
        return sum(each.flops for each in profile.devices) / (900 * 20**2)

    assert passes(1) < 2.5 < passes(100) < 4.5 < 6 < passes(1e12)


@pytest.mark.parametrize("shape", [(90, 7), (7, 90)])
def test_complex_matrices(where, shape):
    a, b = random(shape, "complex128"), random(shape[0], "complex128", 1)
    assert_solves_as_numpy(a, b, 50)
    assert_as_accurate_as_numpy(a, 50, gm.to_device(a.conj()).conj())


@not_on_cpu_workers
def test_emulated_arithmetic(where, arithmetic):
    a = conditioned((400, 40), np.geomspace(1, 1e-16, 40), "float64")
    assert_as_accurate_as_numpy(a, 200)


DEFICIENT = {
    "zero": np.zeros((300, 12)),
    "ones": np.ones((300, 12)),
    "dummies": np.c_[np.ones(300), np.eye(5)[np.arange(300) % 5], random((300, 3))],
    "repeated": np.tile(random((300, 4)), 3),
    "zero columns": random((300, 12)) * (np.arange(12) % 3 > 0),
    "few rows": np.r_[np.zeros((297, 12)), random((3, 12))],
    "low rank": random((300, 5)) @ random((5, 12)),
}


@pytest.mark.parametrize("kind", DEFICIENT)
@pytest.mark.parametrize("wide", [False, True])
@not_on_cpu_workers
def test_deficient_rank(where, kind, wide):
    a = DEFICIENT[kind].T if wide else DEFICIENT[kind]
    b = random(len(a), seed=5)
    assert_as_accurate_as_numpy(a, 150)
    assert_solves_as_numpy(a, b, 150, tolerance=1e-12)
    assert_solves_as_numpy(a, b, 150, given=(stored(a, 150), b), tolerance=1e-12)


@pytest.mark.parametrize("first", [0, 130, 288])
@not_on_cpu_workers
def test_all_the_weight_in_a_few_rows(where, first):
    """Such a coherent matrix is the hardest kind for a sparse sketch."""
    a = 1e-9 * random((300, 12)) + np.eye(300, 12, -first)
    assert_as_accurate_as_numpy(a, 150)
    assert_solves_as_numpy(a, random(300), 150)


@pytest.mark.parametrize("seen", [1e-4, 1e-8, 0])
@not_on_cpu_workers
def test_a_matrix_that_the_sketch_misses_is_refused(where, seen):
    a, height = random((300, 4)), sketch_height(4)
    s = scipy.sparse.csr_array(embedding(height, 0, a)[::-1], shape=(height, 300)).toarray()
    a[:, 1:] = seen * a[:, 1:] + scipy.linalg.null_space(s)[:, :1]
    for x in (
        gm.qr(a, tile=150).Q,
        gm.svd(a, compute_uv=False, tile=150),
        gm.lstsq(a, a[:, 0], tile=150)[0],
        gm.lstsq(a.T, a[0], tile=150)[0],
    ):
        with pytest.raises(np.linalg.LinAlgError, match=r"sketch.*another order"):
            gm.to_numpy(x)
    assert_as_accurate_as_numpy(a[::-1], 150)


def test_columns_that_stay_dependent_are_refused():
    with pytest.raises(np.linalg.LinAlgError, match="sketch"):
        second_cholesky(None, np.diag([1, 1e-9, 1]))


@pytest.mark.parametrize("scale", [1e-250, 1e250, np.geomspace(1e-100, 1e100, 12)])
@not_on_cpu_workers
def test_extreme_scales(where, scale):
    assert_as_accurate_as_numpy(random((300, 12)) * scale, 150)


@pytest.mark.parametrize("rcond", [1e-3, 1e-9, -1])
@not_on_cpu_workers
def test_rcond(where, rcond):
    a = conditioned((300, 6), np.array([1, 0.5, 0.1, 1e-5, 1e-5, 1e-6]), "float64")
    assert_solves_as_numpy(a, random(300), 150, rcond, tolerance=1e-8)


def test_a_solution_of_full_rank_takes_no_svd(monkeypatch):
    a = random((300, 6))
    monkeypatch.delattr(np.linalg, "svd")
    x, _, rank, _ = gm.lstsq(a, a.sum(axis=1), tile=150)
    assert int(rank) == 6
    np.testing.assert_allclose(gm.to_numpy(x), 1)


@pytest.mark.parametrize("scale", [1e-160, 1e250])
@pytest.mark.parametrize("kind", ["repeated", "full"])
@not_on_cpu_workers
def test_the_rank_at_any_scale(where, kind, scale):
    a = DEFICIENT.get(kind, random((300, 12)))
    x, _, rank, _ = gm.lstsq(a * scale, a.sum(axis=1) * scale, tile=150)
    assert int(rank) == np.linalg.matrix_rank(a)
    np.testing.assert_allclose(gm.to_numpy(x), 1)


@not_on_cpu_workers
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(63, 63), (200, 130)])
def test_columns_that_a_reduction_shrinks_until_they_underflow(where, shape, dtype):
    """SciPy is the peer, since NumPy factors a matrix of singles in double precision. On a matrix
    of ones its residual is unusually small, and cuSOLVER's is 11 units."""
    faint = np.sqrt(np.finfo(dtype).smallest_subnormal) * 4
    for a in np.ones(shape, dtype), np.eye(*shape, dtype=dtype) + faint * random(shape, dtype):
        q, r, u, s, vh = computed(*gm.qr(a), *gm.svd(a))
        theirs = errors(a, *scipy.linalg.qr(a, mode="economic"))
        assert (errors(a, q, r) <= np.maximum(10 * theirs, 16 if where.cuda else 10)).all()
        left, values, right = scipy.linalg.svd(a, full_matrices=False)
        theirs = errors(a, left, values[:, None] * right)
        assert (errors(a, u, s[:, None] * vh) <= np.maximum(10 * theirs, 10)).all()


@not_on_cpu_workers
def test_real_matrices(where, matrices, pytestconfig):
    with (matrices / "MANIFEST.tsv").open() as manifest:
        largest = 5000 if where.cuda or pytestconfig.getoption("--all-clusters") else 1000
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if int(row["n"]) <= largest]
    assert rows
    for row in rows:
        a = gm.load(matrices / row["file"]).toarray()
        assert_as_accurate_as_numpy(a[:, : len(a) // 3], len(a) // 2)


def test_stacks(where):
    a = random((3, 2, 9, 5), "complex128")
    q, r, u, s, vh = computed(*gm.qr(a), *gm.svd(a))
    np.testing.assert_allclose([q @ r, u * s[..., None, :] @ vh], [a, a], atol=1e-13)
    assert_matches(gm.svd(a, compute_uv=False), np.linalg.svd(a, compute_uv=False))


def test_numpys_functions_come_here(where):
    a, b = random((30, 4)), random(30)
    x = gm.asarray(a)
    assert_matches(np.linalg.lstsq(x, b)[0], np.linalg.lstsq(a, b)[0])
    assert_matches(abs(np.linalg.qr(x).R), abs(np.linalg.qr(a).R))
    assert_matches(np.linalg.svd(x, full_matrices=False).S, np.linalg.svd(a).S)


@pytest.mark.parametrize("tile", [None, 100])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_entries_that_are_not_finite(where, tile, bad):
    a = random((200, 5))
    a[170, 2] = bad
    q = gm.qr(stored(a, tile), tile=tile).Q
    for x in q, gm.svd(a, tile=tile).S, gm.lstsq(a, a[:, 0], tile=tile)[0]:
        with pytest.raises(np.linalg.LinAlgError, match="an infinity or a NaN"):
            gm.to_numpy(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: gm.qr(a, "raw"), "mode"),
        (lambda a: gm.qr(a[0]), "shape"),
        (lambda a: gm.svd(a, k=4), "k must be at most 3"),
        (lambda a: gm.svd(a, k=0), "k"),
        (lambda a: gm.svd(a, k=1, seed=-1), "seed"),
        (lambda a: gm.svd(a, True, k=1), "leave out k or full_matrices"),
        (lambda a: gm.polar(a, "up"), "side"),
        (lambda a: gm.lstsq(a, a, 0.1, cond=0.1), "only one"),
        (lambda a: gm.lstsq(a, a.T), "Incompatible dimensions"),
        (lambda a: gm.lstsq(a, a, np.nan), "rcond"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(random((5, 3)))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((50, 50), "f"), ((50, 40), "D"), ((40, 50), "F"), ((130, 40), "d"), ((36, 110), "D")],
)
def test_both_sides_beyond_one_worker(little_room, shape, dtype):
    a = conditioned(shape, np.geomspace(1, 1e-3, min(shape)), dtype)
    assert_as_accurate_as_lapack(a, 32 if shape == (50, 40) else None)
    b = random((shape[0], 3), dtype, 1)
    assert_solves_as_numpy(a, b, None, tolerance=1e4 * np.finfo(dtype).eps)


HARD_SQUARES = {
    "zero": np.zeros((48, 48)),
    "ones": np.ones((48, 48)),
    "low rank": random((48, 9)) @ random((9, 48)),
    "zero rows and columns": np.pad(random((20, 20)), (0, 28)),
    "graded": conditioned((48, 48), np.geomspace(1, 1e-18, 48), "float64") @ random((48, 48)),
    "one tiny value": np.diag([*np.ones(47), 1e-14]) @ np.linalg.qr(random((48, 48)))[0],
    "Kahan's": np.geomspace(1, 1e-2, 48)[:, None] * (np.eye(48) - 0.4 * np.tri(48, k=-1).T),
    "huge": random((48, 48)) * 1e160,
    "tiny": random((48, 48)) * 1e-160,
    "scaled columns": random((48, 48)) * np.geomspace(1e-100, 1e100, 48),
}


@pytest.mark.parametrize("kind", HARD_SQUARES)
def test_hard_squares_beyond_one_worker(little_room, kind):
    assert_as_accurate_as_lapack(HARD_SQUARES[kind], None)


def assert_as_accurate_as_lapack(a, tile):
    """In the matrix's own precision, which NumPy would raise to double."""
    q, r = computed(*gm.qr(a, tile=tile))
    assert not np.tril(r, -1).any()
    assert (r.diagonal() == abs(r.diagonal())).all()
    limit = np.maximum(10 * errors(a, *scipy.linalg.qr(a, mode="economic")), 10)
    assert (errors(a, q, r) <= limit).all()
    lengths = np.where(a.any(axis=0), abs(a).max(axis=0), 1)
    assert (abs(q @ r - a) / lengths).max() < 30 * np.finfo(a.dtype).eps

    u, s, vh = computed(*gm.svd(a, tile=tile))
    left, values, right = scipy.linalg.svd(a, full_matrices=False)
    assert [x.dtype for x in (u, s, vh)] == [x.dtype for x in (left, values, right)]
    limit = np.maximum(10 * errors(a, left, values[:, None] * right), 10)
    assert (errors(a, u, s[:, None] * vh) <= limit).all()
    assert (errors(a.T, vh.T, (u * s).T) <= limit.max()).all()
    assert (np.diff([*s, 0]) <= 0).all()
    assert (abs(vh).max(axis=1) <= vh.real.max(axis=1) * (1 + 1e-4)).all()


def test_singular_values_and_least_norm_beyond_one_worker(little_room):
    a, b = random((48, 9)) @ random((9, 44)), random(48)
    assert_solves_as_numpy(a, b, None, tolerance=1e-12)
    assert_matches(gm.svdvals(a), np.linalg.svdvals(a))
    assert_matches(gm.lstsq(a * 1e-300, b * 1e-300, cond=1e-9)[0], np.linalg.lstsq(a, b)[0])
    assert_solves_as_numpy(a[:9, :5], random((9, 400)), None)  # only b is large


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "shape", [(9, 9), (12, 5), (5, 12), (2, 3, 6, 4), (0, 3), (50, 44), (44, 50), (300, 4), (4, 99)]
)
def test_the_polar_decomposition(little_room, shape, side):
    a = random(shape, "complex128")
    u, h = computed(*gm.polar(a, side, tile=40))
    left, _, right = np.linalg.svd(a, full_matrices=False)
    np.testing.assert_allclose(u, left @ right, atol=1e-13)
    np.testing.assert_allclose(u @ h if side == "right" else h @ u, a, atol=1e-13)
    np.testing.assert_array_equal(h, h.mT.conj())


@pytest.mark.parametrize("shape", [(9, 4), (4, 9), (2, 7, 3), (50, 20), (5, 0)])
def test_square_factors(little_room, shape):
    (m, n), k = shape[-2:], min(shape[-2:])
    a = random(shape, "complex128")
    q, r, u, s, vh = computed(*gm.qr(a, "complete"), *gm.svd(a, full_matrices=True))
    for x, order in (q, m), (u, m), (vh, n):
        np.testing.assert_allclose(x @ x.mT.conj() - np.eye(order), 0, atol=1e-14)
    np.testing.assert_allclose(q @ r, a, atol=1e-13)
    np.testing.assert_allclose(u[..., :k] * s[..., None, :] @ vh[..., :k, :], a, atol=1e-13)
    assert gm.qr(a, "economic").Q.shape == (*shape[:-1], k)


def test_a_stack_of_matrices_beyond_one_worker(little_room):
    a = random((2, 44, 44))
    q, r, s = computed(*gm.qr(a, tile=40), gm.svdvals(a, tile=40))
    np.testing.assert_allclose(q @ r, a, atol=1e-13)
    np.testing.assert_allclose(s, np.linalg.svdvals(a), atol=1e-13)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_a_large_square_svd_takes_the_polar_factor(monkeypatch, dtype):
    from graphmgpu.backends._cuda._cusolver import SolverHandle

    monkeypatch.delattr(SolverHandle, "gesvd")
    a = random((2100, 2050), dtype)
    u, s, vh = computed(*gm.svd(a))
    assert (errors(a, u, s[:, None] * vh) < (10 if dtype == "float32" else 100)).all()


def test_a_matrix_beyond_the_budget(backend):
    a, b = random((60000, 30)), random((60000, 2))
    with cluster_of(backend, 2, "8 MiB" if backend == "cpu" else "64 MiB"):
        assert_solves_as_numpy(a, b, None)


def test_a_lost_worker(backend):
    a, b = random((3000, 20)), random(3000)
    with cluster_of(backend, 2) as cluster:
        results = cluster.client.persist([gm.lstsq(a, b, tile=200)[0], *gm.qr(a, tile=200)])
        eventually(lambda: any(cluster.client.has_what().values()))
        os.kill(next(iter(cluster.client.run(os.getpid).values())), signal.SIGKILL)
        x, q, r = map(gm.to_numpy, results)
    np.testing.assert_allclose(x, np.linalg.lstsq(a, b)[0], atol=1e-14)
    assert errors(a, q, r).max() < 30


@pytest.mark.parametrize(
    ("shape", "call", "reads"),
    [
        ((400, 9), lambda a: gm.lstsq(a, np.ones(400), tile=100)[0], 2),
        ((400, 9), lambda a: gm.lstsq(a, np.ones(400), tile=100)[1], 3),
        ((9, 400), lambda a: gm.lstsq(a, np.ones(9), tile=100)[0], 3),
        ((400, 9), lambda a: gm.qr(a, tile=100).Q, 2),
        ((9, 400), lambda a: gm.svd(a, compute_uv=False, tile=100), 2),
        ((400, 50), lambda a: gm.svd(a, k=2).U, 1),
    ],
)
@not_on_cpu_workers
def test_how_often_the_matrix_is_read(where, tmp_path, shape, call, reads):
    def entries(i, j):
        with (tmp_path / "sizes").open("a") as log:
            print(i.size * j.size, file=log)
        return np.cos(i * (j + 1.0))

    gm.to_numpy(call(gm.from_function(entries, shape, dtype="float64")))
    assert round(np.loadtxt(tmp_path / "sizes").sum() / np.prod(shape)) == reads
