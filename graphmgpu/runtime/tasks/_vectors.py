"""Moves diagonals and small blocks to the host, and results back from there."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphmgpu.backends import _host
from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.program._steps import Form
from graphmgpu.runtime.dask._warnings import UNKNOWN_PROCESS
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.device._queue import Queue
from graphmgpu.runtime.tasks._copies import host_tile, store_tile
from graphmgpu.runtime.tasks._verdicts import warn_of_range
from graphmgpu.runtime.tasks._views import LazyView


def diagonal_pieces(queue: Queue, block: LazyView) -> Iterator[tuple[int, HostArray]]:
    """Parts of a block's diagonal on the host, each with its first row."""
    for (top, left), piece in block.open().pieces:
        if -piece.shape[0] < top - left < piece.shape[1]:
            yield max(top, left), queue.peek(piece.diagonal(top - left))


@np.errstate(all="ignore")
def _lack_inverse(entries: HostArray) -> bool:
    """Whether a number's reciprocal overflows, or the sum by which complex division scales it."""
    sums = abs(entries.real) + abs(entries.imag)
    return bool(((np.isinf(sums) | np.isinf(1 / sums)) & np.isfinite(entries) & (sums > 0)).any())


def zeros_in(queue: Queue, first_row: int, block: LazyView) -> Iterator[int]:
    """Rows in which the diagonal is zero, among them the first.

    A GPU also warns of entries that cuBLAS may be unable to divide by. Other tasks read the same
    tile, so it cannot be scaled, as the matrices of a stack are.
    """
    for start, entries in diagonal_pieces(queue, block):
        if queue.backend.asynchronous and entries.dtype.char in "fdFD" and _lack_inverse(entries):
            warn_of_range(UNKNOWN_PROCESS, entries.dtype)
        yield from (first_row + start + np.flatnonzero(entries == 0)[:1]).tolist()


def in_form(form: Form, values: Any) -> Tile:
    """A result that was computed on the host, where its form says."""
    result = np.asarray(values, form.dtype)
    if form.out:
        store_tile(result, form.out, ())
        return form.out
    return device(needs_cuda=True).copy_engine.receive(result) if form.on_device else result


def joined(block: LazyView) -> HostArray:
    """A block as one NumPy array, which must not be written to."""
    view = block.open()
    if isinstance(piece := view.single(), np.ndarray) and not _host.is_in_file(piece):
        return piece
    whole = host_tile(view.shape, view.dtype)
    for box, piece in view.boxes():
        store_tile(piece, whole, box)
    return np.conjugate(whole, out=whole) if view.conjugated else whole
