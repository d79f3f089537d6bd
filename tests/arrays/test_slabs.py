"""Large tiles in host memory, which several threads share."""

import threading
import time

import numpy as np
import pytest
from helpers import random

import graphmgpu as gm
from graphmgpu.backends import _host

CALLS = {
    "sort": np.sort,
    "argsort": lambda x, axis: np.argsort(x, axis, kind="stable"),
    "argmax": np.argmax,
    "cumsum": np.cumsum,
    "median": np.median,
    "quantiles": lambda x, axis: np.quantile(x, [0.1, 0.5, 0.7], axis),
    "fft": lambda x, axis: np.fft.rfft(x, 50, axis),
    "chain": lambda x, axis: np.where(x > 0, x, -2 * x) - x.mean(axis, keepdims=True),
}


@pytest.fixture(autouse=True)
def _thin_slabs(monkeypatch):
    monkeypatch.setattr("graphmgpu.backends._host._SLAB_ENTRIES", 20)
    monkeypatch.setattr("graphmgpu.backends._host._THINNEST_SLAB", 2)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("chunks", [-1, (9, 4, 13)])
@pytest.mark.parametrize("axis", range(3))
def test_lanes_are_not_cut(call, chunks, axis):
    a = random((17, 6, 23))
    ours, theirs = gm.to_numpy(call(gm.asarray(a).rechunk(chunks), axis)), call(a, axis)
    np.testing.assert_allclose(ours, theirs, atol=1e-13, strict=True)


@pytest.mark.parametrize("order", "CF")
def test_a_chain_fills_only_its_part_of_the_callers_array(order):
    a, whole = random((40, 50)), np.zeros((43, 101), order=order)
    gm.to_numpy(np.exp(gm.asarray(a).rechunk(23)) + 1, out=whole[1:41, 1::2])
    np.testing.assert_allclose(whole[1:41, 1::2], np.exp(a) + 1, rtol=1e-15)
    assert np.count_nonzero(whole) == a.size


def test_no_thread_writes_after_another_has_failed(monkeypatch):
    monkeypatch.setattr(_host, "FILL_THREADS", 4)
    out, started = np.zeros(8), threading.Event()

    def fill(at):
        if not at:
            started.wait()
            raise FloatingPointError
        started.set()
        time.sleep(0.05)
        out[at] = 1

    with pytest.raises(FloatingPointError):
        _host.in_threads(fill, range(8))
    out[...] = 0
    time.sleep(0.15)
    assert not out.any()
