"""The iterative solvers, in one task and spread over the workers."""

import json
import pickle
import warnings

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from helpers import FLOATS, assert_matches, held, operations_in, positive, random, triangle
from scipy.sparse import linalg
from sparse_helpers import banded, grid, irregular, scattered

import graphmgpu as gm

METHODS = "cg", "bicgstab", "gmres"
in_one_place = pytest.mark.only_on_workers()
pytestmark = pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning")


def system(method, n=60, dtype="float64"):
    a = scattered(n, dtype)
    if method == "cg":
        a = sp.csr_array(a + a.conj().T)
    return a, random(n, dtype, seed=1)


def residual(a, x, b):
    return np.linalg.norm(a @ np.asarray(x) - b) / np.linalg.norm(b)


def steps_of(solver, a, b, **options):
    seen = []
    options |= {"callback_type": "pr_norm"} if solver.__name__ == "gmres" else {}
    x, info = solver(a, b, callback=seen.append, **options)
    assert info == 0
    return len(seen), x


@in_one_place
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("method", METHODS)
def test_the_true_residual_meets_the_tolerance(where, method, dtype):
    (a, b), rtol = system(method, dtype=dtype), 100 * np.finfo(dtype).eps
    for m in None, "jacobi":
        x, info = getattr(gm, method)(a, b, rtol=rtol, M=m)
        assert (info, x.dtype, x.shape) == (0, dtype, b.shape)
        assert residual(a, x, b) < 1.1 * rtol


@in_one_place
@pytest.mark.parametrize("dtype", FLOATS)
def test_dense_matrices_of_each_dtype(where, dtype):
    a, b = positive(300, dtype), random(300, dtype)
    for solver in gm.cg, gm.gmres:
        x, info = solver(a, b, rtol=1e-4)
        assert (info, x.dtype, residual(a, x, b) < 1.1e-4) == (0, dtype, True)


