"""What all three ways of solving make of the caller's matrix."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import random
from numpy.linalg import LinAlgError
from sparse_helpers import reference, scattered

import graphmgpu as gm
from graphmgpu.backends._base import is_cupy
from graphmgpu.program._machine import Machine
from graphmgpu.runtime.device._process import computes_on_gpu

WAYS = {
    "local": lambda a, b, **options: gm.LocalTriangularSolver(a, **options).solve(b),
    "kept": lambda a, b, **options: gm.to_numpy(
        gm.TriangularSolver(a, parts=2, **options).solve(b)
    ),
    "once": lambda a, b, **options: gm.to_numpy(gm.solve_triangular(a, b, **options)),
}


@pytest.fixture(params=WAYS)
def solve(request):
    return WAYS[request.param]


@pytest.mark.parametrize(
    ("a", "b", "unit", "x"),
    [
        ([[2, 5], [1, 4]], [2, 5], False, [1, 1]),  # a packed ILU
        ([[0, 0], [3, 0]], [1, 5], True, [1, 2]),
        ([[7, 9], [3, np.nan]], [1, 5], True, [1, 2]),
        ([[2, np.nan], [1, 2]], [1, 1], False, [0.5, 0.25]),
        ([[2, 0], [1, 2]], [1, 1], False, [0.5, 0.25]),  # integers
        ([[True, False], [True, True]], [True, False], False, [1, -1]),
        ([[0, 0], [0, 0]], [1, 5], True, [1, 5]),
    ],
)
def test_small_systems(solve, a, b, unit, x):
    got = solve(sp.csr_array(np.array(a)), b, lower=True, unit_diagonal=unit)
    assert (got.dtype, got.tolist()) == (np.float64, x)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_every_format(solve, form, kind):
    a, b = scattered(12), random(12)
    given = getattr(sp, f"{form}_{kind}")(a, **({"blocksize": (2, 3)} if form == "bsr" else {}))
    np.testing.assert_allclose(solve(given, b), reference(a, b))


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_repeats_are_summed_and_the_matrix_is_untouched(solve, form, index):
    values = np.array([1.0, 1, 2, 3, 1, 0, 5, -1])
    minor, starts = np.array([0, 0, 1, 0, 1, 0, 2, 2], index), np.array([0, 2, 5, 8], index)
    major = np.repeat(np.arange(3, dtype=index), np.diff(starts))
    arrays = (values, (major, minor)) if form == "coo" else (values, minor, starts)
    a = getattr(sp, f"{form}_array")(arrays, (3, 3))
    a.has_canonical_format = True  # as it is left by a change in place
    before, lower = pickle.dumps(a), form != "csc"
    expected = np.linalg.solve(a.toarray(), [1, 2, 3])
    np.testing.assert_allclose(solve(a, [1, 2, 3], lower=lower), expected)
    assert pickle.dumps(a) == before


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("fault", ["zero", "missing", "cancels", "empty row"])
def test_the_first_singular_row_is_named(solve, fault, lower):
    a = scattered(12).tocoo()
    hit = np.isin(a.row, [9, 11]) & ((a.row == a.col) | (fault == "empty row"))
    keep = np.flatnonzero(~hit if fault in ("missing", "empty row") else a.row >= 0)
    keep = np.append(keep, np.flatnonzero(hit)) if fault == "cancels" else keep
    values = np.where(hit & (fault == "zero"), 0, a.data)[keep]
    values[a.nnz :] *= -1
    with pytest.raises(LinAlgError, match=r"row 9$"):
        solve(sp.coo_array((values, (a.row[keep], a.col[keep])), a.shape), np.ones(12), lower=lower)


@pytest.mark.parametrize(
    ("form", "field", "at", "value"),
    [
        ("csr", "indices", 3, 12),
        ("csr", "indices", 3, -1),
        ("csc", "indices", 0, 2**32),  # 0 in 32 bits
        ("bsr", "indices", 1, 12),
        ("csr", "indptr", 5, 10**6),
        ("csc", "indptr", -1, 10**6),
        ("csr", "indptr", 0, -1),
        ("coo", "row", 2, 12),
        ("coo", "col", 2, -5),
        ("lil", "rows", 0, None),
    ],
)
def test_indices_out_of_range_are_refused(solve, form, field, at, value):
    a = scattered(12).asformat(form)
    if form == "lil":
        a.rows[at][-1] = 99
    else:
        if form == "csc":
            a.indices = a.indices.astype(np.int64)
        getattr(a, field)[at] = value
    for call in solve, gm.matmul:
        with pytest.raises(ValueError, match="out of range"):
            call(a, np.ones(12))


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (sp.eye_array(3, 4), np.ones(3), {}, ValueError, "square"),
        (sp.coo_array(np.ones(3)), np.ones(3), {}, ValueError, "two axes"),
        (sp.eye_array(3), np.ones(4), {}, ValueError, "3 rows"),
        (sp.eye_array(3), np.ones((3, 1, 1)), {}, ValueError, "a vector or a matrix"),
        (sp.eye_array(3), sp.eye_array(3), {}, TypeError, "toarray"),
        (sp.eye_array(3, dtype=np.longdouble), np.ones(3), {}, TypeError, "astype"),
        (sp.eye_array(3), np.ones(3), {"lower": "L"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments(solve, a, b, options, error, message):
    with pytest.raises(error, match=message):
        solve(a, b, **options)


def test_bad_arguments_of_solvers():
    with pytest.raises(TypeError, match="csr_array"):
        gm.LocalTriangularSolver(np.eye(3))
    with pytest.raises(ValueError, match="at least 1"):
        gm.TriangularSolver(sp.eye_array(3), parts=0)
    with pytest.raises(ValueError, match="trans must be"):
        gm.TriangularSolver(sp.eye_array(3)).solve(np.ones(3), trans="H")
    with pytest.raises(ValueError, match="a vector or a matrix"):
        gm.matmul(sp.eye_array(3), np.ones((2, 3, 3)))


@pytest.mark.parametrize("shape", [(0,), (0, 3), (4, 0), (1,)])
def test_empty_systems(solve, shape):
    x = solve(scattered(shape[0]), np.ones(shape))
    np.testing.assert_array_equal(x, np.ones(shape), strict=True)


@pytest.mark.parametrize("solver_type", [gm.LocalTriangularSolver, gm.TriangularSolver])
def test_update(solver_type):
    a, b = scattered(30), random(30)
    solver = solver_type(a, lower=True)
    operator = solver.as_linear_operator()

    def check(expected):
        np.testing.assert_allclose(operator @ b, reference(expected, b, lower=True))
        np.testing.assert_allclose(operator.H @ b, reference(expected, b, lower=True, trans="C"))

    old = a.copy()
    a.data *= 1 + random(a.nnz) ** 2
    check(old)
    solver.update(a)
    check(a)
    singular = a.copy()
    singular[4, 4] = 0
    for refused, error, message in [
        (sp.eye_array(30), ValueError, "another pattern"),
        (scattered(31), ValueError, "pattern"),
        (singular, LinAlgError, "row 4"),
    ]:
        with pytest.raises(error, match=message):
            solver.update(refused)
    check(a)
    solver.update(sp.tril(1j * a, format="csc"))
    assert (solver.shape, solver.dtype) == ((30, 30), np.complex128)
    check(1j * a)


@pytest.mark.parametrize("unit", [False, True])
def test_entries_in_the_other_triangle_alone_give_a_warning(solve, unit):
    a, x = sp.csr_array([[2, 0], [1, 4]]), [2, 4] if unit else [1, 1]
    with pytest.warns(RuntimeWarning, match="only in its lower triangle.*pass lower=True") as given:
        assert solve(a, [2, 4], unit_diagonal=unit).tolist() == x
    assert [warning.filename for warning in given] == [__file__]
    with pytest.warns(RuntimeWarning, match="only in its upper triangle.*pass lower=False"):
        assert solve(a.T, [2, 4], lower=True, unit_diagonal=unit).tolist() == x
    stored_zero = sp.csr_array(([2, 0, 4], [0, 0, 1], [0, 1, 3]))
    with warnings.catch_warnings(action="error"):
        for quiet in a.T, a + a.T, sp.eye_array(2), stored_zero:
            solve(quiet, [2, 4], unit_diagonal=unit)


@pytest.mark.parametrize(("parts", "has_room"), [(None, True), (None, False), (2, True)])
def test_only_a_whole_triangle_with_room_stays_on_the_gpu(parts, has_room, monkeypatch):
    if not has_room:
        monkeypatch.setattr(Machine, "is_lone_with_room", lambda *_: False)
    a, b = scattered(200), random(200)
    solver = gm.TriangularSolver(a, lower=True, parts=parts)
    assert is_cupy(solver._triangle.rows.values) == (computes_on_gpu() and has_room and not parts)
    solver.update(2 * a)
    for trans in "NT":
        x = solver.solve(b, trans=trans).compute()
        np.testing.assert_allclose(2 * x, reference(a, b, lower=True, trans=trans), atol=1e-13)
        assert isinstance(x, np.ndarray)
