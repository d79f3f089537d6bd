"""Budgets hold, and each task leaves its timing."""

import dask.array as da
import numpy as np
import psutil
import pytest
from helpers import assert_matches, random, triangle
from plan_helpers import host_matrix, plan_product

import graphmgpu as gm
from graphmgpu.program._machine import Machine
from graphmgpu.runtime.device._process import device

MIB = 2**20


def on_workers(cluster, function):
    return list(cluster.client.run(function).values())


def peak_resident():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


@pytest.mark.parametrize("lazy", [False, True], ids=["numpy", "dask"])
@pytest.mark.host
def test_a_product_of_392_mib_on_workers_of_600_mib(lazy):
    n, k = 7168, 1024
    a, b = random((n, k)), random((k, n), seed=1)
    settings = {"backend": "cpu", "workers": 1, "memory": {"host": "600 MiB"}, "dashboard": "off"}
    with gm.Cluster(settings) as cluster:
        (worker,) = on_workers(cluster, lambda: psutil.Process().pid)
        (idle,) = on_workers(cluster, lambda: psutil.Process().memory_info().rss)
        if lazy:
            left, right = (da.random.default_rng(0).random(x.shape, chunks=1024) for x in (a, b))
            c = gm.to_numpy(gm.matmul(left, right))
            a, b = gm.to_numpy(left), gm.to_numpy(right)
        else:
            c = gm.to_numpy(gm.matmul(a, b))
        assert on_workers(cluster, lambda: psutil.Process().pid) == [worker]
        assert max(on_workers(cluster, peak_resident)) - idle < 0.75 * c.nbytes
    v = random(n)
    np.testing.assert_allclose(c @ v, a @ (b @ v), atol=1e-7)


def test_operands_above_the_budget(backend):
    budget = 16 * MIB
    a, b = triangle(1700), random((1700, 500))
    settings = {"backend": backend, "workers": 1, "memory": {"device": budget}, "dashboard": "off"}
    with gm.Cluster(settings) as cluster:
        assert_matches(gm.matmul(a.astype("f4"), b), a.astype("f4") @ b)
        x = np.linalg.solve(np.tril(a), b)
        assert_matches(gm.solve_triangular(a, b, lower=True), x)
        held = gm.to_device(a).persist()  # on a GPU, most of this is spilled
        np.testing.assert_allclose(gm.to_numpy(gm.matmul(held, b)), a @ b, atol=1e-12)
        solved = gm.to_numpy(gm.solve_triangular(held, b, lower=True))
        np.testing.assert_allclose(solved, x, atol=1e-12)
        # On a GPU, a job from host to host may also use the room of stored tiles.
        allowed = budget if backend == "cuda" else budget / 2
        assert 0 < on_workers(cluster, lambda: device().peak_working_bytes)[0] <= allowed
        if backend == "cuda":
            pool = on_workers(
                cluster, lambda: __import__("cupy").get_default_memory_pool().total_bytes()
            )
            assert 0 < pool[0] <= budget
        with pytest.raises(MemoryError, match=f"allowed {budget} bytes"):
            gm.matmul(a, b, tile=2000)


def test_the_working_set_is_what_the_plan_projects_and_tasks_are_timed(backend):
    def records():
        device().drain()
        return device().peak_working_bytes, device().working_bytes, list(device().timings)

    a = random((512, 512), "int32")  # converting it makes every backend stage both operands
    with gm.Cluster({"backend": backend, "workers": 1, "dashboard": "off"}) as cluster:
        c = gm.gemm(a, a, 0, alpha=1.0, beta=0, tile=256).persist()
        np.testing.assert_array_equal(gm.to_numpy(c), a @ a)
        ((peak, working, timings),) = on_workers(cluster, records)

    x, lanes = host_matrix(*a.shape), 2 if backend == "cuda" else 1
    projected = plan_product(x, x, Machine(1, False, 2**40, 2**40, lanes), tile=256)
    assert projected.working_bytes / lanes <= peak <= projected.working_bytes
    assert working == 0
    assert {timing.key for timing in timings} == {(c.name, *at) for at in np.ndindex(2, 2)}
    assert sum(timing.flops for timing in timings) == 2 * 512**3
    assert all(timing.compute_seconds > 0 and timing.upload_seconds > 0 for timing in timings)
    if backend == "cuda":
        assert sum(timing.bytes_uploaded for timing in timings) == 4 * 8 * 512**2
        assert sum(timing.bytes_downloaded for timing in timings) == 8 * 512**2
        assert all(timing.download_seconds > 0 for timing in timings)
