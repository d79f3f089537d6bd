"""Six real workers that say they are on several hosts, under a budget that makes them drop
replicas. On three hosts, each has one column of the grid, so that a sweep needs no relays.
"""

import os
import signal
import socket
from collections import Counter

import numpy as np
import pytest
import scipy.linalg
from distributed import wait
from helpers import cluster_of, eventually, positive, random

import graphmgpu as gm
from graphmgpu.program._machine import Machine, stored_bytes
from graphmgpu.runtime.dask import _context

TILE, COUNT = 64, 8
N, TILE_BYTES = TILE * COUNT, 8 * TILE**2
BUDGET = 57 * TILE_BYTES
A, B = positive(N), random((N, N))


@pytest.fixture(scope="module", params=[2, 3], ids="{} hosts".format)
def client(request):
    hosts = request.param

    def move(dask_worker):
        socket.gethostname = lambda: f"host {dask_worker.name % hosts}"

    with cluster_of("cpu", 6, BUDGET) as cluster:
        cluster.client.run(move)
        _context._surveys[cluster.client].context = None
        assert _context.context_of(cluster.client).machine.hosts == (*range(hosts),) * (6 // hosts)
        yield cluster.client


@pytest.fixture(scope="module")
def operands(client):
    wait(held := client.persist([gm.to_device(x, tile=TILE) for x in (A, B)]))
    return held


def watch_replicas(dask_worker):
    """Notes the most that a worker holds of others' tiles, whenever one of its tasks starts."""
    execute = vars(dask_worker).setdefault("unwatched", dask_worker.execute)
    dask_worker.most = 0
    dask_worker.transfer_incoming_log.clear()

    async def watched(key, **options):
        tasks = dask_worker.state.tasks
        fetched = {
            id(tile)
            for key, tile in dask_worker.data.items()
            if tile is not None and ("-fetch-" in key[0] or tasks[key].run_spec is None)
        }
        dask_worker.most = max(dask_worker.most, len(fetched) * TILE_BYTES)
        return await execute(key, **options)

    dask_worker.execute = watched


JOBS = {
    "matmul": (lambda a, b: gm.matmul(a, b, tile=TILE), lambda: A @ B),
    "solve": (
        lambda a, b: gm.solve_triangular(a, b, tile=TILE),
        lambda: scipy.linalg.solve_triangular(A, B),
    ),
    "cholesky": (
        lambda a, _: gm.cholesky(a, lower=True, tile=TILE),
        lambda: np.linalg.cholesky(A),
    ),
    "upper cholesky": (lambda a, _: gm.cholesky(a, tile=TILE), lambda: scipy.linalg.cholesky(A)),
}


def crossings(client):
    """How often each tile has come to each host from another."""
    hosts = client.run(lambda: socket.gethostname())
    logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
    return Counter(
        (key, hosts[receiver])
        for receiver, log in logs.items()
        for transfer in log
        if hosts[transfer["who"]] != hosts[receiver]
        for key in transfer["keys"]
        if "-room-" not in key[0]
    )


@pytest.mark.parametrize(("job", "expected"), JOBS.values(), ids=JOBS)
@pytest.mark.host
def test_tiles_cross_once_fit_the_budget_and_leave_no_replicas(client, operands, job, expected):
    owners = client.who_has(operands)
    client.run(watch_replicas)
    client.amm.stop()  # dask's own sweep would hide what is left behind
    wait(x := job(*operands).persist())
    counts = crossings(client)
    assert 0 < counts.total() <= 1.1 * len(counts)  # dask may pick a holder on another host
    most = client.run(lambda dask_worker: dask_worker.most).values()
    assert 0 < max(most) <= stored_bytes(BUDGET)
    eventually(lambda: client.who_has(operands) == owners)
    assert all(len(holders) == 1 for holders in client.who_has(x).values())
    client.amm.start()
    np.testing.assert_allclose(gm.to_numpy(x), expected(), atol=1e-10)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.host
def test_a_solve_with_fewer_columns_of_tiles_than_workers(client, lower):
    x = gm.solve_triangular(A, B[:, : 3 * TILE], lower=lower, tile=TILE)
    expected = scipy.linalg.solve_triangular(A, B[:, : 3 * TILE], lower=lower)
    np.testing.assert_allclose(gm.to_numpy(x.persist()), expected, atol=1e-10)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.host
def test_a_complex_factor_whose_tiles_have_helpers(client, lower):
    a = positive(150, "complex128")
    x = gm.cholesky(gm.wait(gm.to_device(a, tile=13)), lower=lower, tile=13)
    tasks = (task.args[0] for key, task in x.dask.items() if "cholesky-sum" in key[0])
    machine = _context.context_of(client).machine
    assert any(not (task.start or task.sums) for task in tasks) == machine.has_many_hosts
    np.testing.assert_allclose(gm.to_numpy(x), scipy.linalg.cholesky(a, lower), atol=1e-12)


@pytest.mark.host
def test_a_general_system(client):
    a, b = B[:256, :256], B[256:512, :40]
    np.testing.assert_allclose(a @ gm.to_numpy(gm.solve(a, b, tile=32)), b, atol=1e-9)


def check_lu_between_square_tiles(a, tile):
    lu, piv = gm.lu_factor(gm.wait(gm.to_device(a, tile=2 * tile)), tile=tile)
    assert any("-bundle-" in key[0] for key in lu.dask)
    require_lu_of(a, lu, piv)


def require_lu_of(a, lu, piv):
    lu, piv = map(gm.to_numpy, gm.wait(lu, piv))
    expected = scipy.linalg.lu_factor(a)
    np.testing.assert_allclose(lu, expected[0], atol=1e-8)
    np.testing.assert_array_equal(piv, expected[1])


@pytest.mark.parametrize("shape", [(170, 48), (78, 90)])
@pytest.mark.host
def test_lu_between_square_tiles(client, shape):
    check_lu_between_square_tiles(B[: shape[0], : shape[1]], 12)


@pytest.mark.host
def test_lu_as_it_is_scheduled_for_many_gpus(client, operands, monkeypatch):
    monkeypatch.setattr(Machine, "has_many_gpus", True)
    factors = gm.lu_factor(operands[1], tile=TILE // 2)
    tasks = dict(factors[0].dask)
    assert any("-room-" in key[0] for key in tasks)
    sources = [task.args[0].key for key, task in tasks.items() if "lu-factor-fetch-" in key[0]]
    three_hosts = 2 in _context.context_of(client).machine.hosts
    assert any("-fetch-" in key[0] for key in sources) == three_hosts
    require_lu_of(B, *factors)


@pytest.mark.host
def test_a_worker_is_lost_halfway(client, operands):
    x = gm.cholesky(operands[0], tile=TILE).persist()
    victim = next(iter(client.run(os.getpid).values()))
    wait(x.blocks[3, 3].persist())
    os.kill(victim, signal.SIGKILL)
    np.testing.assert_allclose(gm.to_numpy(x), scipy.linalg.cholesky(A), atol=1e-12)


@pytest.mark.gpu
def test_lu_on_six_workers_of_one_gpu():
    with cluster_of("cuda", 6, 2**29, devices=[0]):
        check_lu_between_square_tiles(random((2500, 2500)), 256)
