"""Incomplete factorizations with the kernels of incomplete.cu, one level at a time."""

from itertools import pairwise

import cupy
import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._cuda._sparse._launch import c_type, module, over
from graphmgpu.backends._cuda._sparse._levels import rows_by_level
from graphmgpu.backends._sparse._base import Rows, Triangle

#: A level takes as long as a core does for so many entries. The host first has to compile its loop,
#: which takes as long as so many levels.
_ENTRIES_PER_LEVEL, _FEW_LEVELS = 500, 100_000


def factor(kind: str, rows: Rows, diagonal: Tile, lower: Triangle) -> int | None:
    """As on the host, for the pattern whose lower triangle is given. It returns None, and changes
    nothing, if there are so many levels that the host is faster.
    """
    order, edges = rows_by_level(lower)
    if len(edges) > _FEW_LEVELS + len(rows.values) // _ENTRIES_PER_LEVEL:
        return None
    name, broken = f"{kind}<{c_type(rows.values.dtype)}>", cupy.full(1, lower.n, np.int32)
    kernel = module("incomplete.cu", name).get_function(name)
    for first, end in pairwise(edges):
        level = order[first:end], np.int32(end - first)
        over(32 * (end - first), kernel, *level, *rows, diagonal, broken)
    return row if (row := int(broken[0])) < lower.n else -1
