"""dask's task objects and layered graphs. The rest of the package uses them through this module."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import dask
import numpy as np
from dask._task_spec import Alias, DataNode, List, Task, TaskRef
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph as Graph
from dask.highlevelgraph import MaterializedLayer
from dask.typing import Key
from distributed import Future

# Beside what is defined here.
__all__ = ["Alias", "DataNode", "Graph", "List", "Task", "TaskRef"]


class Layer(MaterializedLayer):
    """`origin` says what the tasks were made from. It is not sent to a cluster."""

    def __init__(self, tasks: dict[Key, Any], origin: object, annotations: Any = None) -> None:
        self.mapping, self.origin = tasks, origin
        self.annotations, self.collection_annotations = annotations, None

    def __reduce__(self) -> tuple[Any, ...]:
        return MaterializedLayer, (self.mapping, self.annotations, self.collection_annotations)


class Stub(Layer):
    """It stands for a whole graph, which is made from its origin when it is first needed."""

    def __init__(self, origin: Any, make: Callable[[Any], Graph]) -> None:
        self.origin, self._make = origin, make
        self.annotations = self.collection_annotations = None

    @cached_property
    def graph(self) -> Graph:
        return self._make(self.origin)

    @cached_property
    def mapping(self) -> dict[Key, Any]:  # type: ignore[override]
        return all_tasks(self.graph)


def new_graph(
    name: str, tasks: dict[Key, Any], inputs: Mapping[str, Graph], origin: object = None
) -> Graph:
    """`inputs` are the arrays that the tasks read, by name. Declaring those very names keeps dask
    from fusing their keys away.
    """
    layer = Layer(tasks, origin, dask.get_annotations().copy() or None)
    layers, dependencies = dict[str, Any](), dict[str, set[str]]()
    for graph in inputs.values():
        layers |= graph.layers
        dependencies |= graph.dependencies
    return Graph(layers | {name: layer}, dependencies | {name: set(inputs)})


def origin_of(graph: Graph, name: str) -> object:
    return getattr(graph.layers.get(name), "origin", None)


def is_computed(graph: Graph, name: str) -> bool:
    """Whether an array's chunks exist already: it is persisted, or is made of arrays in memory."""
    layer = graph.layers[name]
    if graph.dependencies[name] or not isinstance(layer, MaterializedLayer):
        return False
    return not isinstance(next(iter(layer.mapping.values()), None), Task | tuple)


def with_stored_replaced(graph: Graph, chunks: Mapping[Key, Any]) -> Graph:
    """The graph with other values or tasks for some of the chunks that exist already."""
    layers = dict(graph.layers)
    for name, layer in graph.layers.items():
        if is_computed(graph, name) and any(key in chunks for key in layer):
            layers[name] = MaterializedLayer({key: chunks.get(key, x) for key, x in layer.items()})
    return Graph(layers, graph.dependencies)


def aliased(task: Any) -> Key | None:
    """The key for which an entry of a graph is only another name."""
    if isinstance(task, Alias):
        return task.target
    return task if type(task) is tuple and task and type(task[0]) is str else None


def literal(value: object) -> DataNode:
    """An argument that a task is given as it is, whatever it holds."""
    return DataNode(None, value)


def listed_tasks(graph: Graph, names: Iterable[str] | None = None) -> Iterator[Any]:
    """The tasks that exist as objects. dask makes those of its own array functions on demand."""
    for name in graph.layers if names is None else names:
        if isinstance(layer := graph.layers[name], MaterializedLayer):
            yield from layer.mapping.values()


def futures_among(tasks: Iterable[object]) -> list[Future[Any]]:
    return [task for task in tasks if isinstance(task, Future) and task.client]


def futures_in(graph: Graph) -> list[Future[Any]]:
    return futures_among(listed_tasks(graph))


def array_name(key: Key) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def tasks_of(graph: Graph, name: str) -> Mapping[Key, Any]:
    """The tasks of one array, without those that it reads."""
    return graph.layers[name]


def all_tasks(graph: Graph) -> dict[Key, Any]:
    return {key: task for layer in graph.layers.values() for key, task in layer.items()}


def turned_from(graph: Graph, name: str, conjugates: bool) -> tuple[Graph, str, bool] | None:
    """If a matrix is dask's transpose of another, or if asked its conjugate: the graph and the name
    of that other, and whether it is the transpose.
    """
    if not isinstance(layer := graph.layers.get(name), Blockwise):
        return None
    function, own = getattr(layer.task, "func", None), layer.output_indices
    parent, indices = layer.indices[0] if layer.indices else (None, None)
    is_transpose = bool(function is np.transpose and indices and indices[::-1] == own)
    is_conjugate = function is np.conjugate and [*layer.indices] == [(parent, own)]
    if not (is_transpose or (conjugates and is_conjugate)):
        return None
    layers, dependencies = dict(graph.layers), dict(graph.dependencies)
    del layers[name], dependencies[name]
    return Graph(layers, dependencies), str(parent), is_transpose