@in_one_place
@pytest.mark.parametrize("method", METHODS)
def test_more_rows_than_a_gpu_has_threads(where, method):
    a, b = banded(400_000, 2), random(400_000)
    x, info = getattr(gm, method)(a := a + a.T, b, rtol=1e-10)
    assert (info, residual(a, x, b) < 1.1e-10) == (0, True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("tile", [None, 25])
def test_a_kept_matrix_with_a_preconditioner(where, method, tile):
    a, b = system(method, dtype="complex128")
    kept, m = gm.to_device(a, tile=tile), "ic0" if method == "cg" else "ilu0"
    x, info = getattr(gm, method)(kept, b, np.ones(60), rtol=1e-7, M=m)
    assert (info, operations_in(x)) == (0, [])
    assert_matches(x, linalg.spsolve(a.tocsc(), b), on_device=where.cuda, tolerance=1e-6)


@in_one_place
@pytest.mark.parametrize("method", METHODS)
def test_rows_of_very_different_lengths(where, method):
    a = irregular(3000)
    a = sp.csr_array(a + a.T + sp.diags_array(1 + abs(a + a.T).sum(axis=1)))
    x, info = getattr(gm, method)(a, b := random(3000), rtol=1e-11, M="jacobi")
    assert info == 0
    assert residual(a, x, b) < 1.1e-11


@in_one_place
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", [None, "ic0"])
def test_as_many_steps_as_scipy(where, method, kind):
    a, b = grid(14), random(196)
    options = {"rtol": 1e-9, "M": kind and gm.preconditioner(a, kind)}
    theirs, _ = steps_of(getattr(linalg, method), a, b, **options)
    if not where.client:  # or each step would take several tasks
        assert steps_of(getattr(gm, method), a, b, **options)[0] == pytest.approx(theirs, abs=2)
    most = theirs // 20 + 1 if method == "gmres" else theirs + 3
    assert getattr(gm, method)(a, b, maxiter=most, **options)[1] == 0


@pytest.mark.parametrize(
    ("name", "method", "kind"),
    [
        ("1138_bus", "cg", "ic0"),
        ("bcsstk16", "cg", None),
        ("mhd1280b", "cg", "ic0"),
        ("nos3", "bicgstab", "ic0"),
        ("t2d_q9_A_01", "bicgstab", "ilu0"),
        ("t2d_q9_A_01", "gmres", "ilu0"),
        ("memplus", "gmres", "jacobi"),
    ],
)
def test_real_matrices_take_scipys_steps(matrices, name, method, kind):
    a = sp.csr_array(scipy.io.mmread(matrices / f"{name}.mtx.gz", spmatrix=False))
    m = (
        sp.diags_array(1 / a.diagonal())
        if kind == "jacobi"
        else kind and gm.preconditioner(a, kind)
    )
    b = a @ random(a.shape[0])
    theirs, _ = steps_of(getattr(linalg, method), a, b, rtol=1e-8, M=m)
    ours, x = steps_of(getattr(gm, method), a, b, rtol=1e-8, M=m)
    assert ours <= 1.1 * theirs + 1
    assert residual(a, x, b) <= 1.001e-8


@pytest.mark.parametrize("method", METHODS)
def test_the_iteration_is_one_task(where, method, tmp_path):
    a, b = gm.to_device(grid(20)), random(400)
    with gm.profile() as report:
        assert getattr(gm, method)(a, b, rtol=1e-10)[1] == 0
    assert sum(each.flops for each in report.devices) > 40 * 2 * a.nnz
    report.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert 0 < len({each["name"] for each in events if each.get("cat") == "compute"}) <= 3


@pytest.mark.parametrize("tile", [None, pytest.param(20, marks=in_one_place)])
def test_dense_matrices(where, tile):
    a, b = positive(30), random(30)
    x, info = gm.cg(held(a, 20), held(b, 20), rtol=1e-4, tile=tile)
    assert (info, residual(a, x, b) < 1e-4) == (0, True)
    made = gm.from_function(lambda i, j, a: a[i, j], (30, 30), args=(t := triangle(30),))
    x, info = gm.gmres(made, b[:, None], rtol=1e-4, M="jacobi", tile=tile)
    assert (info, residual(t, x, b) < 1e-4) == (0, True)


def test_operators_and_callbacks_run_in_the_calling_process(where):
    (a, b), seen = system("cg", 20), []
    lower = gm.TriangularSolver(sp.tril(a), lower=True).as_linear_operator()
    x, info = gm.cg(
        linalg.aslinearoperator(a), b, M=lower.H @ lower, callback=seen.append, rtol=0.1
    )
    assert (info, residual(a, x, b) < 0.1) == (0, True)
    np.testing.assert_array_equal(seen[-1], x)


@in_one_place
def test_every_kind_of_preconditioner(where):
    a, b = system("gmres")
    a = sp.csr_array(a[np.random.default_rng(0).permutation(60)])
    exact, inverse = gm.preconditioner(linalg.splu(a.tocsc())), np.linalg.inv(a.toarray())
    for m in exact, pickle.loads(pickle.dumps(exact)), inverse, sp.csr_array(inverse):
        for x0 in None, "Mb":
            x, info = gm.gmres(a, b, x0, M=m, restart=1, maxiter=1, rtol=1e-12)
            assert (info, residual(a, x, b) < 1e-12) == (0, True)


@in_one_place
@pytest.mark.parametrize("method", METHODS)
def test_any_scale(where, method):
    a, b = system(method)
    for of_a, of_b in (1, 1e-250), (1, 1e250), (1e100, 1), (1e-100, 1):
        x, info = getattr(gm, method)(a * of_a, b * of_b, rtol=1e-10)
        assert (info, residual(a, np.asarray(x) / of_b * of_a, b) < 1e-10) == (0, True)
    x, info = getattr(gm, method)(a, 0 * b, b)
    assert (info, np.asarray(x).any()) == (0, False)
    assert getattr(gm, method)(a[:0, :0], b[:0])[0].shape == (0,)


@in_one_place
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1e25), ("float64", 1e200)])
def test_any_scale_with_a_preconditioner(where, method, dtype, scale):
    a, b = grid(6), random(36, dtype)
    for of_a, kind in (scale, "jacobi"), (1 / scale, "jacobi"), (1 / scale, "ic0"):
        x, info = getattr(gm, method)((a * of_a).astype(dtype), b, M=kind, rtol=1e-5)
        assert (info, residual(a, np.asarray(x).astype(float) * of_a, b) < 2e-5) == (0, True)


