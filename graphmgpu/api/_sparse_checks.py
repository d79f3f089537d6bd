"""Checks of sparse arguments."""

from typing import Any

import numpy as np
import scipy.sparse

from graphmgpu.api import _checks as check
from graphmgpu.backends._sparse._base import Rows, Triangle
from graphmgpu.backends._sparse._rows import is_sparse, rows_of, to_csr, triangle_of
from graphmgpu.graph._parts import fits_own_gpu
from graphmgpu.program._dtypes import DType, accumulator_dtype
from graphmgpu.runtime.tasks._copies import from_host


def matrix(a: Any) -> Any:
    """`a` as a SciPy or CuPy sparse matrix. A `SparseMatrix` may give its own arrays."""
    a = a._as_scipy() if hasattr(a, "_as_scipy") else a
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


def is_on_device(a: Any) -> bool:
    return is_sparse(a) and not scipy.sparse.issparse(a)


def rows(a: Any, dtype: DType, for_own_gpu: bool) -> Rows:
    """If this process's GPU is to have them, it gets them first, as it checks them far sooner."""
    stored = (a := to_csr(a)).data.size
    uploads = for_own_gpu and not is_on_device(a) and a.dtype.char in "fdFD" and 0 < stored < 2**31
    fits = uploads and fits_own_gpu(a.shape[0], stored, dtype.itemsize)
    return rows_of(a, dtype, from_host if fits else None)


def triangle(
    a: Any, lower: object, unit_diagonal: object, for_own_gpu: bool, solved_in: DType | None = None
) -> Triangle:
    a = matrix(a)
    lower, unit = check.flag(lower, "lower"), check.flag(unit_diagonal, "unit_diagonal")
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"a has shape {a.shape}; pass a square matrix")
    own = check.solve_dtype(a.dtype)
    if solved_in is not None and not np.can_cast(own, solved_in):
        own = np.finfo(solved_in).dtype  # small integers beside single precision
    return triangle_of(rows(a, own, for_own_gpu), lower, unit)
