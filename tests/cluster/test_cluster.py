"""Starting and stopping a cluster on this host, and other people's clusters."""

import asyncio
import os
import re
import signal
import socket
import sys
import threading

import dask
import numpy as np
import psutil
import pytest
from cluster_helpers import A, B, Program, X, alive, family, job, listening
from distributed import Client, LocalCluster, wait
from distributed.process import AsyncProcess
from helpers import assert_matches, eventually

import graphmgpu as gm
from graphmgpu.runtime.transfer import _probe


@pytest.mark.parametrize("dashboard", ["on", "off"])
def test_listens_on_loopback_and_leaves_nothing_behind(backend, dashboard):
    before = listening(family())
    threads = os.environ.get("OMP_NUM_THREADS")
    with gm.Cluster({"backend": backend, "workers": 1}, workers=2, dashboard=dashboard) as cluster:
        link = cluster.client.dashboard_link
        assert repr(cluster).startswith("<graphmgpu.Cluster: 2 workers on ")
        assert (link in repr(cluster)) == (dashboard == "on")
        assert (f'href="{link}"' in cluster._repr_html_()) == (dashboard == "on")
        kept = gm.wait(job())
        assert os.environ.get("OMP_NUM_THREADS") == threads
        assert {address.ip for address in listening(family()) - before} == {"127.0.0.1"}
        workers = cluster.client.run(os.getpid).values()
        assert len(workers) == 2
        assert_matches(job(), X)
    cluster.close()
    assert repr(cluster) == "<graphmgpu.Cluster: closed>"
    assert repr(kept).endswith("lost with its cluster>")
    assert not any(map(psutil.pid_exists, workers))
    assert listening(family()) <= before


@pytest.mark.timeout(60)
@pytest.mark.parametrize("state", ["restarting", "slow to die"])
def test_closing_with_a_worker_that_does_not_answer(state, monkeypatch):
    """A process that holds a CUDA context can outlive its SIGKILL by seconds."""

    async def kill_late(process):
        threading.Timer(6, os.kill, (process.pid, signal.SIGKILL)).start()

    with gm.Cluster({"backend": "cpu", "workers": 1, "dashboard": "off"}) as cluster:
        (nanny,) = cluster.client.cluster.workers.values()
        if state == "restarting":
            nanny.process.worker_kwargs["preload"] = ["import time; time.sleep(600)"]
            os.kill(first := nanny.pid, signal.SIGKILL)
            eventually(lambda: nanny.pid not in (first, None))
        else:
            monkeypatch.setattr(AsyncProcess, "kill", kill_late)
            os.kill(nanny.pid, signal.SIGSTOP)
        worker = psutil.Process(nanny.pid)
    assert not alive([worker])


def test_a_wrong_keyword_is_named():
    with pytest.raises(gm.ConfigError, match="unknown key 'worker'; the nearest is 'workers'"):
        gm.Cluster(worker=2)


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


def test_an_address_that_cannot_be_used_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(gm.ConfigError, match=f"port: {port} is taken"):
            gm.Cluster({"backend": "cpu", "port": port})
    with pytest.raises(gm.ConfigError, match=r"host: 192\.0\.2\.1 is not an address of this host"):
        gm.Cluster({"backend": "cpu", "host": "192.0.2.1", "trusted_network": True})


CLIENT = """
import sys
import numpy as np
import graphmgpu as gm

if __name__ == "__main__":
    print("starting", flush=True)
    with gm.Cluster({"backend": sys.argv[1], "workers": 2, "dashboard": "off"}):
        a = np.ones((1200, 1200))
        held = gm.to_device(a, tile=300).persist()
        gm.to_numpy(gm.matmul(held, a))
        print("busy", flush=True)
        for _ in range(3 if sys.argv[2] == "exception" else 10000):
            gm.to_numpy(gm.matmul(held, held, tile=300))
        raise ZeroDivisionError
"""


def in_dev_shm(pid):
    """The inodes that a process has mapped there: multiprocessing's semaphores."""
    with open(f"/proc/{pid}/maps") as maps:
        return {int(line.split()[4]) for line in maps if " /dev/shm/" in line}


@pytest.mark.parametrize("end", ["exception", "ctrl-c", "ctrl-c at the start", "kill"])
def test_nothing_outlives_the_client(backend, end, tmp_path):
    (tmp_path / "client.py").write_text(CLIENT)
    with Program(sys.executable, tmp_path / "client.py", backend, end) as client:
        client.expect("starting")
        if end == "ctrl-c at the start":
            eventually(lambda: len(family(client.pid)) >= 3)
        else:
            client.expect("busy")
        processes = family(client.pid)
        shared = in_dev_shm(client.pid)
        if end == "kill":
            os.kill(client.pid, signal.SIGKILL)
        elif end != "exception":
            os.killpg(client.pid, signal.SIGINT)  # as a terminal sends it
        assert client.wait() != 0
        # Ports, device memory and our shared memory, which has no name, end with their processes.
        eventually(lambda: not alive(processes), 30)
        assert not shared & {entry.inode() for entry in os.scandir("/dev/shm")}
        if end in ("exception", "ctrl-c"):
            assert len(re.findall("^(Keyboard|ZeroDiv)|distributed.* - ", client.errors, re.M)) == 1
