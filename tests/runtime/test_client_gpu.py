"""Operands on the client's GPU, which workers read in place. CPU workers borrow from a stand-in."""

import gc
import os
import pickle
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cluster_helpers import Program
from helpers import cluster_of, eventually, positive, random
from lending_helpers import Borrowing, lend_from_the_stand_in, on_the_stand_in

import graphmgpu as gm
from graphmgpu.backends import _lending, _notices
from graphmgpu.runtime.dask._context import context_of
from graphmgpu.runtime.device import _process
from graphmgpu.runtime.transfer import _device_snapshots
from graphmgpu.runtime.transfer._device_snapshots import device_snapshots

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")

N = 768  # a matrix of float64 is just large enough to be lent
A, B = random((N, N)), random((N, N), seed=1)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("cpu", marks=pytest.mark.host),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def lending_cluster(request):
    with ExitStack() as stack:
        cluster = stack.enter_context(cluster_of(request.param, 2))
        if cuda := request.param == "cuda":
            from cupy import asarray as put
        else:
            put = on_the_stand_in
            lend_from_the_stand_in(stack)
            cluster.client.register_plugin(Borrowing())
        stack.callback(vars(device_snapshots).pop, "_cuda", None)
        yield SimpleNamespace(client=cluster.client, cuda=cuda, put=put)


@pytest.fixture
def gpu(lending_cluster):
    yield lending_cluster
    gc.collect()
    device_snapshots.vacate()
    assert not device_snapshots._recalled, "a worker still has a block mapped"


@pytest.fixture
def cupy(gpu):
    if not gpu.cuda:
        pytest.skip("is about CUDA itself, and this run has the stand-in")
    return pytest.importorskip("cupy")


def close(got, expected):
    np.testing.assert_allclose(gm.to_numpy(got), expected, atol=1e-10)


def blocks():
    return {slot.block for slot in device_snapshots._slots}


def in_use():
    gc.collect()
    with device_snapshots._lock:
        return sum(bool(slot.needed()) for slot in device_snapshots._slots)


def borrower():
    """On a worker."""
    if not _process.is_gpu_worker():
        return _lending.lending().borrower
    from graphmgpu.backends._cuda import _peer

    return _peer._borrower


def mappings(client):
    """Those that the workers have of this process's blocks."""

    def of(lender):
        loans = borrower()._loans.items()
        return {(loan, *mapped.values()) for loan, (_, mapped) in loans if loan.process == lender}

    return set().union(*client.run(of, os.getpid()).values())


