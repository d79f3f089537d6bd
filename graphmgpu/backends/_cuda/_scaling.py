"""Exact scaling around cuBLAS and cuSOLVER, which cannot divide by a subnormal pivot, and which
may square a complex number to compare it. Calls use the current stream, and the host never waits.

Arrays are stacks. They are changed in place, and only in those columns that need it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import cupy
import numpy as np

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.backends._cuda._kernels import Part, find_exponents, scale_columns


@contextmanager
def for_lu(a: Tile, empty: Allocator) -> Iterator[Tile]:
    """The block factors `a`, and is told which matrices have a NaN. Scaling a column changes no
    pivot, and scales that column of U.
    """
    has_nan = empty((len(a),), np.dtype(bool))
    has_nan.fill(0)
    scale_columns(a, exponents := find_exponents(a, "whole", empty, has_nan), "whole")
    yield has_nan
    scale_columns(a, exponents, "upper", -1)


@contextmanager
def for_cholesky(a: Tile) -> Iterator[None]:
    """The block factors the lower triangle. The factor of D A D is D L."""
    scale_columns(a, exponents := find_exponents(a, "diagonal", cupy.empty), "lower")
    scale_columns(a.swapaxes(1, 2), exponents, "upper")
    yield
    scale_columns(a.swapaxes(1, 2), exponents, "upper", -1)


@contextmanager
def for_substitution(a: Tile, x: Tile, lower: bool, transposed: bool) -> Iterator[None]:
    """The block solves for `x` with a triangle T of `a`, which afterwards has its old bits.
    inv(T) is D inv(T D).
    """
    part: Part = "lower" if lower else "upper"
    scale_columns(a, exponents := find_exponents(a, part, cupy.empty), part)
    if transposed:
        scale_columns(x.swapaxes(1, 2), exponents, "whole")
    yield
    if not transposed:
        scale_columns(x.swapaxes(1, 2), exponents, "whole")
    scale_columns(a, exponents, part, -1)
