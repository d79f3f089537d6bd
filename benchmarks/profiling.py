"""What gm.profile costs, and how its compute time compares with events that it knows nothing of."""

import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import cupy
from distributed import Client, Worker, wait

import graphmgpu as gm
from benchmarks import in_tiles, on_host, timing
from benchmarks.cases import Case

PICTURE = "docs/timeline.png"


def _mark(dask_worker: Worker) -> float:
    """Seconds since the last mark. The default stream follows all the work of ours."""
    event, last = cupy.cuda.Event(), getattr(dask_worker, "last_mark", None)
    event.record()
    event.synchronize()
    dask_worker.last_mark = event
    return cupy.cuda.get_elapsed_time(last, event) / 1000 if last else 0


def _both_clocks(client: Client, a: Any, b: Any) -> tuple[float, float]:
    time.sleep(timing.REST)
    with gm.profile() as p:
        x = gm.matmul(a, b)
        client.run(_mark)
        wait(x.persist())
        (outside,) = client.run(_mark).values()
    return p.devices[0].compute_seconds, outside


def report(shrink: int, repeats: int) -> Iterator[str]:
    n = 32768 // shrink
    with timing.cluster() as cluster:
        tiled = in_tiles.random(n, 0), in_tiles.random(n, 1)
        pairs = [_both_clocks(cluster.client, *tiled) for _ in range(1 + repeats)][1:]
        del tiled
    inside, outside = map(median, zip(*pairs, strict=True))

    a, b, out = (gm.host_empty((n, n)) for _ in range(3))
    on_host.fill(a, 0), on_host.fill(b, 1)
    profile = gm.profile()

    def plain() -> None:
        gm.to_numpy(gm.matmul(a, b), out=out)

    def profiled() -> None:
        with profile:
            plain()

    with timing.cluster(budget=6 * 2**30 // shrink**2):
        plain()
        turns = [(timing.once(plain), timing.once(profiled)) for _ in range(repeats)]
    timing.require(on_host.error(Case("matmul", "float64", n, n), a, b, out), "profiled matmul")
    timing.log(f"{pairs}\n{turns}")
    without, within = map(median, zip(*turns, strict=True))
    if shrink == 1:
        profile.plot(PICTURE)

    yield timing.heading(repeats)
    yield f"| matmul, float64, n = {n} | profile | without | difference |"
    yield "|---" * 4 + "|"
    for label, ours, other in (
        ("resident: compute time, beside two events around the whole call", inside, outside),
        ("streamed through 6 GiB: the whole `with` block, beside the call alone", within, without),
    ):
        times = f"{1000 * ours:.0f} ms | {1000 * other:.0f} ms"
        yield f"| {label} | {times} | {ours / other - 1:+.1%} |"
    yield f"\nThe last of those profiles:\n\n```\n{profile}\n```"
