"""The rules of a tile program, each checked at the line of the algorithm that could break it.

The passes schedule the matrices that steps make in *turns*, in the order of their first tiles. For
each tile and value, the verifier keeps the first turn in which a step may read it.
"""

from collections.abc import Iterable
from itertools import count, product, repeat
from math import floor, inf
from typing import NoReturn

from graphmgpu.program import _steps as steps
from graphmgpu.program._matrix import Block, Index, Label, TiledMatrix
from graphmgpu.program._steps import Gemm, Shape, Start, Step, Value
from graphmgpu.program.tiling._edges import Edges, counts

_TOO_LATE = "which needs a matrix that was begun later, or a tile that a call makes from this one"


class WrongProgram(Exception):
    """An algorithm has broken a rule of tile programs."""


def refuse(subject: object, rule: str) -> NoReturn:
    raise WrongProgram(f"{subject}: {rule}")


class Verifier:
    def __init__(self) -> None:
        self.values: dict[Value, float] = {}
        self._tiles: dict[Label, dict[Index, float]] = {}  # of each result and temporary
        self._blocks: dict[object, float] = {}  # those that have been read
        self._matrices: dict[str, TiledMatrix] = {}
        self.turns: dict[Label, int] = {}
        self._open: tuple[Block, Index, Shape, int] | None = None  # the tile that may get steps

    def declare(self, matrix: TiledMatrix, is_made: bool) -> None:
        name, shape, edges = matrix.label.name, matrix.operand.shape, matrix.edges
        if self._matrices.setdefault(name, matrix) is not matrix:
            refuse(name, "two matrices have this name")
        if [x[-1] if x[1:] and not x[0] and sorted(x) == [*x] else -1 for x in edges] != [*shape]:
            refuse(name, f"its edges {edges} must rise from 0 to its shape {shape}")
        if is_made:
            self._tiles[matrix.label] = {}

    def tile(self, target: Block) -> Index:
        self._close()
        if len(index := self._write(target, inf)) < 2:
            refuse(target, "a tile that steps make must have rows and columns")
        turn = self.turns.setdefault(target.matrix, len(self.turns) + 1)
        self._open = target, index, target.shape, turn
        return index

    def call(self, results: Iterable[Block | Value], arguments: Iterable[object]) -> None:
        self._close()
        turn = self._turn_of(arguments)
        for each in results:
            if isinstance(each, Block):  # within a turn, the passes follow only a call's values
                self._write(each, floor(turn) + 0.5)
            elif each in self.values:
                refuse(each, "this value is made twice")
            else:
                self.values[each] = turn

    def step(self, target: Block, step: Step | Start, inner: Edges) -> None:
        if not self._open or self._open[0] is not target:
            refuse(target, "its steps must come before the next tile or call")
        _, _, (*stack, height, width), turn = self._open
        if self._turn_of(step) > turn:
            late = max(step, key=lambda x: self._turn_of([x]))
            refuse(target, f"the passes cannot schedule it after {late}, {_TOO_LATE}")
        rows, kind = len(step.rows), type(step).__name__
        for x in step.rows, getattr(step, "b", None):
            if type(x) is range and x and not 0 <= x.start < x.stop <= height:
                refuse(target, f"{kind} has rows outside the tile: {x} of its {height}")
        if isinstance(step, Gemm):
            self._fit(target, kind, step.a, (*stack, rows, step.depth), loose=len(stack))
            self._fit(target, kind, step.b, (*stack, step.depth, width), loose=len(stack))
            self._pair(target, step, inner)
        elif isinstance(step, Start):
            self._fit(target, kind, step.a, (*stack, rows, width), loose=len(stack) + 2)
        elif isinstance(step, steps.Trsm):
            self._fit(target, kind, step.a, (*stack, rows, rows))
        elif not isinstance(step, steps.Getrf | steps.Laswp) and rows != height:
            refuse(target, f"{kind} must take all rows of the tile")
        elif isinstance(step, steps.Potrf | steps.Mirror) and height != width:
            refuse(target, f"{kind} needs a square tile")
        elif isinstance(step, steps.Scatter | steps.Transpose):
            self._fit(target, kind, step.a, (*stack, rows, width))

    def finish(self, results: list[TiledMatrix]) -> None:
        if not (results or self.values):
            refuse("the program", "it has no result and no value")
        for matrix in results:
            for index in product(*map(range, counts(*matrix.edges))):
                if index not in self._tiles[matrix.label]:
                    refuse(matrix.tile_at(index), "this tile is never written")

    def _fit(
        self, target: Block, kind: str, x: Block | range, shape: Shape, loose: int = 0
    ) -> None:
        """The first `loose` axes may be broadcast. A range is of rows for Gemm, else of columns."""
        if isinstance(x, range):
            fits = len(x) == shape[-2 if kind == "Gemm" else -1]
        elif not (fits := x.shape == shape) and len(x.spans) == len(shape):
            own = self._matrices[x.matrix.name].whole._replace(transposed=x.transposed).shape
            axes = zip(count(), x.shape, shape, own, strict=False)
            fits = all(m == n or (at < loose and m == k == 1) for at, m, n, k in axes)
        if not fits:
            refuse(target, f"{kind} needs the shape {shape}, which {x} does not have")

    def _pair(self, target: Block, step: Gemm, inner: Edges) -> None:
        """Factors are read in the tiles of `inner`. A solve's own tiles may be taller."""
        for x, on_the_left in ((step.a, True), (step.b, False)) if step.depth else ():
            if isinstance(x, Block):
                span = x.spans[axis := x.inner_axis(on_the_left)]
                own = self._matrices[x.matrix.name].edges[axis]
                if own != inner and (on_the_left or x.matrix != target.matrix):
                    refuse(target, f"the edges {own} of {x} do not pair up with the inner {inner}")
                if (span.start, span.stop) != (inner[step.tiles[0]], inner[step.tiles[-1] + 1]):
                    rule = "is off the tile edges" if on_the_left else f"is not that of {step.a}"
                    refuse(target, f"the inner range of {x} {rule}")

    def _close(self) -> None:
        if self._open:
            (target, index, _, turn), self._open = self._open, None
            self._tiles[target.matrix][index] = turn

    def _write(self, target: Block, turn: float) -> Index:
        if (tiles := self._tiles.get(target.matrix)) is None:
            refuse(target, "an input cannot be written")
        index = (matrix := self._matrices[target.matrix.name]).index_of(target)
        if len(index) != len(matrix.edges) or target != matrix.tile_at(index):
            refuse(target, f"a target must be exactly one tile, and the edges are {matrix.edges}")
        if index in tiles:
            refuse(target, "this tile is written twice")
        tiles[index] = turn
        return index

    def _turn_of(self, fields: Iterable[object]) -> float:
        """The first turn in which all blocks and values among some fields may be read."""
        last = 0.0
        for x in fields:
            if type(x) is Value:
                turn = self.values.get(x, inf)
            elif type(x) is not Block:
                continue
            elif not (matrix := self._matrices[x.matrix.name]).contains(x):
                refuse(x, f"this block is outside the shape {matrix.operand.shape}, or has gaps")
            elif (tiles := self._tiles.get(x.matrix)) is None:
                continue
            elif (turn := self._blocks.get(x[:2], inf)) == inf:
                indices = product(*map(matrix.tiles_in, x.spans, count()))
                turn = self._blocks[x[:2]] = max(map(tiles.get, indices, repeat(inf)), default=0)
            if turn > last:
                last = turn if turn < inf else refuse(x, "it is read before it has been given")
        return last
