"""What a job is predicted to cost."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import dask.array as da
from dask.utils import format_bytes
from distributed import Client, futures_of

from graphmgpu.program._hardware import Hardware
from graphmgpu.program._simulation import HOST, Simulation
from graphmgpu.program._work import Work, peak_bound, replaced_results
from graphmgpu.report._measuring import hardware_of, memory_uses
from graphmgpu.report._outline import Outline, outline
from graphmgpu.report._table import Table, Tabular, duration, flop_rate
from graphmgpu.report._usage import COMPUTE_BOUND
from graphmgpu.report._works import works_of
from graphmgpu.runtime.dask._collector import collector_paused
from graphmgpu.runtime.dask._context import Context, context_of
from graphmgpu.runtime.dask._worker import MemoryUse

_MOST_ROWS = 16
_RESOURCES = {"upload": "bus", "download": "bus", "peer": "peer", "network": "network"}


@dataclass(frozen=True)
class Share:
    name: str  # the worker's
    flops: int
    peak_bytes: int
    budget: int


@dataclass(frozen=True)
class Link:
    sender: str  # a worker's name, or "host"
    receiver: str
    bytes: int


@dataclass(frozen=True, repr=False)
class Explanation(Tabular):
    """A prediction. See `graphmgpu.explain`."""

    tasks: int
    flops: int
    peak_bytes: int
    bytes_moved: int
    seconds: float
    bottleneck: str
    efficiency: float
    devices: tuple[Share, ...]
    links: tuple[Link, ...]
    notes: tuple[str, ...]

    def _blocks(self) -> list[Table | str]:
        totals = {"in": Counter[str](), "out": Counter[str](), "peers": Counter[str]()}
        for link in self.links:
            way = "in" if link.sender == "host" else "out" if link.receiver == "host" else "peers"
            totals[way][link.sender if way == "out" else link.receiver] += link.bytes
        rows = [["worker", "work", "peak memory", "budget", "uploaded", "downloaded", "from peers"]]
        for device in self.devices[:_MOST_ROWS]:
            sizes = device.peak_bytes, device.budget, *(way[device.name] for way in totals.values())
            part = f"{device.flops / max(1, self.flops):.0%}"
            rows.append([device.name, part, *map(format_bytes, sizes)])
        if len(self.devices) > _MOST_ROWS:
            rows.append([f"{len(self.devices) - _MOST_ROWS} more", *[""] * 6])
        summary = (
            f"Predicted: {duration(self.seconds)}, {flop_rate(self.flops, self.seconds)}, "
            f"{self.efficiency:.0%} of the devices' rate; {self.tasks} tasks, "
            f"{format_bytes(self.bytes_moved)} moved; bottleneck: {self.bottleneck}."
        )
        return [summary, rows, *self.notes]


def on_cluster(x: da.Array, client: Client | None) -> Explanation:
    context = context_of(client)
    ranks, hardware = hardware_of(client, context)
    held, found = memory_uses(client, ranks, [future.key for future in futures_of(x)])
    with collector_paused():
        drawn = outline(x, context, tile_again=False)
        return _explain(drawn, *works_of(drawn, hardware, found), hardware, held, x)


def on_described(x: da.Array, hardware: Hardware, tile_again: bool = True) -> Explanation:
    with collector_paused():
        drawn = outline(x, Context(hardware.machine, True, True), tile_again)
        graph, notes = works_of(drawn, hardware, {})
        there = Counter[int]()
        for work in graph.values():
            there[work.rank] += work.size * (work.ready and work.on_device)
        held = [
            MemoryUse(there[rank], [], [], capped=True) for rank in range(len(hardware.workers))
        ]
        return _explain(drawn, graph, notes, hardware, held, x)


def _explain(
    drawn: Outline,
    graph: Mapping[Hashable, Work],
    notes: list[str],
    hardware: Hardware,
    held: Sequence[MemoryUse],
    x: da.Array,
) -> Explanation:
    machine, workers = hardware.machine, hardware.workers
    run = Simulation(graph, set(drawn.outputs), hardware)
    devices, replaced = [], replaced_results(graph, drawn.outputs)
    for rank, (worker, use) in enumerate(zip(workers, held, strict=True)):
        budget = machine.seen_by(rank).budget
        peak = use.in_use + peak_bound(graph, replaced, rank, machine)
        flops = sum(work.flops for work in graph.values() if work.rank == rank)
        devices.append(Share(worker.name, flops, min(peak, budget) if use.capped else peak, budget))
    names = {HOST: "host"} | {rank: worker.name for rank, worker in enumerate(workers)}
    links = [Link(names[a], names[b], size) for (a, b), size in sorted(run.moved.items()) if size]
    if run.spilled:
        fits = "" if run.spilled <= machine.host_limit else ", and beyond its limit to disk"
        notes.append(
            f"The tiles outgrow the budget: a worker spills up to {format_bytes(run.spilled)} "
            f"to host memory{fits}. Waits for that memory are left out, so the time is optimistic."
        )
    flops = sum(device.flops for device in devices)
    single = x.dtype.char not in "dD"
    rate = sum({worker.processor: worker.rates[single] for worker in workers}.values())
    return Explanation(
        run.tasks,
        flops,
        max(device.peak_bytes for device in devices),
        sum(link.bytes for link in links),
        run.seconds,
        _bottleneck(run),
        flops / rate / run.seconds,
        tuple(devices),
        tuple(links),
        tuple(notes),
    )


def _bottleneck(run: Simulation) -> str:
    """The kind of resource that is in use the longest. Time that none accounts for is dask's."""
    longest = dict.fromkeys(("compute", "bus", "peer", "network", "scheduler"), 0.0)
    for (resource, _), seconds in run.busy.items():
        kind = _RESOURCES.get(resource.split()[0], resource)
        longest[kind] = max(longest[kind], seconds)
    busiest = max(longest, key=longest.__getitem__)
    if longest[busiest] >= COMPUTE_BOUND * run.seconds:
        return busiest
    # Nothing is full, so the devices wait for something.
    del longest["compute"]
    return max(longest, key=longest.__getitem__)
