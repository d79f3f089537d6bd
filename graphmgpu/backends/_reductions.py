"""Reductions of NumPy's or CuPy's arrays, written with those that CuPy ships compiled.

CuPy takes about 2 s to compile each of its own `any`, `all` and `norm` along an axis.
"""

import numpy as np

from graphmgpu.backends._base import Tile


def any_of(flags: Tile, axis: int | None = None) -> Tile:
    return flags.view(np.uint8).max(axis) > 0 if flags.size else flags.any(axis)


def all_of(flags: Tile, axis: int | None = None) -> Tile:
    return flags.view(np.uint8).min(axis) > 0 if flags.size else flags.all(axis)


def norms_along(x: Tile, axis: int) -> Tile:
    """The 2-norms, for entries whose squares are in range."""
    squares = abs(x)
    squares *= squares
    return np.sqrt(squares.sum(axis))
