"""Work on each entry by itself, with a reduction at its end if there is one."""

from collections.abc import Iterable, Iterator
from itertools import product
from math import prod
from typing import Any, NamedTuple

from graphmgpu.backends._expression import FEWEST_ENTRIES, STATE_BYTES, Expression, Term
from graphmgpu.kernels import _elementwise
from graphmgpu.program._dtypes import Scalar
from graphmgpu.program._machine import Machine, running_bytes, workspace_bytes
from graphmgpu.program._matrix import Block, Index, TiledMatrix, spans_of
from graphmgpu.program._operand import Chunks, Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Effort, Shape
from graphmgpu.program.tiling._edges import Edges, Tiling, counts, edges_of, regular, widest

_MOST_PARTS = 64  # that one task combines
#: The entries in a band, which should stay in the processor's cache. The many threads of a large
#: tile would mostly wait for Python's global lock, so they get up to so many times as much.
BAND_ENTRIES, _MOST_GROWTH = 2**16, 16
_FEWEST_BANDS = 32  # of a tile whose bands have grown
#: A tile of at least so many entries passes through a GPU in so many bands.
STREAMED_FROM, _STREAMED_BANDS = 2**20, 8


class Reduction(NamedTuple):
    """The last term reduces a tile to a *part*, which has the length 1 along each of `axes`."""

    axes: tuple[int, ...]
    keepdims: bool
    #: Reduces parts that lie side by side to one.
    combine: Term
    #: A part has this axis before the others, if it has several numbers for each entry.
    fields: Shape = ()
    #: Makes the result's tile from the part for all entries, unless it is that part. Among its
    #: inputs, ~k stands for field k, and k for one of `numbers`.
    finish: Term | None = None
    numbers: tuple[Scalar, ...] = ()


def elementwise(
    p: Program,
    *arguments: Operand | Scalar,
    terms: tuple[Term, ...],
    chunks: tuple[Chunks, ...],
    reduction: Reduction | None = None,
) -> None:
    """The last term, of arguments that broadcast to `chunks`."""
    edges = tuple(map(edges_of, chunks))
    inputs = [
        p.input(f"x{at}", x.padded(len(edges)), *edges) if isinstance(x, Operand) else x
        for at, x in enumerate(arguments)
    ]
    # Each tile is made where an operand has the same tile, by preference on a device.
    alike = (X for X in inputs if isinstance(X, TiledMatrix) and X.operand.chunks == chunks)
    lead = min(alike, key=lambda X: not X.operand.on_device, default=None)
    tree = _Tree(p, edges, reduction) if reduction else None
    R = tree.levels[0] if tree else p.result(Tiling(edges))
    usual_owner = p.options.machine.owners(counts(*edges))
    for index, tile in _tiles(map(spans_of, edges)):
        blocks = [X[tile] if isinstance(X, TiledMatrix) else X for X in inputs]
        owner = p.usual_owner(lead[tile]) if lead else usual_owner(*index)
        if tree:
            tree.add(0, index, terms, tuple(map(len, tile)), blocks, owner)
        else:
            _call(p, R[tile], Expression(terms, 0), blocks, owner)
    if tree:
        tree.combine()


def _tiles(spans: Iterable[list[range]]) -> Iterator[tuple[Index, tuple[range, ...]]]:
    """The index and the spans of each tile, from the spans along each axis."""
    axes = [*spans]
    return zip(product(*(range(len(x)) for x in axes)), product(*axes), strict=True)


