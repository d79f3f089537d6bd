"""The devices of a cluster, and the routes between them."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from dask.utils import format_bytes
from distributed import Client

from graphmgpu.plan._machine import running_bytes
from graphmgpu.runtime._placement import seating
from graphmgpu.runtime._probe import Probe
from graphmgpu.runtime._process import own_gpu
from graphmgpu.runtime._site import current_client, site_of
from graphmgpu.runtime._speed import processor
from graphmgpu.runtime._worker import report, time_route

_GPU_SAMPLE_BYTES = 2**28
_CPU_SAMPLE_BYTES = 2**24


@dataclass(frozen=True)
class Device:
    worker: str
    host: str
    name: str
    budget: int
    share: float


@dataclass(frozen=True)
class Route:
    sender: str
    receiver: str
    route: str
    reason: str
    bytes_per_second: float


@dataclass(frozen=True, repr=False)
class Topology:
    devices: tuple[Device, ...]
    routes: tuple[Route, ...]

    def __repr__(self) -> str:
        devices = [
            (d.worker, d.host, d.name, format_bytes(d.budget), f"{d.share:.0%}")
            for d in self.devices
        ]
        routes = [
            (r.sender, r.receiver, r.route, f"{r.bytes_per_second / 1e9:.3g} GB/s", r.reason)
            for r in self.routes
        ]
        header = "from", "to", "route", "rate", "reason"
        return "\n\n".join(
            [
                _table(("worker", "host", "device", "budget", "share of work"), *devices),
                _table(header, *routes) if routes else "With one worker there are no routes.",
            ]
        )


def _table(*rows: Sequence[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def topology() -> Topology:
    """The workers of the current cluster, and how tiles travel between them.

    Each call times a few copies for every ordered pair of workers, one pair after the other.

    Returns
    -------
    Topology
        It prints as a table. ``devices`` has a record for each worker, with ``worker``, ``host``,
        ``name``, ``budget`` in bytes and ``share`` of float64 work. ``routes`` has one for each
        ordered pair, with ``sender``, ``receiver``, ``route``, ``reason`` and
        ``bytes_per_second``. With no cluster, the one device is this process's.
    """
    client = current_client()
    if client is not None:
        return _of_cluster(client)
    gpu, budget = own_gpu(), site_of(None).machine.budget
    name = gpu.name if gpu else processor()
    return Topology((Device("this process", socket.gethostname(), name, budget, 1.0),), ())


def _of_cluster(client: Client) -> Topology:
    if client.asynchronous:
        raise RuntimeError("topology() waits for the workers; call it with a synchronous client")
    machine, probe = site_of(client).machine, Probe()
    reports = client.run(report, probe.challenge())
    ranks = [address for address in client.run_on_scheduler(seating) if address in reports]
    weights = dict.fromkeys(reports, 0.0)
    for rank, address in enumerate(ranks):
        weights[address] += machine.speeds[rank] if rank < len(machine.speeds) else 1
    workers = {address: reports[address] for address in (*ranks, *reports)}
    devices = tuple(
        Device(w.name, w.host, w.model, w.machine.budget, weights[at] / sum(weights.values()))
        for at, w in workers.items()
    )
    sample = _GPU_SAMPLE_BYTES if machine.cuda else _CPU_SAMPLE_BYTES
    sample = min(sample, running_bytes(machine.budget) // 4, machine.host_limit // 32)
    routes = []
    for sender, receiver in permutations(workers, 2):
        timed = client.run(time_route, sender, sample // 4 * 4, workers=[receiver])[receiver]
        routes.append(Route(workers[sender].name, workers[receiver].name, *timed))
    return Topology(devices, tuple(routes))
