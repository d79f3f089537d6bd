"""gm.explain: its bytes and peaks beside a profile's, and described machines."""

import os

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from distributed import wait
from helpers import cluster_of, eventually, hosted, random, triangle
from sparse_helpers import banded

import graphmgpu as gm
from graphmgpu._cli import main
from graphmgpu._cli._imagined import imagined_job
from graphmgpu.backends._cpu import CpuBackend
from graphmgpu.cluster._description import described
from graphmgpu.program._machine import Machine
from graphmgpu.report._explanation import on_described
from graphmgpu.runtime.dask import _context
from graphmgpu.runtime.device import _process
from graphmgpu.runtime.device._device import Device

pytestmark = pytest.mark.only_on_workers(2, 4)

OPERATIONS = {
    "matmul": gm.matmul,
    "solve": lambda a, b, **options: gm.solve_triangular(a, b, lower=True, **options),
}


def _running_tasks(dask_worker):
    return dask_worker.state.executing_count


def assert_predicted(x, resident=False, explained=None):
    predicted = explained or gm.explain(x)
    with gm.profile() as p:
        if resident:
            wait(x.persist())
        else:
            gm.to_numpy(x)
    moved = sum(d.bytes_uploaded + d.bytes_downloaded + d.bytes_from_peers for d in p.devices)
    assert predicted.bytes_moved == pytest.approx(moved, rel=0.05)
    for share, device in zip(predicted.devices, p.devices, strict=True):
        assert share.flops == pytest.approx(device.flops, rel=1e-3)
        assert device.peak_bytes <= share.peak_bytes <= share.budget
    assert 0 < predicted.seconds < 60
    return predicted


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("width", [1024, 128])
def test_bytes_and_peak(where, operation, width):
    if where.client:  # the tasks of a job that failed in an earlier test may still be running
        eventually(lambda: not any(where.client.run(_running_tasks).values()))
    if where.cuda:
        gm.topology()  # a route's first use adds a trial copy over the bus
    a, b = hosted(triangle(1024)), hosted(random((1024, width)))
    assert_predicted(OPERATIONS[operation](a, b, tile=256))
    if where.client:
        a, b = where.client.persist([gm.to_device(x, tile=256) for x in (a, b)])
        wait([a, b])
        predicted = assert_predicted(OPERATIONS[operation](a, b, tile=256), where.cuda)
        between = [link for link in predicted.links if "host" not in (link.sender, link.receiver)]
        assert bool(between) == (where.workers > 1)


def test_bytes_and_peak_under_a_tight_budget(backend):
    scale = 8 if backend == "cuda" else 1
    n = 1024 * scale
    with cluster_of(backend, 2, 2**23 * scale**2):
        a, b = hosted(triangle(n)), hosted(random((n, n)))
        for operation in OPERATIONS.values():
            assert_predicted(operation(a, b))
            if backend == "cpu":
                tiled = [gm.to_device(x, tile=192).persist() for x in (a, b)]
                wait(tiled)
                assert_predicted(operation(*tiled, tile=192))


class Apart(CpuBackend):
    """Like a GPU, its kernels reach only the buffers that it has made."""

    def __init__(self):
        self.made = []

    def empty(self, shape, dtype):
        self.made.append(super().empty(shape, dtype))
        return self.made[-1]

    def allocation(self, array):
        return next((id(own) for own in self.made if np.may_share_memory(own, array)), None)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(("budget", "tile"), [(2**23, None), (2**25, 300)])
def test_uploads_of_a_plan_for_a_gpu(monkeypatch, operation, budget, tile):
    machine = {"memory": {"device": budget}}
    context = _context.Context(described(machine).machine, clustered=False, shares_memory=True)
    monkeypatch.setattr(_context, "_without_cluster", lambda: context)
    monkeypatch.setattr(_process, "_devices", dict.fromkeys([False, True], Device(Apart())))
    with dask.config.set(scheduler="sync"):
        x = OPERATIONS[operation](hosted(triangle(1000)), hosted(random((1000, 900))), tile=tile)
        predicted = assert_predicted(x, explained=gm.explain(x, machine))
    assert predicted.bytes_moved > 3 * 8 * 900**2


def test_other_operations(where):
    t, b = banded(200_000, 4), hosted(random((200_000, 2)))
    assert_predicted(gm.TriangularSolver(t, lower=True, parts=2).solve(b))
    halo = sp.eye_array(200_000) + sp.eye_array(200_000, k=-100_000) + sp.eye_array(200_000, k=-1)
    assert_predicted(gm.TriangularSolver(halo, lower=True, parts=2).solve(b))
    assert_predicted(gm.matmul(sp.csr_array(t), b))
    predicted = assert_predicted(gm.map_batches(np.negative, b))
    assert "map_batches" in predicted.notes[0]


