"""Solves whose operands are near an end of their dtype's range."""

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
    "gen": lambda dtype: random((40, 40), dtype) + 12 * np.eye(40)[::-1],
    "pos": lambda dtype: positive(40, dtype),
    "upper triangular": lambda dtype: np.triu(triangle(40, dtype)),
}


def ends_of_range(dtype):
    info = np.finfo(dtype)
    return [info.minexp - 12, info.minexp - 1, info.maxexp - 1]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("assume_a", MATRICES)
def test_each_system_of_a_stack_has_a_scale_of_its_own(where, assume_a, dtype):
    exponents = np.array([0, *ends_of_range(dtype)])[:, None, None]
    a, unit_a = scaled(MATRICES[assume_a](dtype), exponents, dtype)
    b, unit_b = scaled(random((40, 2), dtype, 1), exponents, dtype)
    tolerance = 100 * np.finfo(dtype).eps
    x = gm.to_numpy(gm.solve(a, b, assume_a=assume_a))
    assert_columns_match(np.hstack(x), np.hstack(np.linalg.solve(unit_a, unit_b)), tolerance)
    inverse = gm.to_numpy(gm.inv(a[-1:], assume_a=assume_a))[0]
    assert abs(inverse @ a[-1] - np.eye(40)).max() < tolerance


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("assume_a", MATRICES)
def test_a_tiled_system_warns_at_the_ends_of_the_range(where, assume_a, dtype):
    matrix, info = MATRICES[assume_a](dtype), np.finfo(dtype)
    for exponent in ends_of_range(dtype):
        a = scaled(matrix, exponent, dtype)[0]
        with pytest.warns(gm.LinAlgWarning, match="near an end of the range"):
            gm.to_numpy(gm.solve(a, a[:, 0], assume_a=assume_a, tile=20))
    for exponent in info.minexp + 10, info.maxexp - 10:
        a = scaled(matrix, exponent, dtype)[0]
        x = gm.to_numpy(gm.solve(a, a[:, 0], assume_a=assume_a, tile=20))
        assert_columns_match(x, np.eye(40)[0], 100 * info.eps)


def test_a_small_subnormal_system_is_solved():
    a = (np.ones((40, 40)) + 8 * np.eye(40)[::-1]) * 2.0**-1060
    np.testing.assert_allclose(gm.to_numpy(gm.solve(a, a.sum(axis=1))), 1, rtol=1e-13)


@pytest.mark.host
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tile", [None, 20])
@pytest.mark.parametrize("stack", [(), (1, 1)])
def test_subnormal_pivots_on_the_host(dtype, tile, stack):
    exponent, tolerance = np.finfo(dtype).minexp - 2, 2000 * np.finfo(dtype).eps
    a, unit = scaled(MATRICES["gen"](dtype).reshape(*stack, 40, 40), exponent, dtype)
    found, expected = gm.slogdet(a, tile=tile), np.linalg.slogdet(unit)
    np.testing.assert_allclose(found.sign, expected.sign, tolerance)
    np.testing.assert_allclose(found[1], expected[1] + 40 * exponent * np.log(2), tolerance)
    x = gm.lu_solve(gm.lu_factor(a, tile=tile), a, tile=tile)
    assert abs(gm.to_numpy(x) - np.eye(40)).max() < tolerance
