"""Emulated products, entry by entry against exact arithmetic."""

import math
import sys
from fractions import Fraction
from itertools import combinations

import dask
import numpy as np
import pytest
from helpers import FLOATS, assert_normwise, narrow_kernel, random, seeds
from hypothesis import given
from hypothesis import strategies as st

import graphmgpu as gm
from graphmgpu.backends._cpu import CpuStream
from graphmgpu.backends._engine import Product, ProductOperand
from graphmgpu.backends._int8 import _block, _engine, _repair
from graphmgpu.backends._int8._engine import NumpyBlockProduct
from graphmgpu.backends._int8._guard import surveyed, verdict_on
from graphmgpu.backends._int8._repair import NO_PROOF, cheapest
from graphmgpu.backends._int8._residues import COMPLEX_MODULI, REAL_MODULI, joined, residues_of
from graphmgpu.program import _blocking
from graphmgpu.program._emulation import EMULATED, Prices, most_moduli

pytestmark = [pytest.mark.usefixtures("in_this_process"), pytest.mark.only_on_workers()]


@pytest.fixture
def in_this_process(where):
    if where.client:
        pytest.skip("is about the engine of this process: its GPU's, or the one in NumPy")


def force_strassen(monkeypatch, levels):
    for module in _engine, _blocking:
        monkeypatch.setattr(module, "MOST_LEVELS", levels)
    monkeypatch.setattr(_engine, "_SHORTEST_HALF", 0)
    monkeypatch.setattr(_blocking, "SHORTEST_HALF", 0)
    if cuda := sys.modules.get("graphmgpu.backends._cuda._int8._engine"):
        monkeypatch.setattr(cuda, "best_block", _blocking.best_block.__wrapped__)


@pytest.fixture(params=[0, 1, 2])
def strassen(request, where, monkeypatch):
    product(*random((2, 2, 2)))  # which imports the engine
    force_strassen(monkeypatch, request.param)


@pytest.fixture
def repaired(monkeypatch):
    """The rows and the columns that each block has repaired."""
    lines, repair = [], _block.repair

    def noting(stream, block, verdict, memory):
        lines.append([np.flatnonzero(x > verdict.moduli) for x in (verdict.rows, verdict.columns)])
        repair(stream, block, verdict, memory)

    monkeypatch.setattr(_block, "repair", noting)
    return lines


def product(a, b, arithmetic="emulated", **options):
    """The result, and the share of it that was emulated."""
    with dask.config.set({"graphmgpu.arithmetic": arithmetic}), gm.profile() as p:
        c = gm.to_numpy(gm.gemm(a, b, **options) if options else gm.matmul(a, b))
    return c, p.devices[0].emulated_flops / p.devices[0].flops


def assert_emulated_or_native(a, b, repaired):
    """Every emulated entry keeps to the bound. Returns the share of those."""
    repaired.clear()
    c, share = product(a, b)
    native = product(a, b, "native")[0]
    if not share:
        np.testing.assert_array_equal(c, native)
        return 0
    ((rows, columns),) = repaired or [([], [])]
    assert (share == 1) == (not repaired)
    kept = np.delete(np.arange(len(c)), rows), np.delete(np.arange(c.shape[1]), columns)
    assert_within_bound(c[np.ix_(*kept)], a[kept[0]], b[:, kept[1]])
    # BLAS may sum a few gathered rows in another order than all of them.
    info, finite = np.finfo(c.dtype), np.isfinite(native)
    assert (np.isfinite(c) == finite).all()
    with np.errstate(all="ignore"):
        sizes = abs(a).astype(np.longdouble) @ abs(b).astype(np.longdouble)
        allowed = 2 * (len(b) + 2) * (info.eps * sizes + info.smallest_subnormal)
        assert (abs(c - native) <= allowed)[finite].all()
    return share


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


@pytest.mark.parametrize("moduli", [REAL_MODULI, COMPLEX_MODULI])
def test_the_moduli_have_no_common_factors(moduli):
    assert all(math.gcd(*pair) == 1 for pair in combinations(moduli, 2))


@given(moduli=st.sampled_from([REAL_MODULI, COMPLEX_MODULI]), data=st.data())
def test_joining_finds_the_integer(where, moduli, data):
    moduli = moduli[: data.draw(st.integers(1, len(moduli)))]
    most = math.prod(moduli) * 499_999 // 10**6
    drawn = data.draw(st.lists(st.integers(-most, most), min_size=30, max_size=30))
    numbers = [0, 1, -1, most, -most, *drawn, *(x >> 30 << 30 for x in drawn if x > 0)]
    numbers += [x >> max(0, x.bit_length() - 53) << max(0, x.bit_length() - 53) for x in drawn]
    residues = [np.array([(x + 128) % m - 128 for x in numbers], np.int8) for m in moduli]
    for found, x in zip(joined(residues, moduli).tolist(), numbers, strict=True):
        assert abs(int(found) - x) <= (0 if float(x) == x else 0.75 * math.ulp(found))


