"""A matrix that is singular to working precision is never solved with in silence."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import scipy.linalg
from distributed import get_task_stream
from helpers import FLOATS, random

import graphmgpu as gm
from graphmgpu.kernels import _condition

pytestmark = pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning")


def conditioned(n, condition, dtype="float64"):
    """Positive definite."""
    q = np.linalg.qr(random((n, n), np.result_type(dtype, float)))[0]
    return ((q * np.geomspace(1, 1 / condition, n)) @ q.conj().T).astype(dtype)


GRADED = np.diag(np.geomspace(1, 1e-18, 40))
CALLS = {
    "vector": lambda a, **options: gm.solve(a, np.ones(40, a.dtype), **options),
    "tiles": lambda a, **options: gm.solve(gm.to_device(a), a, tile=16, **options),
    "wide": lambda a, **options: gm.solve(a, np.ones((40, 110_000), a.dtype), **options)[:, 0],
    "inv": gm.inv,
    "stack": lambda a, **options: gm.inv(np.stack([np.eye(40, dtype=a.dtype), a]), **options),
}


@pytest.mark.parametrize("assume_a", ["gen", "pos", "upper triangular"])
@pytest.mark.parametrize("call", CALLS)
def test_the_warning_reaches_the_caller(where, call, assume_a):
    result = CALLS[call](GRADED, assume_a=assume_a)
    with pytest.warns(gm.LinAlgWarning, match=r"rcond is about 1e-18") as caught:
        assert np.isfinite(gm.to_numpy(result)).all()
    assert [each.filename for each in caught] == [__file__]
    gm.wait(CALLS[call](GRADED**0.7, assume_a=assume_a))


@pytest.mark.parametrize("compute", [gm.wait, np.asarray, gm.Array.compute, dask.compute])
def test_each_way_of_computing_warns(where, compute):
    with pytest.warns(gm.LinAlgWarning):
        compute(CALLS["vector"](GRADED) + 1)


def test_only_the_thread_that_computes_it_is_warned(where):
    def outcome(a):
        try:
            gm.to_numpy(CALLS["tiles"](a))
        except gm.LinAlgWarning:
            return "warned"

    with ThreadPoolExecutor(2) as threads:
        assert [*threads.map(outcome, [GRADED, np.eye(40)] * 3)] == ["warned", None] * 3


def singular_matrices(dtype):
    for seed in range(4):
        a = random((40, 40), dtype, seed)
        yield np.vstack([a[:-1], a[seed]])
        yield a[:, :39] @ a[:39]
        yield a - a.mean(axis=0)
    yield (np.eye(40) * 0.3 - np.tri(40, k=-1) * 0.9).astype(dtype)
    yield scipy.linalg.hilbert(40).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("call", ["vector", "inv", "stack"])
def test_singular_matrices(call, dtype):
    for a in singular_matrices(dtype):
        with pytest.raises((gm.LinAlgWarning, gm.LinAlgError)):
            gm.wait(CALLS[call](a))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_no_warning_far_from_singular(dtype, scale):
    a = conditioned(40, 1e-2 / np.finfo(dtype).eps, dtype) * scale
    for call in "vector", "inv", "stack":
        for assume_a in "gen", "pos":
            assert np.isfinite(gm.to_numpy(CALLS[call](a, assume_a=assume_a))).all()


def test_a_nan_is_no_reason_to_warn():
    a = np.eye(40)
    a[3, 5] = np.nan
    for call in "vector", "stack":
        assert np.isnan(gm.to_numpy(CALLS[call](a))).any()


@pytest.mark.only_on_workers(1)
@pytest.mark.parametrize("structure", ["gen", "pos", "sym", "lower triangular"])
def test_a_lone_worker_solves_and_judges_in_one_task(where, client, structure):
    if where.workers > 1:
        pytest.skip("is about a lone worker")
    a, b = np.diag(np.geomspace(1, 1e-18, 40)), random(40)
    stored = gm.wait(gm.to_device(a, tile=20))
    with get_task_stream() as stream, pytest.warns(gm.LinAlgWarning, match="1e-18"):
        # Alone, so small a result would be fused with its factorization too.
        x = gm.to_numpy(gm.wait(gm.solve(stored, b, assume_a=structure), stored)[0])
    np.testing.assert_allclose(a @ x, b)
    names = [str(task["key"]) for task in stream.data]
    assert sum(name.startswith("fused") for name in names) == 1
    assert not any("norm" in name or "condition" in name for name in names)


def test_the_estimate_is_near_the_condition_number():
    n, probes = 600, _condition.Probes(600, single=False)[:]
    laplacian = 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
    for a in random((n, n)), conditioned(n, 1e9), laplacian, np.diag(np.arange(1.0, n + 1)):
        found = map(_condition.extremes, (np.linalg.solve(a, probes), a @ probes))
        norms = [_condition.log_of_norm(each, a.dtype) for each in found]
        estimate = 1 / _condition.rcond(*norms, a.dtype)
        assert 1 / 4 < estimate / np.linalg.cond(a, np.inf) < 10


def test_a_stack_names_its_worst_matrix():
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        dask.config.set(scheduler="sync"),
    ):
        gm.wait(gm.inv(np.stack([np.eye(40), GRADED, GRADED**2])))
    (warning,) = caught
    assert re.search(r"1e-36.*matrix \[2\] of the stack", str(warning.message))
