"""The GPU's kernels for emulated products, with each way of multiplying their planes."""

from itertools import product

import numpy as np
import pytest
from helpers import FLOATS, assert_normwise, narrow_kernel, random

from graphmgpu.backends._engine import Product, ProductOperand, Room
from graphmgpu.backends._int8 import _block, _repair
from graphmgpu.program import _blocking
from graphmgpu.program._emulation import EMULATED, Prices, Speeds

pytestmark = pytest.mark.gpu

NO_PROOF = _repair.REASONS[_repair.NO_PROOF]


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(params=[0, 1, 2])
def strassen(request, cupy, monkeypatch):
    from graphmgpu.backends._cuda._int8 import _engine

    def best_block(whole, dtype, room, speeds, upper):
        return _blocking._fitting(whole, dtype, room)[request.param]

    monkeypatch.setattr(_blocking, "SHORTEST_HALF", 0)
    monkeypatch.setattr(_engine, "best_block", best_block)


@pytest.fixture
def always_pays(cupy, monkeypatch):
    from graphmgpu.backends._cuda._int8._engine import CudaInt8Engine

    monkeypatch.setattr(CudaInt8Engine, "pays", lambda *_: True)
    monkeypatch.setattr(CudaInt8Engine, "_speeds", lambda *_: Speeds(6e13, 1.4e15, 3e12))
    monkeypatch.setattr(Speeds, "prices", lambda *_: Prices(25, 0.5))


@pytest.fixture(params=["best", "cublas"])
def run(request, cupy, strassen):
    """Calls the engine for c's dtype, and gives its count of flops."""
    from graphmgpu.backends._cuda._backend import CudaBackend
    from graphmgpu.backends._cuda._int8._planes import CublasMultiplier

    backend, kept = CudaBackend(), []
    stream = backend.stream("compute")
    if request.param == "cublas":
        stream.multiplier = CublasMultiplier(stream.blas)

    def call(alpha, a, b, beta, c, arithmetic="emulated", **options):
        engine = backend.engine_for(arithmetic, c.dtype, Room(2**31, backend.empty, kept.append))
        a, b = (x if isinstance(x, ProductOperand) else ProductOperand(x) for x in (a, b))
        flops = engine.multiply(stream, Product(alpha, a, b, beta, c, **options))
        stream.record().wait()
        return flops

    return call


@pytest.fixture
def small_blocks(monkeypatch):
    from graphmgpu.backends._cuda._int8 import _whole

    monkeypatch.setattr(_blocking, "_largest", lambda _, n: _blocking.Extents(384, 384, 200, n))
    monkeypatch.setattr(_blocking, "_BAND", 1)
    monkeypatch.setattr(_whole, "_LONGEST", 128)


def inside(cupy, x, order):
    """x on the device, as an unaligned part of a larger array, and that array."""
    around = np.full((x.shape[0] + 3, x.shape[1] + 5), 7, x.dtype, order)
    around[1:-2, 3:-2] = x
    around = cupy.asarray(around, order=order)
    return around[1:-2, 3:-2], around


def assert_close(c, expected, k):
    atol = 30 * k**0.5 * np.finfo(c.dtype).eps
    np.testing.assert_allclose(c, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_layout(cupy, run, dtype):
    a, b, start = (
        random((70, 150), dtype),
        random((150, 261), dtype, 1),
        random((70, 261), dtype, 2),
    )
    alpha, beta = (0.5 - 1j, 2j) if a.dtype.kind == "c" else (-0.5, 2)
    expected, results = alpha * (a.astype(np.clongdouble) @ b) + beta * start, []
    for orders in product("CF", repeat=3):
        (x, _), (y, _), (c, around) = map(inside, [cupy] * 3, (a, b, start), orders)
        assert set(run(alpha, x, y, beta, c)) == {EMULATED}
        results.append(c.get())
        c[...] = 7
        assert (around.get() == 7).all()
    assert_close(results[0], expected, 150)
    for other in results[1:]:
        np.testing.assert_array_equal(other, results[0])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("normwise", [False, True])
@pytest.mark.usefixtures("small_blocks")
def test_a_triangle_in_blocks_and_bands(cupy, run, order, normwise):
    a = random((250, 700))
    x, (c, _) = cupy.asarray(a), inside(cupy, np.full((600, 700), np.nan), order)
    flops = run(1, x[:, :600].T, x, 0, c, upper=True, normwise=normwise)
    assert flops == {EMULATED: (2 * 700 - 600) * 600 * 250}
    assert_close(np.triu(c.get()), np.triu(a[:, :600].T @ a), 25000)


@pytest.mark.parametrize("dtype", FLOATS)
def test_normwise_emulates_a_kernel_that_auto_refuses(cupy, run, dtype, always_pays):
    x = cupy.asarray(a := narrow_kernel(700, dtype))
    c = cupy.empty_like(x)
    assert run(1, x, x, 0, c, "auto").keys() == {NO_PROOF}
    assert run(1, x, x, 0, c, "normwise").keys() == {EMULATED}
    assert_normwise(c.get(), a, a)


@pytest.mark.parametrize("orders", ["CCC", "FCF", "CFF"])
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_only_the_lines_that_need_it_are_native(cupy, run, orders, dtype):
    a, b = random((600, 100), dtype), random((100, 530), dtype, 1)
    large = 1e40 if dtype == "float64" else 1e15
    a[:, 1], b[0], start = 0, 0, random((600, 530), dtype, 2)
    a[[3, 599], 0], b[1, 300], a[260, 50] = large, large, np.nan
    (x, _), (y, _), (c, around) = map(inside, [cupy] * 3, (a, b, start), orders)
    flops = run(2, x, y, -1, c)
    assert flops[EMULATED] / flops.total() == pytest.approx(597 / 600 * 529 / 530)
    assert flops[_repair.REASONS[_repair.NOT_FINITE]] == pytest.approx(flops.total() / 600)
    assert_close(c.get(), 2 * a.astype(complex) @ b - start, 1000)
    c[...] = 7
    assert (around.get() == 7).all()


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_blocks_of_zeros_are_skipped_in_bands(cupy, run, dtype, monkeypatch):
    monkeypatch.setattr(_blocking, "_BAND", 1)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-90, 90, shape).astype(dtype) for shape in ((1100, 1700), (1700, 1030)))
    a, b = np.triu(np.tril(a, 600), 200), np.tril(b, 100)
    b[1024:1200] = 0
    c = cupy.asarray(np.full((1100, 1030), np.nan, dtype))
    assert set(run(1, cupy.asarray(a), cupy.asarray(b), 0, c)) == {EMULATED}
    np.testing.assert_array_equal(c.get(), a @ b)


