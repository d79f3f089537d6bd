"""Sparse matrices that the workers keep."""

import pickle

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import FLOATS, assert_matches, held, positive, random
from scipy.sparse import linalg
from sparse_helpers import grid, irregular, scattered

import graphmgpu as gm

in_one_place = pytest.mark.only_on_workers()


@pytest.mark.parametrize("tile", [None, 9])
@pytest.mark.parametrize("shape", [(30, 30), (17, 30)])
def test_products_on_either_side(where, shape, tile):
    a = sp.csr_array(scattered(30, "complex128", per_row=1)[: shape[0]])
    kept, x, y = gm.to_device(a, tile=tile), random((30, 3)), random(shape[0], "complex128")
    assert (type(kept), kept.shape, kept.T.shape, kept.dtype) == (
        gm.SparseMatrix, shape, shape[::-1], a.dtype
    )  # fmt: skip
    pairs = [
        (kept @ held(x, 7), a @ x),
        (kept.H @ y, a.conj().T @ y),
        (y @ kept, y @ a),
        (gm.asarray(x.T) @ kept.T, x.T @ a.T),
    ]
    for ours, theirs in pairs:
        assert_matches(ours, theirs, on_device=where.cuda)


@in_one_place
@pytest.mark.parametrize("dtype", [*FLOATS, "int8"])
def test_rows_of_very_different_lengths(where, dtype):
    kept = gm.to_device(a := irregular(2500, dtype))
    for shape in 2500, (2500, 3), (2500, 70):
        assert_matches(kept @ (x := random(shape, dtype)), a @ x, on_device=where.cuda)


@in_one_place
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (4, 4)])
@pytest.mark.parametrize("tile", [None, 3])
def test_no_entries(where, shape, tile):
    kept = gm.to_device(sp.csr_array(shape), tile=tile)
    for width in 0, 2:
        expected = np.zeros((shape[0], width))
        assert_matches(kept @ np.ones((shape[1], width)), expected, on_device=where.cuda)


def test_a_product_moves_only_the_entries_that_are_read(where):
    kept, x = gm.to_device(grid(60), tile=1200), held(random(3600), 1200)
    gm.wait(kept @ x)
    picks = [key for key in (kept @ x).dask if "pick" in str(key) and "picks" not in str(key)]
    with gm.profile() as report:
        gm.wait(kept @ x)
    assert len({key for key in picks if len(key) == 4}) == 4
    moved = sum(each.bytes_uploaded + each.bytes_from_peers for each in report.devices)
    assert moved <= 4 * 60 * (4 + 8 + 8)  # an entry's number, and its value on two legs


def test_update(where):
    a, x = scattered(20, "complex128"), random(20)
    kept = gm.to_device(a, tile=8)
    adjoint, earlier = kept.H, [kept @ x, kept.H @ x]
    kept.update(2j * a)
    with pytest.raises(ValueError, match="another pattern"):
        kept.update(sp.eye_array(20))
    expected = a @ x, a.conj().T @ x, 2j * a @ x, (2j * a).conj().T @ x
    for ours, theirs in zip([*earlier, kept @ x, adjoint @ x], expected, strict=True):
        np.testing.assert_allclose(ours, theirs)
    adjoint.update(a.conj().T)
    assert (pickle.loads(pickle.dumps(kept.T)).to_scipy() != a.T).nnz == 0


@in_one_place
def test_scipys_solvers_take_our_matrices(where):
    a, b = positive(12, "complex128"), random(12)
    for ours in gm.to_device(sp.csr_array(a)), gm.to_device(a).persist(), gm.asarray(a):
        np.testing.assert_allclose(a @ linalg.bicg(ours, b + 0j, rtol=1e-6)[0], b, atol=1e-5)


@pytest.mark.gpu
def test_cupys_solvers_take_our_matrices():
    import cupy
    from cupyx.scipy import sparse
    from cupyx.scipy.sparse import linalg as theirs

    a, b = sp.csr_matrix(grid(5)), cupy.asarray(random(25))
    for ours in gm.to_device(sparse.csr_matrix(a)), gm.to_device(a.toarray()).persist():
        np.testing.assert_allclose(a @ theirs.cg(ours, b, rtol=1e-8)[0].get(), b.get(), atol=1e-6)
        np.testing.assert_allclose(b @ ours, a @ b.get())
    x, info = gm.cg(sparse.csr_matrix(a), b, M="ic0", rtol=1e-8)
    assert (info, type(x.compute())) == (0, cupy.ndarray)
    np.testing.assert_allclose(a @ np.asarray(x), b.get(), atol=1e-6)


@pytest.mark.parametrize("kind", ["TriangularSolver", "LocalTriangularSolver"])
def test_the_triangular_solvers_take_it(where, kind):
    a, b = sp.csr_array(sp.tril(grid(3)) * (1 + 2j)), random(9)
    solver = getattr(gm, kind)((kept := gm.to_device(a, tile=4)).H)
    kept.update(2 * a)
    np.testing.assert_allclose(a.conj().T @ np.asarray(solver.solve(b)), b)
    solver.update(kept.H)
    np.testing.assert_allclose(2 * a.conj().T @ np.asarray(solver.solve(b)), b)


def test_other_calls_and_bad_operands():
    kept, x = gm.to_device(a := grid(2)), random(4)
    assert gm.to_device(kept) is kept
    np.testing.assert_array_equal(kept.toarray(), a.toarray())
    assert gm.matmul(kept, x, dtype="float32").dtype == "float32"
    np.testing.assert_allclose(da.from_array(x, 3) @ kept, x @ a)
    assert float(gm.backward_error(kept, x, a @ x)) < 1e-15
    for other, error, message in [
        (kept, TypeError, "one must be dense"),
        (x[1:], ValueError, "do not match"),
        (np.ones((2, 4, 4)), ValueError, "a vector or a matrix"),
    ]:
        with pytest.raises(error, match=message):
            kept @ other
