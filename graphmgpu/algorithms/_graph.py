"""Collects the tasks of one operation and turns them into a dask array."""

import operator
import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, product
from math import prod
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.typing import Key

from graphmgpu.algorithms._operand import Chunked, InPlace, Operand
from graphmgpu.backends._base import DType
from graphmgpu.plan._runs import Run
from graphmgpu.plan._tiling import Edges, sizes
from graphmgpu.runtime._accumulator import Arithmetic
from graphmgpu.runtime._placement import List, Task, TaskRef, placed
from graphmgpu.runtime._process import cupy_meta
from graphmgpu.runtime._tasks import build_tile, constant
from graphmgpu.runtime._window import Box, Recipe, Window

Index = tuple[int, ...]


class Graph:
    """`edges` cut the result as a stack of matrices. `axes` lists those that the caller sees,
    in the caller's order; the others have length 1.
    """

    def __init__(self, operation: str, edges: Sequence[Edges], axes: Sequence[int]) -> None:
        # Operands can change in place between calls, so no name is ever used twice.
        self._token = uuid.uuid4().hex
        self._operation = operation
        self.name = f"{operation}-{self._token}"
        self.chunks = tuple(sizes(edges[axis]) for axis in axes)
        self._sizes = [sizes(axis) for axis in edges]
        self._axes = axes
        self._tasks: dict[Key, Task] = {}
        self._inputs: dict[Key, Task] = {}
        self._arrays: list[Any] = []

    def key(self, purpose: str, *index: int) -> Key:
        return (f"{self._operation}-{purpose}-{self._token}", *index)

    def tile_key(self, tile: Index) -> Key:
        return (self.name, *(tile[axis] for axis in self._axes))

    def shapes(self, tile: Index) -> tuple[Index, Index]:
        """A tile's shape in the algorithm, and as the caller sees it."""
        shape = tuple(map(operator.getitem, self._sizes, tile))
        return shape, tuple(shape[axis] for axis in self._axes)

    def add(self, task: Task) -> TaskRef:
        self._tasks[task.key] = task
        return TaskRef(task.key)

    def add_input(self, task: Task) -> TaskRef:
        self._inputs[task.key] = task
        return TaskRef(task.key)

    def add_run(
        self,
        run: Run,
        how: Arithmetic,
        seed: Task | None,
        stages: Sequence[Task],
        *checks: Any,
        turn: float | None = None,
    ) -> None:
        shape, final_shape = self.shapes(run.tile)
        key = self.tile_key(run.tile) if run.final else self.key("sum", *run.tile, run.part)
        sums = List(*(TaskRef(self.key("sum", *run.tile, part)) for part in run.sums))
        arguments = how, shape, final_shape if run.final else None, seed, sums, List(*stages)
        place = None if turn is None else (self.name, turn)
        self.add(placed(key, run.owner, build_tile, *arguments, *checks, turn=place))

    def blocks(
        self, label: str, operand: Operand, edges: Sequence[Edges], workers: int
    ) -> "Blocks":
        if isinstance(operand.data, Chunked) and operand.data.array is not None:
            self._arrays.append(operand.data.array)
        return Blocks(self, label, operand, edges, workers)

    def array(self, dtype: DType, on_device: bool) -> da.Array:
        if dask.config.get("array.query-planning", None):
            raise RuntimeError(
                "graphmgpu builds task graphs, which dask's array.query-planning does not accept; "
                "turn that setting off before dask.array is imported"
            )
        # There are always two layers: dask merges a layer that depends on none into the one that
        # uses it, by a route that does not ask tasks whether they may be fused.
        inputs = f"{self._operation}-inputs-{self._token}"
        below = HighLevelGraph.from_collections(
            inputs, MaterializedLayer(self._inputs), dependencies=self._arrays
        )
        graph = HighLevelGraph(
            {**below.layers, self.name: MaterializedLayer(self._tasks)},
            {**below.dependencies, self.name: {inputs, *below.dependencies[inputs]}},
        )
        ndim = len(self.chunks)
        meta = cupy_meta(ndim, dtype) if on_device else np.empty((0,) * ndim, dtype)
        return da.Array(graph, self.name, self.chunks, meta=meta)


