"""Whole scripts in fresh processes, ours and CuPy's by turns.

A script's time runs from its first import until its process has ended, less the making of its data.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import timing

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


def _rows(job: str, n: int, ways: Sequence[str], repeats: int) -> Iterator[str]:
    runs = [[phases(way, job, n) for way in ways] for _ in range(repeats)]
    totals = {}
    for way, own in zip(ways, zip(*runs, strict=True), strict=True):
        totals[way] = total = median(sum(run.values()) for run in own)
        cells = (f"{median(run[k] for run in own):.2f}" if k in own[0] else "" for k in _PHASES)
        speed = f"{total:.2f} s | {totals['cupy'] / total:.2f}×"  # noqa: RUF001
        yield f"| {job}, n = {n} | {_WAYS[way]} | {speed} | {' | '.join(cells)} |"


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
    rows = [row for job, n in jobs for row in _rows(job, n, [*_WAYS], repeats)]
    colds = [f"{_cost_of_empty_caches(job, n):.1f} s to {job}" for job, n in jobs[1:3]]
    yield timing.heading(repeats)
    yield f"| float64 | by | whole script | against CuPy | {' | '.join(_PHASES)} |"
    yield "|---" * (4 + len(_PHASES)) + "|"
    yield from rows
    yield f"\nEmpty caches add {' and '.join(colds)}, at n = {jobs[1][1]} with no cluster."