def test_without_free_memory_for_strassens_scheme_the_bits_are_the_same(cupy, run, monkeypatch):
    from graphmgpu.backends._cuda import _memory

    a, b = cupy.asarray(random((300, 200))), cupy.asarray(random((200, 520), seed=1))
    tight, ample = cupy.empty((2, 300, 520))
    with monkeypatch.context() as patch:
        patch.setattr(_memory, "is_free", lambda size: False)
        assert set(run(1, a, b, 0, tight)) == {EMULATED}
    assert set(run(1, a, b, 0, ample)) == {EMULATED}
    np.testing.assert_array_equal(tight.get(), ample.get())


def test_a_kept_panel_is_converted_again_for_other_moduli(cupy, run):
    rng, labels = np.random.default_rng(0), {}
    a = rng.integers(-3, 4, (40, 90)).astype(float)
    left = ProductOperand(cupy.asarray(a), lambda kind, make: labels.setdefault(kind, make()))
    for b in (
        random((90, 30)),
        a.T[:, :30].copy(),
        random((90, 30), seed=1),
        random((90, 30), seed=2),
    ):
        c = cupy.asarray(np.zeros((40, 30)))
        assert set(run(1, left, cupy.asarray(b), 0, c)) == {EMULATED}
        assert_close(c.get(), a @ b, 900)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_a_guard_that_samples_the_inner_dimension(cupy, run, always_pays, monkeypatch, dtype):
    monkeypatch.setattr(_block, "balancing", lambda *_: None)
    a, b = random((9, 2200), dtype), random((2200, 7), dtype, 1)
    c = cupy.asarray(np.zeros((9, 7), dtype))
    assert set(run(1, cupy.asarray(a), cupy.asarray(b), 0, c, "auto")) == {EMULATED}
    assert_close(c.get(), a.astype(complex) @ b, 2200)
    a[4, 200], b[200] = 1e17, 0  # which the sample leaves out
    flops = run(1, cupy.asarray(a), cupy.asarray(b), 0, c, "auto")
    assert flops[NO_PROOF] == pytest.approx(flops.total() / 9)
    assert_close(c.get(), a.astype(complex) @ b, 9 * 2200)  # a native row is less accurate


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_many_tiles_for_each_multiprocessor(cupy, run, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-90, 90, shape).astype(dtype) for shape in ((2600, 1300), (1300, 2900)))
    x, y = cupy.asarray(a), cupy.asarray(b)
    c = cupy.full((2600, 2900), np.nan, dtype)
    assert set(run(1, x, y, 0, c)) == {EMULATED}
    assert bool((c == x @ y).all())


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
@pytest.mark.parametrize("m", [5, 200])
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("strassen", [0], indirect=True)
def test_int8_operands(cupy, run, dtype, m):
    rng = np.random.default_rng(0)
    a, b, start = (rng.integers(-128, 128, s, "int8") for s in ((m, 300), (300, 131), (m, 131)))
    (x, _), (y, _), (c, _) = map(inside, [cupy] * 3, (a, b, start.astype(dtype)), "CCF")
    run(1, x, y, 3, c)
    np.testing.assert_array_equal(c.get(), a.astype(dtype) @ b + 3 * start.astype(dtype))
