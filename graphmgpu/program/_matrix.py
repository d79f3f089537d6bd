"""Matrices that are cut into tiles, and the blocks of them that steps read and write."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import attrgetter, getitem
from typing import NamedTuple

from graphmgpu.program._machine import Machine
from graphmgpu.program._operand import Operand
from graphmgpu.program.tiling._edges import Edges, counts

Index = tuple[int, ...]

_START, _RANGES = attrgetter("start"), {range}


class Label(NamedTuple):
    """What a step needs to know of the matrix that it reads."""

    name: str
    on_device: bool
    itemsize: int


class Block(NamedTuple):
    """A rectangle of a matrix, which may cover many tiles. `spans` count entries."""

    matrix: Label
    spans: tuple[range, ...]
    transposed: bool = False
    conjugated: bool = False
    #: These rows around the block go to another worker in one piece, for all blocks within them.
    within: range | None = None

    def __str__(self) -> str:
        spans = ", ".join(f"{x.start}:{x.stop}" for x in self.spans)
        return f"{self.matrix.name}[{spans}]" + ".T" * self.transposed

    @property
    def T(self) -> "Block":
        return Block(self.matrix, self.spans, not self.transposed, self.conjugated, self.within)

    @property
    def H(self) -> "Block":
        return Block(self.matrix, self.spans, not self.transposed, not self.conjugated, self.within)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(map(len, self.spans))
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    def inner_axis(self, on_the_left: bool) -> int:
        """The axis of its matrix along which a product with it sums."""
        return -1 if on_the_left != self.transposed else -2


def spans_of(edges: Edges) -> list[range]:
    return [*map(range, edges, edges[1:])]


class TiledMatrix:
    """An operand, a result or a temporary. With more than two axes, it is a stack of matrices."""

    def __init__(
        self, label: Label, x: Operand, edges: tuple[Edges, ...], triangular: bool
    ) -> None:
        """Of a `triangular` matrix, only one triangle is read or stored."""
        self.label, self.operand, self.edges, self.triangular = label, x, edges, triangular
        self._spans, self._cuts = [*map(spans_of, edges)], [each[1:-1] for each in edges]
        #: The rows of each tile, and the columns.
        self.rows, self.columns = [[], [], *self._spans][-2:]

    @property
    def whole(self) -> Block:
        return self[tuple(map(range, self.operand.shape))]

    def __getitem__(self, spans: tuple[range, ...]) -> Block:
        if type(spans) is not tuple or not _RANGES.issuperset(map(type, spans)):
            raise TypeError(f"{self.label.name}{spans}: a block takes a range for each axis")
        if 1 in (shape := self.operand.shape):  # such an axis is broadcast
            spans = tuple(
                range(1) if n == 1 and at else at for n, at in zip(shape, spans, strict=True)
            )
        return Block(self.label, spans, False, self.operand.conjugated)

    def tile_at(self, index: Index) -> Block:
        return Block(self.label, tuple(map(getitem, self._spans, index)))

    def contains(self, block: Block) -> bool:
        for span, n in zip(block.spans, self.operand.shape, strict=False):
            if span and (span.start < 0 or span.stop > n or span.step != 1):
                return False
        return len(block.spans) == len(self.edges)

    def tiles_in(self, span: range, axis: int) -> range:
        """The numbers of the tiles that a span meets along an axis."""
        first = bisect_right(cuts := self._cuts[axis], span.start)
        return range(first, bisect_left(cuts, span.stop) + 1 if span else first)

    def covering(self, span: range, axis: int) -> range:
        """The span of the fewest whole tiles that cover another."""
        tiles = self.tiles_in(span, axis)
        return range(self.edges[axis][tiles.start], self.edges[axis][tiles.stop])

    def index_of(self, block: Block) -> Index:
        """The tile in which a block begins."""
        return tuple(map(bisect_right, self._cuts, map(_START, block.spans)))

    def usual_owners(self, machine: Machine) -> Callable[..., int]:
        """The rank that has each tile, if `to_device` or another operation has left it there."""
        tiles = counts(*self.edges)
        if self.operand.is_transposed and len(tiles) == 2:
            stored = machine.ownership(tiles[::-1])
            return lambda *index: stored.owner(*index[::-1])
        return machine.owners(tiles)
