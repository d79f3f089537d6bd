"""Workers that die, leave, join, fail or cannot be reached in the middle of a job."""

import asyncio
import os
import signal
import threading
import time
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg
from cluster_helpers import A, B, X, job, pids
from distributed import wait
from distributed.core import Status
from helpers import assert_matches, cluster_of, eventually, hosted, random, triangle
from sparse_helpers import grid

import graphmgpu as gm
from graphmgpu.backends._cpu import CpuStream
from graphmgpu.runtime.dask import _placement, _transport
from graphmgpu.runtime.device import _process
from graphmgpu.runtime.transfer._handles import TransferHandle

FAULTS = int(os.environ.get("GRAPHMGPU_TEST_FAULTS", 5))


def jobs(n, tile, folder):
    """For each operation, a call that builds it from host operands, and its answer."""
    a, b = triangle(n), random((n, n))
    factor = scipy.sparse.tril(grid(200), format="csr")
    rhs = random((factor.shape[0], 8))

    def held(x):
        return gm.to_device(x, tile=tile)

    def saved(name):
        gm.save(folder / name, gm.matmul(a, b, tile=tile))
        return gm.load(folder / name)

    x, in_place = scipy.linalg.solve_triangular(a, b), hosted(a)
    return [
        (lambda: gm.matmul(held(a), held(b), tile=tile), a @ b),
        (lambda: gm.solve_triangular(held(a), held(b), tile=tile), x),
        (lambda: gm.cholesky(held(a), tile=tile), scipy.linalg.cholesky(a)),
        (lambda: gm.lu_factor(held(a[::-1]), tile=tile)[0], scipy.linalg.lu_factor(a[::-1])[0]),
        (lambda: saved("c.npy"), a @ b),
        (
            lambda: gm.TriangularSolver(factor, lower=True, parts=4).solve(rhs),
            scipy.sparse.linalg.spsolve_triangular(factor, rhs, lower=True),
        ),
        (lambda: gm.matmul(in_place, b, tile=tile), a @ b),
        (lambda: gm.solve_triangular(a, b, tile=tile), x),
        (lambda: gm.solve(a[::-1], b, tile=tile), np.linalg.solve(a[::-1], b)),
        (lambda: gm.cholesky(in_place, tile=tile), scipy.linalg.cholesky(a)),
        (lambda: saved("c.zarr"), a @ b),
    ]


def check(build, expected):
    start = time.monotonic()
    np.testing.assert_allclose(gm.to_numpy(build()), expected, atol=1e-11)
    return time.monotonic() - start


@pytest.mark.timeout(120 + 30 * FAULTS)
def test_a_worker_killed_at_random_moments(backend, tmp_path):
    """A round counts only if the kill came before the answer."""
    rng, cases, victim, rounds, slowest = (
        np.random.default_rng(0),
        jobs(1200, 300, tmp_path),
        None,
        0,
        0,
    )
    with cluster_of(backend, 2) as cluster:
        usual = [min(check(*case), check(*case)) for case in cases[:FAULTS]]
        while rounds < FAULTS:
            case = rounds % len(cases)
            target = int(rng.choice(sorted(pids(cluster.client, 2, victim).values())))
            killed = []

            def kill(pid=target, killed=killed):
                killed.append(pid)
                os.kill(pid, signal.SIGKILL)

            timer = threading.Timer(rng.uniform(0, usual[case]), kill)
            timer.start()
            slowest = max(slowest, seconds := check(*cases[case]))
            rounds += bool(killed)
            timer.cancel()
            timer.join()
            victim = target if killed else None
            print(f"case {case}: {seconds:.2f} s, killed: {bool(killed)}")
    print(f"{rounds} right answers after a kill; the slowest took {slowest:.1f} s")


