"""Between a plan and dask's layers of tasks, in both directions.

A dask array that we hold has a graph of one layer, the *stub*, which stands for a node of the plan.
dask's functions copy a graph to add to it, so with a stub they take constant time. What they have
added becomes a node in turn. Only `lower` makes a graph that has all tasks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da

from graphmgpu.graph._lowering import Layers, fused_layers, layers_of
from graphmgpu.plan._data import Chunked
from graphmgpu.plan._fusion import MOST_SMALL_TASKS, is_small
from graphmgpu.plan._nodes import Foreign, Fused, Node, Operation
from graphmgpu.plan._plan import Plan
from graphmgpu.plan._sharing import identity_of
from graphmgpu.program._machine import Machine
from graphmgpu.program._operand import Operand
from graphmgpu.runtime.dask._arrays import meta_of, new_array
from graphmgpu.runtime.dask._forwarding import Forwarding
from graphmgpu.runtime.dask._graphs import (
    Graph,
    Layer,
    Stub,
    futures_among,
    is_computed,
    listed_tasks,
    origin_of,
    turned_from,
)
from graphmgpu.runtime.dask._placement import place_of
from graphmgpu.runtime.host._files import read_block
from graphmgpu.runtime.tasks._views import Source


def lower(plan: Plan, out: Source | None = None) -> Graph:
    """The one lowering. With `out`, the plan's last operation writes its tiles to that array."""
    layers, dependencies, stored = dict[str, Any](), dict[str, set[str]](), dict[str, Any]()
    for node in plan.nodes:
        if isinstance(node, Foreign):
            for name in node.names:
                layers[name] = node.graph.layers[name]
                dependencies[name] = node.graph.dependencies[name]
                if is_computed(node.graph, name):
                    stored[name] = layers[name]
        elif isinstance(node, Operation | Fused):
            own = lowered(node, out if node is plan.nodes[-1] else None)
            for name, (tasks, inputs) in own.items():
                dependencies[name] = inputs
                layers[name] = Layer(tasks, Chunked(name, node), node.annotations)
    # A persisted array has the name of the lazy one, and takes its place.
    return Graph(layers | stored, dependencies | {name: set() for name in stored})


def lowered(node: Operation | Fused, out: Source | None = None) -> Layers:
    if node.lowered is None:
        is_fused = isinstance(node, Fused)
        node.lowered = fused_layers(node) if is_fused else layers_of(node, out)  # type: ignore[arg-type]
    layers: Layers = node.lowered
    return layers


def lowered_now(x: Operand) -> Operand:
    """For an operation whose algorithm reads or starts other things than its operands."""
    layers = lowered(node := x.data.node).values()
    _note_reads(node, [task for own, _ in layers for task in own.values()])
    return x


def _note_reads(node: Node, tasks: list[Any]) -> None:
    node.clients |= {future.client for future in futures_among(tasks)}
    node.sources = sources = set[object]()
    for task in tasks:
        if place := place_of(task):
            sources.update(place.sources)
        elif getattr(task, "func", None) is read_block:
            sources.add(task.args[0])


def is_one_task(nodes: Sequence[Node], machine: Machine) -> bool:
    """Whether a plan's nodes are short enough to be run as one task."""
    ours = (node for node in nodes if isinstance(node, Operation | Fused))
    layers = (layer for node in ours for layer in lowered(node).values())
    return is_small(nodes, machine) and sum(len(own) for own, _ in layers) <= MOST_SMALL_TASKS


def stub(array: Chunked) -> Graph:
    return Graph({array.name: Stub(array, _graph_for)}, {array.name: set()})


def _graph_for(array: Chunked) -> Graph:
    return lower(Plan.of(array))


def data_of(x: da.Array) -> Chunked:
    value = x._variable.value if isinstance(x, Forwarding) else x
    return data_in(value.dask, value.name)


def plan_of(x: da.Array) -> Plan:
    return Plan.of(data_of(x))


def data_in(graph: Graph, name: str) -> Chunked:
    """An array of a graph as a part of the plan."""
    if ours := _ours(graph, name):
        return ours
    node, inputs = Foreign(), dict[str, Chunked]()
    layers, dependencies = dict[str, Any](), dict[str, set[str]]()
    # A graph that was made by hand may not say which of its layers read which.
    unread = graph.layers.keys() - set[str]().union(*graph.dependencies.values())
    waiting = [x for x in graph.layers if x == name or (x in unread and not _ours(graph, x))]
    while waiting:
        if (each := waiting.pop()) in layers:
            continue
        if ours := _ours(graph, each):
            inputs[each], layers[each], dependencies[each] = ours, Stub(ours, _graph_for), set()
        else:
            layers[each], dependencies[each] = graph.layers[each], graph.dependencies[each]
            waiting += dependencies[each]
    node.graph = Graph(layers, dependencies)
    node.names = [each for each in graph.layers if each in layers and each not in inputs]
    node.read(inputs[each] for each in graph.layers if each in inputs)
    _note_reads(node, [*listed_tasks(graph, node.names)])
    # A persisted array has the name of the lazy one, and of any that a closed cluster had.
    stored = [id(graph.layers[each]) for each in node.names if is_computed(graph, each)]
    node.is_computed = len(stored) == len(node.names)
    node.identity = hash(frozenset((*stored, *map(identity_of, node.inputs))))
    return Chunked(name, node)


def _ours(graph: Graph, name: str) -> Chunked | None:
    origin = origin_of(graph, name)
    return origin if isinstance(origin, Chunked) and origin.name == name else None


def with_stub(x: da.Array) -> da.Array:
    """A plain dask array with the same values."""
    if isinstance(x.dask.layers.get(x.name), Stub):
        return x
    return new_array(stub(data_of(x)), x.name, x.chunks, meta_of(x))


def whole_graph(x: da.Array) -> Graph:
    """Of a plain dask array that may have stubs."""
    layer = x.dask.layers.get(x.name)
    return layer.graph if isinstance(layer, Stub) else _graph_for(data_of(x))


class Unwrapped(NamedTuple):
    data: Chunked
    transposed: bool = False
    conjugated: bool = False


def unwrapped(x: da.Array, conjugates: bool) -> Unwrapped:
    """The array of which a matrix is the transpose, or if asked also the conjugate."""
    data, transposed, conjugated = Unwrapped(data_of(x))
    conjugates = conjugates and x.dtype.kind in "fc"
    while x.ndim == 2 and isinstance(data.node, Foreign):
        if not (turn := turned_from(data.node.graph, data.name, conjugates)):
            break
        graph, parent, is_transpose = turn
        data = data_in(graph, parent)
        transposed, conjugated = transposed ^ is_transpose, conjugated ^ (not is_transpose)
    return Unwrapped(data, transposed, conjugated)
