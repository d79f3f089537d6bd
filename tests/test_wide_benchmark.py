"""The benchmark of drawn jobs leaves out no operation, and checks what it times."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphmgpu as gm

ROOT = Path(__file__).parents[1]
#: These do no work on matrices of their own.
OTHERS = "Array Cluster ConfigError LinAlgError LinAlgWarning explain host_empty profile topology"


@pytest.fixture
def wide(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return pytest.importorskip("benchmarks.wide")


def test_every_public_operation_is_timed(wide):
    timed = {word for name in wide.jobs.JOBS for word in re.findall(r"\w+", name)}
    timed |= {*re.findall(r"\bgm\.(\w+)", Path(wide.interfaces.__file__).read_text())}
    assert not {*gm.__all__} - timed - {*OTHERS.split()}


def test_every_job_runs_and_is_right_at_small_sizes(wide):
    words = "--seed", "0", "--shrink", "150", "--repeats", "1", "--count", str(len(wide.jobs.JOBS))
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.wide", *words], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count(" ms |") == 2 * len(wide.jobs.JOBS)


@pytest.mark.parametrize("name", ["matmul", "solve", "qr", "eigh", "cholesky", "inv", "svd"])
def test_a_wrong_result_is_refused(wide, monkeypatch, name):
    def spoilt(*operands):
        results = job.ours(*operands)
        first, *others = results if isinstance(results, tuple) else [results]
        return (first * (1 + 1e-6), *others)

    job = wide.jobs.JOBS[name]
    operands = job.operands(draw := wide.data.Draw("0", np, "d", 600, 20))
    assert wide.interfaces.timed(draw.xp, name, operands, "NumPy", False, 1).ours > 0
    monkeypatch.setitem(wide.jobs.JOBS, name, job._replace(ours=spoilt))
    with pytest.raises(ArithmeticError, match="our error is"):
        wide.interfaces.timed(draw.xp, name, operands, "NumPy", False, 1)
