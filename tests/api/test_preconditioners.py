"""ILU(0), IC(0) and SciPy's factors as preconditioners."""

import csv

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from helpers import FLOATS, random
from scipy.sparse import linalg
from sparse_helpers import grid, irregular

import graphmgpu as gm


def reference(a):
    """ILU(0) by its definition: Gaussian elimination that drops all fill. For a positive definite
    matrix, L U equals IC(0)'s product.
    """
    stored = sp.csr_array((np.ones(a.nnz, bool), a.indices, a.indptr), a.shape).toarray()
    lu = a.toarray()
    for k in range(len(lu)):
        rows, columns = (
            k + 1 + np.flatnonzero(x) for x in (stored[k + 1 :, k], stored[k, k + 1 :])
        )
        lu[rows, k] /= lu[k, k]
        block = np.ix_(rows, columns)
        lu[block] -= np.outer(lu[rows, k], lu[k, columns]) * stored[block]
    factors = lu, np.arange(len(lu))
    return linalg.LinearOperator(
        a.shape, lambda b: scipy.linalg.lu_solve(factors, b), dtype=a.dtype
    )


def dominant(dtype, hermitian, n=40):
    a = random((n, n), dtype) * random((n, n), bool)
    return sp.csr_array((a + a.conj().T if hermitian else a) + n * np.eye(n, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["ilu0", "ic0"])
def test_the_factors_are_those_of_the_definition(dtype, kind):
    a, b = dominant(dtype, kind == "ic0"), random((40, 3), dtype)
    before, m = a.copy(), gm.preconditioner(a, kind)
    assert (m.dtype, m.shape) == (dtype, a.shape)
    np.testing.assert_allclose(m @ b, reference(a) @ b, atol=5 * np.finfo(dtype).eps)
    assert (a != before).nnz == 0


@pytest.mark.parametrize("kind", ["ilu0", "ic0"])
def test_long_rows_and_wide_levels(kind):
    a = irregular(400)
    a, b = sp.csr_array(a + a.T + sp.diags_array(1 + abs(a + a.T).sum(axis=1))), random(400)
    np.testing.assert_allclose(gm.preconditioner(a, kind) @ b, reference(a) @ b, atol=1e-14)


@pytest.mark.parametrize("layout", ["csc", "coo", "dia", "lil"])
def test_any_layout(layout):
    a, b = sp.csr_array(grid(6)), random(36)
    ours = gm.preconditioner(a.asformat(layout).astype(int), "ic0")
    np.testing.assert_allclose(ours @ b, reference(a) @ b, atol=1e-14)


@pytest.mark.parametrize("factor", [linalg.splu, linalg.spilu])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_scipys_factors(factor, dtype):
    a, b = dominant(dtype, False)[np.random.default_rng(0).permutation(40)], random(40, dtype)
    factors = factor(a.tocsc())
    m = gm.preconditioner(factors)
    np.testing.assert_allclose(m @ b, factors.solve(b), atol=1e-14)
    np.testing.assert_allclose(m.H @ b, factors.solve(b, "H"), atol=1e-14)


def iterations(solver, a, m):
    """None if the solver does not converge."""
    steps, options = [], {"callback_type": "pr_norm"} if solver is linalg.gmres else {}
    limit = 10 if options else 500
    _, failed = solver(
        a, a @ np.ones(a.shape[0]), M=m, maxiter=limit, callback=steps.append, **options
    )
    return None if failed else len(steps)


def test_iterations_on_real_matrices(matrices, pytestconfig):
    largest, compared = 5000 if pytestconfig.getoption("--all-clusters") else 1500, 0
    with (matrices / "MANIFEST.tsv").open() as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if int(row["n"]) <= largest]
    for row in rows:
        a = sp.csr_array(gm.load(matrices / row["file"]))
        solver, kind = (linalg.cg, "ic0") if row.get("spd") == "yes" else (linalg.gmres, "ilu0")
        try:
            ours = gm.preconditioner(a, kind)
        except np.linalg.LinAlgError:
            continue
        if theirs := iterations(solver, a, reference(a)):
            assert iterations(solver, a, ours) == pytest.approx(theirs, rel=0.02), row["file"]
            compared += 1
    assert compared >= 3


@pytest.mark.parametrize(
    ("entries", "kind", "message"),
    [
        ([[1, 1], [1, 1]], "ilu0", "row 1, as its pivot is zero.*spilu"),
        ([[1, 1], [1, 0]], "ilu0", "row 1, as it has no diagonal entry"),
        ([[1, 2], [2, 1]], "ic0", "row 1, as its pivot is not a positive number.*identity"),
        ([[np.nan, 0], [0, 1]], "ic0", "row 0"),
    ],
)
def test_a_breakdown_names_its_row(entries, kind, message):
    with pytest.raises(np.linalg.LinAlgError, match=message):
        gm.preconditioner(sp.csr_array(entries), kind)


def test_bad_arguments():
    with pytest.raises(ValueError, match="kind"):
        gm.preconditioner(grid(3), "jacobi")
    with pytest.raises(ValueError, match="square"):
        gm.preconditioner(sp.csr_array(np.ones((2, 3))))
    with pytest.raises(TypeError, match="sparse"):
        gm.preconditioner(np.eye(3))


@pytest.mark.gpu
def test_cupys_solvers_keep_their_vectors_on_the_device():
    import cupy
    from cupyx.scipy import sparse
    from cupyx.scipy.sparse import linalg as theirs

    a = sp.csr_matrix(grid(30))
    on_device, b = sparse.csr_matrix(a), cupy.asarray(a @ np.ones(900))
    for m in gm.preconditioner(on_device, "ic0"), gm.preconditioner(linalg.splu(a.tocsc())):
        assert isinstance(m.matvec(b), cupy.ndarray)
        x, failed = theirs.cg(on_device, b, M=m, maxiter=35)
        assert not failed
        np.testing.assert_allclose(x.get(), 1, atol=1e-3)
