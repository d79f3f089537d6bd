"""The tiles of triangular matrices whose zeros are skipped."""

from math import ceil

from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Options
from graphmgpu.program.tiling._edges import Tiler, Tiling, even

#: A diagonal tile takes the work of a full one, so a triangle is cut at least so many times, unless
#: its tiles would then be too small to be worth a task.
_CUTS = 8
_LEAST_GPU_SIDE, _LEAST_CPU_SIDE = 4096, 512


def for_inverse(options: Options, t: Operand) -> Tiling:
    n, machine = t.shape[0], options.machine
    tiler = Tiler.choose(machine, options.tile, options.dtype.itemsize, (n, n), False)
    side = max(ceil(n / _CUTS), _LEAST_GPU_SIDE if machine.cuda else _LEAST_CPU_SIDE)
    rows = tiler.edges(n, n) if tiler.fixed else even(n, min(side, tiler.side))
    return tiler.tiling((rows, rows), rows, rows, (len(rows) - 1) ** 3 // 6)
