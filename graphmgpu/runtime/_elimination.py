"""The tasks of LU, each on a strip of whole columns, and those that put rows in another order.

A factored strip has its rows in the order of its own moment, and one more row with its pivots.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.plan._elimination import panel_width
from graphmgpu.runtime._accumulator import Accumulator, Arithmetic
from graphmgpu.runtime._job import Job
from graphmgpu.runtime._outlet import Form, Outlet
from graphmgpu.runtime._process import device, turns
from graphmgpu.runtime._staging import Stager
from graphmgpu.runtime._tasks import to_host
from graphmgpu.runtime._window import Mosaic, Window

INDEX = np.dtype(np.int32)


class Record(NamedTuple):
    """The pivoting up to and including one strip."""

    pivots: HostArray  # as LAPACK's, counted from 0
    order: HostArray  # which row of A is now in each place
    moves: HostArray  # of this strip's swaps: to which places, and from which


class Step(NamedTuple):
    """A factored strip, whose diagonal block has these rows."""

    rows: slice
    strip: Window
    record: Record


def moves_of(pivots: HostArray, first: int) -> HostArray:
    """What swapping row `first + i` with row `pivots[i]`, one after the other, comes to."""
    came_from: dict[int, int] = {}
    for row, other in enumerate(pivots.tolist(), first):
        if row != other:
            came_from[row], came_from[other] = came_from.get(other, other), came_from.get(row, row)
    return np.array([list(came_from), list(came_from.values())], INDEX)


def record(strip: Tile, before: Record | None) -> Record:
    own = np.asarray(to_host(strip[-1])).real.astype(INDEX)
    earlier = before.pivots if before else own[:0]
    order = before.order.copy() if before else np.arange(len(strip) - 1, dtype=INDEX)
    moves = moves_of(own, len(earlier))
    order[moves[0]] = order[moves[1]]
    return Record(np.concatenate([earlier, own]), order, moves)


def _uploaded(job: Job, indices: HostArray) -> Tile:
    target = job.empty(indices.shape, INDEX)
    if indices.size:
        job.fill(target, Mosaic.of(indices))
    return target


class _Swapper:
    def __init__(self, job: Job, strip: Tile, most: int) -> None:
        """`most` is the number of swaps at once."""
        self._job, self._strip = job, strip
        self._room = job.empty(
            (min(len(strip), 2 * most), panel_width(strip.shape[1])), strip.dtype
        )

    def apply(self, moves: Tile) -> None:
        (to, origin), step = moves, self._room.shape[1]
        with self._job.computing() as compute:
            for start in range(0, self._strip.shape[1], step) if len(to) else ():
                columns = self._strip[:, start : start + step]
                room = self._room[: len(to), : columns.shape[1]]
                compute.move_rows(room, None, columns, origin)
                compute.move_rows(columns, to, room, None)


def eliminate(
    how: Arithmetic,
    shape: tuple[int, int],
    first: int | None,
    seed: Window | Tile,
    _after: object,
    *steps: Step,
) -> Tile:
    """Update a strip, or a partial one, by some earlier strips. Given the `first` row of its
    diagonal block, factor it too.
    """
    n, width = shape
    with device(how.on_device).job(turns()) as job:
        whole = job.empty((n + 1, width), how.dtype)
        tile = Accumulator(job, how, shape, n, whole[:n])
        outlet = Outlet(job, whole, whole.shape, how.dtype, how.on_device)
        if n:
            tile.start_from(seed.open() if isinstance(seed, Window) else Mosaic.of(seed), 1)
            swapper = _Swapper(job, tile.buffer, how.staging.depth)
            _update(job, tile, swapper, steps)
        if first is None:
            return tile.buffer
        if first:
            outlet.send(slice(first))
        if n:
            pivots = _factor(job, tile, swapper, first)
            job.fill(whole[n:], Mosaic.of(pivots[None].astype(how.dtype)))
            outlet.send(slice(first, None))
        return outlet.close()


def _update(job: Job, tile: Accumulator, swapper: _Swapper, steps: Sequence[Step]) -> None:
    if not steps:
        return
    moves, end = _uploaded(job, np.hstack([step.record.moves for step in steps])), 0
    for rows, strip, pivoting in steps:
        swapper.apply(moves[:, end : (end := end + pivoting.moves.shape[1])])
        _apply(tile, rows, strip.open())


def _apply(tile: Accumulator, rows: slice, lower: Mosaic) -> None:
    """U[k] = L[k, k] \\ A[k], and then A[i] -= L[i, k] U[k] for the rows below."""
    below = slice(rows.stop, len(tile.buffer))
    tile.substitute(rows, lower.cut(0, rows))
    if below.start < below.stop:
        tile.multiply(below, lower.cut(0, below), Mosaic.of(tile.buffer[rows]))


def _factor(job: Job, tile: Accumulator, swapper: _Swapper, first: int) -> HostArray:
    """In panels, since LAPACK wants a copy by columns. Every other strip is waiting for this."""
    job.hurry()
    strip, found = tile.buffer, []
    (n, width), step = strip.shape, panel_width(strip.shape[1])
    room = job.empty(((n - first) * step,), strip.dtype)
    for left in range(0, width, step):
        top, right = first + left, min(width, left + step)
        place = strip[top:, left:right]
        panel = room[: place.size].reshape(place.shape[::-1]).T
        with job.computing() as compute:
            compute.copy(panel, place)
            counted_from_1 = compute.getrf(panel, job.empty)
        # With NaNs about, a pivot could be anything.
        found.append(np.clip(job.read_back(counted_from_1) + (top - 1), top, n - 1))
        swapper.apply(_uploaded(job, moves_of(found[-1], top)))
        size, rest = right - left, strip[top:, right:]
        with job.computing() as compute:
            compute.copy(place, panel)
            if rest.size:
                compute.trsm(place[:size], rest[:size], True, True)
                compute.gemm(-1, place[size:], rest[:size], 1, rest[size:])
    tile.count((n - first) * width**2 - width**3 // 3)
    return np.concatenate(found)


def later_places(then: Record, finally_: Record) -> HostArray:
    """Where the swaps after one record take each row."""
    return inverse(finally_.order)[then.order]


def inverse(order: HostArray) -> HostArray:
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


def places_of(back: bool, pivots: HostArray) -> HostArray:
    """Where LAPACK's pivots take each row, or from where."""
    if len(pivots) and not 0 <= pivots.min() <= pivots.max() < len(pivots):
        raise ValueError(f"piv must hold rows from 0 to {len(pivots) - 1}, as lu_factor gives them")
    order, (to, origin) = np.arange(len(pivots), dtype=INDEX), moves_of(pivots, 0)
    order[to] = origin
    return order if back else inverse(order)


