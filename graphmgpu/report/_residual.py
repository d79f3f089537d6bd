"""How well a solution satisfies its triangular system."""

import warnings
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse

from graphmgpu.algorithms._collect import collect

#: More would make the check cost as much as the solve.
_COLUMNS = 32


def triangular_backward_error(
    a: Any, x: Any, b: Any, lower: bool, trans: str, unit: bool
) -> tuple[float, int]:
    """norm(op(a) @ x - b) / (norm(a) * norm(x) + norm(b)) in the infinity norm, and the number of
    columns that it covers. It is computed by dask and NumPy, and so checks our kernels.
    """
    x, b = (_first_columns(each) for each in (x, b))
    if not x.size:
        return 0.0, x.shape[1]
    x = x.astype(np.result_type(x.dtype, np.float64))
    if trans != "N":
        a, lower = (a.conj() if trans == "C" else a).T, not lower
    wide = np.result_type(a.dtype, np.float64)
    if scipy.sparse.issparse(a):
        triangle = (scipy.sparse.tril(a, -unit) if lower else scipy.sparse.triu(a, +unit)).astype(
            wide
        )
        product, sums = triangle @ x, abs(triangle).sum(axis=1)
    else:
        with warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):
            triangle = (da.tril(a, -unit) if lower else da.triu(a, +unit)).astype(wide)
        columns = da.from_array(x, (triangle.chunks[1], -1), name=False)
        product, sums = dask.compute(triangle @ columns, abs(triangle).sum(axis=1))
    residual = _norm(product + (x if unit else 0) - b)
    scale = (float(sums.max()) + unit) * _norm(x) + _norm(b)
    return (residual / scale if residual else 0.0), x.shape[1]


def _first_columns(x: Any) -> Any:
    x = x[:, None] if x.ndim == 1 else x[:, :_COLUMNS]
    return collect(x, None) if isinstance(x, da.Array) else x


def _norm(x: Any) -> float:
    return float(np.abs(x).sum(axis=1).max())
