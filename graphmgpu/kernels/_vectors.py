"""Kernels on vectors that are small enough for the host, such as diagonals."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.program._steps import Form
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.tasks._staging import copy_of
from graphmgpu.runtime.tasks._vectors import diagonal_pieces, in_form, joined, zeros_in
from graphmgpu.runtime.tasks._views import LazyView


def first_zero(on_device: bool, first_rows: Sequence[int], *blocks: LazyView) -> int | None:
    with device(on_device).queue() as queue:
        pairs = zip(first_rows, blocks, strict=True)
        return min((row for pair in pairs for row in zeros_in(queue, *pair)), default=None)


def diagonal(form: Form, on_device: bool, block: LazyView) -> Tile:
    entries = np.empty(form.shape, form.dtype)
    with device(on_device).queue() as queue:
        for start, piece in diagonal_pieces(queue, block):
            entries[start : start + len(piece)] = piece
    return in_form(form, entries)


def on_host(form: Form, function: Callable[..., Any], *blocks: LazyView) -> Tile:
    """Call a function with each block as one NumPy array."""
    with np.errstate(all="ignore"):
        return in_form(form, function(*map(joined, blocks)))


def summarized(
    form: Form,
    function: Callable[..., Any],
    summary: Callable[[Tile], Tile],
    on_device: bool,
    *blocks: LazyView,
) -> Tile:
    """Call a function with a few numbers of each block, which `summary` finds where that is."""
    with device(on_device).queue() as queue:
        arrays = [copy_of(queue, block, block.open().dtype) for block in blocks]
        with queue.computing() as compute:
            queue.keep(numbers := compute.call(lambda: np.stack([*map(summary, arrays)])))
        found = queue.read_back(numbers).tolist()
    with np.errstate(all="ignore"):
        return in_form(form, function(*found))
