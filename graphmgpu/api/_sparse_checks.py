"""Checks of sparse arguments."""

from typing import Any

import numpy as np

from graphmgpu.api import _checks as check
from graphmgpu.backends._sparse._base import Triangle
from graphmgpu.backends._sparse._rows import is_sparse, rows_of, triangle_of
from graphmgpu.program._dtypes import DType, accumulator_dtype


def matrix(a: Any) -> Any:
    """`a` as a SciPy or CuPy sparse matrix. A `SparseMatrix` gives a copy."""
    a = a.to_scipy() if hasattr(a, "to_scipy") else a
    if not is_sparse(a):
        raise TypeError(
            f"a must be a SciPy or CuPy sparse matrix; got {type(a).__name__}. "
            "Convert it with scipy.sparse.csr_array"
        )
    if len(a.shape) != 2:
        raise ValueError(f"a has shape {a.shape}; reshape it to a sparse matrix with two axes")
    check.supported(a.dtype, "a")
    return a


def arithmetic_dtype(dtype: DType) -> DType:
    """Of a product. Sums that wrap at 64 bits are exact for all integers and booleans."""
    return np.dtype(np.int64) if dtype.kind in "biu" else accumulator_dtype(dtype)


def triangle(
    a: Any, lower: object, unit_diagonal: object, solved_in: DType | None = None
) -> Triangle:
    a = matrix(a)
    lower, unit = check.flag(lower, "lower"), check.flag(unit_diagonal, "unit_diagonal")
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"a has shape {a.shape}; pass a square matrix")
    own = check.solve_dtype(a.dtype)
    if solved_in is not None and not np.can_cast(own, solved_in):
        own = np.finfo(solved_in).dtype  # small integers beside single precision
    return triangle_of(rows_of(a, own), lower, unit)
