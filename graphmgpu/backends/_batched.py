"""LAPACK on stacks of small matrices. Arrays have three axes, and none that is given changes.

QR and the SVD take any number of leading axes, or none.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
import scipy

from graphmgpu.backends._host_scaling import factored, substituted

Op = Literal["N", "T", "C"]


class Outcome(NamedTuple):
    """Of some work on a stack. Each array has an entry for each matrix."""

    values: Any  # an array, or a tuple of them
    #: 0, or the row in which the matrix proved to be so, counted from 1.
    singular: Any = None
    indefinite: Any = None
    rcond: Any = None  # the reciprocal of its condition number


class Batched:
    """For NumPy arrays, one matrix after the other. A GPU has a subclass."""

    def gesv(self, a: Any, b: Any) -> Outcome | None:
        """The solutions by LU with all that is to be said of them, if one routine can give that."""
        return None

    def getrf(self, a: Any) -> tuple[Any, Any]:
        """The LU factors, and their pivots, counted from 0."""
        getrf = scipy.linalg.get_lapack_funcs("getrf", dtype=a.dtype)

        def of_each(stack: Any) -> tuple[Any, Any]:
            lu, pivots, _ = zip(*map(getrf, stack), strict=True)
            return np.array(lu), np.array(pivots)

        return factored(of_each, a)

    def getrs(self, lu: Any, pivots: Any, b: Any, op: Op) -> Any:
        getrs, trans = scipy.linalg.get_lapack_funcs("getrs", dtype=lu.dtype), "NTC".index(op)

        def of_each(lu: Any, b: Any) -> Any:
            return np.array([getrs(*each, trans)[0] for each in zip(lu, pivots, b, strict=True)])

        return substituted(of_each, lu, b, False, op != "N")

    def potrf(self, a: Any, lower: bool) -> tuple[Any, Any]:
        """Each factor in the triangle that it is made from. With it comes 0, or the row at which
        that failed, counted from 1.
        """
        potrf = scipy.linalg.get_lapack_funcs("potrf", dtype=a.dtype)
        factors, statuses = zip(*(potrf(each, lower) for each in a), strict=True)
        return np.array(factors), np.array(statuses)

    def trsm(self, a: Any, b: Any, lower: bool, op: Op, unit: bool = False) -> Any:
        trsm = scipy.linalg.get_blas_funcs("trsm", dtype=a.dtype)
        options = {"lower": lower, "trans_a": "NTC".index(op), "diag": unit}

        def of_each(a: Any, b: Any) -> Any:
            return np.array([trsm(1, *each, **options) for each in zip(a, b, strict=True)])

        return of_each(a, b) if unit else substituted(of_each, a, b, lower, op != "N")

    def qr(self, a: Any) -> tuple[Any, Any]:
        return np.linalg.qr(a)

    def r_factor(self, a: Any) -> Any:
        return np.linalg.qr(a, "r")

    def svd(self, a: Any) -> tuple[Any, Any, Any]:
        return np.linalg.svd(a, full_matrices=False)

    def singular_values(self, a: Any) -> Any:
        return np.linalg.svd(a, compute_uv=False)

    def eigh(self, a: Any, vectors: bool) -> tuple[Any, Any]:
        """The ascending eigenvalues of whole Hermitian matrices, and their eigenvectors
        or None. Unlike the other routines, it may overwrite `a`.
        """
        return np.linalg.eigh(a) if vectors else (np.linalg.eigvalsh(a), None)
