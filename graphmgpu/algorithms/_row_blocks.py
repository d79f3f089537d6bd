"""A sparse matrix in blocks of rows that the workers keep, and its product with a dense one.

The dense operand is cut into bands, which for a square matrix have the blocks' own rows. A block is
sent only the rows of each band that it reads, picked out on the worker that has that band. Its
columns are numbered as those rows are, once they have been stacked.
"""

from collections.abc import Callable
from copy import copy
from itertools import pairwise
from math import ceil
from typing import Self

import numpy as np

from graphmgpu.algorithms._kept_values import KeptValues
from graphmgpu.algorithms._sparse_parts import by_block
from graphmgpu.backends._base import HostArray
from graphmgpu.backends._sparse._base import Rows
from graphmgpu.kernels._sparse_blocks import kept_block, multiply_block
from graphmgpu.kernels._sparse_rows import bundle, take_rows
from graphmgpu.program._limits import require_size
from graphmgpu.program._machine import Machine
from graphmgpu.program._matrix import Block
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import URGENT, Form, Kept, Value, Whole
from graphmgpu.program.sparse._blocks import block_bytes, task_room
from graphmgpu.program.sparse._parts import sparse_effort
from graphmgpu.program.tiling._edges import Edges, Tiling, even, regular


class RowBlocks(KeptValues):
    def __init__(
        self,
        rows: Rows,
        width: int,
        layout: tuple[Edges, bool],
        machine: Machine,
        wrap: Callable[[HostArray], Operand],
    ) -> None:
        """`wrap` puts an array where the workers can read it."""
        super().__init__(kept=True)
        (self.edges, self.stays), self._wrap, self.dtype = layout, wrap, rows.values.dtype
        self.count, self.shape = len(self.edges) - 1, (self.edges[-1], width)
        is_square = width == self.edges[-1]
        self.bands = self.edges if is_square else even(width, max(1, ceil(width / self.count)))
        self.owner = machine.owners((self.count,))
        self._entries = [*map(slice, *zip(*pairwise(rows.starts[[*self.edges]]), strict=True))]
        #: For each block, the bands that it reads, each with the number of rows if it picks those.
        self.reads: list[dict[int, int | None]] = []
        self._picks: list[dict[int, Operand]] = [{} for _ in self.bands[1:]]
        self._indices, self.widths = list[list[Operand]](), list[int]()
        for block, (top, bottom) in enumerate(pairwise(self.edges)):
            starts = rows.starts[top : bottom + 1]
            columns = self._renumbered(block, rows.columns[self._entries[block]])
            self._indices.append([wrap(starts - starts[0]), wrap(columns)])
        self._take_values(rows.values)

    def _renumbered(self, block: int, columns: HostArray) -> HostArray:
        if self.count == 1:
            self.reads.append(dict.fromkeys(range(len(self._picks))))
            self.widths.append(self.shape[1])
            return columns
        is_read = np.zeros(self.shape[1], bool)
        is_read[columns] = True
        if self.bands is self.edges:  # its own band is on its worker already
            is_read[slice(*self.edges[block : block + 2])] = True
        self.reads.append(reads := {})
        for band, _, numbers in by_block(read := np.flatnonzero(is_read), self.bands):
            is_whole = len(numbers) == self.bands[band + 1] - self.bands[band]
            reads[band] = None if is_whole else len(numbers)
            self._picks[band] |= {} if is_whole else {block: self._wrap(numbers)}
        self.widths.append(len(read))
        return np.take(is_read.cumsum(dtype=np.int32) - 1, columns)

    def _take_values(self, values: HostArray) -> None:
        self._values = [self._wrap(values[entries]) for entries in self._entries]

    def with_values(self, values: HostArray) -> Self:
        """A copy with other values of the same dtype, on the same pattern."""
        (new := copy(self))._drop_values()
        new._take_values(values)
        return new

    def entries(self, block: int) -> int:
        return self._values[block].shape[0]

    def block(self, p: Program, block: int) -> Value | Kept:
        """The argument that gives a call one block."""
        arrays = *self._indices[block], self._values[block]
        call = kept_block, *map(Whole, arrays), self.widths[block], self.stays
        return self._argument(p, Value("values", (block, self.owner(block))), lambda _: call)

    def picks(self, p: Program, band: int, rank: int) -> Value | Kept:
        """The argument for the rows that go from a band to each block."""
        call = bundle, tuple(self._picks[band]), *map(Whole, self._picks[band].values())
        return self._argument(p, Value("picks", (band, rank)), lambda _: call)


def kept_product(p: Program, a: RowBlocks, b: Operand) -> None:
    """A B, in as many columns at a time as a task has room for."""
    machine, itemsize, width = p.options.machine, a.dtype.itemsize, b.as_columns().shape[1]
    heights = np.diff(a.edges)
    column = itemsize * max(1, int((heights + a.widths).max()))
    sizes = [block_bytes(h, a.entries(at), itemsize) for at, h in enumerate(heights.tolist())]
    kept, streamed = (sum(sizes) // machine.workers, 0) if a.stays else (0, max(sizes))
    machine.require(streamed + column)
    most = max(1, (task_room(machine, kept) - streamed) // column)
    columns = regular(width, min(most, p.options.tile or most))
    require_size((len(columns) - 1) * sum(map(len, a.reads)))
    R = p.result(Tiling((a.edges, columns)), range(b.ndim))
    B, band_owner = (
        p.input("b", b.as_columns(), a.bands, columns),
        machine.owners((len(a.bands) - 1,)),
    )

    def picked(band: int, block: int, j: range, count: int | None) -> Block | Value:
        if count is None:
            return B[B.rows[band], j]
        value, owner = Value("pick", (band, block, j.start)), band_owner(band)
        arguments = B[B.rows[band], j], a.picks(p, band, owner), block
        form = Form((count, len(j)), b.dtype, b.on_device)
        p.call(value, take_rows, *arguments, owner=owner, form=form, priority=URGENT)
        return value

    for block, i in enumerate(R.rows):
        for j in R.columns:
            pieces = [picked(band, block, j, n) for band, n in a.reads[block].items() if j]
            effort = sparse_effort(a.entries(block), len(j), a.dtype, streamed + len(j) * column)
            arguments = effort.flops, a.block(p, block), *pieces
            p.call(R[i, j], multiply_block, *arguments, owner=a.owner(block), effort=effort)
