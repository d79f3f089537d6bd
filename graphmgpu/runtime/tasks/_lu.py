"""The steps of LU that factor a block column and move rows."""

from functools import partial
from operator import isub
from typing import NamedTuple

import numpy as np
import scipy

from graphmgpu.backends._base import Allocator, HostArray, Panels, Stream, Tile
from graphmgpu.backends._substitution import middle_of
from graphmgpu.program._dtypes import INDEX, DType
from graphmgpu.program.tiling._edges import panel_pitch, thin
from graphmgpu.runtime.dask._reruns import require_same_pivots
from graphmgpu.runtime.device._queue import Queue
from graphmgpu.runtime.tasks._accumulator import Accumulator, Done
from graphmgpu.runtime.tasks._staging import Stager, as_one_array
from graphmgpu.runtime.tasks._views import BlockView, LazyView


class Pivoting(NamedTuple):
    """The swaps up to and including one block column."""

    pivots: HostArray  # as LAPACK's, counted from 0
    order: HostArray  # which row of A is now in each place
    moves: HostArray  # of this block column's swaps: to which places, and from which


def moves_of(pivots: HostArray, first: int) -> HostArray:
    """What swapping row `first + i` with row `pivots[i]`, one after the other, comes to."""
    places = np.arange(first, max(first + len(pivots), int(pivots.max(initial=0)) + 1))
    rows = (
        scipy.linalg.lapack.dlaswp(places[:, None], pivots - first)[:, 0] if len(pivots) else places
    )
    return np.array([places, rows], INDEX).compress(places != rows, axis=1)


def pivot_rows(pivots: HostArray, top: int, n: int) -> HostArray:
    """Row numbers from pivots that count from 1 at row `top`. NaNs can put those out of range."""
    rows: HostArray = np.clip(pivots.astype(INDEX) + (top - 1), top, n - 1)
    return rows


def _uploaded(queue: Queue, indices: HostArray) -> Tile:
    target = queue.empty(indices.shape, INDEX)
    if indices.size:
        queue.fill(target, BlockView.of(indices))
    return target


def laswp(tile: Accumulator, pivots: Pivoting | LazyView) -> None:
    if isinstance(pivots, Pivoting):
        _swap_rows(tile, pivots.moves)
        return
    queue = tile.queue
    row, origin = as_one_array(queue, pivots.open())[0], queue.empty((len(tile.buffer),), INDEX)
    with queue.computing() as compute:
        compute.row_order(origin, row.real)
    _move_rows(tile, None, origin)


def _swap_rows(tile: Accumulator, moves: HostArray) -> None:
    if moves.size:
        _move_rows(tile, *_uploaded(tile.queue, moves))


def _move_rows(tile: Accumulator, to: Tile | None, origin: Tile) -> None:
    """The rows that move are copied aside, a few columns at a time."""
    queue, buffer = tile.queue, tile.buffer
    if tile.swap_room is None:
        shape = min(len(buffer), 2 * tile.staging.depth), thin(buffer.shape[1])
        tile.swap_room = queue.empty(shape, buffer.dtype)
    step = tile.swap_room.shape[1]
    with queue.computing() as compute:
        for start in range(0, buffer.shape[1], step):
            columns = buffer[:, start : start + step]
            room = tile.swap_room[: len(origin), : columns.shape[1]]
            compute.move_rows(room, None, columns, origin)
            compute.move_rows(columns, to, room, None)


def _reusing(queue: Queue, workspace: DType) -> Allocator:
    """A queue keeps its buffers to its end, and cuSOLVER's workspace may be as large as a panel.
    So all panels share one, which is what the plan counts.
    """
    kept: list[Tile] = []

    def empty(shape: tuple[int, ...], dtype: DType) -> Tile:
        if dtype != workspace:
            return queue.empty(shape, dtype)
        if not kept or len(kept[-1]) < shape[0]:
            kept.append(queue.empty(shape, dtype))
        return kept[-1][: shape[0]]

    return empty


def _factored(
    compute: Stream, place: Tile, room: Tile, pitch: int, empty: Allocator
) -> tuple[Tile, Tile]:
    """The LU of a panel, as a column-major array in `room`, and its pivots.

    cuSOLVER is faster on a square of aligned order. So a square A is factored as diag(I, A), whose
    order is the pitch. The identity comes first, so that none of its rows can be a pivot of A.
    """
    height, width = place.shape
    lead = pitch - height if height == width else 0
    whole = room[: (lead + width) * pitch].reshape(-1, pitch).T[: lead + height]
    compute.copy(panel := whole[lead:, lead:], place)
    if not lead:
        return panel, compute.getrf(panel, empty)
    for margin in whole[:lead], whole[:, :lead]:
        compute.combine(margin, 0)
    compute.call(np.fill_diagonal, whole[:lead, :lead], 1)
    pivots = compute.getrf(whole, empty)[lead:]
    return panel, compute.call(isub, pivots, lead)


