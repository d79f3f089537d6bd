"""A task as the cost model sees it, and the memory that a graph of them can take."""

import heapq
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from graphmgpu.program._machine import Machine

_ROUNDING = 512  # bytes, to which the pool rounds each buffer up
#: A result is taken to be freed within so many seconds of its last reader's end. That takes a trip
#: to the scheduler, which is usually far shorter.
_FREEING = 0.1
_SHORTEST_TASK = 1e-4  # seconds


@dataclass(slots=True)
class Work:
    rank: int
    inputs: Sequence[Hashable] = ()
    size: int = 0  # bytes of its result that a worker stores
    itemsize: int = 0
    on_device: bool = False
    #: Results with one name take each other's place, so that memory holds one of them at a time.
    name: Hashable = None
    priority: float = 0  # the lowest runs first
    ready: bool = False  # the result exists already
    spilled: bool = False
    passes_on: bool = False  # its result is its input
    drops: Sequence[Hashable] = ()  # the replicas that its worker lets go when it ends
    free: bool = False  # it only stands for the difference between two graphs

    uses_device: bool = False  # it takes a lane of the device
    peeks: bool = False  # it takes none, but holds its thread until its inputs are made
    flops: int = 0
    kernel_seconds: float = 0
    launches: int = 0
    buffers: int = 0  # bytes while it runs, without a result that stays
    workspace: int = 0  # bytes for emulated products, which tasks that ask for as many share
    upload: int = 0
    bus_share: float = 1  # of the bus's rate, which the upload reaches
    head: int = 0  # the part of the upload that comes before its first kernel
    download: int = 0
    early: float = 0  # the part of its kernels' time during which the download can run
    tail: float = 1  # the part of the download that comes after its last kernel
    device_bytes: int = 0  # it reads so many of tiles on its device, or uploads them if spilled


def replaced_results(
    graph: Mapping[Hashable, Work], outputs: Collection[Hashable]
) -> set[Hashable]:
    """The results whose only reader makes one at least as large on the same device, as a
    factorization does with the tiles of a lazy operand. Each reader replaces at most one.
    """
    readers = Counter([*outputs, *(key for work in graph.values() for key in work.inputs)])
    replaced = set[Hashable]()
    for work in graph.values():
        sizes = {
            key: x.size
            for key in work.inputs
            if readers[key] == 1 and (x := graph[key]).rank == work.rank and x.size <= work.size
            if x.on_device and not (x.ready or x.passes_on)
        }
        if sizes and work.on_device and not (work.passes_on or work.free):
            replaced.add(max(sizes, key=sizes.__getitem__))
    return replaced


def peak_bound(
    graph: Mapping[Hashable, Work], replaced: Collection[Hashable], rank: int, machine: Machine
) -> int:
    """The most that a graph adds to a worker's device memory, in whatever order its tasks run."""
    own = {key: x for key, x in graph.items() if x.rank == rank and not (x.ready or x.free)}
    running = sum(heapq.nlargest(machine.lanes, (work.buffers for work in own.values())))
    if not machine.cuda:
        return running
    running += sum(heapq.nlargest(machine.lanes, {work.workspace for work in own.values()}))
    stored: dict[Hashable, int] = {}
    lasting = set[Hashable]()
    for key, work in own.items():
        if work.on_device and not work.passes_on:
            stored[work.name] = max(work.size, stored.get(work.name, 0))
            lasting.update(() if key in replaced else [work.name])
    freed = sum(size for name, size in stored.items() if name not in lasting)
    freed -= min(freed, _lingering(graph, own.values(), replaced, machine.lanes))
    for key in {key for work in own.values() for key in work.inputs}:
        if (source := graph[key]).rank != rank and source.on_device:
            stored["fetched", key] = source.size
    return running + sum(stored.values()) - freed + _ROUNDING * (len(stored) + 8 * machine.lanes)


def _lingering(
    graph: Mapping[Hashable, Work], own: Iterable[Work], replaced: Collection[Hashable], lanes: int
) -> int:
    """The most bytes of replaced results whose readers are running, or have only just ended."""
    readers = [
        (graph[key].size, work.kernel_seconds + _SHORTEST_TASK)
        for work in own
        for key in work.inputs
        if key in replaced
    ]
    total, left = sum(heapq.nlargest(2 * lanes, (size for size, _ in readers))), _FREEING
    for size, seconds in sorted(readers, key=lambda pair: pair[0] / pair[1], reverse=True):
        total, left = total + ceil(size * min(1, max(0, left) / seconds)), left - seconds
    return total
