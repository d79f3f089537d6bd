import gc
import os
import runpy
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from random import Random

# dask looks for CuPy while it is imported, which is before pytest has parsed this file's options.
if "--simulated-gpu" in sys.argv and "stand_in_driver" not in sys.modules:
    sys.path.insert(0, str(Path(__file__).parent / "stand_ins"))
    paths = filter(None, [sys.path[0], os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)  # for the processes that this one starts
    runpy.run_path(f"{sys.path[0]}/sitecustomize.py")

import cloudpickle
import dask
import helpers
import pytest
from distributed import Client
from distributed.utils import get_mp_context
from hypothesis import HealthCheck, settings

from graphmgpu.backends._discovery import usable_gpu
from graphmgpu.plan._recording import declarations
from graphmgpu.runtime.device._queue import Queue

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("GRAPHMGPU_TEST_EXAMPLES", 20)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SIMULATED = "stand_in_driver" in sys.modules
HAS_GPU = usable_gpu() is not None and find_spec("dask_cuda") is not None


# An idle dask process wakes a hundred times a second to sample and to time its loop.
dask.config.set(
    {"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "1s"}
)
if HAS_GPU:
    # Its loop also asks the driver about the GPU, which blocks while any process makes a context.
    dask.config.set({"distributed.admin.system-monitor.interval": "1h"})

# Importing is most of a worker's start. The tests of programs still spawn their workers.
dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
get_mp_context().set_forkserver_preload(
    [
        "graphmgpu.arrays._protocols",
        "graphmgpu.cluster._cluster",
        "scipy.linalg",
        "numba",
        *["cupy", "dask_cuda"] * HAS_GPU,
    ]
)


def pytest_addoption(parser):
    parser.addoption("--all-clusters", action="store_true", help="every size of CPU cluster")
    parser.addoption("--no-pool", action="store_true", help="let a memory checker see each buffer")
    parser.addoption("--require-gpu", action="store_true", help="fail where there is no GPU")
    parser.addoption("--simulated-gpu", action="store_true", help="use the stand-in for a GPU")


def pytest_sessionstart(session):
    if session.config.getoption("--simulated-gpu") and not (SIMULATED and HAS_GPU):
        raise pytest.UsageError("give --simulated-gpu on the command line, after 'make kernels'")
    if session.config.getoption("--require-gpu") and (SIMULATED or not HAS_GPU):
        raise pytest.UsageError("there is no NVIDIA GPU here, or CuPy or dask-cuda is missing")
    if session.config.getoption("--no-pool"):
        import cupy

        from graphmgpu.backends._cuda._sparse import _autotuner

        cupy.cuda.set_allocator(None)
        _autotuner._MARGIN = 0  # a checker slows our kernels, and they are the ones to check


def _beyond_the_simulation(item):
    """What a test needs that only a real card has, if anything."""
    names = {*item.fixturenames, *item.function.__code__.co_names}
    if _params(item).get("arithmetic") == "emulated" or names & {"emulating", "emulated_share"}:
        return "the int8 kernels"
    if _params(item).get("backend") == "cuda" and "cuda" in item.function.__code__.co_consts:
        return "the speed"  # such a test picks larger sizes for a GPU
    # Of the tests that are for a GPU alone, these need only CuPy's arrays.
    of_arrays = item.path.parent.name in ("arrays", "graph") or "cupy_operand" in item.name
    marks = [*getattr(item.function, "pytestmark", ()), *item.parent.iter_markers()]
    if any(mark.name in ("gpu", "whole_gpu") for mark in marks) and not of_arrays:
        return "the kernels, the libraries or the speed"
    return None


def pytest_runtest_setup(item):
    if SIMULATED and (lacking := _beyond_the_simulation(item)):
        pytest.skip(f"needs {lacking} of a real GPU")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU, CuPy and dask-cuda")
    if item.get_closest_marker("whole_gpu") and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself, as in make test-gpu")
    _shared.switch_to(_params(item).get("cluster_kind"))


def pytest_sessionfinish():
    _shared.close()


@dataclass(frozen=True)
class Where:
    client: Client | None
    workers: int
    cuda: bool


GPU_WORKERS = (1, 2, 3, 4) if HAS_GPU else (1,)  # one skip says as much as four
PLACES = [
    pytest.param(("none", 1), id="nocluster"),
    *(pytest.param(("cpu", n), id=f"cpu{n}") for n in (1, 2, 3, 4)),
    *(pytest.param(("cuda", n), id=f"cuda{n}", marks=pytest.mark.gpu) for n in GPU_WORKERS),
]


class SharedCluster(ExitStack):
    """The cluster behind `where`. Left open, it would be the default of other tests too."""

    kind = client = None

    def switch_to(self, kind):
        if kind == self.kind:
            return
        self.close()
        self.kind = self.client = None
        if kind and kind[0] != "none":
            self.client = self.enter_context(helpers.cluster_of(*kind)).client
        self.kind = kind


_shared = SharedCluster()


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


@pytest.fixture(scope="session", params=PLACES)
def cluster_kind(request):
    """Its scope makes pytest run all tests of one kind in a row."""
    return request.param


@pytest.fixture(autouse=True)
def fresh_declarations():
    """Some tests patch the constants from which tiles are chosen."""
    declarations.clear()


@pytest.fixture
def where(cluster_kind):
    """Runs a test with no cluster, and on 1 to 4 process workers of each backend."""
    backend, workers = cluster_kind
    cuda = usable_gpu() is not None if backend == "none" else backend == "cuda"
    return Where(_shared.client, workers, cuda)


@pytest.fixture
def client(where):
    if where.client is None:
        pytest.skip("is about workers, and this run has no cluster")
    return where.client


@pytest.fixture(params=["auto", "emulated"])
def arithmetic(request):
    with dask.config.set({"graphmgpu.arithmetic": request.param}):
        yield request.param


@pytest.fixture
def little_room(monkeypatch):
    """Drivers act as if one worker could decompose only 32 by 32 doubles."""
    monkeypatch.setattr("graphmgpu.drivers._basics.stored_bytes", lambda _: 6 * 8 * 32**2)


SPIN = """
extern "C" __global__ void spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) __nanosleep(500);
}
"""


@pytest.fixture
def delayed_streams(monkeypatch):
    """Holds up this process's GPU streams at random, by up to about 5 ms. A result is then wrong
    if one stream fails to wait for another, or if a buffer is freed too early.
    """
    if SIMULATED or not HAS_GPU:
        return
    import cupy

    spin, rng, timed = cupy.RawKernel(SPIN, "spin"), Random(0), Queue._timed

    @contextmanager
    def delayed(*arguments):
        with timed(*arguments) as stream:
            if hasattr(stream, "_raw") and rng.random() < 0.15:
                cycles = cupy.int64(rng.choice([2e5, 2e6, 1e7]))
                spin((1,), (1,), (cycles,), stream=stream._raw)
            yield stream

    monkeypatch.setattr(Queue, "_timed", delayed)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """For tests that start a cluster of their own."""
    return request.param


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).resolve().parent.parent


def _test_data(repository, name, what):
    folder = Path(os.environ.get("GRAPHMGPU_TEST_DATA", repository.parent / "shared")) / name
    if not folder.is_dir():
        pytest.skip(f"needs {what} in $GRAPHMGPU_TEST_DATA/{name}")
    return folder


@pytest.fixture(scope="session")
def matrices(repository):
    return _test_data(repository, "matrices", "SuiteSparse matrices")


@pytest.fixture(scope="session")
def released(repository):
    return _test_data(repository, "released", "the interface and files of the first release")


def pytest_itemcollected(item):
    on_the_host = item.path.parent.name in ("cluster", "files", "program")
    if on_the_host and not item.get_closest_marker("gpu") and "cluster_kind" not in _params(item):
        item.add_marker("host")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        marker = item.get_closest_marker("only_on_workers")
        params = _params(item)
        backend, workers = params.get("cluster_kind", ("none", 1))
        if backend != "cpu":
            return True
        everywhere = config.getoption("--all-clusters")
        if params.get("arithmetic") == "emulated" and item.get_closest_marker("slow_to_emulate"):
            return everywhere and workers == 3
        return workers in marker.args if marker else workers == 3 or everywhere

    items[:] = filter(wanted, items)


def pytest_collection_finish(session):
    # Workers cannot import the tests, so functions defined there must travel whole.
    for module in {helpers, *(item.module for item in session.items)}:
        cloudpickle.register_pickle_by_value(module)
    gc.freeze()  # or every collection would go through all tests and modules
