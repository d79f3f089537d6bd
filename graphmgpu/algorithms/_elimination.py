"""P A = L U, and applying P."""

from functools import partial
from operator import attrgetter

import dask.array as da

from graphmgpu.algorithms._blocks import Blocks
from graphmgpu.algorithms._crossings import Crossings
from graphmgpu.algorithms._graph import Graph
from graphmgpu.algorithms._layer import operation
from graphmgpu.algorithms._operand import Chunked, Operand
from graphmgpu.backends._base import DType
from graphmgpu.plan._elimination import is_roomy, plan_elimination, plan_strips
from graphmgpu.plan._machine import Machine
from graphmgpu.plan._tiling import sizes
from graphmgpu.runtime._accumulator import Arithmetic
from graphmgpu.runtime._elimination import (
    INDEX,
    Step,
    eliminate,
    later_places,
    places_of,
    record,
    reorder,
)
from graphmgpu.runtime._outlet import Form
from graphmgpu.runtime._placement import Task, TaskRef
from graphmgpu.runtime._vectors import from_vectors
from graphmgpu.runtime._window import Source


@operation
def lu(
    a: Operand,
    dtype: DType,
    machine: Machine,
    tile: int | None,
    on_device: bool,
    keep_strips: bool,
    *,
    sink: Source | None = None,
) -> da.Array:
    """Both triangles, in strips of whole columns. `keep_strips` keeps them on the devices until
    the last is factored, though the result is for the host.
    """
    n, on_device = a.shape[0], on_device or a.on_device
    resident = on_device or keep_strips
    plan = plan_elimination(a.layout, dtype.itemsize, machine, tile, resident)
    machine.require(plan.working_bytes)
    how = Arithmetic(dtype, resident, plan.staging, alpha=-1, lower=True, unit_diagonal=True)

    graph, columns = Graph("lu-factor", plan.edges, (0, 1), sink), plan.inner
    owners = {run.tile[1]: run.owner for run in plan.runs}
    stored = Chunked(graph.name_for("strip"), ((n + 1,), sizes(columns)))
    strips = Operand(stored, (n + 1, n), dtype, resident, (0, 1))
    crossings = Crossings(graph, plan.window_bytes, a.layout.held_bytes + strips.layout.held_bytes)
    a_block = Blocks(graph, "a", a, plan.edges, machine, crossings)
    edges = (0, n + 1), columns
    strip = Blocks(graph, "l", strips, edges, machine, crossings, lambda _, j: owners[j])
    roomy, records = is_roomy(n, dtype.itemsize, machine, resident), list[TaskRef]()

    for number, run in enumerate(plan.runs):
        crossings.turn = turn = number / (len(plan.runs) + 1)
        j, owner = run.tile[1], run.owner
        steps = [
            Task(None, Step, slice(*columns[k : k + 2]), strip((0, k), owner), records[k])
            for k in run.steps
        ]
        seed = a_block(run.tile, owner) if run.seeded else TaskRef(graph.key("sum", j, *run.sums))
        # Each strip that is begun takes room, so few are begun ahead of the one being factored.
        ahead = j - machine.workers - 1
        gate = records[ahead] if run.seeded and ahead >= 0 and not roomy else None
        key = graph.key("strip", 0, j) if run.final else graph.key("sum", j, run.part)
        arguments = how, graph.shapes(run.tile)[0], columns[j] if run.final else None, seed, gate
        task = graph.add(key, owner, eliminate, *arguments, *steps, turn=turn)
        crossings.served(owner, task)
        if run.final:
            before, key = records[-1] if records else None, graph.key("record", j)
            records.append(graph.add(key, owner, record, task, before, turn=turn, urgent=True))

    # LAPACK's L has had the later swaps too.
    for j, owner in owners.items():
        form = Form(graph.shapes((0, j))[1], dtype, on_device, graph.sink_of((0, j)))
        places = Task(None, later_places, records[j], records[-1])
        source = strip((0, j), owner) if n else 0
        graph.add(graph.tile_key((0, j)), owner, reorder, how, form, source, places, turn=1)
    return graph.array(dtype, on_device, by_product=records[-1].key)


@operation
def pivots(factors: Operand, machine: Machine, on_device: bool) -> da.Array:
    """Of a result of `lu`, with no need for its tiles."""
    data, n = factors.data, factors.shape[0]
    assert isinstance(data, Chunked)
    assert data.array is not None
    graph, last = Graph("lu-pivots", [(0, n)], (0,)), data.array.dask.layers[data.name].by_product
    graph.reads(factors)
    arguments = Form((n,), INDEX, on_device), attrgetter("pivots"), TaskRef(last)
    graph.add(graph.tile_key((0,)), 0, from_vectors, *arguments, urgent=True)
    return graph.array(INDEX, on_device)


@operation
def permuted(
    b: Operand | None,
    piv: Operand,
    back: bool,
    dtype: DType,
    machine: Machine,
    on_device: bool,
    *,
    sink: Source | None = None,
) -> da.Array:
    """P b, or with `back` P' b. With no `b`, P itself."""
    n, on_device = piv.shape[0], on_device or bool(b and b.on_device)
    shown = (0,) if b and b.ndim == 1 else (0, 1)
    b = b.with_axis(1) if b and b.ndim == 1 else b
    plan = plan_strips((n, b.shape[1] if b else n), dtype.itemsize, machine, None, on_device)
    machine.require(plan.working_bytes)
    how, graph = (
        Arithmetic(dtype, on_device, plan.staging),
        Graph("permute", plan.edges, shown, sink),
    )
    whole = Blocks(graph, "piv", piv, [(0, n)], machine)((0,), 0)
    arguments = Form((n,), INDEX, False), partial(places_of, back), whole
    places = graph.add(graph.key("places"), 0, from_vectors, *arguments, urgent=True)
    block = Blocks(graph, "b", b, plan.edges, machine) if b else None
    for run in plan.runs:
        source = block(run.tile, run.owner) if block else plan.inner[run.tile[1]]
        form = Form(graph.shapes(run.tile)[1], dtype, on_device, graph.sink_of(run.tile))
        graph.add(graph.tile_key(run.tile), run.owner, reorder, how, form, source, places)
    return graph.array(dtype, on_device)