def getrf(tile: Accumulator, first: int) -> None:
    """Factor a block column from row `first` on. Its last row gets the pivots."""
    queue, block, pivots = tile.queue, tile.buffer[first:-1], tile.buffer[-1]
    queue.hurry()
    if not (panels := queue.lane.urgent.panels_of(block, queue.empty)):
        _in_copies(tile, first)
        return
    size = min(block.shape)
    with queue.computing() as compute:
        _by_halves(tile, compute, panels, block, range(size))
        if size < block.shape[1]:
            tile.eliminate(compute, block[:, :size], block[:, size:])
        compute.copy(pivots[:size], panels.pivots)
    require_same_pivots(
        lambda: pivot_rows(queue.read_back(panels.pivots), first, first + len(block))
    )


def _by_halves(
    tile: Accumulator, compute: Stream, panels: Panels, block: Tile, columns: range
) -> None:
    """Recursive LU (Toledo, 1997). Most of its arithmetic is in a few deep products."""
    start, stop = columns.start, columns.stop
    if len(columns) <= panels.width:
        compute.call(panels.factor, start, stop)
        return
    middle = start + middle_of(len(columns), panels.width)
    _by_halves(tile, compute, panels, block, range(start, middle))
    tile.eliminate(compute, block[start:, start:middle], block[start:, middle:stop])
    _by_halves(tile, compute, panels, block, range(middle, stop))


def _in_copies(tile: Accumulator, first: int) -> None:
    """Factor a block column in wide panels, each in the column-major copy that LAPACK needs."""
    queue, step = tile.queue, tile.staging.lu_panel
    block, pivots = tile.buffer[first:-1], tile.buffer[-1]
    (height, width), found = block.shape, []
    pitch_of = panel_pitch if queue.backend.asynchronous else int  # SciPy would copy a padded one
    room = queue.empty((pitch_of(height) * pitch_of(min(step, width)),), block.dtype)
    empty = _reusing(queue, block.dtype)

    def read(own: Tile, top: int) -> HostArray:
        return pivot_rows(queue.read_back(own), top, first + height)

    for left in range(0, width, step):
        place, rest = block[left:, left : left + step], block[left:, left + step :]
        size = place.shape[1]
        with queue.computing() as compute:
            panel, own = _factored(compute, place, room, pitch_of(len(place)), empty)
            if size == width:  # there are no other columns to swap, so the host need not wait
                compute.copy(place, panel)
                compute.copy(pivots[: len(own)], own)
        if size == width:
            require_same_pivots(partial(read, own, first))
            return
        found.append(read(own, first + left))
        _swap_rows(tile, moves_of(found[-1], first + left))
        with queue.computing() as compute:
            compute.copy(place, panel)
            if rest.size:
                tile.eliminate(compute, place, rest)
    require_same_pivots(partial(np.concatenate, found))
    queue.fill(pivots, BlockView.of((np.concatenate(found) - (first - 1)).astype(block.dtype)))


def scatter(
    tile: Accumulator, source: LazyView | range, places: HostArray, done: Done | None
) -> None:
    """Row `places[i]` of the tile becomes row i of the source. A range stands for those columns of
    the identity.
    """
    queue, buffer, staging = tile.queue, tile.buffer, tile.staging
    n, width = buffer.shape
    tile.overwritten()
    if isinstance(source, range):
        ones = _uploaded(
            queue, np.stack([places[source.start : source.stop], np.arange(width)]).astype(INDEX)
        )
        with queue.computing() as compute:
            compute.combine(buffer, 0)
            compute.call(buffer.__setitem__, tuple(ones), 1)
        return
    rows, to = source.open(), _uploaded(queue, places)
    reach = min(n, staging.reach * staging.depth // width)
    stager = Stager(queue, reach * width, buffer.dtype, staging.left_buffers)
    for top in range(0, n, step := n if stager.in_place(rows) else reach):
        end = min(n, top + step)
        with stager.load(rows.cut(0, slice(top, end))) as part, queue.computing() as compute:
            compute.move_rows(buffer, to[top:end], part, None)
        if done and places[:end].max() < end:  # these rows are all there
            done(end)
