"""Tasks on a band of a tall matrix's rows, which they first turn into rows of B = A inv(R)."""

from functools import partial
from typing import NamedTuple

import numpy as np

from graphmgpu.backends._base import Stream, Tile
from graphmgpu.backends._engine import Engine, Product, ProductOperand
from graphmgpu.backends._halving import solve
from graphmgpu.backends._reductions import any_of
from graphmgpu.backends._sums import (
    add_compensated,
    exact_gram,
    pairwise_sum,
    projections,
    subtract_product,
)
from graphmgpu.kernels._ranges import column_scales
from graphmgpu.program._dtypes import INDEX, Arithmetic
from graphmgpu.program._steps import Form
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.device._queue import Queue
from graphmgpu.runtime.tasks._output import Output
from graphmgpu.runtime.tasks._staging import Stager, as_one_array, copy_of
from graphmgpu.runtime.tasks._vectors import joined
from graphmgpu.runtime.tasks._views import BlockView, LazyView


class Band(NamedTuple):
    """Some rows of A, and what makes rows of B of them. With no divisor, or if that is not
    `needed`, B is A itself.
    """

    arithmetic: Arithmetic
    engine_bytes: int  # this and the next are as in `Staging`
    workspace: int
    rows: LazyView
    divisor: LazyView | None
    noise: LazyView | None  # for as many first rows
    needed: LazyView | None
    sizes: LazyView | None  # its columns have the largest entries of the right-hand side's


class _Rows:
    """A band on the device."""

    def __init__(self, queue: Queue, form: Form, band: Band) -> None:
        self._queue, self._band, self._dtype = queue, band, form.dtype
        room = queue.room(band.engine_bytes, band.workspace)
        self._engine: Engine = queue.backend.engine_for(band.arithmetic, form.dtype, room)
        self._divisor = band.divisor if band.needed is None or joined(band.needed) else None
        self.values = (
            copy_of(queue, band.rows, form.dtype) if self._divisor else self.read(band.rows)
        )

    def read(self, block: LazyView) -> Tile:
        """A block for BLAS to read."""
        view = block.open()
        with Stager(self._queue, view.shape[0] * view.shape[1], self._dtype).load(view) as array:
            return array

    def count(self, columns: int) -> None:
        """Record so many real flops for each entry of the band."""
        self._queue.flops += self.values.size * columns * (4 if self._dtype.kind == "c" else 1)

    def scale(self, x: Tile | None, undo: bool = False) -> None:
        """Multiply the columns of x by the scales of the right-hand side, or divide them."""
        if self._band.sizes and x is not None:
            sizes = self.read(self._band.sizes)
            with self._queue.computing() as compute:
                scales = compute.call(column_scales, compute, sizes)
                compute.call(lambda: np.multiply(x, 1 / scales if undo else scales, out=x))

    def divide(self) -> None:
        if self._divisor is None:
            return
        queue, r = self._queue, self.read(self._divisor)
        noise = self.read(self._band.noise) if self._band.noise else None
        with queue.computing() as compute:
            if noise is not None:
                compute.combine(self.values[: len(noise)], 1, noise)
            queue.emulation.update(solve(self._engine, compute, r.T, self.values.T, True, False))
        self.count(len(r))

    def gram(self, sums: Tile) -> None:
        """Puts the upper triangle of B^H B into the first columns of `sums`.

        Its diagonal is summed again with care. That shows how much the product's long sums have
        lost, and if it is too much, the product is made exactly.
        """
        queue, x, target = self._queue, self.values, sums[:, : len(sums)]
        conjugate = queue.empty(x.shape, x.dtype) if x.dtype.kind == "c" else x
        drifted = queue.empty((1,), INDEX)
        with queue.computing() as compute:
            if conjugate is not x:
                compute.call(partial(np.conjugate, out=conjugate), x)
            operands = ProductOperand(conjugate.T), ProductOperand(x)
            product = Product(1, *operands, 0, target, upper=True, normwise=True)
            queue.emulation.update(self._engine.multiply(compute, product))
            squares = compute.call(_mend_diagonal, compute, x, sums, drifted)
        self.count(len(target))
        if queue.read_back(drifted)[0]:
            with queue.computing() as compute:
                compute.call(lambda: np.copyto(target, exact_gram(compute, x, squares)))
            self.count((4 if x.dtype.char in "dD" else 2) * len(target))


