"""Norms by which a driver that waits chooses its next step."""

from math import sqrt
from typing import Any

import numpy as np

from graphmgpu.algorithms import _copies
from graphmgpu.algorithms._norms import norms_in_tiles
from graphmgpu.backends._base import HostArray
from graphmgpu.drivers._basics import add_diagonal
from graphmgpu.drivers._matrix import Matrix, options, run, values_of, wait
from graphmgpu.kernels._decompositions import require_finite


def column_norms(x: Matrix, *, order: int = 2) -> HostArray:
    """In long doubles, whose range holds the norm of any finite column. Others raise."""
    return _combined(_in_tiles(x, order), order, usually=1)


def frobenius_norm(x: Matrix, *, usually: float = 1) -> Any:
    """`usually` is the norm of each column in an imagined job."""
    return np.linalg.norm(_combined(_in_tiles(x, 2), 2, usually))


def trace(a: Matrix) -> float:
    """Of a Hermitian matrix."""
    diagonal = run("diagonal", options(tile=None), _copies.diagonal, a)
    return float(values_of(diagonal, usually=0).real.sum(dtype=float))


def with_gram(x: Matrix, *, usually: float) -> tuple[Matrix, Matrix, float]:
    """Compute and keep X and X^H X. With them comes the Frobenius norm of X^H X - I."""
    gram = x.H @ x
    x, gram, norms = wait(x, gram, _in_tiles(add_diagonal(gram, -1), 2))
    return x, gram, float(np.linalg.norm(_combined(norms, 2, usually / sqrt(x.shape[1]))))


def unit_scales(norms: Any) -> Any:
    """The powers of two that bring norms near 1, as far as the job's dtype has such powers."""
    info = np.finfo(options().dtype)
    return np.ldexp(1.0, (-np.frexp(norms)[1]).clip(info.minexp, info.maxexp - 1))


def _in_tiles(x: Matrix, order: int) -> Matrix:
    return run("norms", options(), norms_in_tiles, x, order)


def _combined(in_tiles: Matrix, order: int, usually: float) -> HostArray:
    """`usually` is the norm of a column in an imagined job."""
    usual = (usually / (in_tiles.shape[0] // 2) ** (1 / order)) ** 0.5
    require_finite(pairs := values_of(in_tiles, usually=usual))
    return np.asarray(np.linalg.norm(pairs[::2].astype(np.longdouble) * pairs[1::2], order, axis=0))