@given(bits=st.integers(0, 77), seed=seeds)
def test_residues_are_exact(where, bits, seed):
    x = np.rint(np.ldexp(np.random.default_rng(seed).uniform(-1, 1, 50), bits))
    moduli = REAL_MODULI + COMPLEX_MODULI
    for m, plane in zip(moduli, residues_of(x, moduli), strict=True):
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
    "triangles": lambda a, b, *_: (np.tril(a, len(b) // 4), np.triu(b, -len(b) // 4)),
    "graded and whole": lambda a, b, *how: (
        np.rint(a * 1e3),
        b / _graded(len(b), *how)[:, None],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_entry_is_within_the_bound_or_native(strassen, repaired, kind):
    shares = []

    @given(st.sampled_from(FLOATS), st.sampled_from([60, 1, 2, 7, 300]), seeds)
    def check(dtype, k, seed):
        a, b = random((3, k), dtype, seed), random((k, 4), dtype, seed + 1)
        with np.errstate(all="ignore"):
            made = KINDS[kind](a, b, np.random.default_rng(seed), dtype)
            a, b = (x.astype(dtype) for x in made)
        shares.append(assert_emulated_or_native(a, b, repaired))

    check()
    assert any(shares), "the guard refused every example"


@pytest.mark.parametrize("dtype", FLOATS[2:])
@pytest.mark.parametrize("factor", [0, 1e-2, 1e-4, 1e-9, 1e-20, 1e-42, 1e-310])
def test_a_small_part_keeps_its_own_accuracy(where, repaired, dtype, factor):
    a, e, b, f = (random((4, 300), seed=seed) for seed in range(4))
    small, other, in_one_row = a + 1j * factor * e, b + 1j * factor * f, a + 1j * e
    in_one_row[2] = small[2]
    pairs = (small, b), (b, small), (1j * small, b), (small, 1j * other), (in_one_row, other)
    for x, y in pairs:
        x, y = x.astype(dtype), y.T.astype(dtype)
        share = assert_emulated_or_native(x, y, repaired)
        assert share == 1 or factor < 1e-4
        assert share == 1 or factor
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
def test_whole_numbers_stay_exact(strassen, dtype, k, seed):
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


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_whole_numbers_stay_exact_with_every_number_of_moduli(where, monkeypatch, dtype):
    rng, run = np.random.default_rng(0), _block.BlockProduct._balanced
    a, b = (rng.integers(-(2**8), 2**8, (2, 5, 3)) for _ in range(2))
    x, y = ((parts[0] + 1j * parts[1] if dtype[0] == "c" else parts[0] + 0.0) for parts in (a, b))
    monkeypatch.setattr(_block, "_TOLERATED", -100)
    for count in range(3, most_moduli(np.dtype(dtype)) + 1):

        def with_count(block, plain, count=count):
            return run(block, plain)._replace(moduli=max(count, plain.moduli))

        monkeypatch.setattr(_block.BlockProduct, "_balanced", with_count)
        c, share = product(x, y.T)
        assert share == 1
        np.testing.assert_array_equal(c, x @ y.T, f"{count} moduli")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("entry", ["nan", "inf", "-inf", "max", "subnormal"])
def test_special_values_give_what_native_gives(strassen, repaired, dtype, entry):
    a, b, info = random((6, 20), dtype), random((20, 5), dtype, 1), np.finfo(dtype)
    if entry == "subnormal":
        a[2] *= info.tiny / 8
    elif entry == "max":
        a[2, 3], b[3] = info.max, b[3].real
    else:
        a[2, 3:5] = float(entry)
    # A row that is in range for a double can still put a single-precision result out of range.
    only_that_row = info.bits == 64 or entry not in ("max", "subnormal")
    assert assert_emulated_or_native(a, b, repaired) == pytest.approx(5 / 6 * only_that_row)
    if a.dtype.kind == "f":
        c, native = (product(a, b, arithmetic)[0] for arithmetic in ("emulated", "native"))
        np.testing.assert_array_equal(c[~np.isfinite(native)], native[~np.isfinite(native)])


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_graded_inner_dimension_is_balanced(strassen, dtype):
    grades = np.logspace(-15, 15, 400)
    a = (random((8, 400), dtype) * grades).astype(dtype)
    b = (random((400, 8), dtype, 1) / grades[:, None]).astype(dtype)
    c, share = product(a, b)
    assert share == 1
    assert_within_bound(c, a, b)


def test_a_few_odd_rows_and_columns_do_not_defeat_balancing(where, repaired):
    grades = np.exp2(np.random.default_rng(0).integers(-30, 30, 100))
    a, b = random((128, 100)) * grades, random((100, 16), seed=1) / grades[:, None]
    a[3], a[20] = np.nan, 1e3 * random(100, seed=2)
    a[:, 5], b[5] = 1e25, 0
    assert assert_emulated_or_native(a, b, repaired) >= 126 / 128


def test_a_native_block_has_the_reason_of_most_of_its_lines():
    rows = np.array([NO_PROOF] * 9 + [_repair.NOT_FINITE])
    assert cheapest(rows, np.zeros(5, int), range(14, 21), Prices()).reason == NO_PROOF


def test_balancing_keeps_an_entry_that_it_would_scale_to_zero(where, repaired):
    grades = np.logspace(-80, 80, 50)
    a, b = random((8, 50)) * grades, random((50, 8), seed=1) / grades[:, None] * 1e-10
    a[3] = np.eye(50)[-1] * 1e-290
    b[-1] = 1e-5
    a[:3, -1] = 1e120
    assert_emulated_or_native(a, b, repaired)
    np.testing.assert_allclose(product(a, b)[0][3], 1e-295)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("beta", [0, -2])
def test_only_the_rows_and_columns_that_fail_are_native(
    strassen, repaired, monkeypatch, dtype, beta
):
    monkeypatch.setattr(_block, "balancing", lambda *_: None)
    a, b, start = random((40, 64), dtype), random((64, 30), dtype, 1), random((40, 30), dtype, 2)
    a[[5, 39]] *= 1e-10
    b[:, [0, 7, 8]] *= 1e-10
    a[:, 1], b[0] = 0, 0
    a[[5, 39], 0], b[1, [0, 7, 8]] = 1e16, 1e16  # which meet only those zeros
    c, share = product(a, b, c=start, alpha=0.5, beta=beta)
    assert [x.tolist() for x in repaired[0]] == [[5, 39], [0, 7, 8]]
    assert share == pytest.approx(38 / 40 * 27 / 30, abs=1e-4)
    expected = 0.5 * a.astype(np.clongdouble) @ b + beta * start
    sizes = abs(a).astype(float) @ abs(b) + abs(beta * start)
    assert (abs(c - expected) <= 16 * np.finfo(dtype).eps * sizes).all()


def test_a_repair_takes_its_lines_in_as_many_turns_as_its_memory_needs():
    a, b, c = random((9, 50)), random((50, 8), seed=1), random((9, 8), seed=2)
    rows, columns = np.arange(9) % 2 * NO_PROOF, (np.arange(8) > 4) * NO_PROOF
    expected = np.where(np.maximum.outer(rows, columns), 2 * a @ b + 3 * c, c)
    block = Product(2, ProductOperand(a), ProductOperand(b), 3, c)
    _repair.repair(CpuStream(), block, _repair.Verdict(14, 14, rows, columns), np.empty(3200, "u1"))
    np.testing.assert_allclose(c, expected, rtol=0, atol=1e-13)


def test_more_moduli_are_weighed_against_more_repair():
    def chosen(needs, prices):
        rows = np.repeat([*needs], [*needs.values()])
        return cheapest(rows, np.zeros(100, int), range(14, 21), prices).moduli

    assert chosen({0: 990, 19: 10}, Prices(25, 0.5)) == 14
    assert chosen({0: 990, 19: 10}, Prices()) == 19
    assert chosen({0: 990, 16: 10}, Prices(25, 3)) == 16
    assert chosen({0: 500, 16: 490, NO_PROOF: 10}, Prices(25, 0.5)) == 16
    assert chosen({0: 500, NO_PROOF: 500}, Prices(25, 0.5)) == 0


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(5, 9, 3), (300, 530, 270)])
def test_strassens_scheme_changes_no_bit(where, monkeypatch, dtype, shape):
    a, b = random(shape[:2], dtype), random(shape[1:], dtype, 1)
    a *= np.exp2(np.arange(len(a)) % 9)[:, None]
    results = [product(a, b)[0]]
    for levels in 0, 1, 2:
        force_strassen(monkeypatch, levels)
        results.append(product(a, b)[0])
        np.testing.assert_array_equal(results[-1], results[0])


@pytest.mark.parametrize(
    ("dtype", "count"), [("float32", 7), ("float64", 14), ("complex64", 8), ("complex128", 15)]
)
def test_how_many_moduli_ordinary_data_takes(where, dtype, count):
    def moduli(a, b):
        return verdict_on(a, b, np.dtype(dtype), False, Prices()).moduli

    assert moduli(*(surveyed(random((32, 8192), dtype, seed)) for seed in (0, 1))) == count
    genotypes = surveyed(np.random.default_rng(0).integers(3, size=(32, 8192)).astype(dtype))
    assert 0 < moduli(genotypes, genotypes) <= 3


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_normwise_bound_holds_for_a_kernel_that_the_other_refuses(dtype):
    a = narrow_kernel(150, dtype)
    block = Product(1, ProductOperand(a), ProductOperand(a), 0, c := np.empty_like(a))
    with np.errstate(under="ignore"):
        assert EMULATED not in NumpyBlockProduct(CpuStream(), block, normwise=False).run()
        assert NumpyBlockProduct(CpuStream(), block, normwise=True).run().keys() == {EMULATED}
    assert_normwise(c, a, a)