class _Tree:
    """The parts of a reduction. Each level combines those of the one before, and the last is the
    result.
    """

    def __init__(self, p: Program, edges: tuple[Edges, ...], reduction: Reduction) -> None:
        self._p, self._reduction = p, reduction
        axes, keepdims, combine, fields, *_ = reduction
        size = prod(fields) * prod(widest(x) for at, x in enumerate(edges) if at not in axes)
        room = p.options.machine.panel_bytes(p.options.on_device) // 2
        most = max(2, min(_MOST_PARTS, room // max(1, size * combine.dtype.itemsize)))

        def cut(parts: dict[int, int]) -> tuple[Edges, ...]:
            return tuple(regular(parts[at], 1) if at in parts else x for at, x in enumerate(edges))

        parts = {axis: len(edges[axis]) - 1 for axis in axes}
        #: For each level but the last, along each axis how many of its parts are combined.
        self._fan_in: list[dict[int, int]] = []
        self.levels: list[TiledMatrix] = []
        self._owners: dict[tuple[int, Index], int] = {}
        shown = [at for at in range(len(edges)) if keepdims or at not in axes]
        result = p.result(Tiling(cut(dict.fromkeys(axes, 1))), shown)
        while prod(parts.values()) > 1:
            tiling = Tiling((*((0, n) for n in fields), *cut(parts)))
            self.levels.append(p.temporary(f"parts{len(self.levels)}", tiling, combine.dtype))
            self._fan_in.append(fan_in := dict[int, int]())
            for axis, count in parts.items():
                fan_in[axis] = min(count, most // prod(fan_in.values()))
                parts[axis] = -(-count // fan_in[axis])
        self.levels.append(result)

    def add(
        self,
        level: int,
        index: Index,
        terms: tuple[Term, ...],
        shape: Shape,
        blocks: list[Any],
        owner: int,
    ) -> None:
        """The call that makes one tile of a level."""
        X, finish = self.levels[level], None
        tile = X.tile_at(index := (*[0] * (len(X.edges) - len(index)), *index))
        if X is self.levels[-1]:
            owner, finish = self._p.usual_owner(tile) if level else owner, self._reduction.finish
        if finish:
            inputs = (at if at < 0 else at + len(blocks) for at in finish.inputs)
            finish, blocks = finish._replace(inputs=(*inputs,)), [*blocks, *self._reduction.numbers]
        self._owners[level, index] = owner
        _call(self._p, tile, Expression(terms, 0, shape, finish), blocks, owner)

    def combine(self) -> None:
        terms, skipped = (self._reduction.combine,), len(self._reduction.fields)
        for level, (X, fan_in) in enumerate(zip(self.levels, self._fan_in, strict=False)):
            cuts = (
                spans_of(regular(x[-1], fan_in[at - skipped]) if at - skipped in fan_in else x)
                for at, x in enumerate(X.edges)
            )
            for index, spans in _tiles(cuts):
                owner = self._owners[level, X.index_of(block := X[spans])]
                self.add(level + 1, index[skipped:], terms, block.shape[skipped:], [block], owner)


def _call(p: Program, tile: Block, expression: Expression, blocks: list[Any], owner: int) -> None:
    machine, entries = p.options.machine, prod(expression.reduced or tile.shape)
    per_entry = sum(dtype.itemsize for dtype in expression.buffers()[1])
    room = running_bytes(machine.budget) // (4 * machine.lanes * max(1, per_entry))
    usual = min(max(BAND_ENTRIES, entries // _FEWEST_BANDS), _MOST_GROWTH * BAND_ENTRIES)
    band = max(1, min(usual, room) if per_entry else usual)
    expression = expression._replace(band=entries if expression.terms[-1].has_table else band)
    arrays = (x for x in (tile, *blocks) if isinstance(x, Block))
    touched, effort = sum(prod(x.shape) * x.matrix.itemsize for x in arrays), None
    if p.options.on_device:
        partial = entries // FEWEST_ENTRIES * STATE_BYTES if expression.reduced else 0
        effort = Effort(touched=touched, scratch=partial)
    elif all(x.may_stream for x in expression.terms) and _suits_streaming(machine, tile, touched):
        height = -(-tile.shape[0] // _STREAMED_BANDS)
        effort = Effort(
            touched=touched, scratch=2 * touched // _STREAMED_BANDS, tail=1 / _STREAMED_BANDS
        )
        p.call(tile, _elementwise.streamed, expression, height, *blocks, owner=owner, effort=effort)
        return
    p.call(tile, _elementwise.elementwise, expression, *blocks, owner=owner, effort=effort)


def _suits_streaming(machine: Machine, tile: Block, touched: int) -> bool:
    """Whether a tile is a large matrix, and a GPU has room for it and two bands of each operand."""
    if not (machine.cuda and len(tile.shape) == 2 and tile.shape[0] >= _STREAMED_BANDS**2):
        return False
    size = prod(tile.shape) * tile.matrix.itemsize + 2 * touched // _STREAMED_BANDS
    has_room = machine.lanes * size <= machine.budget - workspace_bytes(machine.budget)
    return has_room and prod(tile.shape) >= STREAMED_FROM
