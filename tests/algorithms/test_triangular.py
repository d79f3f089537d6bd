import csv
import itertools

import dask.array as da
import numpy as np
import pytest
import scipy.io
import scipy.linalg
from helpers import FLOATS, assert_matches, extents, forms, random, seeds, tiles, triangle
from hypothesis import given
from hypothesis import strategies as st

import graphmgpu as gm


def reference(a, b, lower=False, trans="N", unit_diagonal=False, side="left"):
    t = np.tril(a) if lower else np.triu(a)
    if unit_diagonal:
        np.fill_diagonal(t, 1)
    t = {"N": t, "T": t.T, "C": t.conj().T}[trans]
    is_lower = lower == (trans == "N")
    if side == "left":
        return scipy.linalg.solve_triangular(t, b, lower=is_lower)
    return scipy.linalg.solve_triangular(t.T, b.T, lower=not is_lower).T


def spoil_what_is_not_read(a, lower, unit_diagonal, **_):
    unread = ~np.tri(len(a), k=-unit_diagonal, dtype=bool)
    return np.where(unread if lower else unread.T, np.nan, a).astype(a.dtype)


def right_hand_side(n, width, side, dtype, seed=0):
    shape = (n,) if width is None else (n, width) if side == "left" else (width, n)
    return random(shape, dtype, seed)


CHOICES = {
    "lower": [False, True],
    "trans": ["N", "T", "C"],
    "unit_diagonal": [False, True],
    "side": ["left", "right"],
}
EVERY_OPTION = [
    dict(zip(CHOICES, row, strict=True)) for row in itertools.product(*CHOICES.values())
]
dtypes = st.sampled_from(FLOATS)


@pytest.mark.only_on_workers(1, 2, 3, 4)
@given(
    extents,
    st.none() | extents,
    st.sampled_from(EVERY_OPTION),
    dtypes,
    dtypes,
    forms,
    forms,
    tiles,
    seeds,
)
def test_matches_scipy(where, n, width, options, a_dtype, b_dtype, a_form, b_form, tile, seed):
    a = triangle(n, a_dtype, seed)
    b = right_hand_side(n, width, options["side"], b_dtype, seed + 1)
    spoiled = spoil_what_is_not_read(a, **options)
    x = gm.solve_triangular(a_form.of(spoiled), b_form.of(b), tile=tile, **options)
    expected = reference(a, b, **options).astype(np.result_type(a, b))
    assert_matches(x, expected, where.cuda and "device" in (a_form.kind, b_form.kind))


@pytest.mark.parametrize(("dtype", "width"), [("float64", 70), ("complex128", 70), ("float32", 1)])
@pytest.mark.only_on_workers(1, 4)
def test_every_option_at_a_size_that_fills_the_kernels(where, dtype, width):
    a = triangle(421, dtype)
    for options in EVERY_OPTION:
        b = right_hand_side(len(a), width, options["side"], dtype)
        tiled = gm.to_device(spoil_what_is_not_read(a, **options), tile=300)
        x = gm.to_numpy(gm.solve_triangular(tiled, b, tile=300, **options))
        assert np.abs(x - reference(a, b, **options)).max() < 200 * np.finfo(dtype).eps, options


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_narrow_solve_over_several_default_tiles(where, lower, side):
    a, b = triangle(2100), right_hand_side(2100, 3, side, "float64")
    expected = reference(a, b, lower, side=side)
    assert_matches(gm.solve_triangular(a, b, lower=lower, side=side), expected)


def test_many_columns(where):
    a, b = triangle(12), random((12, 70))
    assert_matches(gm.solve_triangular(a, b, tile=4), reference(a, b))


def test_trans_by_number_and_integer_operands(where):
    a, b = [[2, 0], [1, 2]], [1, 1]
    assert_matches(gm.solve_triangular(a, b, lower=True), np.array([0.5, 0.25]))
    assert_matches(gm.solve_triangular(a, b, lower=True, trans=1), np.array([0.25, 0.5]))
    z = triangle(5, "complex128")
    assert_matches(gm.solve_triangular(z, z, trans=2), reference(z, z, trans="C"))
    half = np.array(a, np.float16)
    assert_matches(gm.solve_triangular(half, half[1], lower=True), np.float32([0.5, 0.75]))


