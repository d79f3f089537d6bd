"""The blocks of rows of a kept sparse matrix, and the bands of the vectors of an iteration."""

from math import ceil
from typing import NamedTuple

import numpy as np

from graphmgpu.program._limits import require_size
from graphmgpu.program._machine import Machine, running_bytes, stored_bytes, workspace_bytes
from graphmgpu.program.sparse._partition import Numbers, balanced
from graphmgpu.program.tiling._edges import Edges, even, regular

_ROW_BYTES = 11  # for its start, and its part of a slice
#: A task has copies of the vectors that it reads, beside its results.
_COPIES = 2
_MOST_KEPT = 0.8  # of a budget


class Beside(NamedTuple):
    """The bytes that an iteration needs besides its matrix."""

    per_row: int = 0  # for its vectors
    others: int = 0  # for other matrices, such as a preconditioner's


def block_bytes(rows: int, entries: int, itemsize: int) -> int:
    return entries * (4 + itemsize) + rows * _ROW_BYTES


def fits_one_worker(size: int, machine: Machine) -> bool:
    return size <= min(stored_bytes(machine.budget), np.inf if machine.cuda else machine.host_limit)


def _can_stay(size: int, vectors: int, machine: Machine) -> bool:
    """Whether each worker can keep its share of a matrix. The vectors of two steps exist at once,
    and so do the tasks' copies of them.
    """
    share, needed = (ceil(x / machine.workers) for x in (size, size + 2 * _COPIES * vectors))
    most = min(_MOST_KEPT * machine.budget, np.inf if machine.cuda else machine.host_limit)
    return fits_one_worker(share, machine) or needed <= most


def task_room(machine: Machine, kept: int = 0) -> int:
    """On a worker that keeps so many bytes of a matrix."""
    left = machine.budget - workspace_bytes(machine.budget) - kept
    return min(min(running_bytes(machine.budget), left) // machine.lanes, machine.host_limit // 8)


def _count(working_bytes: int, rows: int, machine: Machine) -> int:
    rounds = max(1, ceil(working_bytes / (task_room(machine) * machine.workers)))
    return max(1, min(rows, rounds * machine.workers))


def for_vectors(rows: int, beside: Beside, machine: Machine, tile: int | None) -> Edges:
    """The bands of vectors that no sparse matrix has cut already."""
    working = _COPIES * beside.per_row * rows
    count = 1 if working <= task_room(machine) // 8 else _count(working, rows, machine)
    return regular(rows, tile) if tile else even(rows, ceil(rows / count))


def for_row_blocks(
    starts: Numbers, itemsize: int, machine: Machine, beside: Beside, tile: int | None
) -> tuple[Edges, bool]:
    """The edges, and whether the devices have room to keep the blocks between products."""
    n = len(starts) - 1
    size = block_bytes(n, int(starts[-1]), itemsize)
    stays = _can_stay(size + beside.others, beside.per_row * n, machine)
    if tile:
        edges = regular(n, tile)
    elif not n or fits_one_worker(size + beside.others + beside.per_row * n, machine):
        edges = 0, n
    else:
        per_row = _COPIES * max(beside.per_row, itemsize)
        count = _count(per_row * n + (0 if stays else 2 * size), n, machine)
        weights = starts * (4 + itemsize) + np.arange(n + 1) * (_ROW_BYTES + beside.per_row)
        edges = balanced(weights, count)
    require_size(len(edges) ** 2 // 2)  # each block may read from every other
    return edges, stays
