"""Every tile fits the budget, and a job of too many tiles is refused before it is built."""

import tracemalloc
from math import prod

import dask.array as da
import numpy as np
import pytest
from helpers import cluster_of

import graphmgpu as gm

GROWING = {
    "kernel": lambda t: np.exp(-abs(t[:, None] - t)),
    "outer": lambda t: np.outer(t, t),
    "ufunc.outer": lambda t: np.add.outer(t, t),
    "einsum": lambda t: np.einsum("i,j", t, t),
    "kron": lambda t: np.kron(t[:, None], t[None]),
    "diag": np.diag,
    "broadcast_to": lambda t: np.broadcast_to(t, (len(t), len(t))),
    "meshgrid": lambda t: np.meshgrid(t, t)[1],
    "tile": lambda t: np.tile(t, (len(t), 1)),
    "repeat": lambda t: np.repeat(t[:, None], len(t), 1),
    "rows": lambda t: t[None][np.zeros(len(t), int)],
    "pad": lambda t: np.pad(t[None], [(len(t), 0), (0, 0)]),
    "zeros_like": lambda t: np.zeros_like(t, shape=(len(t), len(t))),
    "triu": np.triu,
    "where": lambda t: np.where(t[:, None] > 0, t, 0),
}


def tile_bytes(x):
    return prod(x.chunksize) * x.itemsize


@pytest.mark.parametrize("name", GROWING)
@pytest.mark.parametrize("place", [gm.asarray, gm.to_device])
def test_a_matrix_from_a_vector_is_cut(name, place):
    result = GROWING[name](place(np.linspace(0, 1, 60_000)))
    assert result.nbytes > 2**34
    assert tile_bytes(result) <= 2**29


def test_a_kernel_matrix_of_298_gib_gives_its_corner():
    t = np.linspace(0, 1, 200_000)
    result = GROWING["kernel"](gm.asarray(t))
    assert tile_bytes(result) <= 2**27
    np.testing.assert_array_equal(result[-3:, :2], np.exp(-abs(t[-3:, None] - t[:2])))


LONGER = {
    "windows": lambda w: np.lib.stride_tricks.sliding_window_view(w, 5),
    "repeat": lambda w: np.repeat(w, 2),
    "tile": lambda w: np.tile(w, 2),
    "pad": lambda w: np.pad(w, 2, "reflect"),
}


@pytest.mark.parametrize("name", LONGER)
def test_the_client_lists_no_positions_for_a_long_vector(name):
    w = gm.asarray(da.arange(10**9, chunks=10**7))
    tracemalloc.start()
    try:
        result = LONGER[name](w)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(result[-9:], LONGER[name](np.arange(10**9 - 99, 10**9))[-9:])


def test_results_beyond_a_small_budget_are_computed(backend):
    t, budget = np.linspace(-1, 1, 3000), 2**25
    with cluster_of(backend, 1, budget):
        x = GROWING["kernel"](gm.to_device(t))
        results = x, x.astype(complex), np.sort(x, 0), x.ravel(), np.concatenate([x, x.T], 1)
        assert max(map(tile_bytes, results)) <= budget // 8
        assert float(x.sum()) == pytest.approx(GROWING["kernel"](t).sum())
        with pytest.raises(MemoryError, match=f"72000000 bytes.*{budget} bytes"):
            x.rechunk(-1)


@pytest.mark.parametrize(
    "call",
    [
        *(lambda x: x + 1, np.sum, np.sort, np.cumsum, np.ravel, lambda x: x.astype("f4")),
        *(lambda x: x[:, ::-1][np.arange(2000)], lambda x: x[x > 0], lambda x: x.fill(0)),
        lambda x: x.__setitem__((0, 0), 1),
        lambda x: x[0, :, None, None] * x[0, :, None] * x[0, :2],
    ],
)
@pytest.mark.timeout(60)  # building these would take far longer
def test_millions_of_tiles_are_refused(call):
    with pytest.raises(ValueError, match=r"limit is 1,000,000 tasks.*larger"):
        call(gm.asarray(da.ones((2000, 2000), chunks=1)))
