"""Emulated products, entry by entry against exact arithmetic."""

import math
from fractions import Fraction
from itertools import combinations

import dask
import numpy as np
import pytest
from helpers import FLOATS, assert_normwise, narrow_kernel, random, seeds
from hypothesis import given
from hypothesis import strategies as st

import graphmgpu as gm
from graphmgpu.backends._engine import ProductOperand
from graphmgpu.backends._int8._engine import _emulated, _Panel
from graphmgpu.backends._int8._guard import Refusal, moduli_needed, surveyed
from graphmgpu.backends._int8._residues import MODULI, joined, product_of_moduli, residues_of

pytestmark = [pytest.mark.usefixtures("in_this_process"), pytest.mark.only_on_workers()]


@pytest.fixture
def in_this_process(where):
    if where.client:
        pytest.skip("is about the engine of this process: its GPU's, or the one in NumPy")


def product(a, b, arithmetic="emulated"):
    """The result, and the share of it that was emulated."""
    with dask.config.set({"graphmgpu.arithmetic": arithmetic}), gm.profile() as p:
        c = gm.to_numpy(gm.matmul(a, b))
    return c, p.devices[0].emulated_flops / p.devices[0].flops


def integers(x):
    """The real and imaginary parts as Python's integers, and their common denominator."""
    ratios = [value.as_integer_ratio() for value in np.ravel([x.real, x.imag]).tolist()]
    common = max(denominator for _, denominator in ratios)
    parts = np.array([top * (common // bottom) for top, bottom in ratios], object)
    return *parts.reshape(2, *x.shape), common


def assert_within_bound(c, a, b):
    (ar, ai, a_scale), (br, bi, b_scale) = integers(a), integers(b)
    real, imaginary = ar @ br - ai @ bi, ar @ bi + ai @ br
    sizes = abs(a).astype(np.longdouble) @ abs(b).astype(np.longdouble)
    u = np.longdouble(np.finfo(c.dtype).eps) / 2
    bound = 4 * np.sqrt(len(b)) * u * sizes + u * abs(c)
    for at in np.ndindex(c.shape):
        pairs = (c[at].real, real[at]), (c[at].imag, imaginary[at])
        squares = sum((Fraction(float(x)) - Fraction(y, a_scale * b_scale)) ** 2 for x, y in pairs)
        assert squares <= Fraction(*bound[at].as_integer_ratio()) ** 2, at
    if c.dtype.kind != "c":
        return
    x, y = (abs(np.array([z.real, z.imag], np.longdouble)) for z in (a, b))
    for part, exact, factors in (c.real, real, y), (c.imag, imaginary, y[::-1]):
        bound = 4 * np.sqrt(2 * len(b)) * u * (x @ factors).sum(axis=0) + u * abs(part)
        for at in np.ndindex(c.shape):
            error = Fraction(float(part[at])) - Fraction(exact[at], a_scale * b_scale)
            assert abs(error) <= Fraction(*bound[at].as_integer_ratio()), at


def test_the_moduli_have_no_common_factors():
    assert all(math.gcd(*pair) == 1 for pair in combinations(MODULI, 2))


@given(count=st.integers(1, len(MODULI)), data=st.data())
def test_joining_finds_the_integer(where, count, data):
    most = product_of_moduli(count) * 499_999 // 10**6
    drawn = data.draw(st.lists(st.integers(-most, most), min_size=30, max_size=30))
    numbers = [0, 1, -1, most, -most, *drawn, *(x >> 30 << 30 for x in drawn if x > 0)]
    numbers += [x >> max(0, x.bit_length() - 53) << max(0, x.bit_length() - 53) for x in drawn]
    residues = [np.array([(x + 128) % m - 128 for x in numbers], np.int8) for m in MODULI[:count]]
    for found, x in zip(joined(residues).tolist(), numbers, strict=True):
        assert abs(int(found) - x) <= (0 if float(x) == x else 0.75 * math.ulp(found))


@given(bits=st.integers(0, 77), seed=seeds)
def test_residues_are_exact(where, bits, seed):
    x = np.rint(np.ldexp(np.random.default_rng(seed).uniform(-1, 1, 50), bits))
    for m, plane in zip(MODULI, residues_of(x, len(MODULI)), strict=True):
        assert all((int(whole) - int(rest)) % m == 0 for whole, rest in zip(x, plane, strict=True))


def _graded(n, rng, dtype):
    decades = rng.integers(1, 2 * np.finfo(dtype).precision)
    return np.logspace(-decades / 2, decades / 2, n)


def _cancelling(a, b, rng, dtype):
    return np.hstack([a, a]), np.vstack([b, -b * (1 + np.finfo(dtype).eps * rng.integers(4))])


def _one_huge_entry(a, b, rng, dtype):
    a[0, rng.integers(len(b))] *= 2.0 ** rng.integers(np.finfo(dtype).nmant + 10)
    return a, b


def _at_an_edge(a, b, rng, dtype):
    info = np.finfo(dtype)
    edge = rng.choice([info.minexp + rng.integers(-20, 140), info.maxexp - rng.integers(3, 20)])
    other = rng.choice([0, -edge // 2, np.clip(-edge, info.minexp, info.maxexp - 3)])
    return a * 2.0**edge, b * 2.0**other


def _some_subnormals(a, b, rng, dtype):
    return np.where(rng.random(a.shape) < 0.3, a * np.finfo(dtype).tiny / 64, a), b


def _all_alike(a, b, rng, dtype):
    """Every entry is rounded the same way, and the product reaches the norms' product."""
    return np.full_like(a, a[0, 0]), np.full_like(b, b[0, 0])


KINDS = {
    "normal": lambda a, b, rng, dtype: (a, b),
    "graded rows": lambda a, b, *how: (a * _graded(len(a), *how)[:, None], b),
    "graded columns": lambda a, b, *how: (a, b * _graded(b.shape[1], *how)),
    "graded inner": lambda a, b, *how: (a * (d := _graded(len(b), *how)), b / d[:, None]),
    "log-normal": lambda a, b, rng, _: [x * rng.lognormal(0, 3, x.shape) for x in (a, b)],
    "mostly zeros": lambda a, b, rng, _: (a * (rng.random(a.shape) < 0.1), b * (abs(b) > 0.1)),
    "cancelling": _cancelling,
    "one huge entry": _one_huge_entry,
    "at an edge": _at_an_edge,
    "some subnormals": _some_subnormals,
    "all alike": _all_alike,
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_entry_is_within_the_bound_or_native(where, kind):
    shares = []

    @given(st.sampled_from(FLOATS), st.sampled_from([60, 1, 2, 7, 300]), seeds)
    def check(dtype, k, seed):
        a, b = random((3, k), dtype, seed), random((k, 4), dtype, seed + 1)
        with np.errstate(all="ignore"):
            made = KINDS[kind](a, b, np.random.default_rng(seed), dtype)
            a, b = (x.astype(dtype) for x in made)
        c, share = product(a, b)
        shares.append(share)
        if share:
            assert_within_bound(c, a, b)
        else:
            np.testing.assert_array_equal(c, product(a, b, "native")[0])

    check()
    assert any(shares), "the guard refused every example"


@pytest.mark.parametrize("dtype", FLOATS[2:])
@pytest.mark.parametrize("factor", [0, 1e-2, 1e-4, 1e-9, 1e-20, 1e-42, 1e-310])
def test_a_small_part_keeps_its_own_accuracy(where, dtype, factor):
    a, e, b, f = (random((4, 300), seed=seed) for seed in range(4))
    small, other, in_one_row = a + 1j * factor * e, b + 1j * factor * f, a + 1j * e
    in_one_row[2] = small[2]
    pairs = (small, b), (b, small), (1j * small, b), (small, 1j * other), (in_one_row, other)
    for x, y in pairs:
        x, y = x.astype(dtype), y.T.astype(dtype)
        c, share = product(x, y)
        assert share == 1 or factor < 1e-4
        assert share == 1 or factor
        if share:
            assert_within_bound(c, x, y)
        else:
            np.testing.assert_array_equal(c, product(x, y, "native")[0])
    assert product((a + 1j * e).astype(dtype), other.T.astype(dtype))[1] == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_inner_lengths_past_what_32_bits_can_sum(where, dtype):
    k = 2**17 + 2**13 + 5
    a, b = (np.full(shape, 1 / 3, dtype) for shape in ((1, k), (k, 2)))
    b[:, 1] = random(k, dtype)
    c, share = product(a, b)
    assert share == 1
    assert_within_bound(c, a, b)


@given(dtype=st.sampled_from(FLOATS), k=st.sampled_from([1, 9, 500]), seed=seeds)
def test_whole_numbers_stay_exact(where, dtype, k, seed):
    rng, bits = np.random.default_rng(seed), np.finfo(dtype).nmant + 1
    room = bits - 1 - k.bit_length()
    left = int(rng.integers(1, room))
    a, b = (rng.integers(-(2**n), 2**n, (5, k)) for n in (left, room - left))
    largest = rng.integers(2 ** (bits - 1), 2**bits, (5, k))
    for x, y in (a, b.T), (largest, np.eye(k, dtype=int)[:, :3]):
        c, share = product(x.astype(dtype), y.astype(dtype))
        assert share == 1
        assert (c.real.astype(int) == x @ y).all()
        assert not c.imag.any()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("entry", ["nan", "inf", "-inf", "max", "subnormal"])
def test_special_values_give_what_native_gives(where, dtype, entry):
    a, b, info = random((6, 20), dtype), random((20, 5), dtype, 1), np.finfo(dtype)
    if entry == "subnormal":
        a[2] *= info.tiny / 8
    else:
        a[2, 3:5] = info.max if entry == "max" else float(entry)
    c, share = product(a, b)
    assert share == 0
    np.testing.assert_array_equal(c, product(a, b, "native")[0])


def test_the_product_that_is_wrong_without_a_guard(where):
    grades = np.logspace(-15, 15, 400)
    a, b = random((8, 400)) * grades, random((400, 8), seed=1) / grades[:, None]
    c, share = product(a, b)
    assert share == 0
    np.testing.assert_allclose(c, a @ b, rtol=1e-9)


@pytest.mark.parametrize(
    ("dtype", "count"), [("float32", 7), ("float64", 14), ("complex64", 7), ("complex128", 14)]
)
def test_how_many_moduli_ordinary_data_takes(where, dtype, count):
    a, b = (surveyed(random((32, 8192), dtype, seed)) for seed in (0, 1))
    assert moduli_needed(a, b, np.dtype(dtype), normwise=False) <= count
    genotypes = surveyed(np.random.default_rng(0).integers(3, size=(32, 8192)).astype(dtype))
    assert moduli_needed(genotypes, genotypes, np.dtype(dtype), normwise=False) <= 3


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_normwise_bound_holds_for_a_kernel_that_the_other_refuses(dtype):
    a = narrow_kernel(150, dtype)
    panels = [_Panel(ProductOperand(a), x) for x in (a, a.T)]
    with np.errstate(under="ignore"):
        with pytest.raises(Refusal):
            _emulated(*panels, normwise=False)
        assert_normwise(_emulated(*panels, normwise=True), a, a)
