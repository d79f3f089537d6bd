"""Which worker makes each tile, and which takes each product of tiles.

The largest matrix stays where it is. Usually that is the result, so the owner of a tile takes all
of its steps. If an operand is much larger, as in a tall product or a narrow solve, each product
goes to the owner of that operand's tile, and partial sums travel instead.
"""

from collections.abc import Iterable
from math import prod

import numpy as np

from graphmgpu.program._machine import Machine
from graphmgpu.program._matrix import Block, Label, TiledMatrix
from graphmgpu.program._ownership import period_of
from graphmgpu.program._program import MatrixSteps, TileSteps
from graphmgpu.program._steps import Gemm, Panel, Step, Trsm, Value, reads_of
from graphmgpu.program.passes._dependencies import Dependencies
from graphmgpu.program.tiling._dense import DOMINANT
from graphmgpu.program.tiling._edges import counts

#: The row or column of tiles that a panel is a part of, or a block that is read by itself.
Line = tuple[Label, tuple[range, ...]]


class Owners:
    def __init__(self, machine: Machine, made: MatrixSteps, deps: Dependencies) -> None:
        result = made.matrix
        #: The operand that stays, if one does, and whether it is the left one of the products.
        self.staying, self._on_the_left = _staying(made)
        if self.staying:
            self._holder = self.staying.usual_owners(machine)
        self._usual = usual = result.usual_owners(machine)
        self._period = result.triangular and machine.has_many_hosts and period_of(machine.workers)
        by_column = made.tiling.owned_by_columns and machine.owners((1, len(result.columns)))

        def owner_of(tile: TileSteps) -> int:
            last = tile.steps[-1] if tile.steps else None
            if self.staying and isinstance(last, Trsm) and last.a.matrix == self.staying.label:
                return self._holder(*self.staying.index_of(last.a))
            return by_column(0, tile.index[-1]) if by_column else usual(*tile.index)

        #: The rank of each tile, in the program's order.
        self.ranks = list(map(owner_of, made.tiles))
        self._deps, self._counts = deps, counts(*result.edges)

    def of_products(self, step: Gemm) -> list[int] | None:
        """For each tile of a step, the rank that takes it. None means the result's owner."""
        block = step.a if self._on_the_left else step.b
        if not (self.staying and isinstance(block, Block) and block.matrix == self.staying.label):
            return None
        i, j = self.staying.index_of(block)
        along_a_row = block.inner_axis(self._on_the_left) == -1
        return [self._holder(i, k) if along_a_row else self._holder(k, j) for k in step.tiles]

    def helper_of(self, i: int, j: int) -> int | None:
        """Where the diagonal of a triangle cuts the grid, the workers on one side of it have one
        tile more than those on the other. So the owner of the zeros at (j, i) helps with (i, j).
        """
        on_the_diagonal = self._period and i != j and i // self._period == j // self._period
        return self._usual(j, i) if on_the_diagonal else None

    def wait_for_each_other(self) -> bool:
        """Whether any worker needs a tile or a partial sum that another makes."""
        if self.staying or not any(self._deps.boxes):
            return bool(self.staying)
        ranks = np.zeros(self._counts, int)
        ranks[tuple(np.transpose(self._deps.indices))] = self.ranks
        pairs = zip(self.ranks, self._deps.boxes, strict=True)
        return any((ranks[box] != rank).any() for rank, boxes in pairs for box in boxes)


def line_of(read: Block | Panel) -> Line:
    if isinstance(read, Block):
        return read.matrix, read.spans
    spans = list(read.block.spans)
    spans[read.block.inner_axis(read.on_the_left)] = range(0)
    return read.block.matrix, tuple(spans)


def read_by_neighbours(
    steps: Iterable[Iterable[Step]], ranks: Iterable[int], machine: Machine
) -> set[tuple[Line, int]]:
    """The lines that several workers of one host read, each with that host. Each of `ranks` runs
    one list of steps.
    """
    readers: dict[tuple[Line, int], int] = {}
    reads = (
        ((line_of(read), machine.host_of(rank)), rank)
        for own, rank in zip(steps, ranks, strict=True)
        for step in own
        for read in reads_of(step)
        if not isinstance(read, Value)
    )
    return {line for line, rank in reads if readers.setdefault(line, rank) != rank}


def _staying(made: MatrixSteps) -> tuple[TiledMatrix | None, bool]:
    if len(made.factors) < 2 or len(made.matrix.edges) > 2:
        return None, True
    largest, size = max(made.factors, key=_entries), prod(made.matrix.operand.shape)
    stays = largest is not made.matrix and _entries(largest) >= DOMINANT * size
    return largest if stays else None, largest is made.factors[0]


def _entries(matrix: TiledMatrix) -> float:
    return prod(matrix.operand.shape) / (2 if matrix.triangular else 1)
