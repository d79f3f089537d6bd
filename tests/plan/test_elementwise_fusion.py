"""A chain of elementwise operations, with a reduction at its end, is one task for each tile."""

import tracemalloc
from functools import partial

import dask
import numpy as np
import pytest
from helpers import cluster_of, operations_in, random, seeds
from hypothesis import given
from plan_helpers import Plan, gpus, matrix

import graphmgpu as gm
from graphmgpu.algorithms import _elementwise
from graphmgpu.graph._layers import plan_of
from graphmgpu.plan import _elementwise as fusion
from graphmgpu.program._operand import Operand
from graphmgpu.runtime.dask._placement import place_of

A = random((30, 30))
CHAINS = {
    "ufuncs": lambda x: np.exp(-x * x) * 2 + 1,
    "transposes": lambda x: ((x + x.T).T * 2).T - x,
    "both ways round": lambda x: (y := np.exp(x)) + y.T,
    "broadcasts": lambda x: np.broadcast_to(A[0], x.shape) * x + A[:, :1],
    "dtypes": lambda x: np.where((x * 9).astype("int8") > 2, x.astype("float32"), 1j),
    "used twice": lambda x: (y := x + 1) * y - np.sqrt(abs(y)),
}
REDUCTIONS = {
    "sum": (lambda x: (x * x + 1).sum(), 1),
    "any": (lambda x: (abs(x) > 3).any(0), 3),
    "std": (lambda x: (x - 1).std(1, keepdims=True), 3),
    "max": (lambda x: (x + x.T).max(), 1),
}


@pytest.fixture
def stored(where):
    return gm.wait(gm.to_device(A, tile=10))


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_a_chain_is_one_task_for_each_tile(stored, chain):
    x = chain(stored)
    assert len(operations_in(x)) == 1
    assert sum(key[0] == x.name for key in x.dask) == 9
    np.testing.assert_allclose(gm.to_numpy(x), chain(A), atol=1e-14)


@pytest.mark.parametrize(("chain", "tiles"), REDUCTIONS.values(), ids=REDUCTIONS)
def test_a_reduction_joins_its_chain(stored, chain, tiles):
    x = chain(stored)
    assert len(x.dask) - len(stored.dask) == 9 + tiles
    np.testing.assert_allclose(gm.to_numpy(x), chain(A))


def test_what_another_operation_reads_is_stored_once(stored):
    y = np.exp(stored)
    x = y @ y + 2 * y
    assert operations_in(x) == ["exp", "matmul", "add"]
    np.testing.assert_allclose(gm.to_numpy(x), np.exp(A) @ np.exp(A) + 2 * np.exp(A))


def test_a_vector_is_not_computed_again_for_each_row(stored):
    assert operations_in(stored / np.sqrt(abs(stored[0]))) == ["sqrt", "divide"]


def test_each_function_keeps_the_error_handling_of_its_call():
    x = gm.asarray(np.zeros(4))
    with np.errstate(divide="ignore"):
        quiet = 1 / x
    with np.errstate(invalid="raise", divide="raise"):
        good, bad = quiet + 1, quiet * 0
    assert np.isinf(gm.to_numpy(good)).all()
    with pytest.raises(FloatingPointError, match="invalid"):
        gm.to_numpy(bad)


def drawn(seed, inputs, count=3):
    """The values of a random program, in which each may be read several times."""
    rng, values = np.random.default_rng(seed), [*inputs]
    unary = (
        np.sin,
        np.transpose,
        abs,
        lambda x: x.astype("f4"),
        lambda x: x.T * 0.7,
        lambda x: x[:1],
    )
    unary += (lambda x: x.sum(0, keepdims=True) / 9, lambda x: x.std(1, keepdims=True))
    binary = np.add, np.subtract, np.maximum, lambda x, y: np.where(x > y, x - y, (y - x) / 2)
    for _ in range(rng.integers(2, 50)):
        x, y = (values[-min(len(values), at)] for at in rng.geometric(0.4, 2))
        values.append(rng.choice(unary)(x) if rng.random() < 0.5 else rng.choice(binary)(x, y))
    return values[-count:]


