"""Estimates the condition number of a large matrix from a few more right-hand sides.

If r has independent Cauchy entries, entry i of M r is a Cauchy number times the 1-norm of row i of
M. The geometric mean of its size over several such probes estimates that norm, and the largest of
them is M's infinity norm. M is once the matrix and once its inverse. LAPACK's estimate takes four
or more solves in turn, each of which would read all of the factors again.

M r would overflow or underflow if the entries of M were near an end of the dtype's range. So half
of the probes are scaled far down, and half far up. At least one half stays in range, and mostly
both do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf, log
from typing import Any

import numpy as np

from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.program._dtypes import DType
from graphmgpu.runtime.tasks._verdicts import warn_if_singular, warn_of_range

PROBES = 16
_HALF = PROBES // 2
#: The two halves of the probes are multiplied by 2 to these powers.
_EXPONENTS = -48, 48
#: An estimated norm may be too small by this factor.
_MARGIN = 4


@dataclass(frozen=True)
class Probes:
    """The same n rows wherever they are read."""

    n: int
    single: bool

    def __getitem__(self, box: Any) -> Any:
        return _probes(self.n, self.single)[box]


@lru_cache(maxsize=2)
def _probes(n: int, single: bool) -> HostArray:
    values = np.random.default_rng(0).standard_cauchy((n, 2, _HALF))
    values /= np.exp(np.log(abs(values)).mean(axis=2, keepdims=True))  # so a diagonal M is exact
    values = np.ldexp(values, np.array(_EXPONENTS)[:, None]).reshape(n, PROBES)
    return np.asarray(values, np.float32 if single else np.float64)


@np.errstate(all="ignore")
def extremes(probed: Tile) -> Tile:
    """All that an estimate needs of M times the probes. Three are the largest sums of a row's
    logarithms: in each half, and in both. The last is the least sum of a row's sizes, negated.
    """
    sizes = abs(probed)
    logs = np.log(sizes).reshape(len(probed), 2, _HALF).sum(axis=2, dtype=float).T
    return np.stack([*logs, logs[0] + logs[1], -sizes.sum(axis=1, dtype=float)]).max(axis=1)


def log_of_norm(found: Sequence[float], dtype: DType) -> float:
    """From the `extremes`. It is infinite if both halves of the probes have overflowed. So it is if
    a row has only zeros, which come from dividing by a pivot that has overflowed.
    """
    *sums, of_both, least = found
    small, large = (x / _HALF - power * log(2) for x, power in zip(sums, _EXPONENTS, strict=True))
    if least == 0 or not (small < inf or large < inf):
        return inf
    if not large < inf:
        return small
    return large if sums[0] / _HALF < log(np.finfo(dtype).tiny) else of_both / PROBES


def _is_out_of_range(of_inverse: float, of_matrix: float, dtype: DType) -> bool:
    """Whether a matrix with these logarithms of norms may have subnormal pivots, or has factors
    that have overflowed. LAPACK's estimate of the condition fails there too, and SciPy warns.
    """
    info = np.finfo(dtype)
    is_tiny = not of_inverse < -log(_MARGIN * info.tiny) and of_matrix < log(info.tiny / info.eps)
    is_huge = not of_inverse < np.inf and of_matrix > log(info.max * info.eps)
    return bool(np.isfinite(of_matrix) and (is_tiny or is_huge))


def rcond(of_inverse: float, of_matrix: float, dtype: DType) -> float:
    """The reciprocal of the condition number, from the logarithms of the two norms. It is NaN if
    the matrix has no finite norm.
    """
    if not of_inverse < np.inf:  # even the small probes' solutions have overflowed
        of_inverse = log(np.finfo(dtype).max) - _EXPONENTS[0] * log(2)
    return float(np.exp(-of_inverse - of_matrix)) if np.isfinite(of_matrix) else np.nan


def verdict(process: str, dtype: DType, *found: Sequence[float]) -> bool:
    """Warns the caller's process if the `extremes` of the inverse and the matrix call for that."""
    of_inverse, of_matrix = (log_of_norm(each, dtype) for each in found)
    if _is_out_of_range(of_inverse, of_matrix, dtype):
        warn_of_range(process, dtype)
    else:
        warn_if_singular(process, rcond(of_inverse, of_matrix, dtype), dtype)
    return True
