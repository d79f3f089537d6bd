"""Memory, descriptors and graphs that must not grow with a program's length or an axis."""

import gc
import os
import resource
import signal
import time
import tracemalloc
from functools import partial

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
import scipy.sparse
from distributed import Future, futures_of, wait
from distributed.core import ConnectionPool
from helpers import cluster_of, eventually, hosted, random, shared_files, short_logs

import graphmgpu as gm
from graphmgpu.graph._tasks import Tasks
from graphmgpu.runtime.transfer import _probe

MIB = 2**20
STEPS = int(os.environ.get("GRAPHMGPU_TEST_STEPS", 120))

OPERANDS = {
    "numpy": (1000, lambda a: a),
    "small numpy": (300, lambda a: a),
    "host_empty": (1000, hosted),
    "device": (1000, lambda a: gm.to_device(a).persist()),
}


def rotation(n):
    return np.roll(np.eye(n), 1, axis=0)


def idle_connections():
    """dask opens one more whenever two requests happen to overlap, and keeps it for later."""
    return sum(pool.open - pool.active for pool in ConnectionPool._instances)


def resources(client):
    """Over the client, which has the scheduler too, and the workers."""
    gc.collect()
    processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
    idle = sum(client.run(idle_connections).values()) + idle_connections()
    return {
        "memory": sum(p.memory_info().rss - p.memory_info().shared for p in processes),
        "descriptors": sum(p.num_fds() for p in processes) - 2 * idle,  # each has two ends
        "shared files": len(shared_files()),
        "tasks": len(client.cluster.scheduler.tasks),
    }


@pytest.mark.timeout(300 + STEPS)
@pytest.mark.parametrize(("n", "form"), OPERANDS.values(), ids=OPERANDS)
def test_a_long_loop_keeps_one_copy_of_its_matrix(backend, n, form):
    with short_logs(), cluster_of(backend, 2) as cluster:
        a, x, seconds, held = form(rotation(n)), np.arange(float(n)), [], []
        for step in range(1, STEPS + 1):
            start = time.perf_counter()
            wait(x := gm.matmul(a, x).persist())
            seconds.append(time.perf_counter() - start)
            if step % (STEPS // 4) == 0:
                held.append(resources(cluster.client))
                print(step, held[-1], f"{1000 * np.median(seconds[-STEPS // 4 :]):.1f} ms a step")
        np.testing.assert_array_equal(gm.to_numpy(x), np.roll(np.arange(n), STEPS))
    first, last = held[0], held[-1]
    assert max(each["tasks"] for each in held) < 400
    assert last["shared files"] <= first["shared files"]
    assert last["descriptors"] <= first["descriptors"] + 6
    assert last["memory"] - first["memory"] < 12 * MIB


def test_a_loop_of_several_arrays_survives_a_worker_without_its_history(backend):
    def step(a, x, y):
        return (x := (a(x) + y) / 2), a(y - x)

    with cluster_of(backend, 2) as cluster:
        client, held = cluster.client, gm.to_device(rotation(40), tile=20)
        expected = random(40), random(40, seed=1)
        x, y = (gm.to_device(each, tile=20) for each in expected)
        for _ in range(100):
            x, y = (each.persist() for each in step(partial(gm.matmul, held, tile=20), x, y))
            expected = step(rotation(40).dot, *expected)
        wait([x, y])
        eventually(lambda: len(client.cluster.scheduler.tasks) < 1000)
        for pid in client.run(os.getpid).values():
            os.kill(pid, signal.SIGKILL)
        for got, value in zip((x, y), expected, strict=True):
            np.testing.assert_allclose(gm.to_numpy(got), value, atol=1e-12)


def test_a_checkpoint_is_restored_on_the_worker_that_first_made_it():
    """That worker has a record of the task with its former inputs, as it holds a later result."""
    with cluster_of("cpu", 1) as cluster:
        tasks = cluster.client.cluster.scheduler.tasks
        x = gm.wait(gm.wait(gm.to_device(random((4, 4))) + 1) * 2)
        (key,) = (future.key for future in futures_of(x))
        eventually(lambda: not tasks[key].dependencies)
        later, expected = cluster.client.submit(np.max, *futures_of(x)), gm.to_numpy(x).sum()
        wait(later)
        del x
        eventually(lambda: tasks[key].state == "released")
        assert cluster.client.submit(np.sum, Future(key, cluster.client)).result(5) == expected


def test_a_loop_with_few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with cluster_of("cpu", 1):
        a, x = hosted(rotation(400)), np.arange(400.0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limits[1]))
        try:
            for _ in range(80):
                x = gm.matmul(a[:, :], x).persist()
            np.testing.assert_array_equal(gm.to_numpy(x), np.roll(np.arange(400), 80))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("far", [False, True], ids=["lazy", "on other hosts"])
