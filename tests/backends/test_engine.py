"""Another product engine serves every algorithm, and a worker keeps what it derives."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import positive, random

import graphmgpu as gm
from graphmgpu.backends._cpu import CpuBackend, CpuStream
from graphmgpu.backends._engine import Engine
from graphmgpu.runtime.device._cache import Cache
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.device._queue import Lane, Queue


class Halving(Engine):
    """Multiplies halves of its operands, as another engine might their residues."""

    def __init__(self):
        self.products = self.conversions = 0

    def multiply(self, stream, product):
        def half_of(x):
            def make():
                self.conversions += 1
                stream.copy(half := device().backend.empty(x.array.shape, x.array.dtype), x.array)
                stream.combine(half, 0.5)
                return half

            return x.derived("half", make)

        self.products += 1
        alpha, a, b, beta, c, *_ = product
        stream.gemm(4 * alpha, half_of(a), half_of(b), beta, c)
        return {}


@pytest.fixture
def engine(monkeypatch, where, delayed_streams):
    if where.client:
        pytest.skip("replaces the engine of this process")
    engine = Halving()
    monkeypatch.setattr(device().backend, "engine_for", lambda *_: engine)
    return engine


def test_a_tile_is_converted_once_and_dropped_with_it(engine):
    a, b = random((24, 24)), random((24, 24), seed=1)
    idle = device().cache.nbytes
    left, right = (gm.to_device(x, tile=8).persist() for x in (a, b))
    for _ in range(2):
        result = gm.matmul(left, right, tile=8).persist(scheduler="sync")
        np.testing.assert_allclose(gm.to_numpy(result), a @ b, atol=1e-12)
    assert (engine.products, engine.conversions) == (2 * 27, 18)
    assert device().cache.nbytes - idle == a.nbytes + b.nbytes
    del left, right, result
    device().drain()
    gc.collect()
    assert device().cache.nbytes == idle


def test_what_is_derived_from_a_host_array_is_not_kept(engine):
    a = gm.host_empty((16, 16))
    for value in 1, 2:
        a[...] = value
        assert (gm.to_numpy(gm.matmul(a, a, tile=8)) == 16 * value**2).all()


@pytest.mark.parametrize("assume", ["gen", "pos"])
def test_factorizations_and_solves_use_it(engine, assume):
    a, b = positive(40, "complex128"), random((40, 9))
    x = gm.solve(gm.to_device(a, tile=8), b, assume_a=assume, tile=8)
    np.testing.assert_allclose(gm.to_numpy(x), np.linalg.solve(a, b), atol=1e-12)
    assert engine.products >= 20


class DeferringStream(CpuStream):
    """Like a GPU's, it runs its work late: here, only once another stream follows it."""

    def __init__(self):
        self.pending = []

    def record(self):
        return SimpleNamespace(stream=self, work=[*self.pending])

    def follow(self, event):
        for work in event.work if event.stream is not self else ():
            work()


@pytest.fixture
def new_queue():
    backend, cache = CpuBackend(), Cache()
    backend.asynchronous = True

    def new():
        lane = Lane(0, *(DeferringStream() for _ in range(5)))
        return Queue(backend, cache, lane, None, {}, lambda _: None, (), None)

    return new


def test_an_array_that_is_not_cached_lives_until_its_kernels_have_run(new_queue):
    queue = new_queue()
    array = weakref.ref(queue.derived(None, "half", lambda: np.zeros(4)))
    assert array() is not None
    queue.release(None)
    assert array() is None


def test_another_stream_waits_until_a_cached_array_is_made(new_queue):
    first, second, tile = new_queue(), new_queue(), np.ones(4)

    def make():
        half = np.zeros(4)
        first.lane.compute.pending.append(lambda: np.divide(tile, 2, out=half))
        return half

    first.derived(tile, "half", make)
    second.hurry()
    assert (second.derived(tile, "half", make) == 0.5).all()
