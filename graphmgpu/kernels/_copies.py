"""Kernels that copy or join blocks, or make a tile with no arithmetic."""

from collections.abc import Callable

import numpy as np
from distributed import secede

from graphmgpu.backends._base import Tile, is_cupy
from graphmgpu.program._steps import Form
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.device._recording import running_key, running_worker
from graphmgpu.runtime.tasks._copies import host_copy, store_tile, to_host
from graphmgpu.runtime.tasks._output import Output
from graphmgpu.runtime.tasks._staging import as_one_array
from graphmgpu.runtime.tasks._vectors import in_form, joined
from graphmgpu.runtime.tasks._views import BlockView, LazyView

#: A function of indices makes a tile in so many bands, unless they would have fewer entries.
_BANDS, _BAND_ENTRIES = 16, 2**12


def zeros(form: Form) -> Tile:
    """One zero, seen from every place in the tile."""
    zero = np.zeros((), form.dtype)
    own = device(form.on_device)
    if form.on_device or (form.out and own.backend.asynchronous):
        zero = own.copy_engine.receive(zero)  # the bus fills host memory faster than the processor
    tile = np.broadcast_to(zero, form.shape)
    return _landed(tile, form) if form.out else tile


def download(form: Form, block: LazyView) -> Tile:
    tile = block.chunk()  # an empty block is in no chunk
    return _landed(np.empty(form.shape, form.dtype) if tile is None else tile, form)


def _landed(tile: Tile, form: Form) -> Tile:
    """A device tile in host memory."""
    worker = running_worker()
    if is_cupy(tile) and worker and worker.get_current_task() == running_key.get():
        secede()  # a worker's few threads are for the tasks that feed the device
    repeated = tile.size > 1 and not any(tile.strides)
    if form.out is None:
        return np.broadcast_to(to_host(tile[:1, :1]), tile.shape) if repeated else to_host(tile)
    if repeated and is_cupy(tile):
        device(needs_cuda=True).copy_engine.spread(tile, form.out[...])
    else:
        store_tile(tile, form.out, ())
    return form.out


def altered(
    form: Form, block: LazyView, alter: Callable[..., None] | None = None, *others: LazyView
) -> Tile:
    """A copy of a block, after `alter` has changed it in place. Without that, none is needed."""
    chunk = block.chunk() if alter is None and form.out is None else None
    if chunk is not None and (chunk.dtype, is_cupy(chunk)) == (form.dtype, form.on_device):
        return chunk if chunk.shape == form.shape else chunk.reshape(form.shape)
    if not form.on_device:
        result = host_copy(joined(block), form.dtype)
        if alter:
            alter(result, *map(joined, others))
        return in_form(form, result)
    with device(needs_cuda=True).queue() as queue:
        queue.fill(result := queue.empty(form.shape, form.dtype), block.open())
        if alter:
            values = [as_one_array(queue, each.open()) for each in others]
            with queue.computing() as compute:
                compute.call(alter, result, *values)
        return result


def side_by_side(form: Form, *blocks: LazyView) -> Tile:
    with device(form.on_device).queue() as queue:
        result, left = queue.empty(form.shape, form.dtype), 0
        for view in (block.open() for block in blocks):
            queue.fill(result[:, left : left + view.shape[1]], view)
            left += view.shape[1]
        return Output(queue, result, form).close()


def from_indices(form: Form, function: Callable[..., Tile], top: int, left: int) -> Tile:
    """The function gets a column of row numbers and a row of column numbers."""

    def write(tile: Tile) -> None:
        i = np.arange(top, top + len(tile), like=tile)[:, None]
        j = np.arange(left, left + tile.shape[1], like=tile)
        height = max(1, len(tile) // _BANDS, _BAND_ENTRIES // max(1, len(j)))
        for start in range(0, len(tile), height):
            tile[start : start + height] = function(i[start : start + height], j)

    with (own := device(form.on_device)).queue() as queue:
        result = queue.empty(form.shape, form.dtype)
        own.make_room(result.nbytes)
        with queue.computing() as compute:
            compute.call(write, result)
        return Output(queue, result, form).close()


def on_top(form: Form, *blocks: LazyView) -> Tile:
    with device(form.on_device).queue() as queue:
        result = queue.empty(form.shape, form.dtype)
        queue.fill(result, BlockView.stacked([block.open() for block in blocks]))
        return Output(queue, result, form).close()
