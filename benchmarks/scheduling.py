"""What dask takes for each task, from products of tiles that have one entry."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import dask
import numpy as np
from distributed import wait

import graphmgpu as gm


def _first_and_last(side: int, depth: int) -> tuple[float, float]:
    """Seconds from the call to the first task's start, and from there until the call returns."""
    a, b = (gm.to_device(np.ones(s), tile=1).persist() for s in ((side, depth), (depth, side)))
    wait([a, b])
    with gm.profile() as p:
        wait(result := gm.matmul(a, b, tile=1).persist())
    del result
    with TemporaryDirectory() as folder:
        p.save(path := Path(folder, "trace.json"))
        events = json.loads(path.read_text())["traceEvents"]
    first = min(event["ts"] for event in events if event["ph"] == "X") / 1e6
    return first, p.seconds - first


def report(shrink: int, repeats: int) -> Iterator[str]:
    workers = max(1, min(8, (os.cpu_count() or 2) - 2))
    wide, deep = max(4, 48 // shrink), max(3, 20 // shrink)
    with gm.Cluster({"backend": "cpu", "workers": workers, "dashboard": "off"}):
        model = gm.topology().devices[0].name.partition(",")[0]
        (thin, running), (thick, _) = (
            map(median, zip(*[_first_and_last(*shape) for _ in range(repeats)], strict=True))
            for shape in ((wide, 1), (deep, 2 * deep))
        )
    counts = [[wide**2, 2 * wide**2], [deep**2, 4 * deep**3]]
    per_task, per_input = np.linalg.solve(counts, [thin, thick])
    yield (
        f"Measured with {workers} CPU workers on {os.cpu_count()} cores of {model}, dask "
        f"{dask.__version__}, medians of {repeats} runs: before the first task starts, "
        f"{1e6 * per_task:.0f} µs for each task and {1e6 * per_input:.0f} µs for each of its "
        f"inputs; after that, {wide**2 / running:.0f} tasks a second."
    )
