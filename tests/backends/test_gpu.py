"""What only a GPU can show. The other tests also run on GPU workers where there are any."""

import subprocess
import sys
import textwrap
import warnings
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, wait
from distributed.protocol import deserialize, serialize
from helpers import assert_matches, cluster_of, eventually, hosted, random, triangle

import graphmgpu as gm
from graphmgpu.backends._discovery import visible_gpus
from graphmgpu.backends._host import region_of
from graphmgpu.program.tiling._edges import Staging, task_bytes
from graphmgpu.runtime.dask import _serialization
from graphmgpu.runtime.dask._worker import drain

pytestmark = pytest.mark.gpu


@pytest.fixture
def cp():
    return pytest.importorskip("cupy")


@pytest.fixture
def no_cluster():
    with dask.config.set(scheduler="threads"):
        yield


def test_cupy_operands_give_cupy_tiles(where, cp):
    a, b = triangle(400), random((400, 400))
    on_gpu = cp.asarray(a)
    assert_matches(gm.matmul(on_gpu[::-1, ::2], b[::2], tile=150), a[::-1, ::2] @ b[::2], True)
    chunked = da.from_array(cp.asfortranarray(on_gpu), 150, asarray=False)
    x = gm.solve_triangular(chunked, np.arange(400), tile=150)
    assert_matches(x, np.linalg.solve(np.triu(a), np.arange(400)), True)
    assert isinstance(x.compute(), cp.ndarray)


@pytest.mark.only_on_workers
def test_large_cupy_operands_keep_their_values_of_the_call(where, cp):
    a, v = random((1100, 1100)), random(1100)
    on_gpu, views = cp.asarray(a), (lambda x: x, lambda x: x.T, lambda x: x[::-2])
    products = [gm.matmul(view(on_gpu), v) for view in views]
    on_gpu.fill(0)
    for product, view in zip(products, views, strict=True):
        assert_matches(product, view(a) @ v, True)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(2048, 2048), (32768, 256), (16384, 1024)])
def test_the_plan_of_lu_counts_cusolvers_workspace(cp, shape, dtype):
    from graphmgpu.backends._cuda._cusolver import SolverHandle

    panel, taken = cp.eye(*shape, dtype=dtype, order="F"), []
    SolverHandle().getrf(panel, lambda *form: taken.append(cp.empty(*form)) or taken[-1])
    cp.cuda.Device().synchronize()
    measured = sum(each.nbytes for each in taken)
    print(f"getrf of {shape} takes {measured / panel.nbytes:.3f} times the size of its matrix")
    planned = task_bytes(
        shape, Staging(shape[1], lu_panel=shape[1], right_buffers=0), panel.itemsize
    )
    assert 2 * panel.nbytes + measured <= planned  # beside the tile and its column-major copy


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_lu_of_an_order_that_is_padded(cp, no_cluster, dtype):
    n, eps = 4099, np.finfo(dtype).eps
    a, v = cp.asarray(random((n, n), dtype)), cp.asarray(random(n, dtype))
    x = gm.solve(a, v).compute()
    assert abs(a @ x - v).max() <= 100 * eps * abs(a).sum(axis=1).max() * abs(x).max()

    a[:, [0, 1000, n - 1]] = 0  # here every row, and so any row of padding, would do as a pivot
    with warnings.catch_warnings(action="ignore"):
        lu, pivots = dask.compute(*gm.lu_factor(a))
    swapped = (a @ v).get()
    for row, other in enumerate(pivots.tolist()):
        swapped[[row, other]] = swapped[[other, row]]
    upper = cp.triu(lu) @ v
    assert not lu.diagonal()[cp.array([0, 1000, n - 1])].any()
    error = abs((cp.tril(lu, -1) @ upper + upper).get() - swapped).max()
    assert error <= n * eps * abs(swapped).max()


@pytest.mark.parametrize("n", [1, 63, 64, 1001])
def test_the_order_of_rows_after_swaps(cp, n):
    from graphmgpu.backends._cuda._kernels import row_order

    pivots, expected = np.random.default_rng(n).integers(np.arange(n), n), np.arange(n)
    for row, other in enumerate(pivots):
        expected[[row, other]] = expected[[other, row]]
    row_order(order := cp.empty(n, np.int32), cp.asarray(pivots + 1, complex).real)
    np.testing.assert_array_equal(order.get(), expected)


def test_measuring_the_speed_of_emulation_leaves_no_memory_behind():
    def measure():
        import cupy

        from graphmgpu.runtime.device._process import device

        with device(needs_cuda=True).queue() as queue:
            speeds = queue.backend.speeds(queue.lane.compute, np.dtype(float), queue.room(2**30))
            return speeds.int8 / speeds.native, cupy.get_default_memory_pool().total_bytes()

    with cluster_of("cuda", 1, budget=6 * 2**30) as cluster:
        advantage, held = cluster.client.submit(measure).result()
    assert advantage > 0
    assert held < 2**20


