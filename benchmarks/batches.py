"""map_batches on a job whose scratch, allocated at once, would be 10 and 100 times the budget."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import graphmgpu as gm
from benchmarks import driver, on_host, on_worker, timing

_WIDTH = 256


def _distances(rows: Any, pairs: Any) -> Any:
    """For each entry of a row, its summed distance to the others."""
    np.subtract(rows[:, :, None], rows[:, None, :], out=pairs)
    return np.abs(pairs, out=pairs).sum(axis=1)


def _run(x: Any, out: Any) -> None:
    gm.to_numpy(gm.map_batches(_distances, x, scratch=[((_WIDTH, _WIDTH), "float64")]), out=out)


def report(shrink: int, repeats: int) -> Iterator[str]:
    budget, per_row = 2**30 // shrink, 8 * _WIDTH**2
    yield timing.heading(repeats)
    yield "| rows | scratch for all rows | time | device memory beyond the context |"
    yield "|---" * 4 + "|"
    for multiple in 10, 100:
        count = multiple * budget // per_row
        x, out = on_host.fill(gm.host_empty((count, _WIDTH)), 0), gm.host_empty((count, _WIDTH))
        with timing.cluster(budget=budget) as cluster:
            cluster.client.run(on_worker.synchronize)
            idle = driver.used_bytes()
            with driver.Peak() as peak:
                times = timing.timed(f"{count} rows", partial(_run, x, out), repeats)
        some = slice(None, None, max(1, count // 499))
        expected = _distances(x[some], np.empty((len(x[some]), _WIDTH, _WIDTH)))
        timing.require(float(np.abs(out[some] / expected - 1).max()), "map_batches")
        yield (
            f"| {count} | {timing.gib(count * per_row)} | {1000 * times.warm:.0f} ms "
            f"| {(peak.bytes - idle) / 2**20:.0f} MiB of {budget / 2**20:.0f} MiB |"
        )
