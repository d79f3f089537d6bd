"""What stands for a driver's wait in a job that is only explained."""

from collections import defaultdict
from itertools import product

from graphmgpu.program._matrix import Block, spans_of
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Value
from graphmgpu.program.tiling._edges import Tiling, edges_of


def pause(p: Program, *arrays: Operand) -> None:
    """A scalar that is made once all tiles of the arrays exist. Each tile stays where it is."""
    tiles = defaultdict[int, list[Block]](list)
    for at, x in enumerate(arrays):
        X = p.input(f"x{at}", x, *(edges_of(chunks or ()) for chunks in x.chunks))
        for spans in product(*map(spans_of, X.edges)):
            tiles[p.usual_owner(X[spans])].append(X[spans])
    R = p.result(Tiling(()), on_device=False)
    seen = [p.call(Value("seen", (rank,)), _nothing, *own) for rank, own in tiles.items()]
    p.call(R.whole, _nothing, *seen)


def _nothing(*_: object) -> None:
    """An explained job never runs."""
