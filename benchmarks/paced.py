"""The model's predictions for many GPUs, beside runs of the same graphs on workers that wait.

For other jobs, run `python -m benchmarks.paced nodes-8x8 64 cholesky:303555 lu:303555`.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import ceil, inf
from typing import Any

import click
import dask

from benchmarks.pacing import paced_cluster, paced_seconds
from benchmarks.scaling import KINDS, NAMES, cut_down, predicted
from graphmgpu._cli._imagined import Kind
from graphmgpu.program._hardware import Hardware, Scheduling

#: Seconds of the real clock for each task. Two busy cores then keep up with dask and its workers.
_PER_TASK = 0.06
#: The smallest and the largest that `any_size` draws for 8 GPUs. The second has tight memory.
_ORDERS = 101_777, 218_534


def _as_paced(hardware: Hardware, slowed: int) -> Hardware:
    """dask is not slowed, so by the paced clock it is faster. Tokens never spill over the bus."""
    faster = Scheduling(*(seconds / slowed for seconds in hardware.scheduling))
    workers = (each._replace(rates=each.rates._replace(bus=inf)) for each in hardware.workers)
    return replace(hardware, scheduling=faster, workers=tuple(workers))


def _table(
    name: str, gpus: int, jobs: Iterable[tuple[Kind, int]], per_task: float
) -> Iterator[str]:
    yield f"`{name}`, one run each on {os.cpu_count()} cores with dask {dask.__version__}.\n"
    yield "| GPUs | n | job | slowed by | load | predicted | predicted for this run | paced |"
    yield "|---" * 8 + "|"
    hardware = cut_down(name, gpus)
    with paced_cluster(hardware.machine) as client:
        for kind, n in jobs:
            job = predicted(hardware, kind, n)
            slowed = ceil(per_task * job.tasks / job.seconds)
            like = predicted(_as_paced(hardware, slowed), kind, n)
            speed = job.seconds / paced_seconds(client, hardware, kind, n, slowed)
            shares = (f"{x:.0%}" for x in (job.efficiency, like.efficiency, speed * job.efficiency))
            cells = gpus, n, NAMES[kind], slowed, f"{os.getloadavg()[0]:.1f}", *shares
            yield f"| {' | '.join(map(str, cells))} |"


def report(shrink: int, _repeats: int) -> Iterator[str]:
    jobs = [(kind, n // shrink) for n in _ORDERS for kind in KINDS]
    return _table("nvlink-8", 8, jobs, _PER_TASK)


@click.command()
@click.argument("machine")
@click.argument("gpus", type=click.IntRange(min=1))
@click.argument("jobs", nargs=-1, required=True)
@click.option(
    "--per-task",
    default=_PER_TASK,
    show_default=True,
    type=click.FloatRange(0, min_open=True),
    help="Slow the clock until each task has so many seconds.",
)
def main(machine: str, gpus: int, jobs: tuple[str, ...], per_task: float) -> None:
    """Pace JOBS such as lu:300000, on so many GPUS of a MACHINE in deploy/machines."""
    pairs: list[Any] = [job.partition(":")[::2] for job in jobs]
    if not all(kind in KINDS and n.isdigit() for kind, n in pairs):
        raise click.BadParameter(f"a job is one of {', '.join(KINDS)}, a colon and its order")
    for line in _table(machine, gpus, [(kind, int(n)) for kind, n in pairs], per_task):
        click.echo(line)


if __name__ == "__main__":
    main()
