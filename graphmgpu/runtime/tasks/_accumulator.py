"""A tile in the making, and the block operations that update it in place."""

from collections.abc import Callable, Hashable
from functools import partial
from math import prod

import numpy as np

from graphmgpu.backends import _halving
from graphmgpu.backends._base import Stream, Tile
from graphmgpu.backends._engine import Product, ProductOperand
from graphmgpu.program._dtypes import DType, Scalar
from graphmgpu.program._matrix import Block
from graphmgpu.program._steps import Gemm, Mirroring, Trsm
from graphmgpu.program.passes._grouping import TileTask
from graphmgpu.runtime.device._queue import Queue
from graphmgpu.runtime.tasks._staging import Restorer, Stager
from graphmgpu.runtime.tasks._verdicts import indefinite
from graphmgpu.runtime.tasks._views import BlockView

#: Is told that the rows above this one are final.
Done = Callable[[int], None]

_INT8 = np.dtype(np.int8)


class Accumulator:
    def __init__(self, queue: Queue, task: TileTask, dtype: DType) -> None:
        shape, staging = task.target.shape, task.staging
        self.queue, self.staging = queue, staging
        room = queue.room(staging.engine_bytes, staging.workspace)
        self._engine = queue.backend.engine_for(task.arithmetic, dtype, room)
        transposed = task.form.transposed
        self.buffer = queue.empty(shape[::-1], dtype).T if transposed else queue.empty(shape, dtype)
        # The factor that the buffer still owes, which the next product applies for free.
        # It starts at 0, since the buffer starts uninitialized.
        self._owed: Scalar = 0
        self._unloaded: list[tuple[slice, BlockView]] = []  # bands of the initial value
        self.swap_room: Tile = None

        tallest = max((len(step.rows) for step in task.steps), default=0)
        self._reach = min(tallest, staging.reach)
        self._stage_as(queue.backend.operand_dtype(task.form.dtype))

    def _stage_as(self, dtype: DType) -> None:
        shape, staging = self.buffer.shape, self.staging
        panel = prod(shape[:-2]) * staging.depth
        self.left = Stager(self.queue, panel * self._reach, dtype, staging.left_buffers)
        self._right = Stager(self.queue, panel * shape[-1], dtype)
        largest = 0 if staging.streamed else staging.engine_bytes
        self._restorers = Restorer(self.left, largest), Restorer(self._right, largest)

    def _at_once(self, stager: Stager, view: BlockView) -> bool:
        """Whether a block is not taken in panels. A GPU takes all of a streamed job in panels, so
        that its bits do not depend on which tiles have spilled.
        """
        streamed = self.staging.streamed and self.queue.backend.asynchronous
        return not streamed and stager.in_place(view)

    def start_from(self, rows: range, view: BlockView, scale: Scalar, in_bands: bool) -> None:
        """With `in_bands`, each band of rows is uploaded only when a step first needs it."""
        self._owed = scale
        if in_bands:
            self._unloaded = [(band, view.cut(0, band)) for band in self._panels(len(rows))]
        else:
            target = self.buffer[..., rows.start : rows.stop, :]
            self.queue.fill(target, view.broadcast_to(target.shape))

    def _load(self, rows: slice) -> None:
        for band, view in [*self._unloaded]:
            if band.start < rows.stop and rows.start < band.stop:
                self._unloaded = [each for each in self._unloaded if each[0] is not band]
                self.queue.fill(self.buffer[band], view)

    def add(self, partial_sum: Tile) -> None:
        queue, view = self.queue, BlockView.of(partial_sum)
        if self._owed == 0:
            queue.fill(self.buffer, view)
            self._owed = 1
            return
        self.settle()
        if queue.backend.allocation(partial_sum) is not None:
            queue.will_read(partial_sum)
            with queue.computing() as compute:
                compute.combine(self.buffer, 1, partial_sum)
            return
        stager = Stager(
            queue, self.staging.depth * prod(view.shape) // view.shape[-2], self.buffer.dtype
        )
        for rows in self._panels(view.shape[-2]):
            with stager.load(view.cut(-2, rows)) as band, queue.computing() as compute:
                compute.combine(self.buffer[..., rows, :], 1, band)

    def copy_from(self, view: BlockView) -> None:
        """Unlike `start_from`, this leaves any transposing to the device."""
        self._owed = 1
        whole = self._right.in_place(view)
        for rows in [slice(None)] if whole else self._panels(len(self.buffer)):
            with self._right.load(view.cut(0, rows)) as band, self.queue.computing() as compute:
                compute.copy(self.buffer[rows], band)

    def multiply(
        self,
        step: Gemm,
        left: BlockView,
        right: BlockView,
        done: Done | None = None,
    ) -> None:
        """One product of a step. Unless nothing is owed, the step has all rows.

        A streamed product tells `done` of each band of rows that it has finished.
        """
        self._load(rows := slice(step.rows.start, step.rows.stop))
        if self._engine.takes_int8 and left.dtype == right.dtype == _INT8 != self.left.dtype:
            self._stage_as(_INT8)
        target = self.buffer[..., rows, :]
        update = partial(self._gemm, target, step.alpha, upper=step.upper, normwise=step.normwise)
        with (
            self._restorers[0].restored(left, step.a.matrix.on_device) as left,
            self._restorers[1].restored(
                right, isinstance(step.b, Block) and step.b.matrix.on_device
            ) as right,
        ):
            if self._at_once(self.left, left) and self._at_once(self._right, right):
                update(left, right)
                return
            panels = self._panels(left.shape[-1])
            for inner in panels:
                last = self.staging.streamed and inner is panels[-1]
                update(left.cut(-1, inner), right.cut(-2, inner), done if last else None)

    def _gemm(
        self,
        target: Tile,
        alpha: Scalar,
        left: BlockView,
        right: BlockView,
        done: Done | None = None,
        upper: bool = False,
        normwise: bool = False,
    ) -> None:
        height, queue = left.shape[-2], self.queue
        reach = height if self._at_once(self.left, left) else self.staging.reach
        with self._right.load(right) as b:
            for rows in _cuts(height, reach):
                band = left if height <= reach else left.cut(-2, rows)
                # In an upper triangle, a band needs only the columns from its diagonal on.
                columns = slice(rows.start if upper else 0, None)
                with self.left.load(band) as a, queue.computing() as compute:
                    operands = (
                        self._operand(a, band, "left"),
                        self._operand(b[..., columns], right, ("right", columns.start)),
                    )
                    c = target[..., rows, columns]
                    product = Product(alpha, *operands, self._owed, c, upper, normwise)
                    queue.emulation.update(self._engine.multiply(compute, product))
                if done:
                    done(min(height, rows.stop))
        self._owed = 1

    def _operand(self, array: Tile, view: BlockView, side: Hashable) -> ProductOperand:
        def derived(kind: Hashable, make: Callable[[], Tile]) -> Tile:
            return self.queue.derived(view.origin, (*view.place, side, kind), make)

        return ProductOperand(array, derived)

    def substitute(self, step: Trsm, triangle: BlockView) -> None:
        """buffer[rows] = inv(triangle) @ buffer[rows], for the step's rows."""
        self._load(rows := slice(step.rows.start, step.rows.stop))
        with self._restorers[0].restored(triangle, step.a.matrix.on_device) as triangle:
            self._solve(self.buffer[rows], triangle, step)

    def _solve(self, x: Tile, triangle: BlockView, step: Trsm) -> None:
        _, _, lower, unit, normwise = step
        panel = min(self.staging.depth, self.staging.reach)
        size = len(x) if self._at_once(self.left, triangle) else panel
        for block in _cuts(len(x), size)[:: 1 if lower else -1]:
            column = triangle if size == len(x) else triangle.cut(1, block)
            diagonal = triangle if size == len(x) else column.cut(0, block)
            with self.left.load(diagonal) as a, self.queue.computing() as compute:
                flops = _halving.solve(self._engine, compute, a, x[block], lower, unit, normwise)
            self.queue.emulation.update(flops)
            rest = slice(block.stop, None) if lower else slice(block.start)
            if len(x[rest]):
                self._gemm(
                    x[rest], -1, column.cut(0, rest), BlockView.of(x[block]), normwise=normwise
                )

    def eliminate(self, compute: Stream, panel: Tile, rest: Tile) -> None:
        """Update a part of the buffer that lies to the right of a panel of its LU."""
        size, flops = panel.shape[1], self.queue.emulation
        upper = rest[:size]
        flops.update(_halving.solve(self._engine, compute, panel[:size], upper, True, True))
        if len(panel) > size:
            a, b = ProductOperand(panel[size:]), ProductOperand(upper)
            flops.update(self._engine.multiply(compute, Product(-1, a, b, 1, rest[size:])))

    def factor(self, first_row: int, name: str) -> None:
        """buffer = U with U^H U = buffer. The whole factorization is waiting for it."""
        queue = self.queue
        queue.hurry()
        with queue.computing() as compute:
            parts = _halving.cholesky(
                self._engine, compute, self.buffer, queue.empty, queue.emulation
            )
        for top, status in parts:
            if failed := int(queue.read_back(status)[0]):
                raise indefinite(first_row + top + failed - 1, name)

    def mirror(self, lower: bool, mirroring: Mirroring) -> None:
        self.settle()
        with self.queue.computing() as compute:
            compute.mirror(self.buffer.T if lower else self.buffer, mirroring)

    @property
    def is_settled(self) -> bool:
        """Whether the buffer holds its true value."""
        return bool(self._owed == 1)

    def overwritten(self) -> None:
        """Say that every entry has been written, so that nothing is owed."""
        self._owed = 1

    def settle(self) -> None:
        """Apply the factor that is owed."""
        if not self.is_settled:
            with self.queue.computing() as compute:
                compute.combine(self.buffer, self._owed)
            self._owed = 1

    def _panels(self, extent: int) -> list[slice]:
        return _cuts(extent, self.staging.depth)


def _cuts(extent: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, extent, size)]
