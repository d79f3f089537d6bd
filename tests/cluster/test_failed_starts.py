"""A start that is interrupted, or cannot succeed, ends at once and says one thing."""

import os
import signal
import sys

import numpy as np
import psutil
import pytest
from cluster_helpers import Program, alive, family, saved
from helpers import eventually

#: Workers import this too, and never get further.
STUCK = """
import os, sys, time

if __name__ != "__main__":
    os.write(1, b"importing %d\\n" % os.getpid())
    time.sleep(600)
"""

SCRIPT = """
import graphmgpu as gm
gm.Cluster(sys.argv[1])
"""

COMMAND = """
from graphmgpu._cli import main
main(["matmul", "a.npy", "a.npy", "-o", "c.npy", "--config", sys.argv[1]])
"""

PRESSED_IN_AN_IMPORT = """
import runpy, signal, sys

def press(event, arguments):
    if event == "import" and arguments[0] == "distributed":
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(press)
runpy.run_module("graphmgpu", run_name="__main__")
"""

PRESSED_AT_EACH_SPAWN = """
import os, signal
from multiprocessing.context import SpawnProcess
import graphmgpu as gm

def start(process, real=SpawnProcess.start):
    real(process)
    os.kill(process.pid, signal.SIGINT)

if __name__ == "__main__":
    SpawnProcess.start = start
    with gm.Cluster(backend="cpu", workers=1, dashboard="off") as cluster:
        print(*cluster.client.run(signal.pthread_sigmask, signal.SIG_BLOCK, []).values())
"""

IN_A_POOL = """
import multiprocessing
import graphmgpu as gm

def start():
    try:
        gm.Cluster(backend="cpu", workers=1)
    except gm.ConfigError as error:
        return str(error)

if __name__ == "__main__":
    with multiprocessing.Pool(1) as pool:
        print(pool.apply(start))
"""


def program(folder, text, *arguments):
    (folder / "program.py").write_text(text)
    return Program(sys.executable, "program.py", *arguments, cwd=folder)


@pytest.mark.parametrize(
    ("caller", "send"), [("script", os.killpg), ("command", os.killpg), ("command", os.kill)]
)
def test_ctrl_c_while_the_workers_start(backend, caller, send, tmp_path):
    np.save(tmp_path / "a.npy", np.eye(2))
    path = saved(tmp_path / "c.yaml", backend=backend, workers=2, dashboard="off")
    with program(tmp_path, STUCK + (SCRIPT if caller == "script" else COMMAND), path) as client:
        workers = [int(client.expect("importing").split()[1]) for _ in range(2)]
        processes = family(client.pid)
        send(client.pid, signal.SIGINT)
        if caller == "script":
            assert client.wait() == -signal.SIGINT
            assert client.errors.count("Traceback") == 1
            assert client.errors.endswith("\nKeyboardInterrupt\n")
        else:
            assert (client.wait(), client.errors) == (130, "Stopped.\n")
        assert not any(map(psutil.pid_exists, workers))
        eventually(lambda: not alive(processes))


@pytest.mark.host
def test_ctrl_c_while_the_command_imports(tmp_path):
    with program(tmp_path, PRESSED_IN_AN_IMPORT, "--help") as client:
        assert (client.wait(), client.errors) == (130, "Stopped.\n")


@pytest.mark.host
def test_a_worker_ignores_ctrl_c_from_its_first_moment(tmp_path):
    with program(tmp_path, PRESSED_AT_EACH_SPAWN) as client:
        client.expect("set()")
        assert (client.wait(), client.errors) == (0, "")


@pytest.mark.host
def test_a_daemonic_process_is_told_why_it_cannot_start_workers(tmp_path):
    with program(tmp_path, IN_A_POOL) as client:
        message = client.expect("")
        assert "is daemonic" in message
        assert "ProcessPoolExecutor" in message
        assert (client.wait(), client.errors) == (0, "")
