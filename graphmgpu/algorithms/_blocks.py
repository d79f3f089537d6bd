"""The blocks of an operand, as arguments for tasks."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, product
from math import prod

from graphmgpu.algorithms._graph import Graph, Index
from graphmgpu.algorithms._operand import Chunked, InPlace, Operand
from graphmgpu.plan._tiling import Edges
from graphmgpu.runtime._placement import List, Task, TaskRef
from graphmgpu.runtime._tasks import constant
from graphmgpu.runtime._window import Box, Recipe, Window


class Blocks:
    """An operand cut at the plan's edges. No rechunking happens: a block names the parts of the
    chunks that it covers, and the task that uses it reads them in place or gathers them.
    """

    def __init__(
        self, graph: Graph, label: str, operand: Operand, edges: Sequence[Edges], workers: int
    ) -> None:
        graph.reads(operand)
        self._graph = graph
        self._label = label
        self._operand = operand
        self._workers = workers
        # An axis of length 1 is broadcast: every tile along it is the same one.
        self._edges = [(0, 1) if n == 1 else e for n, e in zip(operand.shape, edges, strict=True)]
        self._made: dict[Index, Task] = {}
        self._panels: dict[tuple[Index, Sequence[int], Index], Task] = {}
        chunks = operand.data.chunks if isinstance(operand.data, Chunked) else ()
        self._chunk_edges = [tuple(accumulate(extents, initial=0)) for extents in chunks]

    def __call__(self, index: Index, reader: int) -> Task:
        """The argument that gives a task this block. Its first reader holds embedded data."""
        window = self._made.get(index)
        if window is None:
            own = tuple(at if len(e) > 2 else 0 for at, e in zip(index, self._edges, strict=True))
            window = self._made.get(own) or self._window(own, reader)
            self._made[index] = self._made[own] = window
        return window

    def row(self, index: Index, steps: Sequence[int], reader: int) -> Task:
        """The blocks (*index, k) for k in `steps`, as a list."""
        return self._panel(index, steps, (), reader)

    def column(self, index: Index, steps: Sequence[int], reader: int) -> Task:
        """The blocks (*index[:-1], k, index[-1]) for k in `steps`, as a list."""
        return self._panel(index[:-1], steps, index[-1:], reader)

    def _panel(self, before: Index, steps: Sequence[int], after: Index, reader: int) -> Task:
        # Tasks share their panels, so that building a graph does not cost one step per product.
        key = before, steps, after
        if key not in self._panels:
            self._panels[key] = List(*[self((*before, k, *after), reader) for k in steps])
        return self._panels[key]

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
        ref = self._graph.add(key, reader, constant, data.array[(*box, ...)])
        return Task(None, Window, Recipe(shape, ((origin, _whole(shape)),), axes), ref)

    def _overlaps(self, axis: int, span: slice) -> list[tuple[int, int, slice]]:
        """For each chunk that a span meets: its number, its place in the span, and the overlap."""
        edges, found = self._chunk_edges[axis], []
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
            ref = self._graph.add_unplaced(key, operator.getitem, ref, part)
            part = _whole(shape)
        return origin, part, ref


def _shape(box: Box) -> Index:
    return tuple(span.stop - span.start for span in box)


def _whole(shape: Index) -> Box:
    return tuple(slice(0, extent) for extent in shape)
