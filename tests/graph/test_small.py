"""A small call makes one trip to the scheduler, and with no cluster it stays in its thread."""

import time

import dask
import numpy as np
import pytest
import scipy.linalg
from dask.callbacks import Callback
from distributed import Client, get_task_stream, wait
from helpers import eventually, positive, random

import graphmgpu as gm
from graphmgpu.runtime.device._process import device

CALLS = {
    "matvec": (lambda a, c, b: gm.matmul(a, b), np.matmul),
    "cho_solve": (lambda a, c, b: gm.cho_solve((c, False), b), np.linalg.solve),
    "solve": (lambda a, c, b: gm.solve(a, b), np.linalg.solve),
    "inv": (lambda a, c, b: gm.matmul(gm.inv(a), b), np.linalg.solve),
}


@pytest.mark.only_on_workers(1, 3)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("n", "width"), [(100, 1), (400, 400)], ids=["fetched", "shared"])
def test_one_task(where, client, name, n, width):
    if where.workers > 1 and n > 100:
        pytest.skip("several workers would share this job")
    (ours, theirs), a, b = CALLS[name], positive(n), random((n, width))
    wait(held := dask.persist(gm.to_device(a), gm.cholesky(a), gm.to_device(b)))
    x = ours(*held)
    time.sleep(0.2)  # the stream begins a tenth of a second before its block
    with get_task_stream(client) as stream:
        np.testing.assert_allclose(gm.to_numpy(x), theirs(a, b), atol=1e-12)
    assert len(stream.data) == 1


@pytest.mark.only_on_workers(1)
def test_waiting_takes_one_task_whose_result_mixes_with_the_lazy_one(client):
    a, b = positive(100), random((100, 2))
    x = gm.solve(*gm.wait(gm.to_device(a), gm.to_device(b)))
    time.sleep(0.2)
    with get_task_stream(client) as stream:
        held = gm.wait(x)
    assert len(stream.data) == 1
    both = dask.compute(held.rechunk(50) + x, x.persist())
    np.testing.assert_allclose(a @ gm.to_numpy(both[0]), 2 * b, atol=1e-12)
    np.testing.assert_array_equal(gm.to_numpy(held), gm.to_numpy(both[1]))


@pytest.mark.only_on_workers(1)
@pytest.mark.parametrize("finish", [gm.to_numpy, lambda x: wait(x.persist())])
def test_a_call_ends_the_clients_pause_and_restores_its_batches(client, finish):
    x, stream = gm.matmul(positive(100), random(100)), client.scheduler_comm
    stream.next_deadline = end_of_pause = time.time() + 60
    finish(x)
    assert time.time() < end_of_pause
    with Client(client.scheduler.address, set_as_default=False) as plain:
        eventually(lambda: stream.interval == plain.scheduler_comm.interval)


def test_persisting_one_skips_the_optimizer(where):
    a, b = positive(100), random(100)
    held = gm.wait(gm.to_device(a))
    with dask.config.set(array_optimize=lambda *_, **__: pytest.fail("the graph was optimized")):
        x = gm.solve(held, b).persist()
    assert isinstance(x, gm.Array)
    assert len(x.dask) == 1
    np.testing.assert_allclose(a @ gm.to_numpy(x), b, atol=1e-12)


def test_an_error_inside_reaches_the_caller_and_leaves_nothing(client):
    before = client.run_on_scheduler(lambda dask_scheduler: {*dask_scheduler.tasks})
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        gm.solve(np.ones((5, 5)), np.ones(5)).compute()
    eventually(
        lambda: client.run_on_scheduler(lambda dask_scheduler: {*dask_scheduler.tasks}) <= before
    )


@pytest.mark.parametrize("shape", [(20,), (20, 3)])
def test_a_small_solve_is_one_operation_with_no_cluster(where, shape):
    if where.client:
        pytest.skip("is about calls with no cluster")
    a, b = random((20, 20)), random(shape)
    x = gm.solve(a, b)
    assert len(x.dask.layers) == 1
    np.testing.assert_allclose(a @ gm.to_numpy(x), b, atol=1e-12)