@in_one_place
@pytest.mark.parametrize("method", METHODS)
def test_a_failure_warns_with_its_residual(where, method):
    a, b, solver = grid(12), random(144), getattr(gm, method)
    with pytest.warns(gm.LinAlgWarning, match="not converged.*raise maxiter") as caught:
        x, info = solver(a, b, maxiter=2, rtol=1e-12)
    assert (info, caught[0].filename) == (2, __file__)
    assert f"is {residual(a, x, b):.1e}" in str(caught[0].message)
    with pytest.warns(gm.LinAlgWarning):  # a recurrence's own residual would get there
        x, info = solver(a.astype("f"), b.astype("f"), rtol=1e-10)
    assert (info != 0, residual(a, x, b) < 1e-5) == (True, True)
    with pytest.warns(gm.LinAlgWarning, match="broken down.*NaN"):
        assert solver(a * np.nan, b)[1] < 0
    with pytest.warns(gm.LinAlgWarning):
        x, info = solver(sp.diags_array([1.0, 0.0]), [1.0, 1.0])
    assert (info != 0, np.isfinite(np.asarray(x)).all()) == (True, True)


def test_an_operator_may_take_only_vectors_and_reuse_its_result():
    d, result = np.arange(1.0, 21), np.empty(20, complex)

    def circulant(x):
        result[:] = np.fft.ifft(d * np.fft.fft(x))
        return result

    a = linalg.LinearOperator((20, 20), circulant, circulant, dtype=complex)
    np.testing.assert_allclose(gm.eigsh(a, 2)[0], [19, 20])
    np.testing.assert_allclose(gm.svd(a, k=2).S, [20, 19])


def test_operators_that_do_not_keep_their_word():
    a, b = system("cg", 20, "complex128")
    with pytest.raises(TypeError, match="give it a complex dtype"):
        gm.cg(linalg.LinearOperator(a.shape, a.dot, dtype=float), b.real)
    rounded = linalg.LinearOperator(a.shape, lambda x: np.fft.ifft(np.fft.fft(x)), dtype=float)
    np.testing.assert_allclose(gm.cg(rounded, b.real)[0], b.real)
    with pytest.raises(NotImplementedError, match="rmatvec"):
        gm.svd(rounded, k=2)


def test_bicgstab_keeps_its_solution_when_a_square_underflows():
    a, b = system("bicgstab")
    with warnings.catch_warnings(action="ignore"):
        x, _ = gm.bicgstab(a * 1e-200, b)
    assert residual(a, np.asarray(x) * 1e-200, b) < 1


def test_a_failure_names_its_likely_cause():
    shift, first = sp.csr_array(np.roll(np.eye(8), 1, axis=0)), np.eye(8)[0]
    with pytest.warns(gm.LinAlgWarning, match="raise maxiter, restart"):
        gm.gmres(shift, first, restart=4)
    with pytest.warns(gm.LinAlgWarning, match="not converged.*not Hermitian"):
        gm.cg(shift + 1.1 * sp.eye_array(8), first)


def test_the_callbacks_of_gmres():
    (a, b), options = (grid(8), random(64)), {"restart": 5, "maxiter": 7}
    for kind in "x", "pr_norm", "legacy":
        ours, theirs = [], []
        with warnings.catch_warnings(action="ignore"):
            _, info = gm.gmres(a, b, callback=ours.append, callback_type=kind, **options)
        copy = lambda x: theirs.append(x.copy())  # noqa: B023, E731
        assert info == linalg.gmres(a, b, callback=copy, callback_type=kind, **options)[1]
        np.testing.assert_allclose(ours, theirs, rtol=1e-8)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"a": np.ones((4, 3))}, ValueError, "square"),
        ({"b": np.ones((4, 2))}, ValueError, "one vector of 4"),
        ({"b": [1, 2, 3, np.inf]}, ValueError, "b has an infinity"),
        ({"x0": np.ones(3)}, ValueError, "as x0"),
        ({"x0": "b"}, ValueError, "x0"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"atol": None}, ValueError, "atol"),
        ({"maxiter": 0}, ValueError, "maxiter"),
        ({"M": "amg"}, ValueError, "jacobi"),
        ({"M": np.eye(3)}, ValueError, "M has shape"),
        ({"M": "ic0", "a": np.eye(4)}, TypeError, "sparse a"),
        ({"M": "jacobi", "a": np.diag([1, 1, 0, 1])}, np.linalg.LinAlgError, "row 2"),
        ({"M": linalg.spilu(grid(2).tocsc())}, TypeError, r"gm.preconditioner\(M\)"),
        ({"M": lambda x: x}, TypeError, "M is a function.*LinearOperator"),
        ({"callback": 1}, TypeError, "callback"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        gm.cg(**{"a": grid(2), "b": np.ones(4)} | options)
