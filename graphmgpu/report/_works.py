"""From a dask graph to the cost model's: each task gets a worker, a size and its costs."""

import operator
from collections.abc import Hashable, Mapping
from math import prod
from typing import Any, NamedTuple

from dask.core import toposort
from dask.typing import Key

from graphmgpu.kernels._calls import run_call
from graphmgpu.program._costs import Costs
from graphmgpu.program._emulation import summary
from graphmgpu.program._hardware import Hardware
from graphmgpu.program._work import Work
from graphmgpu.report._outline import Outline, regrouped
from graphmgpu.runtime.dask._arrays import as_sent
from graphmgpu.runtime.dask._graphs import TaskRef, array_name
from graphmgpu.runtime.dask._placement import place_of
from graphmgpu.runtime.dask._replicas import hold, make_room
from graphmgpu.runtime.tasks._copies import constant
from graphmgpu.runtime.tasks._tile import run_tile
from graphmgpu.runtime.tasks._views import part_of

_UNKNOWN = -1


class Found(NamedTuple):
    """Where a result that exists is."""

    rank: int
    spilled: bool


def _fill(
    work: Work,
    costs: Costs,
    graph: Mapping[Any, Work],
    tasks: Any,
    function: object,
    arguments: Any,
) -> None:
    """Fill in the costs of one of our placed tasks, whose first argument says what it does."""
    if function is run_tile:
        costs.of_tile_task(work, arguments[0])
    elif function is run_call:
        values = (graph[each.key] for each in arguments if isinstance(each, TaskRef))
        costs.of_call(work, arguments[0], sum(x.size for x in values if not x.on_device))
    elif function is operator.getitem:  # it picks one of a call's results
        call = tasks[arguments[0].key].args[0]
        form, work.passes_on = call.forms[arguments[1]], True
        work.size, work.itemsize = prod(form.shape) * form.dtype.itemsize, form.dtype.itemsize
        work.on_device = form.on_device
    elif function is constant:
        work.size = arguments[0].nbytes
    elif function is hold:
        source, work.passes_on = graph[arguments[0].key], True
        work.size, work.itemsize, work.on_device = source.size, source.itemsize, source.on_device
    elif function is make_room:
        work.drops = [key for key in arguments[0] if key in graph]


def works_of(
    outline: Outline, hardware: Hardware, found: Mapping[Key, Found]
) -> tuple[dict[Hashable, Work], list[str]]:
    """Also returns remarks on what the costs leave out."""
    tasks, existing = as_sent(outline.tasks, outline.outputs)
    machine, places = hardware.machine, {key: at for at, key in enumerate(outline.tasks)}
    graph: dict[Any, Work] = {}
    costs, foreign, partial_sums = Costs(hardware), 0, set[Key]()
    owners = {
        name: machine.owners((*map(len, array.chunks),)) for name, array in outline.arrays.items()
    }

    def tile(key: Any, work: Work) -> Work:
        """What the chunks of its array say of a result."""
        if isinstance(key, tuple) and (array := outline.arrays.get(key[0])):
            work.itemsize, work.on_device = array.dtype.itemsize, array.on_device and machine.cuda
            work.size = work.itemsize * prod(
                axis[at] for axis, at in zip(array.chunks, key[1:], strict=True)
            )
            if work.rank == _UNKNOWN and work.ready:
                work.rank = owners[key[0]](*key[1:])
        return work

    for key in existing:
        rank, spilled = found.get(key, (_UNKNOWN, False))
        graph[key] = tile(key, Work(rank, ready=True, spilled=spilled))
    order = toposort(tasks, {key: task.dependencies - existing for key, task in tasks.items()})
    for key in order:
        task = tasks[key]
        # They are in the schedule's order, so that the result does not change between runs.
        inputs = sorted(task.dependencies, key=lambda other: places.get(other, -1))
        graph[key] = work = Work(_UNKNOWN, inputs, name=key, priority=places.get(key, -1))
        if place := place_of(task):
            work.rank = place.owner % machine.workers
            work.priority = -2 if place.urgent else work.priority
            _fill(work, costs, graph, tasks, place.function, task.args)
            if place.function is run_tile and not (own := task.args[0]).final:
                # A tile's partial sums follow each other. One may linger while the next is made.
                partial_sums.add(key)
                work.name = array_name(key), own.target, own.part % 2
            if len(sums := [other for other in inputs if other in partial_sums]) > 1:
                for other in sums:  # these are all held at once
                    graph[other].name = other
            continue
        sources = [graph[other] for other in inputs if graph[other].rank != _UNKNOWN]
        if sources:
            work.rank = max(sources, key=operator.attrgetter("size")).rank
        function = getattr(task, "func", None)
        if function is part_of:
            whole, box = graph[inputs[0]], task.args[1]
            work.itemsize, work.on_device = whole.itemsize, whole.on_device
            work.size = whole.itemsize * prod(span.stop - span.start for span in box)
        else:
            work.free = function is regrouped
            foreign += not work.free
            tile(key, work)
    # What has no place yet is made where it is first needed.
    for key in reversed([*existing, *order]):
        work = graph[key]
        work.rank = max(work.rank, 0)
        for other in work.inputs:
            if graph[other].rank == _UNKNOWN:
                graph[other].rank = work.rank
    if foreign:
        note = f"{foreign} tasks are dask's own; their arithmetic and memory are left out."
        costs.caveats[note] = None
    if costs.emulation:
        total = max(costs.emulation.total(), int(sum(work.flops for work in graph.values())))
        costs.caveats = {summary(costs.emulation, total): None} | costs.caveats
    in_order = sorted(graph.items(), key=lambda item: places.get(item[0], -1))
    return dict(in_order), list(costs.caveats)