def test_nothing_runs(where):
    def explode(tile):
        raise AssertionError("computed")

    lazy = da.ones((8, 8), chunks=4).map_blocks(explode, meta=np.empty((0, 0)))
    x = gm.solve_triangular(lazy, gm.matmul(lazy, lazy, tile=4) + 1, tile=4)[:, :4]
    assert gm.explain(x).flops == 8**3 + 8**3 // 2  # half of each is sliced away
    assert "dask's own" in str(gm.explain(x))
    assert gm.explain(gm.matmul(np.ones((0, 3)), np.ones((3, 2)))).flops == 0
    assert gm.explain(da.ones(3).sum(), {"workers": 2}).bottleneck == "scheduler"


def test_a_job_is_planned_anew_for_a_described_machine(repository):
    n = 32768
    a = gm.to_device(da.zeros((n, n), chunks=8192))
    for x in gm.matmul(a.T, a.T), gm.matmul(a.T, a.T) * 2:
        alone, four = gm.explain(x, {}), gm.explain(x, repository / "deploy/machines/pcie-4.yaml")
        assert alone.flops == four.flops == 2 * n**3
        assert [device.flops for device in four.devices] == [n**3 // 2] * 4
        assert 1.3 < alone.seconds < 1.8
        assert 2 < alone.seconds / four.seconds < 4
        assert alone.bytes_moved == 8 * n**2
        assert "<table>" in four._repr_html_()
    with pytest.raises(MemoryError, match="allowed"):
        gm.explain(gm.matmul(a, a, tile=4096), {"memory": {"device": "100 MB"}})


@pytest.mark.parametrize(
    ("settings", "resident", "tile", "bottleneck"),
    [
        ({}, True, None, "compute"),
        ({"hardware": {"bus": "5 GB/s"}}, False, None, "bus"),
        ({"workers": 4, "hardware": {"peer": "1 GB/s"}}, True, None, "peer"),
        ({"workers": 4, "hardware": {"hosts": 2, "network": "10 Gb/s"}}, True, None, "network"),
        ({"workers": 4, "hardware": {"scheduler": "20 tasks/s"}}, True, 2048, "scheduler"),
    ],
)
def test_bottlenecks(settings, resident, tile, bottleneck):
    hardware = described(settings)
    x = imagined_job("matmul", 32768, 32768, np.dtype(float), resident, hardware.machine, tile)
    assert on_described(x, hardware, tile_again=False).bottleneck == bottleneck


@pytest.mark.parametrize("job", ["matmul", "solve-triangular"])
def test_the_schedules_suit_eight_gpus_on_nvlink(repository, job):
    machine = repository / "deploy/machines/nvlink-8.yaml"
    result = CliRunner().invoke(main, ["explain", job, "--size", "131072", "--machine", machine])
    assert 85 <= int(result.stdout.partition("% of the devices")[0].split()[-1]) <= 100


@pytest.mark.parametrize("operands", ["devices", "host"])
@pytest.mark.parametrize(("job", "cubes"), [("cholesky", 1 / 3), ("lu", 2 / 3)])
def test_the_command_explains_factorizations(repository, job, cubes, operands):
    n, machine = 32768, repository / "deploy/machines/pcie-4.yaml"
    hardware, resident = described(machine), operands == "devices"
    x = imagined_job(job, n, n, np.dtype(float), resident, hardware.machine)
    predicted = on_described(x, hardware, tile_again=False)
    assert predicted.flops == pytest.approx(cubes * n**3, rel=0.01)
    assert any(link.sender == "host" for link in predicted.links) != resident
    command = ["explain", job, "--size", n, "--operands", operands, "--machine", machine]
    assert CliRunner().invoke(main, command).stdout == f"{predicted}\n"
    assert "leave out --width" in CliRunner().invoke(main, [*command, "--width", 5]).stderr


def test_the_command_takes_a_number_of_workers(tmp_path):
    def explained(*options):
        return CliRunner().invoke(main, ["explain", "matmul", "--size", "16384", *options])

    for own, options in ("", []), ("backend: cpu\n", ["--machine", tmp_path / "one.yaml"]):
        (tmp_path / "one.yaml").write_text(f"{own}workers: 1")
        (three := tmp_path / "three.yaml").write_text(f"{own}workers: 3")
        done = explained(*options, "--workers", "3")
        assert (done.exit_code, done.stdout) == (0, explained("--machine", three).stdout)
    assert "either --workers or --config" in explained("--workers", "3", "--config", three).stderr
    assert explained("--workers", "0").exit_code == 2


def test_a_prediction_does_not_depend_on_the_names_of_tasks():
    hardware = described({"workers": 8, "memory": {"device": "6 GiB"}, "hardware": {"hosts": 2}})
    job = "solve-triangular", 32768, 32768, np.dtype(float), True, hardware.machine
    assert len({on_described(imagined_job(*job), hardware, False) for _ in range(3)}) == 1


def test_descriptions(repository):
    hardware = described(repository / "deploy/machines/nodes-8x8.yaml")
    assert [worker.host for worker in hardware.workers] == sorted(list(range(8)) * 8)
    assert len({worker.processor for worker in hardware.workers}) == 64
    assert (hardware.peer, hardware.network, hardware.workers[0].rates.double) == (
        3e11,
        25e9,
        52e12,
    )
    assert described({"hardware": {"network": "400 Gb/s"}}).network == 50e9
    shared = described({"workers": 2, "devices": [0], "peer_access": "off"})
    assert shared.machine == Machine(2, True, 36 * 2**30, 2**36, 2, (36 * 2**30,) * 2, (), True)
    assert {worker.processor for worker in shared.workers} == {0}


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"hardware": {"bus": 50}}, "hardware.bus: write a number with its unit"),
        ({"hardware": {"float64": "52 GB/s"}}, "TFLOP/s"),
        ({"hardware": {"peer": "0 GB/s"}}, "hardware.peer"),
        ({"hardware": {"netwrk": "1 GB/s"}}, "nearest is 'hardware.network'"),
        ({"workers": 3, "hardware": {"hosts": 2}}, "multiple of hardware.hosts"),
        ({"memory": {"device": "1 TB"}}, "more than"),
        ("none.yaml", "cannot be read"),
        (os.devnull, "describes nothing"),
    ],
)
def test_bad_descriptions(description, message):
    with pytest.raises(gm.ConfigError, match=message):
        gm.explain(da.ones(3), description)


