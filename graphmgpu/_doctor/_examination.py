"""The order of the checks, and the timing of jobs on more and more workers."""

import platform
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import NamedTuple

from distributed import Client, KilledWorker

from graphmgpu import _demo
from graphmgpu._doctor._cluster import cluster_findings
from graphmgpu._doctor._findings import Finding
from graphmgpu._doctor._host import gpu_findings, limit_findings
from graphmgpu.api._reports import explain
from graphmgpu.cluster._cluster import Cluster
from graphmgpu.cluster._reading import LoadedSettings
from graphmgpu.cluster._settings import ConfigError
from graphmgpu.program._hardware import Hardware
from graphmgpu.report._measuring import hardware_of
from graphmgpu.report._table import Table, Tabular, duration, flop_rate
from graphmgpu.runtime.dask._context import context_of, members
from graphmgpu.runtime.dask._versions import installed

_LONGEST_PRODUCT = 1.5  # seconds on one worker
_MATRICES_HELD = 6  # two operands and a result, with as much again to spare
_REPORT_IT = "report this, with the output of 'graphmgpu doctor'"


class TimedJob(NamedTuple):
    job: str
    workers: int
    gpus: int
    outcome: _demo.Measurement
    predicted: float  # seconds


@dataclass(repr=False)
class Examination(Tabular):
    size: int | None  # the order of the matrices
    findings: list[Finding] = field(default_factory=list)
    timings: list[TimedJob] = field(default_factory=list)
    hardware: Hardware | None = None

    @property
    def failures(self) -> int:
        return sum(bool(finding.remedy) for finding in set(self.findings))

    def _blocks(self) -> list[Table | str]:
        found = installed("graphmgpu", "dask", "distributed", "numpy", "scipy")
        title = ", ".join(map(" ".join, found.items()))
        blocks: list[Table | str] = [
            f"{title}\nPython {platform.python_version()} on {platform.platform()}",
            "\n".join(map(str, dict.fromkeys(self.findings))),
        ]
        if self.timings:
            header = "job", "workers", "GPUs", "measured", "predicted", "rate", "error"
            ordered = sorted(self.timings, key=lambda t: ([*_demo.JOBS].index(t.job), t.workers))
            blocks += [
                f"float64, n = {self.size}, operands on the devices",
                [header, *map(_row, ordered)],
            ]
        return blocks


def _row(timing: TimedJob) -> list[str]:
    job, workers, gpus, outcome, predicted = timing
    speed = (
        duration(outcome.seconds),
        duration(predicted),
        flop_rate(outcome.flops, outcome.seconds),
    )
    return [job, str(workers), str(gpus), *speed, f"{outcome.error:.1e}"]


def examine(
    source: LoadedSettings, size: int | None, advance: Callable[[float], None]
) -> Examination:
    """`advance` is told the part of the work that is done."""
    settings, found = source.settings, Examination(size)
    local = not (settings.scheduler or settings.ssh or settings.slurm)
    if local and settings.backend != "cpu":
        found.findings += gpu_findings(required=settings.backend == "cuda")
    found.findings += limit_findings()
    with warnings.catch_warnings(record=True) as caught:
        try:
            for part in _on_clusters(found, source, local):
                advance(part)
        except ConfigError as error:
            cause, _, remedy = str(error).rpartition("; ")
            found.findings.append(
                Finding("cluster", cause or remedy, remedy if cause else _REPORT_IT)
            )
        except (RuntimeError, MemoryError, OSError, KilledWorker, CancelledError) as error:
            remedy = f"mend any failure above, or else {_REPORT_IT}"
            found.findings.append(Finding("cluster", f"{type(error).__name__}: {error}", remedy))
    found.findings += (Finding("note", str(warning.message)) for warning in caught)
    return found


def _on_clusters(found: Examination, source: LoadedSettings, local: bool) -> Iterator[float]:
    """All workers come first. Only a cluster of this host is started again with fewer."""
    with Cluster(source) as cluster:  # type: ignore[arg-type]
        client = cluster.client
        found.findings.append(Finding("cluster", str(cluster)))
        found.hardware = hardware = hardware_of(client, context_of(client))[1]
        found.findings += cluster_findings(client, local)
        found.size = size = found.size or _size_for(hardware)
        fewer = [2**at for at in range((len(hardware.workers) - 1).bit_length())] if local else []
        total = len(_demo.JOBS) * (len(fewer) + 1)
        yield from (done / total for done in _time_jobs(found, client, size))
    for workers in fewer:
        settings = source.settings.model_copy(update={"workers": workers})
        with Cluster(source._replace(settings=settings)) as cluster:  # type: ignore[arg-type]
            yield from (done / total for done in _time_jobs(found, cluster.client, size))


def _size_for(hardware: Hardware) -> int:
    """The largest that one worker holds, and multiplies soon."""
    size, rate = 32768, min(worker.rates.double for worker in hardware.workers)
    while size > 256 and (
        2 * size**3 / rate > _LONGEST_PRODUCT
        or _MATRICES_HELD * 8 * size**2 > hardware.machine.budget
    ):
        size //= 2
    return size


def _time_jobs(found: Examination, client: Client, size: int) -> Iterator[int]:
    """After each, yields how many timings there are."""
    workers = members(client, "doctor").values()
    gpus = {worker.gpu for worker in workers if worker.gpu}
    for name, make in _demo.JOBS.items():
        job = make(size)
        predicted = explain(job.call()[0]).seconds
        outcome = _demo.run(name, job)
        del job  # and with it the operands
        found.timings.append(TimedJob(name, len(workers), len(gpus), outcome, predicted))
        if not outcome.correct:
            detail = f"its result with workers: {len(workers)} is wrong, by {outcome.error:.1e}"
            found.findings.append(Finding(name, detail, f"trust no result here, and {_REPORT_IT}"))
        yield len(found.timings)
