"""The tasks that keep a block of sparse rows on a device, and multiply by it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._sparse._base import Rows, SlicedRows, Slices
from graphmgpu.backends._sparse._kernels import multiply
from graphmgpu.backends._sparse._slices import slices_of
from graphmgpu.backends._vectors._base import vector_kernels
from graphmgpu.iterative._loops import SCALARS, Loop, Product
from graphmgpu.kernels._sparse_rows import opened, uploaded
from graphmgpu.program._steps import Form
from graphmgpu.runtime.device._device import Device
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.device._queue import Queue
from graphmgpu.runtime.host._sources import held_still
from graphmgpu.runtime.tasks._output import Output
from graphmgpu.runtime.tasks._views import BlockView, LazyView, Source

_PRODUCT = Loop(Product("A", "b", "c"))


@dataclass(frozen=True, eq=False)
class SparseBlock:
    """A block's CSR arrays in host memory. It labels their copy in a device's cache, which can
    always be made again. A block that does not stay is uploaded for each product.
    """

    starts: Source
    columns: Source
    values: Source
    width: int
    stays: bool


def kept_block(*fields: Any) -> SparseBlock:
    label, own = SparseBlock(*fields), device()
    if label.stays:
        with own.cache.lock:
            cached_block(label, own)
    return label


def cached_block(label: SparseBlock, own: Device) -> SlicedRows:
    """The caller holds the cache's lock."""

    def load() -> SlicedRows:
        with own.queue() as queue:
            return _loaded(label, queue)

    return own.cache.get(label, load)


def _loaded(label: SparseBlock, queue: Queue) -> SlicedRows:
    def on_device(*arrays: Tile) -> list[Tile]:
        return [uploaded(queue, BlockView.of(array)) for array in arrays]

    with held_still(label.starts, label.columns, label.values) as (starts, columns, values):
        slices = None
        if queue.backend.asynchronous:
            slices = Slices(*on_device(*slices_of(starts)))
        elif len(values) < 2**31:  # or SciPy would widen the columns for each product
            starts = starts.astype(np.int32)
        block = SlicedRows(Rows(*on_device(starts, columns, values)), label.width, slices)
        with queue.computing():  # so that the kernels of later queues follow these uploads
            return block


@contextmanager
def _queue_with(label: SparseBlock, own: Device) -> Iterator[tuple[Queue, SlicedRows]]:
    with ExitStack() as stack:
        with own.cache.lock:
            block = cached_block(label, own) if label.stays else None
            queue = stack.enter_context(own.queue())
        queue.keep(block := block or _loaded(label, queue))
        yield queue, block


def multiply_block(form: Form, flops: int, label: SparseBlock, *pieces: LazyView | Tile) -> Tile:
    """`pieces` stack up to the rows of b that the block reads."""
    views, own = [*map(opened, pieces)], device(form.on_device)
    with _queue_with(label, own) as (queue, a):
        c = queue.empty((form.shape[0], prod(form.shape[1:])), a.rows.values.dtype)
        if c.size and len(a.rows.values):
            b = _contiguous(queue, BlockView.stacked(views), c)
            with queue.computing() as compute:
                compute.call(sparse_times_dense, queue, a, b, c)
            queue.flops += flops
        elif c.size:
            with queue.computing() as compute:
                compute.combine(c, 0)
        return Output(queue, c, form).close()


def _contiguous(queue: Queue, view: BlockView, like: Tile) -> Tile:
    piece = view.single()
    is_here = piece is not None and queue.backend.allocation(piece) is not None
    if piece is not None and is_here and piece.dtype == like.dtype and piece.flags.c_contiguous:
        queue.will_read(piece)
        return piece
    return uploaded(queue, view, like.dtype)


def sparse_times_dense(queue: Queue, a: SlicedRows, b: Tile, c: Tile) -> None:
    """c = a @ b for row-major matrices. A single column takes the kernel of the solvers."""
    if not a.slices or c.shape[1] > 1 or c.dtype.kind not in "fc":
        multiply(queue.backend.asynchronous, a.rows, b, c, a.slices)
        return
    (scalars := queue.empty((SCALARS,), np.result_type(c.dtype, float))).fill(0)
    kernels = vector_kernels(True, c.dtype, 0, queue.empty)
    kernels.launcher(_PRODUCT, {"b": b[:, 0], "c": c[:, 0]}, scalars, a)()
