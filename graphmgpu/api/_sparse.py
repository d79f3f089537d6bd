"""Solvers that analyse a sparse triangle once."""

from abc import ABC, abstractmethod
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from graphmgpu.algorithms._sparse import sparse_solve
from graphmgpu.api import _checks as check
from graphmgpu.api import _sparse_checks as sparse
from graphmgpu.api._data import to_numpy
from graphmgpu.backends._base import is_cupy
from graphmgpu.backends._sparse._base import Triangle
from graphmgpu.backends._sparse._rows import (
    as_csr,
    on_host,
    require_pattern,
    transposed,
)
from graphmgpu.graph._array import Array, as_array
from graphmgpu.graph._layers import lowered_now
from graphmgpu.graph._operand import operand
from graphmgpu.graph._parts import PlacedParts, where_needed
from graphmgpu.plan._recording import run
from graphmgpu.program._dtypes import DType
from graphmgpu.program._program import Options
from graphmgpu.runtime.dask._context import current_client
from graphmgpu.runtime.tasks._local_solver import LocalFactors

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class _Solver(ABC):
    _triangle: Triangle

    @property
    def shape(self) -> tuple[int, int]:
        """The matrix's."""
        return (self._triangle.n,) * 2

    @property
    def dtype(self) -> DType:
        """That of the values as they are kept: float64 for integers."""
        dtype: DType = self._triangle.rows.values.dtype
        return dtype

    def __repr__(self) -> str:
        (n, _), triangle = self.shape, self._triangle
        form = f"{'lower' if triangle.lower else 'upper'}, {len(triangle.rows.values)} entries"
        return f"<{type(self).__name__}: {n}x{n} {self.dtype}, {form}>"

    def _updated(self, a: Any) -> Triangle:
        old = self._triangle
        a = sparse.matrix(a)
        if a.shape != self.shape:
            raise ValueError(
                f"a has shape {a.shape}, and the pattern that was analysed has {self.shape}; "
                "make a new solver"
            )
        new = sparse.triangle(a, old.lower, old.unit, for_own_gpu=False).rows
        return old._replace(rows=require_pattern(old.rows, new, "make a new solver"))

    def _right_hand_side(self, b: Any, trans: object) -> tuple[Any, DType, bool, bool]:
        """b, the result's dtype, and whether to transpose and to conjugate the triangle."""
        op, triangle = check.choice(trans, "trans", check.TRANS), self._triangle
        own = triangle.rows.values.dtype
        # The general check would take a good part of a small solve's time.
        if not ((type(b) is np.ndarray or is_cupy(b)) and b.dtype == own):
            b = check.array(b, "b")
        if len(b.shape) not in (1, 2) or b.shape[0] != triangle.n:
            raise ValueError(
                f"shapes {self.shape} and {b.shape} do not match: "
                f"pass a vector or a matrix with {triangle.n} rows"
            )
        dtype = own if b.dtype == own else check.solve_dtype(own, b.dtype)
        return b, dtype, op != "N", op == "C" and own.kind == "c"

    @abstractmethod
    def _solve_now(self, b: Any, trans: check.Trans) -> Any: ...

    def as_linear_operator(self) -> "LinearOperator":
        """The inverse as a SciPy `LinearOperator`, for ``M=`` in `cg` or `gmres`.
        CuPy's solvers take it too, and a CuPy vector gives a CuPy vector.

        Its ``.T`` and ``.H`` solve with the transposes, so ``op.H @ op`` applies an incomplete
        Cholesky factor. It follows `update`.
        """
        from graphmgpu.api._operator import Operator  # SciPy's solvers take long to import

        plain, adjoint = (partial(self._solve_now, trans=trans) for trans in ("N", "C"))
        return Operator(self.shape, self.dtype, plain, adjoint)


class LocalTriangularSolver(_Solver):
    """Eager solves with one sparse triangle, in the calling process or task.

    It uses the GPU that holds `a`, or else this process's GPU, or else the CPU.

    Parameters
    ----------
    a : SciPy or CuPy sparse matrix, or SparseMatrix
        Square, in any format. It is copied. Repeated entries are summed, and those of the other
        triangle are ignored.
    lower : bool
        Use the lower triangle of `a`, not the upper.
    unit_diagonal : bool
        Take the diagonal to be 1, whatever is stored there.

    Raises
    ------
    ValueError, TypeError
        For a wrong shape, dtype or option, or an index out of range.
    numpy.linalg.LinAlgError
        If the diagonal has a zero or a gap. It names the first such row.

    Examples
    --------
    >>> from scipy.sparse import csr_array
    >>> solver = gm.LocalTriangularSolver(csr_array([[2.0, 0.0], [1.0, 4.0]]), lower=True)
    >>> solver.solve(np.array([2.0, 9.0]))
    array([1., 2.])
    >>> solver.update(csr_array([[1.0, 0.0], [1.0, 1.0]]))
    >>> solver.as_linear_operator() @ np.array([2.0, 9.0])
    array([2., 7.])
    """

    __module__ = "graphmgpu"

    def __init__(self, a: Any, *, lower: bool = False, unit_diagonal: bool = False) -> None:
        self._take(LocalFactors(sparse.triangle(a, lower, unit_diagonal, for_own_gpu=True)))

    def __reduce__(self) -> tuple[Any, ...]:
        """The pickle calls the public constructor, so it does not depend on how this is built."""
        rows, lower, unit = self._triangle
        a = as_csr(on_host(rows), self.shape)
        return partial(type(self), lower=lower, unit_diagonal=unit), (a,)

    def _take(self, factors: LocalFactors) -> None:
        factors.prepare()
        self._factors = factors

    @property
    def _triangle(self) -> Triangle:  # type: ignore[override]
        return self._factors.triangle

    def solve(self, b: Any, *, trans: check.Trans = "N") -> Any:
        """``x`` with ``op(a) @ x = b``, for a vector or a matrix `b`.

        A CuPy `b` gives a CuPy result, computed on the current stream; any other gives NumPy.
        `trans` is as in `solve_triangular`. The transpose is analysed when it is first used.
        """
        b, dtype, flip, conjugate = self._right_hand_side(b, trans)
        if isinstance(b, da.Array):
            b = b.compute()
        elif not is_cupy(b):
            b = np.asarray(b[...])
        return self._factors.solve(b, dtype, flip, conjugate)

    def update(self, a: Any) -> None:
        """Take the values of a matrix with the same pattern, with no new analysis.

        If `a` is refused, the solver keeps its old values.
        """
        self._take(self._factors.with_values(self._updated(a)))

    def _solve_now(self, b: Any, trans: check.Trans) -> Any:
        return self.solve(b, trans=trans)


