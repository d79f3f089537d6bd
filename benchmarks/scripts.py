"""Whole scripts in fresh processes, ours and CuPy's by turns.

A script's time runs from its first import until its process has ended, less the making of its data.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import DETAILS, timing

_WAYS = {"cupy": "CuPy", "alone": "no cluster", "cluster": "`gm.Cluster()`", "two": "two workers"}
_PHASES = "import", "start", "call", "close", "exit"
_JOBS = ("matmul", 8192), ("matmul", 32768), ("solve", 32768), ("matmul", 27000), ("solve", 36000)


def phases(way: str, job: str, n: int, **variables: str) -> dict[str, float]:
    script = Path(__file__).with_name("whole_script.py")
    words = [sys.executable, "-P", script, way, job, str(n)]
    done = subprocess.run(words, stdout=subprocess.PIPE, env=os.environ | variables, check=True)
    ended, (marks, error) = time.monotonic(), json.loads(done.stdout)
    timing.require(error, f"{job} by {way}")
    steps = pairwise((marks | {"exit": ended}).items())
    found = {phase: end - start for (_, start), (phase, end) in steps if phase != "data"}
    timing.log(f"{job}, {n}, {way}: {', '.join(f'{k} {v:.2f}' for k, v in found.items())}")
    return found


def _rows(job: str, n: int, repeats: int) -> tuple[str, list[str]]:
    """The job's row of totals, and for each way a row of its phases."""
    runs = [[phases(way, job, n) for way in _WAYS] for _ in range(repeats)]
    label, totals, details = f"{job}, n = {n}", [], []
    for way, own in zip(_WAYS.values(), zip(*runs, strict=True), strict=True):
        totals.append(median(sum(run.values()) for run in own))
        cells = (f"{median(run[k] for run in own):.2f}" if k in own[0] else "" for k in _PHASES)
        details.append(f"| {label} | {way} | {' | '.join(cells)} |")
    ours = (f"{total:.2f} s; {totals[0] / total:.2f}×" for total in totals[1:])  # noqa: RUF001
    return f"| {label} | {totals[0]:.2f} s | {' | '.join(ours)} |", details


def _cost_of_empty_caches(job: str, n: int) -> float:
    """The first run fills the caches that the second finds."""
    with TemporaryDirectory() as folder:
        caches = dict.fromkeys(("XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"), folder)
        cold, warm = (sum(phases("alone", job, n, **caches).values()) for _ in range(2))
    return cold - warm


def report(shrink: int, repeats: int) -> Iterator[str]:
    repeats, jobs = min(repeats, 3), [(job, n // shrink) for job, n in _JOBS]
    for job in "matmul", "solve":  # these fill the caches of files and of kernels
        for way in "cupy", "alone":
            phases(way, job, 12000 // shrink)
    rows = [_rows(job, n, repeats) for job, n in jobs]
    colds = [f"{_cost_of_empty_caches(job, n):.1f} s to {job}" for job, n in jobs[1:3]]
    yield timing.heading(repeats)
    yield f"| float64 | {' | '.join(_WAYS.values())} |\n" + "|---" * (1 + len(_WAYS)) + "|"
    yield from (totals for totals, _ in rows)
    yield DETAILS
    yield f"\n| seconds | by | {' | '.join(_PHASES)} |\n" + "|---" * (2 + len(_PHASES)) + "|"
    yield from (row for _, details in rows for row in details)
    yield f"\nEmpty caches add {' and '.join(colds)}, at n = {jobs[1][1]} with no cluster."