def _mend_diagonal(stream: Stream, x: Tile, sums: Tile, drifted: Tile) -> Tile:
    """Returns the squared norms of the columns."""
    squares, info = pairwise_sum(stream.column_squares(x)), np.finfo(x.dtype)
    # Unbiased errors mostly stay below this, and are large only on the diagonal.
    allowed = 3 * len(sums) ** 0.5 * float(info.eps)
    diagonal = sums.reshape(-1)[:: sums.shape[1] + 1]
    drifted[...] = any_of(abs(diagonal.real - squares) > allowed * squares + float(info.tiny))
    diagonal[...] = squares
    return squares


@np.errstate(all="ignore")
def band_sums(
    form: Form,
    settings: tuple[Arithmetic, int, int],
    b: LazyView | None,
    x: LazyView | None,
    *rest: Tile,
) -> Tile:
    """B^H [B, b] of a band, or with `x` its B^H (b - A x), added to the sums of other bands.

    `rest` has the blocks of a `Band`, and then those sums. They are pairs as in `add_compensated`,
    and so is the result, unless it is the last.
    """
    with device(form.on_device).queue() as queue:
        band = _Rows(queue, form, Band(*settings, *rest[:5]))
        others = rest[5:]
        *paired, n, width = form.shape
        own = queue.empty((n, width), form.dtype)
        right, solution = (copy_of(queue, y, form.dtype) if y else None for y in (b, x))
        band.scale(right)
        band.scale(solution)
        with queue.computing() as compute:
            compute.combine(own, 0)
            if x:
                compute.call(subtract_product, right, band.values, solution)
        band.divide()
        if right is not None:
            with queue.computing() as compute:
                target = own[:, width - right.shape[1] :]
                compute.call(lambda: np.copyto(target, projections(compute, band.values, right)))
            band.count((8 if x else 2) * right.shape[1])
        if not x:
            band.gram(own)
        if paired:
            return Output(queue, _added(queue, own, others), form).close()
        total = _added(queue, own, others) if others else None
        with queue.computing() as compute:
            if total is not None:
                compute.call(partial(np.subtract, out=own), *total)
            if not x:
                compute.mirror(own[:, :n], "hermitian" if form.dtype.kind == "c" else "symmetric")
        return Output(queue, own, form).close()


def _added(queue: Queue, own: Tile, others: tuple[Tile, ...]) -> Tile:
    """The pair for own + others. It overwrites `own`."""
    total = queue.empty((2, *own.shape), own.dtype)
    pairs = [as_one_array(queue, BlockView.of(each)) for each in others]
    with queue.computing() as compute:
        compute.combine(total, 0, pairs[0] if pairs else None)
        compute.call(add_compensated, total, own)
        for pair in pairs[1:]:
            compute.combine(total[1], 1, pair[1])
            compute.copy(own, pair[0])
            compute.call(add_compensated, total, own)
    return total


@np.errstate(all="ignore")
def band_product(
    form: Form, settings: tuple[Arithmetic, int, int], y: LazyView, *blocks: LazyView
) -> Tile:
    """A band's rows of B y."""
    with device(form.on_device).queue() as queue:
        result = queue.empty(form.shape, form.dtype)
        if result.size:
            band = _Rows(queue, form, Band(*settings, *blocks))
            band.divide()
            right = band.read(y)
            with queue.computing() as compute:
                compute.gemm(1, band.values, right, 0, result)
            band.scale(result, undo=True)
            band.count(2 * result.shape[1])
        return Output(queue, result, form).close()
