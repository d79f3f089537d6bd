"""Estimates in closed form, by which tiles for many GPUs are chosen at the call.

Small tiles make a graph that takes long to send, and large ones make workers wait for each other.
An estimate has only those two terms, since a job's arithmetic is the same for all tiles. Its rates
are fixed and not measured, so that equal calls get equal tiles. Its counts of tasks and waits were
fitted to the simulation. They only rank candidates, and no prediction uses them.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil

from graphmgpu.program._hardware import Scheduling
from graphmgpu.program._machine import Machine
from graphmgpu.program._ownership import period_of

_DASK = Scheduling()
_FLOPS = 52e12  # of an H100, in products of either precision
_NETWORK = 25e9  # bytes per second out of one worker, as in deploy/machines
_CANDIDATES = 16
_STEP = 128
_LU_WIDTHS = range(_STEP, 8192, _STEP)
_MOST_COLUMNS = 512


def best_side(machine: Machine, order: int, most: int, itemsize: int) -> int:
    """The side, up to `most`, that loses the least among those that fill the workers' grid."""
    period = period_of(machine.workers)
    fewest = period * ceil(max(1, order) / (most * period))
    counts = range(fewest, fewest + _CANDIDATES * period, period)
    return ceil(order / min(counts, key=lambda n: _solve_seconds(machine, order, n, itemsize)))


def _solve_seconds(machine: Machine, order: int, count: int, itemsize: int) -> float:
    """What a triangular solve loses with `count` tiles along each side. Products would take larger
    tiles and Cholesky smaller ones, so the solve stands for all three.
    """
    side, other_hosts = order / count, len(set(machine.hosts or (0,))) - 1
    start = _DASK.before_start(tasks=3 * count**2, inputs=count**3)
    # Each row of tiles waits for a diagonal solve and a part of an update. It also waits for a
    # part of the time in which one link carries a tile to all other hosts.
    wait = 1.5 * side**3 / _FLOPS + 0.125 * other_hosts * side**2 * itemsize / _NETWORK
    return start + count * wait


def lu_widths(extent: int) -> list[int]:
    """The candidates for the width of a block column."""
    return [width for width in _LU_WIDTHS if width - _STEP < extent <= _MOST_COLUMNS * width]


def lu_seconds(height: int, columns: Sequence[int]) -> float:
    """What LU loses with block columns that have these edges."""
    count = len(columns) - 1
    start = _DASK.before_start(tasks=count**2 // 2, inputs=3 * count**2)
    # One GPU at a time takes a block column's last update and factors it, with half of the rows
    # left on average. Its pivots and its rows take five messages to reach the next GPU.
    flops = sum(3 * (height / 2) * (stop - start) ** 2 for start, stop in pairwise(columns))
    return start + flops / _FLOPS + 5 * count * _DASK.hop
