"""The tasks that pick rows out of a dense block, put them back, or combine them sparsely."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._sparse._base import Rows
from graphmgpu.backends._sparse._kernels import multiply
from graphmgpu.program._dtypes import DType
from graphmgpu.program._steps import Form
from graphmgpu.runtime.device._process import device, gpu_lock
from graphmgpu.runtime.device._queue import Queue
from graphmgpu.runtime.host._sources import held_still
from graphmgpu.runtime.tasks._output import Output
from graphmgpu.runtime.tasks._staging import Stager
from graphmgpu.runtime.tasks._vectors import in_form
from graphmgpu.runtime.tasks._views import BlockView, LazyView, Source


@dataclass(frozen=True, eq=False)
class Bundle:
    """Host arrays that stay on a worker as one result, which dask does not look into."""

    arrays: Mapping[Any, Source]


def bundle(names: Sequence[Hashable], *arrays: Source) -> Bundle:
    return Bundle(dict(zip(names, arrays, strict=True)))


def uploaded(queue: Queue, view: BlockView, dtype: DType | None = None) -> Tile:
    copy = queue.empty(view.shape, dtype or view.pieces[0][1].dtype)
    queue.fill(copy, view)
    return copy


def rows_of(form: Form, tile: Tile, rows: slice) -> Tile:
    """Part of a tile, so that only this part travels."""
    return tile[rows]


def opened(block: LazyView | Tile) -> BlockView:
    return block.open() if isinstance(block, LazyView) else BlockView.of(block)


def take_rows(form: Form, block: LazyView | Tile, picks: Bundle, which: Hashable) -> Tile:
    """A block that is in host memory is picked from there."""
    view = opened(block)
    if not view.pieces:
        return in_form(form, np.empty(form.shape))
    with held_still(picks.arrays[which]) as (numbers,):
        if len(view.pieces) == 1 and isinstance(whole := view.pieces[0][1], np.ndarray):
            return whole[numbers]
        with device(form.on_device).queue() as queue:
            taken = queue.empty(form.shape, form.dtype)
            at = uploaded(queue, BlockView.of(numbers))
            stager = Stager(queue, view.shape[0] * view.shape[1], form.dtype)
            with stager.load(view) as source, queue.computing() as compute:
                compute.call(source.take, at, 0, taken)
            return taken


def put_rows(form: Form, picks: Bundle, which: Sequence[Hashable], *blocks: Tile) -> Tile:
    """A tile from blocks that each hold some of its rows."""
    rows = [picks.arrays[each] for each in which]
    view = BlockView.stacked([BlockView.of(block) for block in blocks])
    with held_still(*rows) as numbers, device(form.on_device).queue() as queue:
        at = uploaded(queue, BlockView.stacked([BlockView.of(each) for each in numbers]))
        stacked, tile = uploaded(queue, view, form.dtype), queue.empty(view.shape, form.dtype)
        with queue.computing() as compute:
            compute.call(tile.__setitem__, at, stacked)
        return Output(queue, tile, form).close()


def multiply_rows(form: Form, flops: int, a: Bundle, width: int, *blocks: LazyView) -> Tile:
    """A block of sparse rows, as CSR arrays, times the blocks of b that it reaches."""
    own = device(form.on_device)
    with held_still(*a.arrays.values()) as arrays, own.queue(gpu_lock()) as queue:
        host = Rows(*arrays)
        c = queue.empty((len(host.starts) - 1, width), host.values.dtype)
        if blocks:
            rows = Rows(*(uploaded(queue, BlockView.of(array)) for array in host))
            b = uploaded(queue, BlockView.stacked([block.open() for block in blocks]), c.dtype)
            with queue.computing() as compute:
                compute.call(multiply, own.backend.asynchronous, rows, b, c)
            queue.flops += flops
        elif c.size:
            with queue.computing() as compute:
                compute.combine(c, 0)
        return Output(queue, c, form).close()
