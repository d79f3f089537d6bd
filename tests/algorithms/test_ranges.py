"""Solves whose operands are near an end of their dtype's range."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from helpers import FLOATS, positive, random, triangle

import graphmgpu as gm

pytestmark = [
    pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning"),
    pytest.mark.only_on_workers(),
]


def times_power_of_two(x, exponents, dtype):
    wide = np.clongdouble if x.dtype.kind == "c" else np.longdouble
    return (x.astype(wide) * np.longdouble(2) ** np.array(exponents)).astype(dtype)


def scaled(x, exponents, dtype):
    """x with its largest entry at these powers of two, and the same digits near 1."""
    extreme = times_power_of_two(x / abs(x).max(), exponents, dtype)
    return extreme, times_power_of_two(extreme, np.negative(exponents), np.result_type(x, float))


def assert_columns_match(found, expected, tolerance):
    assert (abs(found - expected).max(axis=0) <= tolerance * abs(expected).max(axis=0)).all()


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("orthogonal", "float64"),
        ("collinear", "complex128"),
        ("collinear", "float32"),
        ("deficient", "float64"),
    ],
)
@pytest.mark.parametrize(("shape", "tile"), [((40, 5), None), ((400, 5), 200), ((30, 400), 200)])
def test_least_squares_with_huge_and_tiny_right_hand_sides(where, shape, tile, kind, dtype):
    info, a = np.finfo(dtype), random(shape, dtype) + 5 * (kind == "collinear")
    if kind == "deficient":
        a[:, -1], a[-1] = a[:, 0], a[0]
        a[-1, -1] = a[0, 0]
    b = np.c_[a.sum(axis=1), random((len(a), 3), dtype, 1) + 3]
    top, subnormal = info.maxexp - 1, info.minexp - 14
    for of_a, of_b in (4, [top, top, 0, top - 6]), (-60, [subnormal, subnormal, 0, info.minexp]):
        (matrix, unit_a), (right, unit_b) = scaled(a, of_a, dtype), scaled(b, of_b, dtype)
        for operand in matrix, gm.wait(gm.to_device(matrix, tile=tile)):
            x = gm.to_numpy(gm.lstsq(operand, right, tile=tile)[0])
            x = times_power_of_two(x, of_a - np.array(of_b), unit_a.dtype)
            assert_columns_match(x, np.linalg.lstsq(unit_a, unit_b)[0], 200 * info.eps)


@pytest.mark.parametrize("exponent", [1023, -1040])
def test_a_small_least_squares_problem_at_any_scale(where, exponent):
    a, unit_a = scaled(random((40, 5)) + 3, exponent, float)
    b, unit_b = scaled(random((40, 2), seed=1) + 3, exponent, float)
    b[7, 1] = np.nan  # which spoils only its own column
    x = gm.to_numpy(gm.lstsq(a, b)[0])
    assert_columns_match(x[:, 0], np.linalg.lstsq(unit_a, unit_b[:, 0])[0], 1e-13)
    assert np.isnan(x[:, 1]).all()


MATRICES = {
    "gen": lambda dtype, n=40: random((n, n), dtype) + 12 * np.eye(n)[::-1],
    "pos": lambda dtype, n=40: positive(n, dtype),
    "upper triangular": lambda dtype, n=40: np.triu(triangle(n, dtype)),
}


def ends_of_range(dtype):
    info = np.finfo(dtype)
    return [info.minexp - 12, info.minexp - 1, info.maxexp - 1]


def all_over_the_range(dtype, n):
    """Exponents of subnormals, of numbers whose squares are out of range, and of others."""
    info = np.finfo(dtype)
    kinds = [info.minexp - 3, info.minexp * 3 // 4, 0, info.maxexp * 3 // 4, info.maxexp - 3]
    return np.random.default_rng(0).permutation(np.resize(kinds, n))


def warning_of_cublas(expected):
    return pytest.warns(gm.LinAlgWarning, match="near an end") if expected else nullcontext()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("assume_a", "n"), [*((each, 40) for each in MATRICES), ("gen", 20)])
def test_each_system_of_a_stack_has_a_scale_of_its_own(where, assume_a, n, dtype):
    info = np.finfo(dtype)
    squares_are_out = info.minexp * 5 // 8, info.maxexp * 5 // 8
    exponents = np.array([0, *squares_are_out, *ends_of_range(dtype)])[:, None, None]
    a, unit_a = scaled(MATRICES[assume_a](dtype, n), exponents, dtype)
    b, unit_b = scaled(random((n, 2), dtype, 1), exponents, dtype)
    tolerance = 100 * info.eps
    x = gm.to_numpy(gm.solve(a, b, assume_a=assume_a))
    assert_columns_match(np.hstack(x), np.hstack(np.linalg.solve(unit_a, unit_b)), tolerance)
    inverse = gm.to_numpy(gm.inv(a[-1:], assume_a=assume_a))[0]
    assert abs(inverse @ a[-1] - np.eye(n)).max() < tolerance


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("assume_a", MATRICES)
def test_a_tiled_system_warns_if_it_is_subnormal(where, assume_a, dtype):
    matrix, info = MATRICES[assume_a](dtype), np.finfo(dtype)
    for exponent in ends_of_range(dtype)[:2]:
        a = scaled(matrix, exponent, dtype)[0]
        with pytest.warns(gm.LinAlgWarning, match="near an end of the range"):
            gm.to_numpy(gm.solve(a, a[:, 0], assume_a=assume_a, tile=20))
    for exponent in info.minexp + 10, info.maxexp - 10, info.maxexp - 2:
        a = scaled(matrix, exponent, dtype)[0]
        x = gm.to_numpy(gm.solve(a, a[:, 0], assume_a=assume_a, tile=20))
        assert_columns_match(x, np.eye(40)[0], 100 * info.eps)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("row", [0, 38])
def test_a_tiled_system_warns_if_its_factors_overflow(where, row, dtype):
    a = np.eye(40, dtype=dtype) / 2
    a[row : row + 2, row : row + 2] = [[0.3, 0.6], [0.3, -0.6]]
    a *= np.finfo(dtype).max
    with pytest.warns(gm.LinAlgWarning, match="near an end of the range"):
        gm.to_numpy(gm.solve(a, a[:, 0], tile=20))


def test_a_small_subnormal_system_is_solved():
    a = (np.ones((40, 40)) + 8 * np.eye(40)[::-1]) * 2.0**-1060
    np.testing.assert_allclose(gm.to_numpy(gm.solve(a, a.sum(axis=1))), 1, rtol=1e-13)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tile", [None, 20])
@pytest.mark.parametrize("stack", [(), (1, 1)])
def test_subnormal_pivots(where, dtype, tile, stack):
    exponent, tolerance = np.finfo(dtype).minexp - 2, 2000 * np.finfo(dtype).eps
    a, unit = scaled(MATRICES["gen"](dtype).reshape(*stack, 40, 40), exponent, dtype)
    found, expected = gm.slogdet(a, tile=tile), np.linalg.slogdet(unit)
    np.testing.assert_allclose(found.sign, expected.sign, tolerance)
    np.testing.assert_allclose(found[1], expected[1] + 40 * exponent * np.log(2), tolerance)
    with warning_of_cublas(warns := where.cuda and (tile or not stack)):
        x = gm.to_numpy(gm.lu_solve(gm.lu_factor(a, tile=tile), a, tile=tile))
    if not (warns and a.dtype.kind == "c"):  # a real triangle goes to our own kernel
        assert abs(x - np.eye(40)).max() < tolerance


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("stack", [(), (1,)])
@pytest.mark.parametrize("axis", ["rows", "columns"])
def test_determinants_with_lines_of_very_different_scales(where, axis, stack, dtype):
    exponents, info = all_over_the_range(dtype, 40), np.finfo(dtype)
    if axis == "rows":  # whose ratios are the entries of L, and so must be in range
        exponents = np.where(exponents < 0, info.minexp * 5 // 8, 0)[:, None]
    a, unit = scaled(MATRICES["gen"](dtype).reshape(*stack, 40, 40), exponents, dtype)
    found, expected = gm.slogdet(a), np.linalg.slogdet(unit)
    np.testing.assert_allclose(found.sign, expected.sign, 2000 * info.eps)
    error = abs(gm.to_numpy(found[1]) - expected[1] - exponents.sum() * np.log(2))
    assert error < 10 * info.eps * abs(exponents).sum()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["lu", "upper", "lower"])
def test_stacked_solves_with_columns_of_very_different_scales(where, kind, dtype):
    exponents = np.stack([np.zeros(40, int), all_over_the_range(dtype, 40)])[:, None]
    part = {"upper": np.triu, "lower": np.tril}.get(kind)
    matrix = part(triangle(40, dtype)) if part else MATRICES["gen"](dtype)
    (a, unit), tolerance = scaled(matrix, exponents, dtype), 2000 * np.finfo(dtype).eps
    if kind == "lu":
        solve = partial(gm.lu_solve, gm.lu_factor(a))
    else:
        solve = partial(gm.solve_triangular, a, lower=kind == "lower")
    of_rows = exponents.swapaxes(1, 2)
    b, unit_b = scaled(random((40, 2), dtype, 1), of_rows, dtype)
    x = gm.to_numpy(solve(b, trans=2))
    expected = np.linalg.solve(unit.conj().swapaxes(1, 2), unit_b)
    assert_columns_match(np.hstack(x), np.hstack(expected), tolerance)
    b = (unit_b[0] / 256).astype(dtype)
    x = times_power_of_two(gm.to_numpy(solve(b)), of_rows, unit.dtype)
    assert_columns_match(np.hstack(x), np.hstack(np.linalg.solve(unit, b)), 10 * tolerance)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("lower", [False, True])
def test_stacked_cholesky_with_a_diagonal_of_very_different_scales(where, lower, dtype):
    halves = all_over_the_range(dtype, 40) // 2
    a, unit = scaled(positive(40, dtype)[None], halves + halves[:, None], dtype)
    factor = gm.to_numpy(gm.cholesky(a, lower=lower))[0]
    upper = times_power_of_two(factor.conj().T if lower else factor, -halves, unit.dtype)
    assert abs(upper.conj().T @ upper - unit).max() < 2000 * np.finfo(dtype).eps
