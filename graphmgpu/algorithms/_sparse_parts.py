"""The parts of a sparse triangle, and the arrays that they are made of.

A part is a triangle itself. It has a row of the identity for each entry of x in its halo, so that
solving it with those entries in b's place gives its own. The halo comes first in a lower triangle
and last in an upper one.
"""

from collections.abc import Callable, Iterator
from copy import copy
from itertools import pairwise
from typing import Self

import numpy as np

from graphmgpu.algorithms._kept_values import KeptValues
from graphmgpu.backends._base import HostArray
from graphmgpu.backends._sparse._base import Triangle
from graphmgpu.kernels._sparse_rows import bundle
from graphmgpu.kernels._sparse_solves import Indices, Values, analysed
from graphmgpu.program._machine import Machine
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Kept, Value, Whole
from graphmgpu.program.sparse._partition import Partition, Partitioner
from graphmgpu.program.sparse._parts import lay_out_parts
from graphmgpu.program.tiling._edges import Edges


def _with_halo(triangle: Triangle, own: HostArray, halo: HostArray) -> HostArray:
    if not len(halo):
        return own
    return np.concatenate((halo, own) if triangle.lower else (own, halo), dtype=own.dtype)


def own_rows(partition: Partition, part: int, lower: bool) -> slice:
    top = len(partition.halos[part]) if lower else 0
    return slice(top, top + partition.edges[part + 1] - partition.edges[part])


def _indices_of(triangle: Triangle, partition: Partition, part: int) -> tuple[HostArray, HostArray]:
    if partition.count == 1:
        return triangle.rows.starts, triangle.rows.columns
    halo, span = partition.halos[part], np.arange(*partition.edges[part : part + 2])
    numbers = np.empty(triangle.n, np.int32)
    numbers[_with_halo(triangle, span, halo)] = np.arange(len(span) + len(halo))
    lengths = _with_halo(triangle, partition.lengths(part), np.full(len(halo), not triangle.unit))
    diagonal = numbers[halo[: 0 if triangle.unit else None]]
    columns = _with_halo(triangle, numbers[partition.places_read(part)], diagonal)
    return np.append(0, lengths.cumsum()), columns


def _values_of(triangle: Triangle, partition: Partition, part: int) -> HostArray:
    ones = np.ones(0 if triangle.unit else len(partition.halos[part]), np.int8)
    return _with_halo(triangle, triangle.rows.values[partition.entries(part)], ones)


def by_block(numbers: HostArray, edges: Edges) -> Iterator[tuple[int, slice, HostArray]]:
    """For each block that has some of these sorted numbers: which of them, and where in it."""
    for block, (first, end) in enumerate(pairwise(np.searchsorted(numbers, edges).tolist())):
        if first < end:
            yield block, slice(first, end), (numbers[first:end] - edges[block]).astype(np.int32)


class Parts(KeptValues):
    """With `kept`, the parts are analysed once and stay on the workers."""

    def __init__(
        self,
        triangle: Triangle,
        count: int | None,
        machine: Machine,
        wrap: Callable[[HostArray], Operand],
        kept: bool,
    ) -> None:
        """`wrap` puts an array where the workers can read it."""
        super().__init__(kept)
        self._wrap = wrap
        starts, columns, values = triangle.rows
        partitioner = Partitioner(starts, columns, triangle.unit)
        self.layout = lay_out_parts(partitioner, values.itemsize, machine, count, kept)
        self.partition = at = self.layout.partition
        parts = range(at.count)
        self._indices = [[*map(wrap, _indices_of(triangle, at, part))] for part in parts]

        #: For each part, the parts whose entries of x it reads, in the order of its halo.
        self.sources: list[list[int]] = [[] for _ in parts]
        #: If rows change places, the blocks of b that have a part's rows, and which of them.
        self.homes: list[list[tuple[int, slice]]] = [[] for _ in parts]
        self._picks: list[dict[tuple[str, int], Operand]] = [{} for _ in parts]
        for part in parts:
            for source, _, numbers in by_block(at.halos[part], at.edges):
                self.sources[part].append(source)
                self._picks[source]["x", part] = wrap(numbers)
            if not isinstance(rows := at.rows(part), slice):
                for home, span, numbers in by_block(rows, at.edges):
                    self.homes[part].append((home, span))
                    self._picks[home]["b", part] = wrap(numbers)
        self._take_values(triangle)

    def _take_values(self, triangle: Triangle) -> None:
        self.lower, self._unit, at = triangle.lower, triangle.unit, self.partition
        self._values = [self._wrap(_values_of(triangle, at, part)) for part in range(at.count)]

    def with_values(self, triangle: Triangle) -> Self:
        """A copy with other values, which shares this one's analysis."""
        (new := copy(self))._drop_values()
        new._take_values(triangle)
        return new

    def values(self, p: Program, part: int, rank: int) -> Value | Kept:
        """The argument that gives a call the matrix of one part."""

        def indices(p: Program) -> tuple[object, ...]:
            form = self._values[part].shape[0], self.lower, self._unit
            return Indices, *map(Whole, self._indices[part]), *form

        def values(p: Program) -> tuple[object, ...]:
            pattern = self._argument(p, Value("indices", (part, rank)), indices)
            return analysed if self.kept else Values, pattern, Whole(self._values[part])

        return self._argument(p, Value("values", (part, rank)), values)

    def picks(self, p: Program, part: int, rank: int) -> Value | Kept:
        """A call's argument for the rows that go from a part, or its block of b, to others."""
        picks = self._picks[part]
        call = bundle, tuple(picks), *map(Whole, picks.values())
        return self._argument(p, Value("picks", (part, rank)), lambda _: call)

    def picked(self, part: int, which: tuple[str, int]) -> int:
        """How many rows one of a part's picks has."""
        return self._picks[part][which].shape[0]
