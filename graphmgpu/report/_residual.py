"""How well a solution satisfies its system, where the matrix is only a part of what is stored."""

import warnings
from math import frexp
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse

from graphmgpu.graph._collect import collect
from graphmgpu.kernels._norms import times_power_of_two

#: More would make the check cost as much as the solve.
_COLUMNS = 32


def triangle_of(a: Any, lower: bool, trans: str = "N", unit: bool = False) -> Any:
    """Of a dask array or a SciPy matrix. With `unit` it has no diagonal."""
    if trans != "N":
        a, lower = (a.conj() if trans == "C" else a).T, not lower
    module = scipy.sparse if scipy.sparse.issparse(a) else da
    with warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)  # dask casts an empty array
        return module.tril(a, -unit) if lower else module.triu(a, +unit)


def whole_of(a: Any, lower: bool, conjugate: bool) -> Any:
    """The symmetric or Hermitian matrix that one triangle stands for."""
    a = a if scipy.sparse.issparse(a) else a.rechunk((a.chunks[0],) * 2)
    return triangle_of(a, lower) + triangle_of(a, lower, "C" if conjugate else "T", unit=True)


def sampled_backward_error(a: Any, x: Any, b: Any, unit: bool = False) -> tuple[float, int]:
    """norm(a @ x - b) / (norm(a) * norm(x) + norm(b)) in the infinity norm, and the number of
    columns that it covers. `unit` adds the identity to `a`. It is computed by dask and NumPy, and
    so checks our kernels.
    """
    x, b = (_first_columns(each) for each in (x, b))
    if not x.size:
        return 0.0, x.shape[1]
    dtype = np.result_type(a.dtype, x.dtype, b.dtype, np.float64)
    # Powers of two, which round nothing, keep the sums from overflowing and from underflowing.
    (largest,) = dask.compute(abs(a.astype(dtype) / 2).max())
    a_power = max(-1000, frexp(max(float(largest), unit))[1])
    x_power = frexp(np.abs(x.astype(dtype) / 2).max())[1]
    a, diagonal = a.astype(dtype) * 2.0**-a_power, unit * 2.0**-a_power
    x, b = times_power_of_two(dtype, x, -x_power), times_power_of_two(dtype, b, -a_power - x_power)
    columns = da.from_array(x, (a.chunks[1], -1), name=False) if isinstance(a, da.Array) else x
    product, sums = dask.compute(a @ columns, abs(a).sum(axis=1))
    residual = _norm(product + diagonal * x - b)
    scale = (float(sums.max()) + diagonal) * _norm(x) + _norm(b)
    return (residual / scale if residual else 0.0), x.shape[1]


def _first_columns(x: Any) -> Any:
    x = x[:, None] if x.ndim == 1 else x[:, :_COLUMNS]
    return collect(x, None) if isinstance(x, da.Array) else x


def _norm(x: Any) -> float:
    return float(np.abs(x).sum(axis=1).max())
