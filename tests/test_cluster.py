"""Starting and stopping clusters, other people's clusters, and lost workers."""

import asyncio
import os
import signal

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, wait
from helpers import assert_matches, eventually, random, triangle

import graphmgpu as gm
from graphmgpu.runtime import _probe

A, B = triangle(400), random((400, 400))
X = np.linalg.solve(np.tril(A), A @ B)


def job(tile=100):
    return gm.solve_triangular(A, gm.matmul(A, B, tile=tile), lower=True, tile=tile)


def family():
    return {psutil.Process(), *psutil.Process().children(recursive=True)}


def listening(processes):
    connections = (each for process in processes for each in process.net_connections())
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("dashboard", ["on", "off"])
def test_listens_on_loopback_and_leaves_nothing_behind(backend, dashboard):
    before = listening(family())
    threads = os.environ.get("OMP_NUM_THREADS")
    with gm.Cluster({"backend": backend, "workers": 2, "dashboard": dashboard}) as cluster:
        assert os.environ.get("OMP_NUM_THREADS") == threads
        assert {address.ip for address in listening(family()) - before} == {"127.0.0.1"}
        workers = cluster.client.run(os.getpid).values()
        assert len(workers) == 2
        assert_matches(job(), X)
    cluster.close()
    assert not any(map(psutil.pid_exists, workers))
    assert listening(family()) <= before


def test_cuda_never_falls_back_and_auto_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(gm.ConfigError, match="no GPU is visible"):
        gm.Cluster({"backend": "cuda"})
    with pytest.warns(RuntimeWarning, match="starting CPU workers"):
        cluster = gm.Cluster({"workers": 1})
    with cluster:
        assert str(cluster) == "1 worker on the CPU"
        assert_matches(gm.to_device(A), A, on_device=False)


@pytest.mark.parametrize("processes", [True, False])
def test_the_users_own_cluster_as_it_grows(processes):
    options = {"threads_per_worker": 2, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
    with (
        LocalCluster(n_workers=1, processes=processes, protocol="tcp", **options) as cluster,
        Client(cluster) as client,
    ):
        assert_matches(job(), X)
        cluster.scale(2)
        client.wait_for_workers(2)

        def uses_both():
            x = job().persist()
            wait(x)
            return len({holders[0] for holders in client.who_has(x).values()}) == 2

        eventually(uses_both)


def test_workers_that_cannot_map_our_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(_probe.Probe, "challenge", lambda self: (None, "another host"))
    np.save(tmp_path / "a.npy", A)
    with gm.Cluster({"backend": "cpu", "workers": 2, "dashboard": "off"}):
        lazy = gm.matmul(np.load(tmp_path / "a.npy", mmap_mode="r"), B, tile=200)
        (tmp_path / "a.npy").unlink()
        out = np.lib.format.open_memmap(tmp_path / "c.npy", "w+", "f8", (400, 400))
        np.testing.assert_allclose(gm.to_numpy(lazy, out=out), A @ B, atol=1e-13)


def test_a_graph_may_outlive_or_precede_its_cluster():
    with dask.config.set(scheduler="sync"):
        early = job()
    with gm.Cluster({"backend": "cpu", "workers": 2, "dashboard": "off"}):
        late = job()
        assert_matches(early, X)
    np.testing.assert_allclose(late.compute(scheduler="threads"), X, atol=1e-12)


@pytest.mark.parametrize("scheduler", ["sync", "threads", "processes"])
def test_local_schedulers(scheduler):
    with dask.config.set(scheduler=scheduler, num_workers=2):
        np.testing.assert_allclose(job(200).compute(), X, atol=1e-12)
        np.testing.assert_allclose(gm.to_numpy(job(200)), X, atol=1e-12)


def test_an_asynchronous_client():
    async def main():
        options = {"processes": False, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
        async with Client(asynchronous=True, protocol="tcp", **options) as client:
            return await client.compute(job(200))

    np.testing.assert_allclose(asyncio.run(main()), X, atol=1e-12)


@pytest.mark.parametrize("workers", [1, 2])
def test_tiles_of_a_killed_worker_are_rebuilt_from_numpy(backend, workers):
    with gm.Cluster({"backend": backend, "workers": workers, "dashboard": "off"}) as cluster:
        client = cluster.client
        held = gm.to_device(A, tile=100).persist()
        wait(held)
        x = gm.solve_triangular(held, gm.matmul(held, B, tile=100), lower=True, tile=100)
        victim = min(client.run(os.getpid).values())
        x = x.persist()
        os.kill(victim, signal.SIGKILL)
        np.testing.assert_allclose(gm.to_numpy(x), X, atol=1e-12)


def test_the_ranks_of_a_retired_worker_pass_to_the_others():
    with gm.Cluster({"backend": "cpu", "workers": 2, "dashboard": "off"}) as cluster:
        planned_for_two = job()
        cluster.client.retire_workers([min(cluster.client.nthreads())], close_workers=True)
        assert_matches(planned_for_two, X)