def test_bad_arguments():
    with pytest.raises(TypeError, match="lazy dask array"):
        gm.explain(np.ones(3))
    with pytest.raises(ValueError, match="cluster=None"):
        gm.explain(gm.solve_triangular(sp.eye_array(3), np.ones(3)), {})
    with pytest.raises(gm.ConfigError, match=r"gm\.explain"):
        gm.Cluster({"hardware": {"hosts": 2}})


@pytest.mark.parametrize(
    ("dtype", "products"),
    [  # each level of Strassen's scheme that there is room for leaves 7/8, and stores more tiles
        ("float64", 14 * 7 / 8 * (1 + 384 / 16384) + 1 / 4),
        ("float32", 7 * (7 / 8) ** 2 * (1 + 3 * 384 / 16384) + 1 / 4),
        ("complex128", 2 * 15 * 7 / 8 * (1 + 384 / 8192) + 5 / 4),
    ],
)
def test_an_emulated_product_takes_an_int8_product_for_each_modulus_and_the_guard(dtype, products):
    n, hardware = 16384, {"float64": "1 TFLOP/s", "float32": "1 TFLOP/s", "int8": "100 TOP/s"}
    hardware = described({"hardware": hardware})
    x = imagined_job("matmul", n, n, np.dtype(dtype), True, hardware.machine)
    predicted = on_described(x, hardware, tile_again=False)
    assert 1 < predicted.seconds / (products * 2 * n**3 / 100e12) < 1.1
    assert "emulated" in str(predicted)


def test_the_peak_counts_the_workspace_of_emulation():
    def peak(arithmetic):
        hardware = described({"hardware": {"int8": "1400 TOP/s"}, "arithmetic": arithmetic})
        x = imagined_job("matmul", 4096, 4096, np.dtype(float), True, hardware.machine)
        return on_described(x, hardware, tile_again=False).peak_bytes

    assert 3 * 14 * 4096**2 < peak("auto") - peak("native") <= 2**31


def test_a_prediction_says_why_products_are_not_emulated():
    def notes(x):
        return str(gm.explain(x, {"hardware": {"int8": "1400 TOP/s"}}))

    a = gm.from_function(np.add, (16384, 16384))
    assert "Emulated: 100% of the flops." in notes(a @ (a + 1))
    assert "100% as emulation would be slower" in notes(a @ a[:, :100])
    assert "% as the work was no product" in notes(gm.solve_triangular(a, a))


@pytest.mark.parametrize("job", [gm.matmul, gm.solve_triangular, gm.solve])
def test_predictions_are_native_unless_emulation_is_allowed_and_pays(job):
    def seconds(int8=None, **settings):
        return gm.explain(x, {"hardware": {"int8": int8}, **settings}).seconds

    a, b = (gm.from_function(f, (16384, 16384)) for f in (np.add, np.subtract))
    x, fast, slow = job(a, b), "2000 TOP/s", "50 TOP/s"
    native = seconds()
    assert seconds(fast) < native < seconds(slow, arithmetic="emulated")
    assert seconds(slow) == seconds(fast, arithmetic="native") == native
    with dask.config.set({"graphmgpu.arithmetic": "native"}):
        assert seconds(fast) == native