class Blocks:
    """An operand cut at the plan's edges. No rechunking happens: a block names the parts of the
    chunks that it covers, and the task that uses it reads them in place or gathers them.
    """

    def __init__(
        self, graph: Graph, label: str, operand: Operand, edges: Sequence[Edges], workers: int
    ) -> None:
        self._graph = graph
        self._label = label
        self._operand = operand
        self._workers = workers
        # An axis of length 1 is broadcast: every tile along it is the same one.
        self._edges = [(0, 1) if n == 1 else e for n, e in zip(operand.shape, edges, strict=True)]
        self._made: dict[Index, Task] = {}
        self._chunk_edges: Callable[[int], Edges] = cache(self._edges_of_chunks)

    def __call__(self, index: Index, reader: int) -> Task:
        """The argument that gives a task this block. Its first reader holds embedded data."""
        window = self._made.get(index)
        if window is None:
            own = tuple(at if len(e) > 2 else 0 for at, e in zip(index, self._edges, strict=True))
            window = self._made.get(own) or self._window(own, reader)
            self._made[index] = self._made[own] = window
        return window

    def _window(self, index: Index, reader: int) -> Task:
        data, axes = self._operand.data, self._operand.axes
        shown = [axes.index(axis) for axis in range(len(self._operand.stored_shape))]
        box = tuple(slice(*self._edges[at][index[at] : index[at] + 2]) for at in shown)
        shape = _shape(box)
        origin = (0,) * len(shape)
        if isinstance(data, InPlace):
            return Task(None, Window, Recipe(shape, ((origin, box),), axes), data.source)
        if isinstance(data, Chunked):
            pieces = [
                self._piece(data, index, overlaps)
                for overlaps in product(*map(self._overlaps, range(len(box)), box))
            ]
            parts = tuple((at, part) for at, part, _ in pieces)
            return Task(None, Window, Recipe(shape, parts, axes), *(ref for _, _, ref in pieces))
        key = self._graph.key(self._label, *index)
        ref = self._graph.add_input(placed(key, reader, constant, data.array[(*box, ...)]))
        return Task(None, Window, Recipe(shape, ((origin, _whole(shape)),), axes), ref)

    def _edges_of_chunks(self, axis: int) -> Edges:
        assert isinstance(self._operand.data, Chunked)
        return tuple(accumulate(self._operand.data.chunks[axis], initial=0))

    def _overlaps(self, axis: int, span: slice) -> list[tuple[int, int, slice]]:
        """For each chunk that a span meets: its number, its place in the span, and the overlap."""
        edges, found = self._chunk_edges(axis), []
        for chunk in range(bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop)):
            start, stop = max(span.start, edges[chunk]), min(span.stop, edges[chunk + 1])
            if start < stop:
                overlap = slice(start - edges[chunk], stop - edges[chunk])
                found.append((chunk, start - span.start, overlap))
        return found

    def _piece(
        self, data: Chunked, index: Index, overlaps: Sequence[tuple[int, int, slice]]
    ) -> tuple[Index, Box, TaskRef]:
        chunk, origin, part = zip(*overlaps, strict=True) if overlaps else ((), (), ())
        ref, shape = TaskRef((data.name, *chunk)), _shape(part)
        whole = prod(extents[at] for extents, at in zip(data.chunks, chunk, strict=True))
        if self._workers > 1 and 2 * prod(shape) <= whole:
            # Cut where the chunk is, so that only this part travels.
            key = self._graph.key(f"{self._label}-part", *index, *chunk)
            ref = self._graph.add_input(Task(key, operator.getitem, ref, part))
            part = _whole(shape)
        return origin, part, ref


def _shape(box: Box) -> Index:
    return tuple(span.stop - span.start for span in box)


def _whole(shape: Index) -> Box:
    return tuple(slice(0, extent) for extent in shape)
