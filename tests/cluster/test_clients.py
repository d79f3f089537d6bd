"""Clients that differ from their cluster: with no GPU, with another dask, or on another system."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import dask
import numpy as np
import pytest
import scipy.sparse
from cluster_helpers import COMMAND, Program, free_port, saved
from distributed import Worker
from distributed.protocol import deserialize

import graphmgpu as gm
from graphmgpu.backends._discovery import visible_gpus
from graphmgpu.graph._mixing import is_resident
from graphmgpu.program._machine import GPU_LANES, Machine
from graphmgpu.runtime.dask import _context, _serialization, _versions
from graphmgpu.runtime.device import _meta

LOGIN_NODE = """
import sys, tempfile
from pathlib import Path

sys.modules["cupy"] = None  # so that importing it fails
import dask, numpy as np, graphmgpu as gm
from test_chains import CHAINS, Chain

with gm.Cluster({"scheduler": sys.argv[1]}), tempfile.TemporaryDirectory() as folder:
    a, b = np.random.default_rng(0).standard_normal((2, 600, 600))
    assert np.allclose(gm.to_numpy(gm.solve(a, gm.matmul(a, b))), b)
    x = gm.to_device(a, tile=256).persist()
    y = np.tril(x - x.mean(0)) @ b
    for result in y.compute(), dask.compute(y)[0], y.map_blocks(np.positive).compute():
        assert type(result) is np.ndarray
        assert np.allclose(result, np.tril(a - a.mean(0)) @ b)
    assert np.isclose(float(x.sum()), a.sum())
    for seed in range(2 * CHAINS // 3):
        (own := Path(folder, str(seed))).mkdir()
        (chain := Chain(seed, own)).run(steps=2 + seed % 7)
        chain.check()
"""


def run(program, *arguments, **variables):
    command = sys.executable, "-c", program, *map(str, arguments)
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_login_node_drives_a_cluster(backend, repository, tmp_path):
    """The cluster takes its dask from $GRAPHMGPU_TEST_CLUSTER_PATH, if that is set."""
    settings = saved(tmp_path / "c.yaml", backend=backend, workers=2, port=free_port())
    path = os.environ.get("PYTHONPATH", "")
    theirs = os.environ | {"PYTHONPATH": os.environ.get("GRAPHMGPU_TEST_CLUSTER_PATH", path)}
    ours = os.pathsep.join([f"{repository}/tests", f"{repository}/tests/api", path])
    with Program(*COMMAND, "up", settings, env=theirs) as up:
        run(LOGIN_NODE, up.expect("tcp://"), CUDA_VISIBLE_DEVICES="", PYTHONPATH=ours)


HIDING = """
import runpy, sys, graphmgpu as gm
from graphmgpu.backends._discovery import usable_gpu

assert usable_gpu() is None
join = gm.Cluster
gm.Cluster = lambda: join({"scheduler": sys.argv[1]})
runpy.run_path(sys.argv[2], run_name="__main__")
with gm.Cluster():
    a = gm.wait(gm.to_device([[2.0, 0.0], [1.0, 4.0]]))
    print(gm.to_numpy(gm.solve(a, a @ [1.0, 2.0])), gm.topology().devices[0].name)
"""


@pytest.mark.gpu
def test_the_readmes_program_with_the_gpus_hidden_from_it(repository, tmp_path):
    """CuPy is installed here, unlike on the login node above."""
    program = (repository / "README.md").read_text().split("```python\n")[1].partition("```")[0]
    (tmp_path / "example.py").write_text(program)
    settings = saved(tmp_path / "c.yaml", backend="cuda", workers=1, port=free_port())
    with Program(*COMMAND, "up", settings) as up:
        printed = run(HIDING, up.expect("tcp://"), tmp_path / "example.py", CUDA_VISIBLE_DEVICES="")
    assert printed.startswith("True\n[1. 2.] ")
    assert visible_gpus()[0].name in printed


@pytest.fixture
def on_gpus_elsewhere(monkeypatch):
    """An array for a GPU cluster, as a client with no GPU builds it."""
    context = _context.Context(Machine(2, True, 2**34, 2**34, GPU_LANES), True, False)
    monkeypatch.setattr(_context, "_without_cluster", lambda: context)
    monkeypatch.setattr(_context.Client, "current", lambda: None)
    monkeypatch.setattr(_meta, "usable_gpus", list)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with dask.config.set(scheduler=None):
        yield gm.to_device(np.eye(6), tile=4)


@pytest.mark.parametrize(
    "step",
    [
        "x.T + np.ones(6)",
        "x - x.mean(0)",
        "x.sum()",
        "x.std(axis=1)",
        "x.argmax()",
        "x[1, 2]",
        "x[::2, [1, 3]].astype('f4')",
        "x.reshape(2, 3, 6).rechunk(2)",
        "np.where(x > 0, x, np.ones((6, 6)))",
        "np.concatenate([np.ones((2, 6)), x])",
        "np.stack([x, x]) @ x",
        "np.tril(x).conj()",
        "np.diagonal(x).cumsum(0)",
        "np.zeros_like(x)",
        "x.map_blocks(np.exp)",
        "np.linalg.solve(x, np.ones(6))",
        "gm.inv(gm.add_diagonal(x, 1))",
        "gm.slogdet(x)[1]",
        "gm.backward_error(x, x, x)",
        "gm.einsum('ij,kj', x, x)",
        "gm.from_function(np.add, (3, 3))",
        "gm.matmul(scipy.sparse.eye_array(6).tocsr(), x)",
    ],
)
def test_with_no_gpu_an_array_is_still_known_to_be_on_the_devices(on_gpus_elsewhere, step):
    result = eval(step, {"x": on_gpus_elsewhere, "gm": gm, "np": np, "scipy": scipy})
    assert is_resident(result)
    assert is_resident(pickle.loads(pickle.dumps(result._meta)))


def test_with_no_gpu_a_cupy_tile_arrives_as_numpy(monkeypatch):
    monkeypatch.setattr(_serialization, "usable_gpus", list)
    monkeypatch.setitem(
        families := sys.modules[deserialize.__module__].families, "dask", families["dask"]
    )
    _serialization.install()
    tile = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    about, frames = _serialization._serialize(np.ascontiguousarray, tile)
    header = {"sub-header": about, "type": "cupy.ndarray", "serializer": "dask"}
    np.testing.assert_array_equal(deserialize(header, frames), tile, strict=True)


def test_versions_that_do_not_fit_come_with_the_command_that_mends_them(monkeypatch):
    def cluster_with(**versions):
        return SimpleNamespace(run=lambda *_, **__: {0: versions}, run_on_scheduler=lambda _: {})

    monkeypatch.setattr(_versions, "version", lambda _: _versions.NEWEST)
    assert not _versions.disagreements(cluster_with(dask=_versions.OLDEST))
    ((_, remedy),) = _versions.disagreements(cluster_with(dask="2099.1.0"))
    assert remedy == "run 'pip install dask==2099.1.0 distributed==2099.1.0' here"
    ((difference, _),) = _versions.disagreements(cluster_with(Python="4.0"))
    assert difference.startswith("Python is 4.0 on the cluster")


def test_a_dask_that_lacks_a_private_part(monkeypatch):
    monkeypatch.delattr(Worker, "_get_cause")
    with pytest.raises(ImportError, match=r"Worker._get_cause.*works with dask 2026\.7\.1 to"):
        _versions.require_private_parts()


LIKE_WINDOWS = """
import fcntl, mmap, os, sys
import numpy as np, graphmgpu as gm, zarr

def fsync(descriptor, real=os.fsync):
    if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
        raise OSError(9, "Bad file descriptor")
    real(descriptor)

os.fsync = fsync
for name in "memfd_create pread pwrite preadv pwritev posix_fallocate sched_getaffinity".split():
    delattr(os, name)
for name in [name for name in vars(mmap) if name.startswith(("MAP_", "MADV_", "PROT_"))]:
    delattr(mmap, name)

os.chdir(sys.argv[1])
a = gm.host_empty((1100, 1100))
a[:] = np.eye(1100) * 2
for name in "a.npy", "a.zarr", "a.npz", "a.npy", "a.zarr":
    gm.save(name, gm.matmul(a, a))
    assert np.allclose(gm.to_numpy(gm.solve(a, gm.load(name))), a)
gm.backends._host.PrivateRegion.of_size(4096)[0] = 1
"""


def test_without_the_calls_that_windows_lacks(tmp_path):
    run(LIKE_WINDOWS, tmp_path, CUDA_VISIBLE_DEVICES="")
