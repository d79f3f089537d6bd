"""Preconditioners for iterative solvers, which are applied by our sparse triangular solves."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import scipy.sparse

from graphmgpu.api import _checks as check
from graphmgpu.api._arrays import asarray
from graphmgpu.api._factors import Factors, IncompleteFactors, PermutedFactors
from graphmgpu.api._maps import is_dense, linear_map
from graphmgpu.api._sparse_matrix import SparseMatrix
from graphmgpu.backends._base import is_cupy
from graphmgpu.backends._sparse._factors import REMEDIES
from graphmgpu.backends._sparse._rows import is_sparse

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


def preconditioner(a: Any, kind: Literal["ilu0", "ic0"] = "ilu0") -> "LinearOperator":
    """An approximate inverse of a sparse matrix, for ``M=`` in our, SciPy's and CuPy's solvers.

    The factors are computed now, on this process's GPU if it has one. Outside our own solvers they
    are applied as by `LocalTriangularSolver`, so a CuPy vector stays on its GPU. The result can be
    pickled, and its ``update(a)`` factors new values on the same pattern.

    Parameters
    ----------
    a : sparse matrix or SuperLU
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
    from graphmgpu.api._operator import Preconditioner  # SciPy's solvers take long to import

    name = check.choice(kind, "kind", {key: key for key in REMEDIES})
    if not hasattr(a, "perm_r"):
        return Preconditioner(IncompleteFactors.of(a, name))
    if name != "ilu0":
        raise ValueError("a is factored already, as L U; leave kind out")
    return Preconditioner(PermutedFactors(a))


preconditioner.__module__ = "graphmgpu"  # for pickles


def maps_of(m: Any, a: Any) -> list[Any]:
    """The maps that a solver applies in turn for its argument M."""
    if m is None:
        return []
    if isinstance(m, str):
        name = check.choice(m, "M", {key: key for key in ("jacobi", *REMEDIES)})
        is_stored = is_sparse(a) or isinstance(a, SparseMatrix)
        if name == "jacobi" and (is_stored or is_dense(a)):
            return [inverse_diagonal(a if is_stored else asarray(a))]
        if not is_stored:
            raise TypeError(f"M={name!r} needs the entries of a sparse a; pass a matrix as M")
        return IncompleteFactors.of(a, name).maps
    if (m := linear_map(m, "M")).shape != a.shape:
        raise ValueError(f"M has shape {m.shape}; give it that of a, {a.shape}")
    return m.factors.maps if isinstance(getattr(m, "factors", None), Factors) else [m]


def inverse_diagonal(a: Any) -> Any:
    diagonal = a.diagonal()
    diagonal = np.asarray(diagonal.get() if is_cupy(diagonal) else diagonal)
    if len(zeros := np.flatnonzero(diagonal == 0)):
        raise np.linalg.LinAlgError(
            f"jacobi breaks down in row {zeros[0]}, as its diagonal is zero; pick another kind"
        )
    return scipy.sparse.diags_array(1 / diagonal.astype(check.solve_dtype(a.dtype)), format="csr")