def solver_with(factors: LocalFactors) -> LocalTriangularSolver:
    """For a triangle that has been checked already."""
    (solver := object.__new__(LocalTriangularSolver))._take(factors)
    return solver


class TriangularSolver(_Solver):
    """Lazy solves with one sparse triangle, which is analysed now and stays on the workers.

    Parameters
    ----------
    a, lower, unit_diagonal
        As in `LocalTriangularSolver`.
    parts : int, optional
        Into how many parts to cut the rows; there are never more parts than rows. By default
        one, unless that does not fit a worker or `a` has large independent components.

    Raises
    ------
    ValueError, TypeError, numpy.linalg.LinAlgError
        As in `LocalTriangularSolver`.
    MemoryError
        If the parts do not fit the workers' budgets.

    Examples
    --------
    >>> from scipy.sparse import csr_array
    >>> solver = gm.TriangularSolver(csr_array([[2.0, 0.0], [1.0, 4.0]]), lower=True)
    >>> np.asarray(solver.solve([2.0, 9.0]))
    array([1., 2.])
    >>> np.asarray(solver.solve([4.0, 8.0], trans="T"))
    array([1., 2.])
    """

    def __init__(
        self, a: Any, *, lower: bool = False, unit_diagonal: bool = False, parts: int | None = None
    ) -> None:
        self._count = check.count(parts, "parts", "the number of parts")
        client, self._on_device = current_client(), sparse.is_on_device(a)
        triangle = sparse.triangle(a, lower, unit_diagonal, for_own_gpu=not client)
        self._triangle = where_needed(triangle, self._count, client)
        self._placed: dict[bool, PlacedParts] = {}
        self._lock = Lock()
        self._parts_for(flip=False).analyse()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "a TriangularSolver belongs to its client; in a task, use a LocalTriangularSolver"
        )

    @property
    def parts(self) -> int:
        """How many parts the rows are cut into."""
        with self._lock:
            return self._parts_for(flip=False).partition.count

    def _parts_for(self, flip: bool) -> PlacedParts:
        client, parts = current_client(), self._placed.get(flip)
        if parts is None or not parts.serves(client):
            triangle = transposed(self._triangle) if flip else self._triangle
            parts = self._placed[flip] = PlacedParts(triangle, self._count, client, kept=True)
        return parts

    def solve(self, b: Any, *, trans: check.Trans = "N") -> Array:
        """``x`` with ``op(a) @ x = b``, as a lazy dask array, for a vector or a matrix `b`.

        `trans` is as in `solve_triangular`. The transpose is analysed when it is first used, and
        takes as much memory again.
        """
        with self._lock:
            b, dtype, flip, conjugate = self._right_hand_side(b, trans)
            parts = self._parts_for(flip)
            rhs = operand(b, parts.context)
            options = Options(parts.context.machine, dtype, None, self._on_device)
            x = run("solve-sparse", options, sparse_solve, parts, rhs, conjugate, right=False)
            return as_array(lowered_now(x))

    def update(self, a: Any) -> None:
        """Take the values of a matrix with the same pattern, with no new analysis.

        Earlier lazy results keep the old values. If `a` is refused, so does the solver. Only
        values of a wider dtype have the parts cut and analysed again.
        """
        new = self._updated(a)
        with self._lock:
            if new.rows.values.itemsize > self.dtype.itemsize:  # the parts may no longer fit
                self._placed = {False: PlacedParts(new, self._count, current_client(), kept=True)}
            else:
                self._placed = {
                    flip: parts.with_values(transposed(new) if flip else new)
                    for flip, parts in self._placed.items()
                }
            self._triangle = new
            self._parts_for(flip=False).analyse()

    def _solve_now(self, b: Any, trans: check.Trans) -> Any:
        x = self.solve(b, trans=trans)
        return x.compute() if is_cupy(b) else to_numpy(x)
