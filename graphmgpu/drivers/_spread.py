"""The long vectors of an iteration, in bands of rows on all workers.

The method runs on the client, and waits for the workers whenever it needs a sum. What it has
recorded since the last wait is then one graph, whose results the workers keep. So a lost worker's
bands are made again like any other tiles.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any
from weakref import WeakSet

import numpy as np

from graphmgpu.algorithms._iteration import over_bands
from graphmgpu.backends._vectors._cpu import CpuVectorKernels, end_loop
from graphmgpu.drivers._maps import Placement, fetched, times
from graphmgpu.drivers._matrix import Matrix, options, run_all, wait
from graphmgpu.iterative._gmres import table_shape
from graphmgpu.iterative._loops import SCALARS, Loop, Orthogonalize, basis_vector, fused, vector
from graphmgpu.iterative._spaces import Small
from graphmgpu.kernels import _tall_blocks
from graphmgpu.program._steps import Shape

_ZERO_X, _COPY_X = (fused(vector("x").set(x)) for x in (vector("b") - vector("b"), vector("x")))


class Tall:
    """A vector or a block, which is lazy until the next wait."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix, self.shape = matrix, matrix.shape


class _Spread:
    runs_ahead = False

    def __init__(self, placement: Placement, report: Callable[[float], None]) -> None:
        self._placement, self.report, self.dtype = placement, report, options().dtype
        self._lazy = WeakSet[Tall]()

    def _new(self, matrix: Matrix) -> Tall:
        tall = Tall(matrix)
        self._lazy |= {tall} if matrix.lazy else set()
        return tall

    def _over_bands(
        self, function: Callable[..., Any], rows: int, *inputs: Tall, sums: Shape | None, **how: Any
    ) -> tuple[list[Tall], Any]:
        """The results of a function on each band, and the total of any sums."""
        edges, own = self._placement.edges(rows), (x.matrix for x in inputs)
        results = run_all("iterate", options(), over_bands, function, edges, *own, sums=sums, **how)
        of_bands = results.pop() if sums is not None else None
        made = [*map(self._new, results)]
        return made, of_bands and fetched(self._wait(of_bands)[0]).sum(axis=0)

    def _wait(self, *others: Matrix) -> list[Matrix]:
        lazy, self._lazy = [*self._lazy], WeakSet()
        kept = wait(*(x.matrix for x in lazy), *others) if lazy or others else []
        for tall, matrix in zip(lazy, kept, strict=False):
            tall.matrix = matrix
        return kept[len(lazy) :]

    def _times(self, a: Any, x: Tall) -> Tall:
        if callable(a):
            self._wait()
        return self._new(times(a, x.matrix))

    def kept(self, x: Tall) -> Matrix:
        self._wait()
        return x.matrix


class SpreadVectors(_Spread):
    def __init__(
        self,
        placement: Placement,
        report: Callable[[float], None],
        b: Matrix,
        x0: Matrix | None,
        restart: int,
    ) -> None:
        super().__init__(placement, report)
        self.size, self.is_preconditioned = b.shape[0], len(placement.maps) > 1
        self._scalars = np.zeros(SCALARS, np.result_type(self.dtype, float))
        self._table = np.zeros(table_shape(restart), self._scalars.dtype)
        self.vectors = {"b": Tall(b), "x": Tall(x0 or b)}
        self.run(fused(vector("b").set(vector("b"))) + (_COPY_X if x0 else _ZERO_X))

    def run(self, loops: Sequence[Loop | Orthogonalize]) -> None:
        for loop in loops:
            if isinstance(loop, Orthogonalize):
                self._orthogonalize(loop.column)
            elif not self._scalars[0]:
                self._run(loop)

    def _run(self, loop: Loop) -> None:
        vectors, maps = self.vectors, self._placement.maps
        if product := loop.product:
            own = maps[:1] if product.matrix == "A" else maps[1:]
            y = reduce(lambda x, a: self._times(a, x), own, vectors[product.source])
            vectors[product.target] = self._in_bands(y) if callable(own[-1]) else y
        if loop.updates or loop.sums:
            middle = Loop(None, loop.updates, loop.sums)
            function = partial(_tall_blocks.run_loop, middle, self._scalars.copy())
            read, shapes = map(vectors.__getitem__, loop.read), [()] * len(loop.written)
            sums = (SCALARS,) if loop.sums else None
            written, totals = self._over_bands(function, self.size, *read, gives=shapes, sums=sums)
            vectors |= zip(loop.written, written, strict=True)
            for each in loop.sums:
                self._scalars[each.target.parts[0]] = totals[each.target.parts[0]]
        end_loop(loop.ending, self._scalars)

    def _in_bands(self, y: Tall) -> Tall:
        function = partial(_tall_blocks.run_loop, _COPY_X[0], np.zeros_like(self._scalars))
        return self._over_bands(function, self.size, y, gives=[()], sums=None)[0][0]

    def _basis(self, count: int) -> list[Tall]:
        return [self.vectors[basis_vector(at)] for at in range(count)]

    def _orthogonalize(self, j: int) -> None:
        table, basis = self._table, self._basis(j + 2)
        _, sums = self._over_bands(_tall_blocks.projections, self.size, *basis, sums=(2, j + 2))
        table[j, :, : j + 2] = sums
        CpuVectorKernels().substitute(table, j)
        table[j, 0, j + 1] = self._subtract(basis_vector(j + 1), table[j, 1, : j + 2])

    def _subtract(self, name: str, weights: Small) -> Any:
        function = partial(_tall_blocks.subtracted, weights.astype(self._scalars.dtype))
        inputs = self.vectors[name], *self._basis(len(weights) - 1)
        (new,), square = self._over_bands(function, self.size, *inputs, gives=[()], sums=())
        self.vectors[name] = new
        return square

    def read(self) -> Small:
        return self._scalars.copy()

    def write(self, scalars: Small) -> None:
        self._scalars[...] = scalars

    def gram_schmidt_table(self) -> Small:
        return self._table

    def advance(self, weights: Small) -> None:
        self._subtract("x", np.append(-weights, 1))

    def solution(self) -> Small:
        return fetched(self.kept(self.vectors["x"]))


class SpreadBlocks(_Spread):
    #: The waits of a step take longer than a small eigenproblem.
    product_cost = np.inf

    def __init__(
        self, placement: Placement, report: Callable[[float], None], shape: tuple[int, int]
    ) -> None:
        super().__init__(placement, report)
        self.shape = shape

    def random(self, rows: int, columns: int, seed: int) -> Tall:
        function = partial(_tall_blocks.random, seed, columns, self.dtype)
        return self._over_bands(function, rows, gives=[(columns,)], sums=None, with_rows=True)[0][0]

    def product(self, x: Tall, adjoint: bool) -> Tall:
        a, *others = self._placement.maps
        if adjoint:
            a = a.H if isinstance(a, Matrix) else others[0]
        return self._times(a, x)

    def appended(self, basis: Sequence[Tall], x: Tall, room: int) -> list[Tall]:
        return [*basis, x]

    def gram(self, blocks: Sequence[Tall], w: Tall) -> Small:
        shape = sum(x.shape[1] for x in blocks), w.shape[1]
        sums: Small = self._over_bands(_tall_blocks.gram, w.shape[0], w, *blocks, sums=shape)[1]
        return sums

    def combine(self, blocks: Sequence[Tall], weights: Small) -> Tall:
        function, shape = partial(_tall_blocks.combination, weights), weights.shape[1:]
        return self._over_bands(function, blocks[0].shape[0], *blocks, gives=[shape], sums=None)[0][
            0
        ]
