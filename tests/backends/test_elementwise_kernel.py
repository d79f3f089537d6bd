"""A GPU runs a chain and its reduction in one kernel, for any shape, strides and axes."""

import numpy as np
import pytest
from helpers import random

import graphmgpu as gm

pytestmark = pytest.mark.gpu

REDUCTIONS = np.sum, np.max, np.mean, np.nanmean, np.std, np.nanvar, np.any


def drawn_shape(rng, entries):
    shares = rng.dirichlet([0.5] * rng.integers(1, 5))
    return tuple(int(entries**share) for share in shares)


def drawn_view(rng, shape, dtype):
    """An array on the device in one tile or a few, with odd strides, and the same in NumPy."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 2, -1], len(shape))
    a = random([shape[at] * abs(step) for at, step in zip(order, steps, strict=True)], dtype)
    index = tuple(slice(None, None, int(step)) for step in steps)
    tiled = gm.wait(gm.to_device(a).rechunk(-1 if rng.random() < 0.6 else max(a.shape) // 3 + 1))
    return tiled[index].transpose(np.argsort(order)), a[index].transpose(np.argsort(order))


@pytest.mark.parametrize("seed", range(24))
def test_any_layout(seed):
    rng = np.random.default_rng(seed)
    shape = drawn_shape(rng, rng.choice([40, 3000, 300_000]))
    dtype = rng.choice(["float64", "complex128"])
    x, a = drawn_view(rng, shape, dtype)
    y, b = drawn_view(rng, [n if rng.random() < 0.6 else 1 for n in shape], "float64")
    np.testing.assert_allclose(gm.to_numpy(x * y + 1), a * b + 1, rtol=1e-13, atol=1e-13)
    for reduce in REDUCTIONS:
        axes = tuple(at for at in range(len(shape)) if rng.random() < 0.5) or None
        pairs = [(abs(u * v) > 3) if reduce is np.any else u - v for u, v in ((x, y), (a, b))]
        got, expected = (reduce(each, axes) for each in pairs)
        np.testing.assert_allclose(gm.to_numpy(got), expected, rtol=1e-11, atol=1e-11, strict=True)


@pytest.mark.parametrize("length", [1, 2, 3, 5, 127, 129, 1023, 1025, 4099, 70_001])
@pytest.mark.parametrize("axis", [0, 1])
def test_every_entry_counts_once(length, axis):
    a = np.random.default_rng(length).integers(-(2**40), 2**40, (length, 37)[:: 1 - 2 * axis])
    x = gm.to_device(a)
    np.testing.assert_array_equal(gm.to_numpy(x.sum(axis)), a.sum(axis))
    assert int(x.sum()) == a.sum()


@pytest.mark.parametrize("length", [2, 7, 5000])
def test_the_variance_of_data_far_from_zero_keeps_its_digits(length):
    a = (random((length, 9)) + 1e4).astype("float32")
    np.testing.assert_allclose(gm.to_numpy(gm.to_device(a).var(0)), a.var(0, float), rtol=1e-5)


@np.errstate(all="ignore")
def test_the_variance_of_infinite_huge_and_equal_entries():
    a = np.full((600, 5), 0.1)
    a[17, 0], a[0, 1], a[3:5, 2], a[599, 3] = np.inf, np.nan, (1e308, -1e308), 1e200
    expected = [np.nan, np.nan, np.inf, np.inf, 0]
    np.testing.assert_array_equal(gm.to_numpy(gm.to_device(a).var(0)), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_is_rounded_before_it_is_added(dtype):
    a, b = random((50, 50), dtype), random((50, 50), dtype, 1)
    x, y = gm.to_device(a), gm.to_device(b)
    np.testing.assert_array_equal(gm.to_numpy(x * x - y * 0.3), a * a - b * 0.3, strict=True)


def test_new_numbers_need_no_new_kernel(monkeypatch):
    import cupy

    x = gm.to_device(a := random((9, 9)))
    gm.wait(x * 2.0 + 3)
    monkeypatch.delattr(cupy, "RawModule")
    np.testing.assert_array_equal(gm.to_numpy(x * 0.7 + 5), a * 0.7 + 5)
