"""A command starts a cluster only where it gains from one."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from cluster_helpers import Program
from helpers import eventually, positive
from machine_helpers import Machine, card

from graphmgpu._cli import _iterating
from graphmgpu.api._iterative import METHODS

GRAPHMGPU = sys.executable, "-m", "graphmgpu"
#: Runs the command. It prints whether CUDA had a context when dask.array was first imported, and
#: whether it has one at the end.
WATCHED = """
import atexit, os, sys, stand_in_driver

def note(event, arguments):
    if event == "import" and arguments[0] == "dask.array":
        from graphmgpu.runtime.device._process import _preparer

        _preparer(os.getpid()).submit(int).result()
        seen.append(bool(stand_in_driver.contexts))

seen = []
sys.addaudithook(note)
atexit.register(lambda: print(seen[:1], bool(stand_in_driver.contexts)))
from graphmgpu._cli import main

main()
"""


def closing_line(folder, variables, line):
    words = *GRAPHMGPU, *line.split()
    done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.host
@pytest.mark.parametrize(
    ("cards", "by"),
    [
        ([card("a")], "by this process on a"),
        ([card("a"), card("b")], "by 2 workers on a"),
        ([card("a", 2**30)], "by 1 worker on a"),
    ],
    ids=["one", "two", "small"],
)
def test_only_a_lone_gpu_with_room_does_without_a_cluster(cards, by, tmp_path):
    a = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f8", (6000, 6000))
    a[0] = 1
    np.save(tmp_path / "b.npy", np.ones(6000))
    variables = Machine(tmp_path, *cards).variables
    assert by in closing_line(tmp_path, variables, "matmul a.npy b.npy -o c.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy"), a.sum(axis=1))


@pytest.mark.host
@pytest.mark.parametrize(
    ("line", "cards", "status", "printed"),
    [
        ("matmul a.npy a.npy -o c.npy", "a", 0, "[True] True"),
        ("matmul a.npy a.npy -o c.npy", "ab", 0, "[False] False"),
        ("matmul a.npy none.npy -o c.npy", "a", 2, "[] False"),
        ("matmul --help", "a", 0, "[] False"),
    ],
    ids=["own process", "cluster", "refused", "help"],
)
def test_cuda_starts_before_dask_array_only_for_a_job_here(line, cards, status, printed, tmp_path):
    np.save(tmp_path / "a.npy", np.eye(3))
    variables = Machine(tmp_path, *map(card, cards)).variables
    words = sys.executable, "-c", WATCHED, *line.split()
    done = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, printed), done.stderr


def test_the_command_offers_every_iterative_method():
    assert tuple(METHODS) == _iterating._METHODS


@pytest.mark.gpu
def test_a_solve_in_the_commands_own_process(tmp_path):
    np.save(tmp_path / "a.npy", a := positive(700, "float64"))
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": first}
    line = closing_line(tmp_path, variables, "solve a.npy a.npy -o x.zarr --profile p.json")
    assert "by this process on" in line
    closing_line(tmp_path, variables, "matmul a.npy x.zarr -o c.npy")
    np.testing.assert_allclose(np.load(tmp_path / "c.npy"), a, atol=1e-12 * abs(a).max())


@pytest.mark.host
def test_ctrl_c_in_the_commands_own_process_leaves_the_old_output(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f8", (5000, 5000))
    np.save(tmp_path / "c.npy", [7])
    words = *GRAPHMGPU, "matmul", "a.npy", "a.npy", "-o", "c.npy"
    with Program(*words, cwd=tmp_path, env=Machine(tmp_path, card("a")).variables) as job:
        eventually(lambda: list(tmp_path.glob(".*.partial/c.npy")), 60)
        os.killpg(job.pid, signal.SIGINT)
        assert (job.wait(), job.errors.strip()) == (130, "Stopped.")
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "c.npy", "machine.json"]
    assert np.load(tmp_path / "c.npy") == 7