@given(seeds)
def test_fusion_changes_no_bit(where, seed):
    tiles = np.random.default_rng(seed).choice([8, 13, 30], 2)

    def inputs():
        return [*gm.wait(*(gm.to_device(A, tile=tile) for tile in tiles)), gm.asarray(A.T)]

    together = gm.wait(*drawn(seed, inputs()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusion, "_MOST_TERMS", 1)
        apart = [gm.to_numpy(x) for x in drawn(seed, inputs())]
    for ours, unfused, numpys in zip(together, apart, drawn(seed, [A, A, A.T]), strict=True):
        np.testing.assert_array_equal(gm.to_numpy(ours), unfused, strict=True)
        np.testing.assert_allclose(unfused, numpys, atol=1e-3)


@given(seeds)
def test_a_key_stands_for_one_task_in_whatever_order_results_are_lowered(seed):
    values, reads = drawn(seed, [gm.wait(gm.to_device(A, tile=13))], 50), {}
    expected = drawn(seed, [A], 50)
    for at in np.random.default_rng(seed).permutation(len(values))[:12]:
        for key, task in values[at].dask.items():
            if place_of(task):
                assert reads.setdefault(key, task.dependencies) == task.dependencies
        np.testing.assert_allclose(gm.to_numpy(values[at]), expected[at], atol=1e-3)


@pytest.mark.parametrize("shape", [(1, 700), (37, 5, 3), (2, 333)])
def test_a_tile_is_computed_in_bands(monkeypatch, shape):
    monkeypatch.setattr(_elementwise, "BAND_ENTRIES", 50)
    a, row = random(shape), random(shape[-1:])
    x = gm.to_device(a)
    for chain in lambda x: np.exp(x) * row + x, lambda x: np.nanvar(x * row, axis=-1):
        np.testing.assert_allclose(gm.to_numpy(chain(x)), chain(a))


@pytest.mark.parametrize("axis", [None, 0, (0, 2)])
def test_a_reduction_of_many_tiles_takes_several_levels(where, axis):
    a = random((40, 2, 2))
    x = gm.asarray(a).rechunk((1, 1, 2))
    for reduce in np.sum, np.var, np.min:
        np.testing.assert_allclose(gm.to_numpy(reduce(x, axis)), reduce(a, axis))


def test_no_matrix_lies_between_the_functions():
    x = gm.wait(gm.asarray(a := random((1500, 1500))).rechunk(-1))
    tracemalloc.start()
    try:
        with dask.config.set(scheduler="sync"):
            (np.exp(-x * x) * 2 + np.sin(x) * np.cos(x)).persist()
        assert tracemalloc.get_traced_memory()[1] < 1.3 * a.nbytes
    finally:
        tracemalloc.stop()


def test_a_task_reads_no_more_operands_than_its_budget_holds():
    with cluster_of("cpu", 1, "64 MiB"):
        parts = [gm.to_device(np.full((512, 512), float(at)), tile=512) for at in range(12)]
        total = sum(gm.wait(*parts))
        most = max(len(task.dependencies) for task in total.dask.values() if hasattr(task, "func"))
        assert 2 < most < 12
        np.testing.assert_array_equal(gm.to_numpy(total), 66)


def test_the_values_between_the_functions_fit_the_budget():
    def sum_of_powers(x):
        powers = [x]
        for _ in range(14):
            powers.append(powers[-1] * x)
        return sum(powers[::-1])

    (operation,) = plan_of(sum_of_powers(gm.wait(gm.asarray(A)))).nodes[1:]
    tile, terms = matrix(512, 512, chunks=((512,), (512,))), operation.keywords["terms"]
    arguments = (tile if isinstance(x, Operand) else x for x in operation.arguments)
    algorithm = partial(_elementwise.elementwise, terms=terms, chunks=tile.chunks)
    (call,) = Plan(gpus(1, 24 * 2**20), algorithm, *arguments, on_device=True).calls
    expression = call.arguments[0]
    assert len(buffers := expression.buffers()[1]) >= 14
    assert len(buffers) * expression.band * 8 < 2 * 2**20
    assert call.effort.scratch == 0  # a GPU keeps them in registers


def test_a_table_is_prepared_once_for_each_tile(monkeypatch):
    monkeypatch.setattr(_elementwise, "BAND_ENTRIES", 50)
    sizes, interp = [], np.interp
    x = gm.asarray(A)
    with monkeypatch.context() as patch:
        patch.setattr(np, "interp", lambda x, **tables: sizes.append(x.size) or interp(x, **tables))
        y = interp(x * 2, [0, 1], [3, 4]) + 1
    np.testing.assert_allclose(gm.to_numpy(y), interp(A * 2, [0, 1], [3, 4]) + 1)
    assert [*filter(None, sizes)] == [A.size]
