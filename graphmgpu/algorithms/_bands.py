"""Passes over a tall matrix A in bands of whole rows. Each task turns its band into rows of
B = A inv(R) and uses those at once, so B is never stored.

The `divisor` R and the `noise` are those of `kernels._preconditioners`. Without them, or if the
lazy flag `needed` is false, B is A itself. A right-hand side is scaled as `kernels._ranges` says,
if the `sizes` of its columns are given.
"""

from collections import Counter
from typing import Any

from graphmgpu.algorithms._sketches import noise_in, size_of_pass
from graphmgpu.kernels._bands import band_product, band_sums
from graphmgpu.kernels._decompositions import on_copies
from graphmgpu.kernels._ranges import column_sizes
from graphmgpu.program._blocking import Extents
from graphmgpu.program._machine import running_bytes
from graphmgpu.program._matrix import Block, spans_of
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Effort, Value
from graphmgpu.program.passes._memory import engine_bytes, planned_workspace
from graphmgpu.program.tiling._dense import for_bands, for_pass
from graphmgpu.program.tiling._edges import Edges, Tiling, regular, widest


def _whole(p: Program, name: str, x: Operand | None) -> Block | None:
    return p.input(name, x).whole if x else None


class _Bands:
    """What the tasks of a pass have in common."""

    def __init__(
        self,
        p: Program,
        a: Operand,
        rows: Edges,
        entries: int,
        divisor: Operand | None = None,
        noise: Operand | None = None,
        needed: Operand | None = None,
        sizes: Operand | None = None,
    ) -> None:
        """A task has so many `entries` beside its rows of A. The result is declared already."""
        self._p, machine, dtype = p, p.options.machine, p.options.dtype
        self._A = p.input("a", a, *for_pass(p.options, a).edges)
        self._divisor, self._noise = (
            _whole(p, "divisor", divisor),
            noise and p.input("noise", noise),
        )
        self._needed, self._load = _whole(p, "needed", needed), Counter[int]()
        self._sizes, n = _whole(p, "sizes", sizes), a.shape[1]
        self._scratch = (entries + 2 * n * widest(rows) + n * n) * dtype.itemsize
        machine.require(self._scratch)
        #: How many tasks a worker has room to run at once.
        self.at_once = max(1, min(machine.lanes, running_bytes(machine.budget) // self._scratch))
        engine = engine_bytes(p, p.tilings[p.results[0].label])
        engine = max(engine - self.at_once * self._scratch, min(engine, machine.budget // 16))
        gram, division = Extents(n, n, widest(rows)), Extents(n, widest(rows), n)
        self._workspace = planned_workspace(p, engine, gram, division)
        self.settings = machine.arithmetic, engine, self._workspace

    def blocks(self, i: range) -> tuple[Any, ...]:
        """Those of the kernels' `Band`."""
        columns = range(self._A.operand.shape[1])
        noise = noise_in(self._noise, i, columns) if self._noise else None
        return self._A[i, columns], self._divisor, noise, self._needed, self._sizes

    def owner(self, i: range) -> int:
        """Of the workers that have a part of a band, the one that has been given the fewest."""
        owners = (self._p.usual_owner(self._A[i, j]) for j in self._A.columns)
        self._load[owner := min(owners, key=self._load.__getitem__)] += 1
        return owner

    def effort(self, i: range, flops: int) -> Effort:
        """`flops` are for each entry of the band, beside those of its division."""
        dtype, n = self._p.options.dtype, self._A.operand.shape[1]
        flops = (flops + n * bool(self._divisor)) * (4 if dtype.kind == "c" else 1)
        touched = 2 * len(i) * n * dtype.itemsize
        return Effort(len(i) * n * flops, touched, self._scratch, workspace=self._workspace)


def sums(
    p: Program, a: Operand, b: Operand | None, x: Operand | None, *preconditioner: Operand | None
) -> None:
    """The Gram matrix B^H B with any B^H b beside it. With `x`, it is B^H (b - A x) instead.

    A worker adds up its bands in a few chains, and the last task adds up the chains.
    """
    n, columns = a.shape[1], b.shape[1] if b else 0
    width, flops = (columns, 8 * columns) if x else (n + columns, n + 2 * columns)
    rows = for_bands(p.options, a, columns)
    size = size_of_pass(*for_pass(p.options, a).edges)._replace(tasks=len(rows))
    result = p.result(Tiling(((0, n), (0, width)), size=size)).whole
    bands = _Bands(p, a, rows, 5 * n * width + widest(rows) * columns, *preconditioner)
    B, solution = b and p.input("b", b, rows, (0, columns)), _whole(p, "x", x)
    pair, spans = p.form_of(result)._replace(shape=(2, n, width)), spans_of(rows)
    chains: dict[int, list[Value]] = {}
    for i in spans:
        owner, effort = bands.owner(i), bands.effort(i, flops)
        arguments = bands.settings, B[i, range(columns)] if B else None, solution, *bands.blocks(i)
        if i is spans[-1]:
            ends = (end for own in chains.values() for end in own)
            p.call(result, band_sums, *arguments, *ends, owner=owner, effort=effort)
        else:
            own, value = chains.setdefault(owner, []), Value("so-far", (i.start,))
            earlier = [own.pop(0)] if len(own) == bands.at_once else []
            p.call(value, band_sums, *arguments, *earlier, owner=owner, form=pair, effort=effort)
            own.append(value)


def sizes_by_band(p: Program, b: Operand) -> None:
    """A row for each band of b, with the largest entry of each column."""
    rows, columns, dtype = for_bands(p.options, b, 0), range(b.shape[1]), p.options.dtype
    B = p.input("b", b, rows, (0, len(columns)))
    R = p.result(Tiling((regular(len(B.rows), 1), B.edges[1])))
    for i, at in zip(B.rows, R.rows, strict=True):
        band, size = B[i, columns], len(i) * len(columns) * dtype.itemsize
        owner, effort = p.usual_owner(band), Effort(touched=size, scratch=2 * size)
        p.call(R[at, columns], on_copies, column_sizes, dtype, band, owner=owner, effort=effort)


def product(p: Program, a: Operand, y: Operand, *preconditioner: Operand | None) -> None:
    """B y, with the scaling of y's columns undone."""
    (n, columns), rows = y.shape, for_bands(p.options, a, y.shape[1])
    R = p.result(Tiling((rows, (0, columns))))
    bands, Y = _Bands(p, a, rows, n * columns, *preconditioner), _whole(p, "y", y)
    for i in R.rows:
        tile, effort = R[i, range(columns)], bands.effort(i, 2 * columns)
        arguments = bands.settings, Y, *bands.blocks(i)
        p.call(tile, band_product, *arguments, owner=p.usual_owner(tile), effort=effort)
