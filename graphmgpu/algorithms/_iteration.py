"""The operations of iterative methods: a whole iteration in one task, or one piece of a step."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from graphmgpu.algorithms._copies import ResultType
from graphmgpu.algorithms._row_blocks import RowBlocks
from graphmgpu.algorithms._sparse_parts import Parts
from graphmgpu.kernels._decompositions import on_copies
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Effort, Shape
from graphmgpu.program.tiling._edges import Edges, Tiling

_CAVEAT = "How many steps an iteration takes is not known, so its time is left out."


def in_one_task(
    p: Program, kernel: Callable[..., Any], *arguments: Any, gives: Sequence[ResultType]
) -> None:
    """The kernel gets dense operands whole, and sparse matrices, which have one part, as labels.
    It runs on the worker that keeps the first of those.
    """
    owners = (x.owner(0) for x in arguments if isinstance(x, RowBlocks))
    owner = next(owners, 0)

    def given(at: int, x: Any) -> Any:
        if isinstance(x, Operand):
            return p.input(f"x{at}", x).whole
        if isinstance(x, Parts):
            return x.values(p, 0, owner)
        return x.block(p, 0) if isinstance(x, RowBlocks) else x

    results = [
        p.result(Tiling(tuple((0, n) for n in x.shape)), dtype=x.dtype, on_device=x.on_device).whole
        for x in gives
    ]
    own = map(given, range(len(arguments)), arguments)
    p.call(results, kernel, *own, owner=owner, effort=Effort(caveat=_CAVEAT))


def over_bands(
    p: Program,
    function: Callable[..., Any],
    edges: Edges,
    *arrays: Operand,
    gives: Sequence[Shape] = (),
    sums: Shape | None = None,
    with_rows: bool = False,
) -> None:
    """A function of `kernels._tall_blocks` on each band of rows. It `gives` arrays whose other axes
    have these lengths, and last any `sums`, which are stacked in host memory.
    """
    dtype, owner = p.options.dtype, p.options.machine.owners((len(edges) - 1,))

    def cut(first: Edges, others: Shape) -> tuple[Edges, ...]:
        return first, *((0, n) for n in others)

    inputs = [p.input(f"x{at}", x, *cut(edges, x.shape[1:])) for at, x in enumerate(arrays)]
    results = [p.result(Tiling(cut(edges, shape))) for shape in gives]
    if sums is not None:
        tiling, wide = Tiling(cut((*range(len(edges)),), sums)), np.result_type(dtype, float)
        results.append(p.result(tiling, dtype=wide, on_device=False))
    columns = sum(map(prod, (*(x.shape[1:] for x in arrays), *gives)))
    for band, rows in enumerate(map(range, edges, edges[1:])):
        blocks, tiles = (
            [x.tile_at((band, *[0] * (len(x.edges) - 1))) for x in each]
            for each in (inputs, results)
        )
        size = len(rows) * columns * dtype.itemsize
        own, effort = partial(function, rows) if with_rows else function, Effort(0, size, size)
        p.call(tiles, on_copies, own, dtype, *blocks, owner=owner(band), effort=effort)