def test_a_tile_reuses_the_memory_of_a_block_column():
    def totals():
        import cupy

        from graphmgpu.backends._cuda._memory import empty

        found = []
        for rows in 4097, 4096:
            empty((rows, 1024), np.dtype(float))
            found.append(cupy.get_default_memory_pool().total_bytes())
        return found

    with cluster_of("cuda", 1, budget=2**30) as cluster:
        first, second = cluster.client.submit(totals).result()
    assert first == second > 2**25


def test_plain_cupy_code_waits_for_a_tile_that_is_still_being_computed(where, cp):
    if not where.cuda:
        pytest.skip("is about GPU workers")
    ones = gm.to_device(da.ones((4096, 4096), chunks=2048), tile=2048).persist()
    for scale in 1, 2, 3:  # recycled buffers hold the last answer
        c = gm.matmul(gm.matmul(scale * ones, ones, tile=2048), ones, tile=2048)
        assert gm.to_numpy((c != scale * 4096**2).sum()) == 0


@pytest.mark.parametrize("persist", [False, True])
def test_device_results_can_be_stored(where, persist, tmp_path):
    zarr, h5py = pytest.importorskip("zarr"), pytest.importorskip("h5py")
    a = random((20, 20))
    c = gm.matmul(gm.to_device(a), a, tile=8)
    c = c.persist() if persist else c
    c.to_zarr(tmp_path / "c.zarr")
    np.testing.assert_allclose(zarr.open_array(tmp_path / "c.zarr")[:], a @ a, atol=1e-13)
    np.testing.assert_allclose(
        gm.to_numpy(np.sum(np.add(c, c), axis=0)), 2 * sum(a @ a), atol=1e-12
    )
    if where.client is None:
        c.to_hdf5(tmp_path / "c.h5", "c")
        with h5py.File(tmp_path / "c.h5") as file:
            np.testing.assert_allclose(file["c"][:], a @ a, atol=1e-13)


def test_a_product_that_is_cut_into_several_cublas_calls(cp, no_cluster):
    rng = cp.random.default_rng(0)
    a, b, c = (rng.standard_normal(s) for s in [(8300, 8400), (8400, 8500), (8300, 8500)])
    result = gm.gemm(a, b, c, alpha=2, beta=3, tile=9000).compute()
    assert float(abs(result - (2 * a @ b + 3 * c)).max()) < 1e-10


def test_the_callers_own_stream(cp, no_cluster):
    with cp.cuda.Stream(non_blocking=True), dask.config.set(scheduler="sync"):
        ones = cp.ones((4096, 4096))
        c = gm.matmul(ones @ ones, ones).compute()
        assert int((c != 4096**2).sum()) == 0


def test_copies_larger_than_the_pinned_pool(no_cluster):
    for shape, tile in ((4000, 4000), None), ((3, 2_000_000), None), ((3, 1100, 1100), 4096):
        a = random(shape)
        chunked = da.from_array(a, (*shape[:-1], shape[-1] - 7), name=False)
        np.testing.assert_array_equal(gm.to_numpy(gm.to_device(chunked, tile=tile)), a)


def test_any_view_survives_serialization(cp):
    _serialization.install()
    a = cp.asarray(random((6, 8, 10), "complex64"))
    views = a, a.T, a[0].T, a[::-1, ::2], a[:, 3, 4], a[1, 1, 1], a[:0], a.real, a[:, :1]
    for view in *views, cp.broadcast_to(a[0, 0], (4, 10)):
        back = deserialize(*serialize(view, serializers=["dask"], on_error="raise"))
        assert isinstance(back, cp.ndarray)
        np.testing.assert_array_equal(back.get(), view.get(), strict=True)


def test_a_second_run_allocates_nothing_and_needs_no_scratch(cp):
    def pool():
        import cupy

        drain()
        return (
            cupy.get_default_memory_pool().total_bytes(),
            cupy.get_default_memory_pool().used_bytes(),
        )

    a = triangle(2048)
    with gm.Cluster({"backend": "cuda", "workers": 1, "dashboard": "off"}) as cluster:
        held = gm.to_device(a, tile=512).persist()
        for operation in gm.matmul, gm.solve_triangular, gm.matmul:
            result = operation(held, held, tile=512).persist()
            wait(result)
            assert list(cluster.client.run(pool).values()) == [(2 * a.nbytes, 2 * a.nbytes)]
            del result
            eventually(lambda: [*cluster.client.run(pool).values()] == [(2 * a.nbytes, a.nbytes)])


def test_the_users_own_cuda_cluster_with_uuids():
    from dask_cuda import LocalCUDACluster

    a = triangle(300)
    options = {"CUDA_VISIBLE_DEVICES": visible_gpus()[0].uuid, "dashboard_address": "127.0.0.1:0"}
    with LocalCUDACluster(**options) as cluster, Client(cluster):
        assert_matches(gm.matmul(gm.to_device(a), a, tile=128), a @ a, True)