def test_a_result_has_the_values_at_the_call_and_none_passes_the_host(gpu):
    a, b = gpu.put(A), gpu.put(B)
    first = gm.matmul(a, b, tile=N // 2)
    a *= 2
    second = gm.matmul(a, b, tile=N // 2)
    a[...] = b[...] = 0
    with gm.profile() as profile:
        first, second = gm.wait(first, second)
    assert not any(each.bytes_uploaded for each in profile.devices)
    close(first, A @ B)
    close(second, 2 * A @ B)
    assert in_use() == 3  # the two calls share their copy of b


VIEWS = {
    "transposed": lambda x: x[:N, :N].T,
    "spaced": lambda x: x[::2, ::-2],
    "empty": lambda x: x[:N, :0],
    "a stack": lambda x: x.reshape(4, N, N).transpose(0, 2, 1),
    "a vector": lambda x: x.reshape(-1)[1:],
}


@pytest.mark.parametrize("dtype", ["complex128", "int64"])
def test_views_of_every_layout(gpu, dtype):
    values = random((2 * N, 2 * N), dtype)
    whole = gpu.put(values)
    results = {name: gm.to_device(view(whole)) for name, view in VIEWS.items()}
    assert in_use() == len(VIEWS) - 1
    for name, view in VIEWS.items():
        np.testing.assert_array_equal(gm.to_numpy(results[name]), view(values), name)


def test_a_product_with_the_transpose_takes_one_copy_and_half_the_work(gpu):
    a = gpu.put(A)
    with gm.profile() as profile:
        gram = gm.wait(gm.matmul(a.T, a, tile=N // 4))
    assert sum(each.flops for each in profile.devices) < 0.7 * 2 * N**3
    assert in_use() == 1
    close(gram, A.T @ A)


def test_a_solve(gpu):
    matrix = positive(N)
    x = gm.solve(gpu.put(matrix).T, gpu.put(B), tile=N // 2)
    close(x, np.linalg.solve(matrix.T, B))
    assert in_use() == 2


def test_copies_are_shared_only_if_all_bits_are_equal(gpu):
    a = gpu.put(A)
    a[0, 0], a[-1, -1] = np.nan, 0.0
    results = [gm.to_device(a), gm.to_device(a)]
    assert in_use() == 1
    a[-1:, -1:] *= -1
    results.append(gm.to_device(a))
    assert [np.signbit(gm.to_numpy(x)[-1, -1]) for x in results] == [False, False, True]


def test_a_steady_loop_allocates_and_maps_nothing(gpu, monkeypatch):
    a, seen = gpu.put(A), []
    for step in range(1, 4):
        a += 1
        close(gm.matmul(a, B[0]), (A + step) @ B[0])
        eventually(lambda: not in_use())
        seen.append((blocks(), mappings(gpu.client)))
    assert all(seen[0])
    assert seen == seen[:1] * 3
    monkeypatch.setattr(_device_snapshots, "KEPT_SECONDS", 0)
    eventually(lambda: not (blocks() or device_snapshots._recalled))
    assert not mappings(gpu.client)


def test_a_full_gpu_gets_its_memory_back_and_lends_no_more(gpu, monkeypatch):
    before = gm.matmul(gpu.put(A).T, B)
    close(before, A.T @ B)
    assert blocks()
    monkeypatch.setattr(device_snapshots._cuda, "memory", lambda gpu: (2**20, 2**35))
    eventually(lambda: not (blocks() or device_snapshots._recalled))
    after = gm.matmul(gpu.put(B), A)
    assert not blocks()
    close(before, A.T @ B)
    close(after, B @ A)


def test_a_small_array_goes_through_the_host(gpu):
    close(gm.matmul(gpu.put(A[:400]), B), A[:400] @ B)
    assert not blocks()


def test_a_result_can_be_pickled_or_computed_in_the_client(gpu):
    pickled = pickle.dumps(gm.matmul(gpu.put(A).T, B[0]))
    gc.collect()
    for _ in range(2):
        close(pickle.loads(pickled), A.T @ B[0])
    close(gm.matmul(gpu.put(B), A[0]).compute(scheduler="sync"), B @ A[0])


def refuse_mappings(refusing):
    def refuse(handle):
        raise RuntimeError("no handles today")

    driver = borrower()._driver
    vars(driver).update(open=refuse) if refusing else vars(driver).pop("open")


def test_workers_that_cannot_map_the_gpu_get_their_operands_through_the_host(gpu, monkeypatch):
    monkeypatch.setattr(_notices, "_given", set())
    gpu.client.run(refuse_mappings, True)
    try:
        with pytest.warns(RuntimeWarning, match="CUDA IPC failed: no handles today"):
            close(gm.matmul(gpu.put(A), B, tile=N // 2), A @ B)
        later = gm.matmul(gpu.put(B), A)
        assert not blocks()
        close(later, B @ A)
    finally:
        gpu.client.run(refuse_mappings, False)
        context_of(gpu.client).unreachable_gpus.clear()


def test_only_gpu_workers_with_peer_access_are_lent_to(monkeypatch):
    for cuda, allowed in np.ndindex(2, 2):
        monkeypatch.setattr(_process, "_role", _process.ProcessRole(cuda, peer_access=allowed))
        assert _process.reads_peers() == (cuda and allowed)


def test_the_copy_follows_the_work_on_the_callers_stream(gpu, cupy):
    a, values, busy = cupy.zeros((N, N)), cupy.asarray(A), cupy.ones((4096, 4096))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(16):
            busy @ busy
        a[...] = values
        product = gm.matmul(a, B)
        a.fill(0)
    close(product, A @ B)
    assert in_use() == 1


def test_a_block_of_another_gpu_is_copied_before_kernels_read_it(gpu, cupy):
    def pretend(elsewhere):
        from graphmgpu.backends._cuda import _peer

        hold = vars(_peer).pop("own_hold", _peer.hold)
        if elsewhere:
            _peer.own_hold = hold
        _peer.hold = (lambda source, _, *rest: hold(source, "", *rest)) if elsewhere else hold

    gpu.client.run(pretend, True)
    try:
        with gm.profile() as profile:
            product = gm.wait(gm.matmul(gpu.put(A).T, gpu.put(B), tile=N // 2))
    finally:
        gpu.client.run(pretend, False)
    assert sum(each.bytes_uploaded for each in profile.devices) >= A.nbytes + B.nbytes
    assert in_use() == 2
    close(product, A.T @ B)


def test_cupy_gets_the_memory_before_it_fails(gpu, cupy):
    product = gm.matmul(gpu.put(A), B)
    close(product, A @ B)
    assert blocks()
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(2**42, np.uint8)
    assert not blocks()
    assert not device_snapshots._recalled
    close(product, A @ B)


PUBLISHER = """
import contextlib, sys
import numpy as np
from distributed import Client
import graphmgpu as gm

address, cuda, name, tests = sys.argv[1:]
if cuda == "True":
    from cupy import asarray as put
else:
    sys.path.append(tests)
    from lending_helpers import lend_from_the_stand_in, on_the_stand_in as put
    lend_from_the_stand_in(stack := contextlib.ExitStack())
client = Client(address)
client.publish_dataset(gm.wait(gm.to_device(put(np.ones((768, 768))), tile=192)), name=name)
print("published", flush=True)
input()
"""


def test_lost_tiles_are_made_again_unless_their_client_was_killed(gpu):
    """It is the last to use its cluster, which it leaves a worker short."""
    client, tests = gpu.client, Path(__file__).parent.parent
    command = sys.executable, "-c", PUBLISHER, client.scheduler.address, gpu.cuda
    with Program(*command, "left", tests) as left, Program(*command, "killed", tests) as killed:
        own = gm.wait(gm.to_device(gpu.put(A), tile=N // 4))
        for program in left, killed:
            program.expect("published")
        print(file=left._process.stdin, flush=True)
        assert left.wait() == 0
    published, lost = map(client.get_dataset, ("left", "killed"))
    close(lost, 1)
    holder = next(iter(client.who_has(own).values()))[0]
    os.kill(client.run(os.getpid)[holder], signal.SIGKILL)
    eventually(lambda: holder not in client.nthreads())
    close(own, A)
    close(published, 1)
    assert in_use() == 1
    with pytest.raises(RuntimeError, match="on the GPU of a client that has been killed"):
        gm.to_numpy(lost)
