"""Iterations that outgrow a worker, lose one, show their progress, or are interrupted."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import cluster_of, eventually, random
from sparse_helpers import banded, grid

import graphmgpu as gm
from graphmgpu.runtime.dask import _long_tasks, _progress
from graphmgpu.runtime.device._process import device


@pytest.mark.filterwarnings("ignore:a worker dropped part")  # while it stands in for the lost one
def test_a_matrix_that_needs_two_budgets(backend):
    budget = 2**23 if backend == "cpu" else 2**27
    half = banded(budget // 640, 30)
    a, b = sp.csr_array(half + half.T), random(half.shape[0])
    assert a.data.nbytes + a.indices.nbytes > 1.1 * budget

    def check(**options):
        x, info = gm.cg(kept, b, rtol=1e-4, **options)
        assert info == 0
        assert np.linalg.norm(a @ np.asarray(x) - b) < 1e-4 * np.linalg.norm(b)

    def lose_a_worker(_):
        steps.append(None)
        if len(steps) == 2:
            os.kill(min(cluster.client.run(os.getpid).values()), signal.SIGKILL)

    with cluster_of(backend, 2, budget) as cluster:
        kept, steps = gm.to_device(a), []
        with gm.profile() as report:
            check()
        assert all(0 < each.peak_bytes <= budget and each.flops for each in report.devices)
        for held in cluster.client.run(lambda: device().cache.nbytes).values():
            assert budget / 2 < held < budget
        check(callback=lose_a_worker)
        assert len(steps) > 2


@contextmanager
def interrupted_once(condition):
    def press():
        try:
            eventually(condition)
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    thread = threading.Thread(target=press)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        thread.start()
        yield
    thread.join()


ENDLESS = {
    "cg": lambda a: gm.cg(a, random(a.shape[0]), rtol=1e-14, maxiter=10**7),
    "gmres": lambda a: gm.gmres(a, random(a.shape[0]), rtol=1e-14),
    "eigsh": lambda a: gm.eigsh(a, 1, which="SA", maxiter=10**6),
}


@pytest.mark.only_on_workers(2)
@pytest.mark.parametrize("name", ENDLESS)
def test_one_long_task_shows_its_progress_and_stops_at_ctrl_c(where, name, monkeypatch):
    def is_running():
        running = lambda: bool(_long_tasks._parts_done)  # noqa: E731
        return any(where.client.run(running).values()) if where.client else running()

    def has_advanced():
        stages = watcher.wait.stages
        part = stages and _progress._part_and_pace(stages, 0)[0]
        return part and name in [each.label for each in stages] and is_running()

    monkeypatch.setattr(_progress, "_is_terminal", lambda: True)
    monkeypatch.setattr(_progress, "_show", lambda _: None)
    n, watcher = 100_000, _progress._watcher(os.getpid())
    a = gm.to_device(sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n)))
    with interrupted_once(has_advanced):
        start = time.monotonic()
        ENDLESS[name](a)
    eventually(lambda: not is_running(), 10)
    assert time.monotonic() - start < 20
    assert gm.cg(grid(3), np.ones(9))[1] == 0
