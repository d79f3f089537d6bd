"""Estimates the condition number of a large matrix from a few more right-hand sides.

If r has independent Cauchy entries, entry i of M r is a Cauchy number times the 1-norm of row i of
M. The geometric mean of its size over several such probes estimates that norm, and the largest of
them is M's infinity norm. M is once the matrix and once its inverse. LAPACK's estimate takes four
or more solves in turn, each of which would read all of the factors again.

M r would overflow or underflow if the entries of M were near an end of the dtype's range. So half
of the probes are scaled far down, and half far up. At least one half stays in range, and mostly
both do.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import log
from typing import Any

import numpy as np

from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.kernels._copies import side_by_side
from graphmgpu.kernels._vectors import summarized
from graphmgpu.program._dtypes import DType
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Effort
from graphmgpu.program.tiling._dense import for_distribution
from graphmgpu.program.tiling._edges import Tiling, edges_of, regular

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


def with_probes(p: Program, b: Operand, probes: Operand) -> None:
    """B with the probes as its last columns."""
    b, rows = b.as_columns(), for_distribution(p.options, b.as_columns()).edges[0]
    B, P = p.input("b", b, rows, (0, b.shape[1])), p.input("probes", probes, rows, (0, PROBES))
    R = p.result(Tiling((rows, (0, b.shape[1] + PROBES))))
    for i in R.rows:
        blocks = B[i, B.columns[0]], P[i, P.columns[0]]
        p.call(R[i, R.columns[0]], side_by_side, *blocks, effort=Effort())


def without_probes(p: Program, x: Operand, vector: bool, on_device: bool) -> None:
    rows, columns = (edges_of(chunks or ()) for chunks in x.chunks)
    rows = regular(rows[-1], p.options.tile) if p.options.tile else rows
    width = columns[-1] - PROBES
    tiling = Tiling((rows, (*(edge for edge in columns if edge < width), width)))
    X = p.input("x", x, rows, columns)
    R = p.result(tiling, (0,) if vector else (0, 1), on_device=on_device)
    for i in R.rows:
        for j in R.columns:
            p.tile(R[i, j]).start(X[i, j])


def judge(p: Program, verdict: Any, solutions: Operand, products: Operand) -> None:
    """Call `verdict` with `log_of_norm` of inv(A) and of A. The last columns of the operands are
    those matrices times the probes.
    """
    blocks = []
    for name, x in ("solutions", solutions), ("products", products):
        n, width = x.shape
        blocks.append(p.input(name, x, (0, n), (0, width))[range(n), range(width - PROBES, width)])
    result = p.result(Tiling(()), on_device=False)[()]
    p.call(result, summarized, verdict, log_of_norm, solutions.on_device, *blocks)


@np.errstate(all="ignore")
def log_of_norm(probed: Tile) -> Tile:
    """It is infinite if both halves of the probes have overflowed. So it is if a row has only
    zeros, which come from dividing by a pivot that has overflowed.
    """
    sizes = abs(probed)
    logs = np.log(sizes).reshape(len(probed), 2, _HALF).sum(axis=2, dtype=float) / _HALF
    of_halves, of_both = logs.max(axis=0), logs.sum(axis=1).max() / 2
    small, large = (of_halves[at] - _EXPONENTS[at] * log(2) for at in range(2))
    underflowed = of_halves[0] < log(np.finfo(probed.dtype).tiny)
    if_overflowed = np.where(small < np.inf, small, np.inf)
    found = np.where(large < np.inf, np.where(underflowed, large, of_both), if_overflowed)
    return np.where(sizes.sum(axis=1).min() == 0, np.inf, found)


def is_out_of_range(of_inverse: float, of_matrix: float, dtype: DType) -> bool:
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