def test_ragged_and_mismatched_chunks(where):
    a, b = triangle(37), random((37, 5))
    assert_matches(gm.solve_triangular(da.from_array(a, 16), b, tile=16), reference(a, b))
    a, b = triangle(12), random((12, 3))
    for rhs in b, da.from_array(b, -1):
        assert_matches(gm.solve_triangular(da.from_array(a, (4, 6)), rhs), reference(a, b))


def test_device_triangle_with_a_host_vector_of_integers(where):
    a, b = triangle(20), np.arange(20)
    x = gm.solve_triangular(gm.to_device(a, tile=8), b, tile=8)
    assert_matches(x, reference(a, b), where.cuda)


@pytest.mark.parametrize("options", EVERY_OPTION[::5])
@pytest.mark.parametrize(("width", "tile"), [(None, 4), (12, 4), (None, None)])
def test_a_zero_on_the_diagonal_names_the_first_such_row(where, options, width, tile):
    a = triangle(12)
    a[9, 9] = a[11, 11] = 0
    if options["lower"]:
        a[5, 5] = 0
    b = right_hand_side(12, width, options["side"], "float64")
    x = gm.solve_triangular(gm.to_device(a, tile=5), b, tile=tile, **options)
    if options["unit_diagonal"]:
        assert_matches(x, reference(a, b, **options), where.cuda)
    else:
        with pytest.raises(
            np.linalg.LinAlgError, match=r"row 5$" if options["lower"] else "row 9$"
        ):
            gm.to_numpy(x)


def test_tiles_of_the_other_triangle_are_never_computed(where):
    def only_lower(block, block_id=None):
        assert block_id[0] >= block_id[1]
        return block

    a, b = triangle(12), random((12, 12))
    lazy = da.from_array(a, 4).map_blocks(only_lower, dtype=a.dtype, meta=a[:0, :0])
    assert_matches(gm.solve_triangular(lazy, b, lower=True, tile=4), reference(a, b, True))


def test_nan_reaches_only_what_depends_on_it(where):
    a, b = triangle(40), random((40, 3))
    b[25, 1] = np.nan
    x = gm.to_numpy(gm.solve_triangular(a, b, lower=True, tile=16))
    assert np.argwhere(np.isnan(x)).tolist() == [[row, 1] for row in range(25, 40)]


def backward_error(t, x, b):
    """In extended precision, so that the measure adds no rounding of its own."""
    wide = np.result_type(x.dtype, np.longdouble)
    t, x = t.astype(wide), x.astype(wide)

    def norm(matrix):
        return abs(matrix).sum(axis=1).max()

    return float(norm(t @ x - b) / (norm(t) * norm(x) + norm(b)))


@pytest.mark.slow_to_emulate
@pytest.mark.only_on_workers(3)
def test_backward_error_on_real_matrices(where, arithmetic, matrices, pytestconfig):
    is_slow = arithmetic == "emulated" and not where.cuda
    most = 1200 if is_slow and not pytestconfig.getoption("--all-clusters") else 5000
    with open(matrices / "MANIFEST.tsv") as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if int(row["n"]) <= most]
    assert rows
    worst = 0
    for row in rows:
        sparse = scipy.sparse.csr_array(scipy.io.mmread(matrices / row["file"], spmatrix=False))
        a, n = sparse.toarray(), sparse.shape[0]
        tiled = gm.to_device(a, tile=n // 3 + 1).persist()
        # Both triangles, by the narrow schedule and by the wide one.
        for lower, width in itertools.product([False, True], [1, n // 7]):
            b = random((n, width), a.dtype)
            x = gm.solve_triangular(tiled, b, lower=lower, tile=n // 3 + 1)
            if len(zeros := np.flatnonzero(a.diagonal() == 0)):
                with pytest.raises(np.linalg.LinAlgError, match=f"row {zeros[0]}$"):
                    gm.to_numpy(x)
                continue
            t = (scipy.sparse.tril if lower else scipy.sparse.triu)(sparse).tocsr()
            x, b = gm.to_numpy(x)[:, ::7], b[:, ::7]
            ours = backward_error(t, x, b)
            scipys = backward_error(t, scipy.linalg.solve_triangular(a, b, lower=lower), b)
            assert ours <= max(10 * scipys, np.finfo(float).eps / 2), (row["file"], lower, width)
            worst = max(worst, ours)
    print(f"largest backward error: {worst:.1e}")
