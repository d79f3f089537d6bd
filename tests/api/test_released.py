"""Programs written for a release keep working, and files that it wrote still open."""

import inspect
import json
import operator
import pickle

import numpy as np
import pytest
import scipy.sparse

import graphmgpu as gm
from graphmgpu._cli import main
from graphmgpu.cluster._reading import read

A = np.array([[2, 0, 0], [1 / 3, 4, 0], [0, -1e-7, 8]])


#: The folder of each release, in `released`.
RELEASES = ".", "954fb22"
FORMATS = "csv", "mtx", "mtx.gz", "npy", "npz", "tsv", "txt", "zarr"
MATRICES = [*(f"dense.{each}" for each in FORMATS), "sparse.mtx", "sparse.npz", "complex.csv"]
#: What each file of settings says.
SETTINGS = {
    "cpu": {"backend": "cpu", "workers": 4},
    "shared-gpu": {"backend": "cuda", "workers": 2},
    "single-node": {"backend": "auto", "protocol": "tcp"},
    "hosts": {"scheduler.host": "head", "scheduler.port": 8786, "host": "0.0.0.0"},
    "slurm": {"slurm.nodes": 4, "slurm.gpus_per_node": 8, "slurm.queue": "gpu"},
    "ssh": {"ssh.hosts": ("head", "node1", "node2")},
    "ucx": {"protocol": "ucx", "trusted_network": True},
}
WORKERS = {"nvlink-8": 8, "nodes-8x8": 64, "pcie-4": 4}


@pytest.fixture(scope="module", params=RELEASES)
def release(released, request):
    return released / request.param


@pytest.fixture(scope="module")
def interface(release):
    return json.loads((release / "interface.json").read_text())


def matrices_of(release):
    return [release / name for name in MATRICES] + [*release.glob("dense.csv.gz")]


def yaml_of(release, names):
    paths = [path for path in (release / "deploy").rglob("*.yaml") if path.stem in names]
    assert len(paths) >= 2
    return paths


def test_no_file_is_left_out(released):
    tested = {released / "README.md"}
    for release in (released / name for name in RELEASES):
        tested |= {release / "interface.json", release / "solver.pickle", *matrices_of(release)}
        tested |= {*yaml_of(release, SETTINGS | WORKERS), *(release / "dense.zarr").rglob("*")}
    assert not {path for path in released.rglob("*") if path.is_file()} - tested


def test_every_call_that_was_valid_still_is(interface):
    for name, then in interface["calls"].items():
        now = inspect.signature(operator.attrgetter(name)(gm)).parameters
        for position, (parameter, kind, default) in enumerate(then):
            found = now[parameter]
            if kind == "POSITIONAL_OR_KEYWORD":
                assert (list(now)[position], found.kind.name) == (parameter, kind), name
            assert found.kind.name in (kind, "POSITIONAL_OR_KEYWORD"), name
            assert default in (None, repr(found.default)), name
        added = [now[each] for each in now.keys() - {parameter for parameter, _, _ in then}]
        assert all(x.default is not x.empty or x.kind is x.VAR_KEYWORD for x in added), name


def test_every_command_keeps_its_flags(interface):
    for name, flags in interface["commands"].items():
        command = main
        for word in name.split():
            command = command.commands[word]
        assert set(flags) <= {f for p in command.params for f in (*p.opts, *p.secondary_opts)}


def test_saved_matrices_load_exactly(release):
    for path in matrices_of(release):
        loaded = gm.load(path)
        assert scipy.sparse.issparse(loaded) == path.name.startswith("sparse")
        values = loaded.toarray() if scipy.sparse.issparse(loaded) else gm.to_numpy(loaded)
        expected = A * (1 + 2j) if path.name == "complex.csv" else A
        np.testing.assert_array_equal(values, expected, path.name, strict=True)


def test_a_pickled_solver_solves(release):
    old = pickle.loads((release / "solver.pickle").read_bytes())
    b = np.arange(1.0, 4)
    for solver in old, pickle.loads(pickle.dumps(old)):
        assert type(solver) is gm.LocalTriangularSolver
        np.testing.assert_allclose(A @ solver.solve(b), b)
        np.testing.assert_allclose(A.T @ solver.solve(b, trans="T"), b)
        solver.update(scipy.sparse.csr_array(A))
        np.testing.assert_allclose(A @ solver.as_linear_operator().matvec(b), b)


def test_a_new_pickle_names_only_public_names():
    solver = gm.LocalTriangularSolver(scipy.sparse.csr_array(A), lower=True, unit_diagonal=True)
    pickled = pickle.dumps(solver)
    assert b"graphmgpu." not in pickled
    b = np.arange(1.0, 4)
    np.testing.assert_array_equal(pickle.loads(pickled).solve(b), solver.solve(b))


def test_settings_keep_their_meaning(release):
    for path in yaml_of(release, SETTINGS):
        settings = read(path).settings
        for key, value in SETTINGS[path.stem].items():
            np.testing.assert_equal(operator.attrgetter(key)(settings), value, f"{path}: {key}")


def test_machines_stay_valid(release):
    for path in yaml_of(release, WORKERS):
        assert len(gm.explain(gm.matmul(A, A), path).devices) == WORKERS[path.stem]


def test_a_cluster_starts_from_its_settings(release):
    with gm.Cluster(release / "deploy/cpu.yaml"):
        np.testing.assert_allclose(gm.to_numpy(gm.matmul(A, A)), A @ A)
