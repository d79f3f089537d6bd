"""Preconditioners for iterative solvers, which are applied by our sparse triangular solves."""

import sys
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import scipy.sparse

from graphmgpu.api import _checks as check
from graphmgpu.api import _sparse_checks as sparse
from graphmgpu.api._sparse import LocalTriangularSolver, packed_solver
from graphmgpu.backends._base import HostArray, is_cupy
from graphmgpu.backends._notices import warn
from graphmgpu.backends._sparse._rows import on_host, rows_of
from graphmgpu.runtime.dask._progress import stage

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

_SHIFT = "add a small multiple of the identity to a"
_REMEDIES = {
    "ilu0": f"{_SHIFT}, or pass scipy.sparse.linalg.spilu(a), which swaps rows",
    "ic0": f"{_SHIFT}, or use kind='ilu0' if a is not positive definite",
}
_BREAKDOWNS = {
    "ilu0": "its pivot is zero, or an entry is not finite",
    "ic0": "its pivot is not a positive number",
}


def preconditioner(a: Any, kind: Literal["ilu0", "ic0"] = "ilu0") -> "LinearOperator":
    """An approximate inverse of a sparse matrix, for ``M=`` in SciPy's and CuPy's solvers.

    The factors are computed now, on the processor. They are applied as by `LocalTriangularSolver`,
    so on this process's GPU if it has one, and a CuPy vector stays there.

    Parameters
    ----------
    a : SciPy or CuPy sparse matrix, or SuperLU
        A square matrix, or what SciPy's ``splu`` or ``spilu`` has returned. Those factors are used
        as they are, with their permutations.
    kind : {"ilu0", "ic0"}
        Incomplete LU, or incomplete Cholesky for a positive definite matrix, of which only the
        lower triangle is read. Either factor has entries only where `a` stores one.

    Raises
    ------
    numpy.linalg.LinAlgError
        If the factorization breaks down. It names the row.

    Warns
    -----
    RuntimeWarning
        For "ic0", if only the upper triangle has entries off the diagonal.

    Examples
    --------
    >>> from scipy.sparse import diags_array, linalg
    >>> a = diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(3, 3))
    >>> x, failed = linalg.cg(a, np.ones(3), M=gm.preconditioner(a, "ic0"))
    >>> x.round(6)
    array([1.5, 2. , 1.5])
    """
    name = check.choice(kind, "kind", {key: key for key in _REMEDIES})
    if hasattr(a, "perm_r"):
        if name != "ilu0":
            raise ValueError("a is factored already, as L U; leave kind out")
        return (
            _permutation(a.perm_c, a.L.dtype)
            @ _inverse(a.L, a.U)
            @ _permutation(a.perm_r, a.L.dtype).H
        )
    with stage("factoring"):
        factors = incomplete_factors(a, name)
    if name == "ilu0":
        return _inverse(factors, factors)
    lower = LocalTriangularSolver(factors, lower=True).as_linear_operator()
    return lower.H @ lower


def _inverse(lower: Any, upper: Any) -> "LinearOperator":
    first, second = packed_solver(lower, True, True), packed_solver(upper, False, False)
    return second.as_linear_operator() @ first.as_linear_operator()


def incomplete_factors(a: Any, kind: str) -> Any:
    """The factors, in the pattern of the matrix or of its lower triangle."""
    from graphmgpu.backends._sparse import _incomplete  # numba takes long to import

    sparse.matrix(a)
    check.require_square(a, "a")
    starts, columns, values = on_host(rows_of(a, check.solve_dtype(a.dtype)))
    numbers = np.arange(a.shape[0], dtype=columns.dtype)
    rows = np.repeat(numbers, np.diff(starts))
    diagonal = np.flatnonzero(columns == rows)
    if len(diagonal) < len(numbers):
        row, cause = np.setdiff1d(numbers, columns[diagonal])[0], "it has no diagonal entry"
    else:
        if kind == "ic0":  # SciPy's tril would take longer than the factorization
            if not values[columns < rows].any() and values[columns > rows].any():
                warn(
                    "a has entries only in its upper triangle, and ic0 reads the lower one, so the "
                    "preconditioner is a's diagonal alone; pass a.conj().T, or the whole matrix",
                    RuntimeWarning,
                )
            starts, lower = np.append(0, (diagonal + 1 - starts[:-1]).cumsum()), columns <= rows
            columns, values, diagonal = columns[lower], values[lower], starts[1:] - 1
        row = getattr(_incomplete, kind)(starts, columns, values, diagonal)
        cause = _BREAKDOWNS[kind]
    if row >= 0:
        raise np.linalg.LinAlgError(
            f"{kind} breaks down in row {row}, as {cause}; {_REMEDIES[kind]}"
        )
    return scipy.sparse.csr_array((values, columns, starts), shape=a.shape)


def _permutation(order: Any, dtype: Any) -> "LinearOperator":
    """The operator that gives x[order]."""
    from graphmgpu.api._operator import Operator  # SciPy's solvers take long to import

    order = order.get() if is_cupy(order) else np.array(order)
    return Operator((len(order),) * 2, dtype, _Taking(order), _Taking(order.argsort()))


class _Taking:
    """Takes rows in an order, which is uploaded once for each GPU that it meets."""

    def __init__(self, order: HostArray) -> None:
        self._order, self._on_gpus = order, dict[int, Any]()

    def __call__(self, x: Any) -> Any:
        if not is_cupy(x):
            return np.asarray(x)[self._order]
        with x.device as gpu:
            if gpu.id not in self._on_gpus:
                self._on_gpus[gpu.id] = sys.modules["cupy"].asarray(self._order)
            return x[self._on_gpus[gpu.id]]