def test_a_device_that_is_not_there():
    with pytest.raises(gm.ConfigError, match="no GPU 99; choose from 0"):
        gm.Cluster({"devices": [99]})


def test_the_client_gets_no_cuda_context(tmp_path):
    script = f"""
        import ctypes, os
        import numpy as np
        import graphmgpu as gm

        if __name__ == "__main__":
            os.environ["CUDA_VISIBLE_DEVICES"] = "{visible_gpus()[0].uuid}"
            a = np.eye(500)
            with gm.Cluster({{"workers": 2}}):
                assert (gm.to_numpy(gm.matmul(a, a, tile=250)) == a).all()
                held = gm.to_device(a, tile=250).persist()
                assert (gm.to_numpy(gm.solve_triangular(held, held, tile=250)) == a).all()
            flags, active = ctypes.c_uint(), ctypes.c_int()
            state = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
            state(0, ctypes.byref(flags), ctypes.byref(active))
            print("context:", active.value)
    """
    (tmp_path / "client.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, tmp_path / "client.py"], capture_output=True, text=True)
    assert done.stdout == "context: 0\n", done.stderr


def test_the_device_reads_and_writes_host_arrays_by_itself():
    def forbid_staging():
        from graphmgpu.backends._cuda import _transfer

        def staged(*_):
            raise AssertionError("a copy went through the processor")

        _transfer.upload = _transfer.download = staged

    a = triangle(6000)  # more than one segment of pinned memory
    with cluster_of("cuda", 1) as cluster:
        cluster.client.run(forbid_staging)
        out = gm.to_numpy(gm.matmul(hosted(a).T, a, tile=2500), out=gm.host_empty(a.shape))
        x = gm.to_numpy(gm.solve_triangular(a, out, side="right", unit_diagonal=True))
    v = random(6000)
    np.testing.assert_allclose(out @ v, a.T @ (a @ v), atol=1e-10)
    np.testing.assert_allclose(x @ (np.triu(a, 1) @ v + v), out @ v, atol=1e-10)


def test_a_refusal_to_pin_gives_one_warning():
    def refuse():
        from cupy.cuda import runtime

        from graphmgpu.backends._cuda import _direct

        def host_register(*_):
            raise runtime.CUDARuntimeError(2)

        _direct.runtime = SimpleNamespace(**vars(runtime) | {"hostRegister": host_register})

    a = triangle(2000)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        with cluster_of("cuda", 2, peer_access="off") as cluster:
            cluster.client.run(refuse)
            result = gm.to_numpy(gm.matmul(gm.to_device(a, tile=500), a, tile=500))
            eventually(lambda: any("pinned" in str(each.message) for each in given))
    np.testing.assert_allclose(result, a @ a, atol=1e-12)
    assert sum("cannot be pinned" in str(each.message) for each in given) == 1


def test_persisted_tiles_spill_through_pinned_memory():
    def state(dask_worker):
        import cupy

        store = dask_worker.data
        spilled = [store.host[key] for key in store.device_keys if key in store.host]
        views = [_serialization.host_view(each.header, each.frames) for each in spilled]
        pinned = sum(view.nbytes for view in views if region_of(view).pinned)
        return pinned, cupy.get_default_memory_pool().total_bytes()

    budget, a, v = 256 * 2**20, triangle(8192), random(8192)
    with cluster_of("cuda", 1, budget) as cluster:
        held = gm.to_device(a).persist()
        x = gm.solve_triangular(held, gm.matmul(held, held).persist(), lower=True)
        np.testing.assert_allclose(np.tril(a) @ (gm.to_numpy(x) @ v), a @ (a @ v), atol=1e-10)
        np.testing.assert_array_equal(gm.to_numpy(held + 1), a + 1)  # plain dask gets CuPy back
        ((pinned, pool),) = cluster.client.run(state).values()
    assert pinned >= a.nbytes - budget
    assert pool <= budget


def test_the_users_own_copies_work_on_pinned_host_tiles(cp, no_cluster):
    tile = gm.matmul(np.ones((6000, 2)), np.ones((2, 6000)), tile=6000)
    uploaded = tile.map_blocks(cp.asarray, meta=cp.empty((0, 0)))
    assert float(uploaded.sum().compute()) == 2 * 6000**2


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("n", [32, 100, 256, 1024, 2048, 2049, 4096])
def test_no_pivot_of_cholesky_is_negative_in_silence(cp, n, dtype):
    """cuSOLVER's own status misses some."""
    half = cp.random.default_rng(n).standard_normal((n, n))
    a = ((half + half.T) / n + cp.eye(n) * 2).astype(dtype)
    for row in 0, n // 2 - 1, n // 2, n - 2, n - 1:
        (b := a.copy())[row, row] = 0
        for x in b, cp.stack([a, b]):
            with pytest.raises(gm.LinAlgError, match=rf"not positive definite.*row {row}$"):
                gm.wait(gm.cholesky(x))