def reorder(how: Arithmetic, form: Form, source: Window | int, places: HostArray) -> Tile:
    """A strip whose row `places[i]` is row i of the source. A number stands for the columns of the
    identity from that one on.
    """
    n, staging = len(places), how.staging
    width = form.shape[1] if len(form.shape) > 1 else 1
    with device(form.on_device).job() as job:
        strip = job.empty((n, width), form.dtype)
        if strip.size and isinstance(source, int):
            ones = job.empty((width, width), form.dtype)
            job.fill(ones, Mosaic.of(np.eye(width, dtype=np.int8)))
            to = _uploaded(job, places[source : source + width])
            with job.computing() as compute:
                compute.combine(strip, 0)
                compute.move_rows(strip, to, ones, None)
        elif strip.size and isinstance(source, Window):
            rows, to = source.open().cut(0, slice(n)), _uploaded(job, places)
            reach = max(staging.reach, min(n, staging.reach * staging.depth // width, 2**22))
            stager = Stager(job, reach * width, form.dtype, staging.left_buffers)
            for top in range(0, n, step := n if stager.in_place(rows) else reach):
                band = slice(top, top + step)
                with stager.load(rows.cut(0, band)) as part, job.computing() as compute:
                    compute.move_rows(strip, to[band], part, None)
        return Outlet(job, strip, *form).close()