def _kill_in_a_transfer(victim, after, note):
    """The victim dies when this worker has begun to read the memory of the other."""
    backend = _process.device().backend
    owner, name = (backend, "queue_import") if backend.asynchronous else (_transport, "unpack")
    original, left = getattr(owner, name), [after]

    def trapped(*arguments):
        result = original(*arguments) if backend.asynchronous else None
        if backend.asynchronous or isinstance(arguments[0], TransferHandle):
            left[0] -= 1
            if left[0] == 0:
                setattr(owner, name, original)
                note.touch()
                os.kill(victim, signal.SIGKILL)
        return result if backend.asynchronous else original(*arguments)

    setattr(owner, name, trapped)


def test_a_worker_killed_during_a_transfer(backend, tmp_path):
    """In turn the sender and the receiver. On a GPU, the copy by CUDA IPC has been queued."""
    cuda, victim = backend == "cuda", None
    cases = jobs(4096, 1024, tmp_path) if cuda else jobs(1200, 300, tmp_path)
    with cluster_of(backend, 2) as cluster:
        for turn in range(6 if cuda else 2):
            workers = pids(cluster.client, 2, victim)
            check(*cases[0])  # which proves the routes
            receiver, sender = sorted(workers)
            victim, note = workers[receiver if turn % 2 else sender], tmp_path / str(turn)
            cluster.client.run(_kill_in_a_transfer, victim, 1 + turn // 4, note, workers=[receiver])
            check(*cases[turn // 2 % 2])
            assert note.exists()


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


def _slowly(tile):
    time.sleep(0.03)
    return tile


@pytest.mark.host
def test_workers_retire_and_join_in_the_middle_of_a_job():
    with cluster_of("cpu", 2, worker_timeout="2 s") as cluster:
        client, planned_for_two = cluster.client, job()
        slow = da.from_array(B, 50).map_blocks(_slowly, meta=B[:0, :0])
        x = gm.solve_triangular(A, gm.matmul(A, slow, tile=50), lower=True, tile=50).persist()
        eventually(lambda: all(client.has_what().values()))
        client.retire_workers([min(client.nthreads())], close_workers=True)
        assert_matches(planned_for_two, X)
        client.cluster.scale(3)
        assert_matches(x, X)

        client.wait_for_workers(2)
        client.retire_workers(list(client.nthreads()), close_workers=True)
        client.run(lambda dask_worker: dask_worker.close_gracefully(), nanny=True)
        for pid in client.run(os.getpid).values():
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(RuntimeError, match=r"no worker has come.*lost was worker \d \(tcp:"):
            planned_for_two.compute()
        with pytest.raises(RuntimeError, match=r"no worker for 2 s \(worker_timeout\).*lost was"):
            job()


@pytest.fixture(scope="module")
def impatient():
    with cluster_of("cpu", 2, worker_timeout="1.5 s") as cluster:
        yield cluster.client


def _fail_to_receive(error, dask_worker):
    async def connect(peer, *others):
        if peer != dask_worker.scheduler.address:
            raise error
        return await type(dask_worker.rpc).connect(dask_worker.rpc, peer, *others)

    if error is None:
        del dask_worker.rpc.connect
    else:
        dask_worker.rpc.connect = connect


@pytest.mark.parametrize(
    ("error", "raised", "cause"),
    [
        (ConnectionRefusedError(), RuntimeError, "it cannot be reached"),
        (MemoryError("needs 8 bytes"), MemoryError, "needs 8 bytes"),
        (ValueError("damaged"), RuntimeError, "damaged"),
    ],
)
@pytest.mark.host
def test_a_transfer_that_keeps_failing_ends_the_job(impatient, error, raised, cause):
    held, receiver = gm.to_device(A, tile=200).persist(), [min(impatient.nthreads())]
    impatient.run(_fail_to_receive, error, workers=receiver)
    try:
        with pytest.raises(
            raised, match=rf"worker \d .* cannot get a tile from worker \d.*{cause}"
        ):
            gm.to_numpy(gm.matmul(held, held, tile=200))
    finally:
        impatient.run(_fail_to_receive, None, workers=receiver)
    assert_matches(gm.matmul(held, held, tile=200), A @ A)


def _pause(paused, dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = 1e-9 if paused else 0.8


@pytest.mark.host
def test_a_worker_that_stays_paused_ends_the_job(impatient):
    worker = min(impatient.nthreads())
    impatient.run(_pause, True, workers=[worker])
    try:
        eventually(lambda: impatient.cluster.scheduler.workers[worker].status == Status.paused)
        with pytest.raises(MemoryError, match=r"worker \d .* paused.*raise memory\.host"):
            gm.to_numpy(job())
    finally:
        impatient.run(_pause, False, workers=[worker])
    assert_matches(job(), X)


@pytest.mark.host
def test_lost_scattered_data_names_its_worker(impatient):
    address, pid = min(impatient.run(os.getpid).items())
    scattered = da.from_delayed(impatient.scatter(A, workers=[address]), A.shape, A.dtype)
    before = gm.matmul(scattered, B, tile=100)
    os.kill(pid, signal.SIGKILL)
    pids(impatient, 2, pid)
    for compute in before.compute, lambda: gm.to_numpy(gm.matmul(scattered + 1, B)[1:]):
        with pytest.raises(RuntimeError, match=rf"scattered to worker \d \({address}\).*lost"):
            compute()


def _break_device(rows, note):
    """Once."""
    if not note.exists():
        note.write_text(str(os.getpid()))
        if isinstance(rows, np.ndarray):
            _process.device().backend.fault = lambda: "an illegal access"
            raise RuntimeError("an illegal access")
        import cupy

        source = 'extern "C" __global__ void stray(long at) { *(int*)at = 1; }'
        cupy.RawKernel(source, "stray")((1,), (1,), (np.int64(8),))
    return 2 * rows


def test_a_worker_with_a_broken_device_is_restarted(backend, tmp_path):
    note = tmp_path / "note"
    with cluster_of(backend, 1) as cluster:
        held = gm.to_device(A, tile=100).persist()
        wait(held)
        doubled = gm.map_batches(lambda rows: _break_device(rows, note), held, dtype=A.dtype)
        np.testing.assert_allclose(gm.to_numpy(gm.matmul(doubled, B)), 2 * A @ B, atol=1e-12)
        assert int(note.read_text()) not in cluster.client.run(os.getpid).values()


def test_tasks_that_read_this_hosts_memory_stay_on_it(monkeypatch):
    monkeypatch.setattr(_placement, "_is_on_this_host", lambda address: "near" in address)
    workers = {at: SimpleNamespace(name=at, address=at) for at in ("near 0", "near 1")}
    scheduler = SimpleNamespace(workers=workers, running=(), log_event=lambda *_: None)
    placement = _placement.Placement()
    asyncio.run(placement.start(scheduler))
    placement.remove_worker(scheduler, "near 1")
    placement.add_worker(scheduler, "far")
    assert [placement.address_of(1, local) for local in (False, True)] == ["far", "near 0"]
    placement.remove_worker(scheduler, "near 0")
    assert placement.address_of(1, local=True) not in ("far", "near 0", "near 1")
    placement.add_worker(scheduler, "near 2")
    assert placement.address_of(1, local=True) == "near 2"


def _round_differently():
    """Stands for a device on which another of two nearly equal candidates becomes the pivot."""
    getrf = CpuStream.getrf

    def nudged(self, a, empty):
        a[-1] *= 1 + 1e-15
        return getrf(self, a, empty)

    CpuStream.getrf = nudged


@pytest.mark.parametrize("alike", [True, False])
@pytest.mark.host
def test_a_block_column_that_is_factored_again_keeps_its_pivots(alike):
    a = random((40, 40))
    a[:, 0] = 1
    with cluster_of("cpu", 1) as cluster:
        client = cluster.client
        lu, piv = gm.lu_factor(a, tile=10)
        piv = gm.wait(piv)  # which keeps the tasks of the block columns, but not their tiles
        if alike:
            assert_matches(lu, scipy.linalg.lu_factor(a)[0])
        else:
            client.run(_round_differently)
            with pytest.raises(RuntimeError, match="pivots no longer fit"):
                gm.to_numpy(lu)
