"""Draws the jobs, runs each through two interfaces, and sums up."""

import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from importlib import import_module
from itertools import cycle, islice
from random import Random, SystemRandom
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np

import graphmgpu as gm
from benchmarks import DETAILS
from benchmarks.wide.data import Draw
from benchmarks.wide.interfaces import Place, Timed, timed
from benchmarks.wide.jobs import JOBS

COUNT = 2 * len(JOBS)
#: A peer takes seconds to copy or read more than this.
_MOST_BYTES = {"NumPy": 2**31, "files": 2**28, "command": 2**30}
#: Ratios count from these seconds of the peer on. Below them, differences do.
_COUNTED_FROM = {"device": 0.005, "NumPy": 0.05}
_SHOWN = 10
_HEADER = "| job | operands | graphmgpu | the faster peer | speed against it |\n" + "|---" * 5 + "|"


class Row(NamedTuple):
    number: int  # of the draw
    label: str
    place: Place
    clustered: bool
    times: Timed

    @property
    def ratio(self) -> float:
        return self.times.theirs / self.times.ours

    def __str__(self) -> str:
        where = self.place + ", on a cluster" * self.clustered
        ours, theirs, peer = self.times
        times = f"{1000 * ours:.2f} ms | {1000 * theirs:.2f} ms, {peer}"
        return f"| {self.label} | {where} | {times} | {self.ratio:.2f} |"


def _second_interface(random: Random, name: str, operands: Any) -> tuple[Place, bool]:
    """The first is always the device with no cluster."""
    is_sparse = any(hasattr(x, "nnz") for x in operands)
    size = sum((x.data if hasattr(x, "nnz") else x).nbytes for x in operands)
    choices: list[tuple[Place, bool]] = [("device", True), ("NumPy", False), ("NumPy", True)] * 2
    choices += [("files", random.random() < 0.5)] * (not is_sparse)
    choices += [("command", False)] * 3 * bool(JOBS[name].command)
    return random.choice([each for each in choices if size <= _MOST_BYTES.get(each[0], size)])


class _Run:
    def __init__(self, xp: Any, seed: int, shrink: int, repeats: int) -> None:
        self._xp, self._seed, self._shrink, self._repeats = xp, seed, shrink, repeats
        self.rows, self.failures = list[Row](), list[str]()
        self.for_the_cluster: dict[tuple[int, str], Place] = {}

    def job(self, number: int, name: str, on_cluster: Place | None = None) -> None:
        """With no cluster, it also draws the second interface, and runs or notes that."""
        job, seed = JOBS[name], f"{self._seed} {number}"
        draw = Draw(seed, self._xp, job.dtypes, job.largest, self._shrink)
        operands, random = job.operands(draw), Random(f"interfaces {seed}")
        by_numpy = not job.ours or (bool(job.portable) and random.random() < 0.5)
        shapes = ", ".join("x".join(map(str, x.shape)) for x in operands)
        label = f"{name}{' by NumPy' * by_numpy}, {draw.dtype}, {draw.kind}, {shapes}"
        places: list[Place] = [on_cluster or "device"]
        if not on_cluster:
            place, clustered = _second_interface(random, name, operands)
            places += [] if clustered else [place]
            self.for_the_cluster |= {(number, name): place} if clustered else {}
        for place in places:
            try:
                times = timed(self._xp, name, operands, place, by_numpy, self._repeats)
            except Exception:  # one job does not hold up the others
                self.failures.append(f"{label}, {place}")
                print(self.failures[-1], "has failed:", traceback.format_exc(), file=sys.stderr)
            else:
                self.rows.append(Row(number, label, place, bool(on_cluster), times))
                print(self.rows[-1], file=sys.stderr, flush=True)
        del operands
        if self._xp is not np:
            self._xp.get_default_memory_pool().free_all_blocks()


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    alone = {row.number: row for row in rows if row.place == "device" and not row.clustered}
    groups = {
        "device": ("with no cluster and operands on the device", [*alone.values()]),
        "NumPy": ("from NumPy to NumPy", [row for row in rows if row.place == "NumPy"]),
    }
    for place, (words, own) in groups.items():
        least = _COUNTED_FROM[place]
        if ratios := [row.ratio for row in own if row.times.theirs >= least]:
            yield (
                f"- Over {len(ratios)} jobs {words}, for which the peer takes {1000 * least:.0f} "
                f"ms or more, the geometric mean is {geometric_mean(ratios):.2f}, and the least "
                f"ratio {min(ratios):.2f}."
            )
    times = (row.times for row in alone.values())
    if extra := [x.ours - x.theirs for x in times if x.theirs < _COUNTED_FROM["device"]]:
        yield f"- A shorter job takes longer than the peer by {_spread(extra)}."
    again = [row for row in rows if row.place == "device" and row.clustered and row.number in alone]
    if added := [row.times.ours - alone[row.number].times.ours for row in again]:
        yield f"- A cluster adds {_spread(added)}."


def _spread(seconds: Sequence[float]) -> str:
    middle, most = 1000 * median(seconds), 1000 * max(seconds)
    return f"{middle:.1f} ms in the median of {len(seconds)}, and {most:.1f} ms at most"


def report(
    shrink: int,
    repeats: int,
    seed: int | None = None,
    count: int = COUNT,
    names: Sequence[str] = (),
) -> Iterator[str]:
    """Each job is drawn in turn, so a seed gives it the same operands whichever `names` run."""
    from graphmgpu.backends._discovery import usable_gpu

    seed, gpu = SystemRandom().randrange(10**6) if seed is None else seed, usable_gpu()
    run = _Run(import_module("cupy") if gpu else np, seed, shrink, min(repeats, 3))
    yield f"{gpu.name if gpu else 'The CPU'}, with the seed {seed}.\n"
    settings = {"backend": "cuda", "devices": [0]} if gpu else {"backend": "cpu"}
    with warnings.catch_warnings(action="ignore"):  # of ill-conditioned matrices
        for number, name in enumerate(islice(cycle(JOBS), count)):
            if name in (names or JOBS):
                run.job(number, name)
        cluster = gm.Cluster(settings, workers=1, dashboard="off") if run.for_the_cluster else None
        with cluster or nullcontext():
            for (number, name), place in run.for_the_cluster.items():
                run.job(number, name, place)
    yield from _summary(run.rows)
    # A short job loses by a few milliseconds, which its ratio would overstate.
    rows = sorted(run.rows, key=lambda x: (x.times.theirs < _COUNTED_FROM["device"], x.ratio))
    yield "\nThe worst ratios come first, and short jobs last.\n"
    yield from (_HEADER, *map(str, rows[:_SHOWN]))
    if rows[_SHOWN:]:
        yield from (DETAILS, _HEADER, *map(str, rows[_SHOWN:]))
    if run.failures:
        raise SystemExit(f"these jobs have failed: {'; '.join(run.failures)}")