def test_a_small_inverse_is_that_of_a_stack_with_no_cluster(where):
    if where.client:
        pytest.skip("is about calls with no cluster")
    x = gm.inv((stack := random((3, 20, 20), "float32"))[1])
    assert len(x.dask.layers) == 1
    np.testing.assert_array_equal(gm.to_numpy(x), gm.to_numpy(gm.inv(stack))[1])


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("lower", [False, True])
def test_a_small_cho_solve_is_one_operation(where, dtype, lower):
    a, b = positive(20, dtype), random((20, 3), dtype)
    c, _ = scipy.linalg.cho_factor(a, lower)
    c[np.triu_indices(20, 1) if lower else np.tril_indices(20, -1)] = np.nan
    x = gm.cho_solve((c, lower), b)
    assert sum(name.startswith(("cho-solve", "solve")) for name in x.dask.layers) == 1
    np.testing.assert_allclose(a @ gm.to_numpy(x), b, atol=100 * np.finfo(dtype).eps)
    c[7, 7] = 0
    with pytest.raises(np.linalg.LinAlgError, match="row 7"):
        gm.to_numpy(gm.cho_solve((c, lower), b))


def test_a_profile_sees_each_operation(where):
    a, b = positive(200), random(200)
    with gm.profile() as seen:
        gm.to_numpy(gm.cho_solve(gm.cho_factor(a), b))
    assert sum(device.flops for device in seen.devices) == 200**3 // 3 + 2 * 200**2


@pytest.mark.parametrize("finish", [gm.to_numpy, lambda x: x.compute(), lambda x: x.persist()])
def test_no_thread_is_woken_with_no_cluster(where, finish):
    if where.client:
        pytest.skip("is about calls with no cluster")
    threads = set()
    with Callback(posttask=lambda *arguments: threads.add(arguments[-1])):
        finish(gm.solve(positive(50), random(50)))
    assert threads == {None}  # what the synchronous scheduler calls its worker


@pytest.mark.parametrize(
    "job",
    [
        lambda a: np.linalg.eigh(a),
        lambda a: [(a @ a).T[1::2], a[0] + 1],
        lambda a: [np.concatenate([a * 2, a[:3]]) @ a[:, None, 0]],
    ],
    ids=["several results", "views", "aliases"],
)
def test_waiting_for_several_or_for_views_wakes_no_thread_either(where, job):
    if where.client:
        pytest.skip("is about calls with no cluster")
    threads, a = set(), positive(50)
    results = job(gm.wait(gm.to_device(a)))
    with Callback(posttask=lambda *arguments: threads.add(arguments[-1])):
        results = gm.wait(None, *results)[1:]
    assert threads == {None}
    for ours, theirs in zip(results, job(a), strict=True):
        np.testing.assert_allclose(abs(gm.to_numpy(ours)), abs(theirs), atol=1e-9)


def test_a_job_in_tiles_that_stays_on_a_gpu_wakes_no_thread(where, monkeypatch):
    if where.client or not where.cuda:
        pytest.skip("is about a GPU with no cluster")
    threads, a = set(), positive(50)
    x = gm.wait(gm.to_device(a, tile=20))
    monkeypatch.setattr(device()._retirement, "submit", lambda *_: threads.add("retiring"))
    with Callback(posttask=lambda *arguments: threads.add(arguments[-1])):
        result = gm.wait(np.cumsum(gm.inv(x @ x, tile=20), 0))
    monkeypatch.undo()
    assert threads == {None}
    np.testing.assert_allclose(gm.to_numpy(result), np.linalg.inv(a @ a).cumsum(0), atol=1e-12)


def test_threads_share_the_tiles_of_a_large_sum_on_the_host():
    threads, a = set(), random((1000, 1000))
    total = gm.wait(gm.asarray(a).rechunk(500)).sum()
    with Callback(posttask=lambda *arguments: threads.add(arguments[-1])):
        assert float(total) == pytest.approx(a.sum())
    assert None not in threads
