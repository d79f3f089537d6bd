"""Calls record operations, and nothing is lowered until a graph is needed."""

import gc
import pickle
import tracemalloc
from itertools import product

import dask
import dask.array as da
import numpy as np
import pytest
from helpers import operations_in, positive, random, triangle

import graphmgpu as gm
from graphmgpu.graph import _layers, _lowering
from graphmgpu.graph._array import as_array
from graphmgpu.graph._operand import operand
from graphmgpu.plan._recording import record
from graphmgpu.program._program import Options
from graphmgpu.program.tiling._edges import Tiling, regular
from graphmgpu.runtime.dask._context import context_of

A = positive(12)
LINKS = {
    "product": lambda x: x @ A / 20,
    "ufuncs": lambda x: np.tanh(x) + 1,
    "views": lambda x: x.T[::-1] * 0.5,
    "reduction": lambda x: x - x.mean(0),
    "in place": lambda x: x.__iadd__(1),
    "solve": lambda x: np.linalg.solve(A, x) + 1,
    "factors": lambda x: gm.lu_solve(gm.lu_factor(x * 0 + A), x) + 1,
    "joined": lambda x: np.concatenate([x[6:], x[:6]]),
}


def chain(link, length, x):
    for _ in range(length):
        x = link(x)
    return x


def test_no_call_lowers_anything(monkeypatch):
    monkeypatch.delattr(_lowering, "Lowering")
    monkeypatch.delattr(_layers, "lower")
    tall, a = gm.to_device(random((300, 6)), tile=50), gm.to_device(A, tile=5)
    results = [
        *gm.svd(tall, tile=50),
        *gm.lstsq(tall, tall[:, 0], tile=50),
        *gm.slogdet(a),
        *gm.qr(tall.T, tile=50),
        gm.inv(a, check_finite=True),
        np.linalg.norm(a),
        *(chain(link, 3, a.copy()) for link in LINKS.values()),
    ]
    assert all(isinstance(x, gm.Array) for x in results)


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_a_link_of_a_chain_costs_the_same_however_many_precede_it(link):
    def peak_of_one_more(x):
        gc.collect()
        tracemalloc.start()
        try:
            link(x)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    early, late = chain(link, 5, gm.asarray(A)), chain(link, 400, gm.asarray(A + 1))
    assert min(peak_of_one_more(late) for _ in "123") < 1.5 * peak_of_one_more(early)


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_the_values_of_a_chain(where, link):
    if link is LINKS["factors"]:
        expected = chain(LINKS["solve"], 4, A.copy())
    else:
        expected = chain(link, 4, A.copy())
    np.testing.assert_allclose(gm.to_numpy(chain(link, 4, gm.to_device(A, tile=7))), expected)


def test_a_very_long_chain_is_lowered_pickled_and_freed():
    x = chain(lambda x: x[::-1] + 1, 1500, gm.asarray(np.arange(3.0)))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(x)).compute(), np.arange(1500.0, 1503))


def test_a_plan_is_found_again_behind_dasks_own_functions(where):
    x = gm.matmul(da.sin(gm.matmul(A, A)).rechunk(5), A)
    assert operations_in(x) == ["matmul", "matmul"]
    np.testing.assert_allclose(gm.to_numpy(x), np.sin(A @ A) @ A, atol=1e-9)


def test_a_persisted_array_takes_the_place_of_its_lazy_one(where):
    lazy = gm.matmul(A, A)
    held = gm.wait(lazy)
    with gm.profile() as seen:
        np.testing.assert_allclose(gm.to_numpy(held - lazy), 0)
        np.testing.assert_allclose(gm.to_numpy(lazy - held), 0)
    assert not sum(device.flops for device in seen.devices)


def test_annotations_are_those_of_the_call():
    with dask.annotate(retries=3):
        annotated = gm.matmul(A, A)
    plain = gm.matmul(A, A)
    with dask.annotate(retries=5):
        assert annotated.dask.layers[annotated.name].annotations == {"retries": 3}
        assert plain.dask.layers[plain.name].annotations is None


def solve_and_multiply(p, t, b):
    """T X = B, and then B^T X as the transpose of a temporary."""
    edges = regular(t.shape[0], 4)
    tiling, n = Tiling((edges, edges), edges), t.shape[0]
    T, B = p.input("t", t, edges, edges), p.input("b", b, edges, edges)
    tiling = tiling._replace(staging=tiling.staging._replace(depth=4, reach=4))
    X, Y, W = p.result(tiling), p.result(tiling), p.temporary("w", tiling)
    for i, j in product(X.rows, X.columns):
        C = p.tile(X[i, j]).start(B[i, j])
        C.gemm(-1, T[i, range(i.start)], X[range(i.start), j])
        C.trsm(T[i, i], lower=True)
    for i, j in product(W.rows, W.columns):
        p.tile(W[i, j]).gemm(1, X[range(n), i].T, B[range(n), j])
    for i, j in product(Y.rows, Y.columns):
        p.tile(Y[i, j]).transpose(W[j, i], conjugate=False)


@pytest.mark.parametrize("n", [3, 14])
def test_a_program_with_two_results_and_a_temporary(where, n):
    t, b, context = np.tril(triangle(n)), random((n, n)), context_of(where.client)
    operands = operand(gm.to_device(t, tile=4), context), operand(b, context)
    operation = record("both", Options(context.machine, b.dtype), solve_and_multiply, *operands)
    x, y = map(as_array, operation.results())
    expected = np.linalg.solve(t, b)
    np.testing.assert_allclose(gm.to_numpy(y), b.T @ expected, atol=1e-12)
    with gm.profile() as seen:
        x, y = gm.wait(x, y)
    np.testing.assert_allclose(gm.to_numpy(x), expected, atol=1e-12)
    assert 2 * n**3 < sum(device.flops for device in seen.devices) <= 3 * n**3


def test_the_layers_of_several_results_say_what_they_read():
    for x in *gm.svd(random((9, 4))), *gm.lu_factor(random((3, 4, 4))):
        x.dask.validate()


SEVERAL = {
    "small": lambda: gm.svd(A),
    "stack": lambda: gm.lu_factor(np.stack([A, A])),
    "tall": lambda: gm.qr(gm.wait(gm.to_device(random((300, 6)), tile=50)), tile=50),
}


@pytest.mark.only_on_workers(1, 3)
@pytest.mark.parametrize("call", SEVERAL.values(), ids=SEVERAL)
@pytest.mark.parametrize("kept", [0, 1])
def test_one_of_several_results_may_be_persisted(where, call, kept):
    results = [*call()]
    expected = sum(gm.to_numpy(x).sum() for x in results)
    results[kept] = gm.wait(results[kept])
    for ordered in results, results[::-1]:
        assert float(sum(x.sum() for x in ordered)) == pytest.approx(expected)
        (total,) = dask.compute(sum(da.sum(x) for x in ordered))
        assert float(total) == pytest.approx(expected)
