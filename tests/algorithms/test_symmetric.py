"""A matrix times its own transpose takes half the work, and nothing else is taken for that."""

import dask
import dask.array as da
import numpy as np
import pytest
from helpers import FLOATS, Form, assert_matches, extents, forms, hosted, random, seeds, tiles
from hypothesis import example, given
from hypothesis import strategies as st

import graphmgpu as gm

PRODUCTS = {
    "a.T @ a": lambda a: (a.T, a),
    "a @ a.T": lambda a: (a, a.T),
    "a.H @ a": lambda a: (a.conj().T, a),
    "a @ a.H": lambda a: (a, a.conj().T),
    "conj(a) @ a.T": lambda a: (a.conj(), a.T),
    "a.H @ conj(a)": lambda a: (a.T.conj(), a.conj()),
}
dtypes = st.sampled_from([*FLOATS, "float16", "int8", "int64", "bool"])


@pytest.mark.only_on_workers(1, 3)
@given(extents, extents, dtypes, st.sampled_from([*PRODUCTS]), forms, tiles, seeds)
@example(23, 16, "bool", "a.H @ a", Form("device", 0), 64, 0)
def test_the_values(where, m, n, dtype, product, form, tile, seed):
    a, sides = random((m, n), dtype, seed), PRODUCTS[product]
    operands = sides(form.of(a))
    # dask's `conj` turns booleans into int8, and NumPy's method does not.
    same = (x.astype(y.dtype) for x, y in zip(sides(a), operands, strict=True))
    result = gm.matmul(*operands, tile=tile)
    assert_matches(result, np.matmul(*same), where.cuda and form.kind == "device")


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("tile", [None, 300])
@pytest.mark.parametrize("product", ["a.T @ a", "a @ a.H"])
def test_half_the_work_and_an_exact_mirror(where, dtype, tile, product):
    a, sides = random((700, 650), dtype), PRODUCTS[product]
    expected = np.matmul(*sides(a))
    full = (8 if a.dtype.kind == "c" else 2) * a.size * len(expected)
    for x in a, gm.to_device(a).persist(), da.from_array(a, 400):
        result = gm.matmul(*sides(x), tile=tile)
        assert gm.explain(result).flops == full // 2
        got = gm.to_numpy(result)
        np.testing.assert_array_equal(got, got.conj().T if "H" in product else got.T)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("kind", [np.array, hosted, da.from_array, gm.to_device])
def test_operands_that_only_look_alike(where, kind):
    a = random((9, 9), "complex128")
    b = a.copy()
    b[8, 3] += 1
    on_device = where.cuda and kind is gm.to_device
    x, y = kind(a), kind(b)
    for sides in (
        lambda a, b: (a.conj().T, b),
        lambda a, b: (a.T, b),
        lambda a, b: (a.conj(), a),
        lambda a, b: (a.T, a[::-1]),
        lambda a, b: (a.T[:4], a[:, 4:8]),
        lambda a, b: (a.T.real, a.imag),
    ):
        assert_matches(gm.matmul(*sides(x, y), tile=4), np.matmul(*sides(a, b)), on_device)


def test_an_array_that_was_assigned_to_is_another(where):
    a = random((8, 8))
    x = da.from_array(a, 4)
    before = x.T
    x[0] = 0
    assert_matches(gm.matmul(before, x), a.T @ np.vstack([np.zeros(8), a[1:]]))


def test_a_nan_reaches_its_row_and_column_alone(where):
    a = random((12, 10))
    a[3, 7] = np.nan
    assert_matches(gm.matmul(a.T, a, tile=4), a.T @ a)


@pytest.mark.gpu
@pytest.mark.parametrize("product", PRODUCTS)
def test_cupy_operands(product):
    """`conj` copies a CuPy array, so the last product has two arrays that share nothing."""
    import cupy

    a = random((300, 200), "complex128")
    result = gm.matmul(*PRODUCTS[product](cupy.asarray(a)), tile=128)
    assert gm.explain(result).flops == (8 if product == "a.H @ conj(a)" else 4) * a.size * len(
        result
    )
    assert_matches(result, np.matmul(*PRODUCTS[product](a)), on_device=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16", "int32"])
@pytest.mark.parametrize("n", [4500, 8192, 9001])
@pytest.mark.parametrize("product", ["a.T @ a", "a @ a.H"])
def test_a_large_triangle(dtype, n, product):
    import cupy

    a = np.random.default_rng(0).integers(-9, 9, (7, n)).astype(dtype)
    a = a * (1 + 2j) if a.dtype.kind == "c" else a
    left, right = PRODUCTS[product](cupy.asarray(a if product == "a.T @ a" else a.T.copy()))
    with dask.config.set(scheduler="threads"):
        assert (gm.matmul(left, right).compute() == left @ right).all()


@pytest.mark.gpu
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("place", ["host", "device"])
def test_a_large_triangle_is_updated_in_place(lower, place):
    import cupy

    a = cupy.random.default_rng(0).standard_normal((17000, 17000))
    a = a + a.T + 17000 * cupy.eye(17000)
    with dask.config.set(scheduler="threads"):
        factor = gm.cholesky(a.get() if place == "host" else a, lower=lower, tile=8500)
        factor = cupy.asarray(factor.compute())
    assert abs((factor if lower else factor.T) - cupy.linalg.cholesky(a)).max() < 1e-11