def test_a_loop_without_shared_memory(monkeypatch, far):
    monkeypatch.setattr(_probe.Probe, "challenge", lambda self: (None, "another host"))
    a, x = rotation(500), np.arange(500.0)
    with cluster_of("cpu", 1) if far else dask.config.set(scheduler="threads"):
        tracemalloc.start()
        try:
            for _ in range(20):
                x = gm.matmul(a.T.T, x)
                x = x.persist() if far else x
            np.testing.assert_array_equal(gm.to_numpy(x), np.roll(np.arange(500), 20))
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 6 * a.nbytes
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("n", [20, 400])
def test_a_loop_sees_each_change_to_its_matrix(where, n):
    a, x, expected = rotation(n), np.arange(float(n)), np.arange(float(n))
    for step in range(6):
        a[1, 2] += step % 2  # in an entry that a sample of the matrix would miss
        x, expected = gm.matmul(a, x), a @ expected
        x = x.persist() if step % 3 else x
    np.testing.assert_array_equal(gm.to_numpy(x), expected)


@pytest.mark.parametrize("assume", ["gen", "sym", "pos"])
def test_many_right_hand_sides_of_a_small_matrix(where, assume):
    a, b = np.eye(3) + 0.1, random((3, 100_000))
    x = gm.solve(a, b, assume_a=assume)
    assert len(x.dask) <= len(gm.lu_solve(gm.lu_factor(a), b).dask) + (assume == "sym") < 1000
    np.testing.assert_allclose(gm.to_numpy(x), np.linalg.solve(a, b), atol=1e-12)


@pytest.mark.parametrize("turned", [False, True])
def test_the_peak_of_a_tall_lazy_product_does_not_follow_its_rows(turned):
    def peak(chunks):
        x, y = (da.arange(chunks * 2**14.0, chunks=2**14)[:, None] + da.ones(n) for n in (64, 8))
        product = gm.matmul(y.T, x) if turned else gm.matmul(x.T, y)
        tracemalloc.start()
        try:
            with dask.config.set(scheduler="threads", num_workers=2):
                result = gm.to_numpy(product)
            np.testing.assert_allclose(result, (np.arange(1.0, len(x) + 1) ** 2).sum())
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(150) < 1.5 * peak(30) < 300 * MIB


HUGE = da.zeros((5000, 5000), chunks=5000)
CHAIN = scipy.sparse.eye_array(5000, format="csr") + scipy.sparse.eye_array(5000, k=1)
LONG = da.zeros(10**7, chunks=10**7)

TOO_LARGE = {
    "matmul": lambda: gm.matmul(HUGE, HUGE, tile=1),
    "products": lambda: gm.matmul(HUGE, HUGE, tile=6),
    "gemm": lambda: gm.gemm(HUGE, HUGE, HUGE, tile=1),
    "to_device": lambda: gm.to_device(HUGE, tile=1),
    "long vector": lambda: gm.to_device(da.zeros(10**10, chunks=10**10), tile=1),
    "solve_triangular": lambda: gm.solve_triangular(HUGE, LONG[:5000], tile=1),
    "cholesky": lambda: gm.cholesky(HUGE, tile=1),
    "lu_factor": lambda: gm.lu_factor(HUGE, tile=1),
    "inv": lambda: gm.inv(HUGE[:1200, :1200], tile=1),
    "symmetric": lambda: gm.slogdet(HUGE, assume_a="sym", tile=1),
    "solve": lambda: gm.solve(HUGE[:1000, :1000], HUGE[:1000], tile=1),
    "outer product": lambda: gm.matmul(LONG[:, None], LONG[None]),
    "stack": lambda: gm.matmul(LONG[:, None, None, None], LONG[:, None, None]),
    "parts": lambda: gm.TriangularSolver(CHAIN, parts=10**9),
    "sparse product": lambda: gm.matmul(CHAIN, HUGE, tile=1),
    "sparse solve": lambda: gm.solve_triangular(CHAIN, da.zeros((5000, 10**7), chunks=-1), tile=1),
    "map_batches": lambda: gm.map_batches(abs, da.zeros((10**12, 10**3), chunks=-1)),
}


@pytest.mark.parametrize("call", TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_job_over_the_limit_is_refused_before_it_is_built(where, call, monkeypatch):
    def build(*_, **__):
        raise AssertionError("a task was built")

    monkeypatch.setattr(Tasks, "placed", build)
    with pytest.raises(ValueError, match="the limit is 1,000,000 tasks"):
        call()
