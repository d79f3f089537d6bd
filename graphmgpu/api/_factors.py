"""The factors of a preconditioner, for this process and for the workers."""

import sys
from contextlib import suppress
from functools import cached_property, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.sparse

from graphmgpu.api import _checks as check
from graphmgpu.api import _sparse_checks as sparse
from graphmgpu.api._sparse import LocalTriangularSolver, solver_with
from graphmgpu.api._sparse_matrix import stored
from graphmgpu.backends._base import HostArray, is_cupy
from graphmgpu.backends._sparse._base import Rows, Triangle
from graphmgpu.backends._sparse._factors import incomplete_factors
from graphmgpu.backends._sparse._rows import as_csr, on_host, require_pattern, rows_of, triangle_of
from graphmgpu.graph._sparse import SparseView, StoredTriangle
from graphmgpu.runtime.dask._progress import stage
from graphmgpu.runtime.device._process import computes_on_gpu
from graphmgpu.runtime.tasks._local_solver import LocalFactors


class Factors:
    """inv(U) inv(L). It never changes. Each user analyses the triangles at its first solve."""

    def __init__(self, triangles: tuple[Triangle, Triangle]) -> None:
        self._triangles, self._local = triangles, [*map(LocalFactors, triangles)]
        self.shape, self.dtype = (triangles[0].n,) * 2, triangles[0].rows.values.dtype

    @cached_property
    def maps(self) -> list[SparseView | StoredTriangle]:
        """For our own solvers, in the order in which they are applied."""
        return [*map(StoredTriangle, self._triangles)]

    @cached_property
    def _solvers(self) -> list[LocalTriangularSolver]:
        return [*map(solver_with, self._local)]

    def apply(self, x: Any, adjoint: bool) -> Any:
        solvers = self._solvers[::-1] if adjoint else self._solvers
        return reduce(lambda y, each: each.solve(y, trans="C" if adjoint else "N"), solvers, x)

    def updated(self, a: Any) -> "Factors":
        raise ValueError("these factors are SciPy's; factor a again, and make a new preconditioner")

    def arguments(self) -> tuple[Any, ...]:
        """Those with which `preconditioner` makes these factors."""
        raise NotImplementedError


class IncompleteFactors(Factors):
    def __init__(self, rows: Rows, kind: str) -> None:
        self._rows, self._kind = rows, kind
        with stage("factoring"):
            super().__init__(_factored(rows, kind))

    @classmethod
    def of(cls, a: Any, kind: str) -> "IncompleteFactors":
        return cls(_rows_of(a, for_own_gpu=True), kind)

    def apply(self, x: Any, adjoint: bool) -> Any:
        return super().apply(x, adjoint and self._kind != "ic0")

    def updated(self, a: Any) -> Factors:
        given = _rows_of(a, for_own_gpu=False)
        rows = require_pattern(self._rows, given, "make a new preconditioner")
        new = IncompleteFactors(rows, self._kind)
        new._local = [*map(LocalFactors.with_values, self._local, new._triangles)]
        return new

    def arguments(self) -> tuple[Any, ...]:
        return as_csr(on_host(self._rows), self.shape), self._kind


def _rows_of(a: Any, for_own_gpu: bool) -> Rows:
    a = sparse.matrix(a)
    check.require_square(a, "a")
    return sparse.rows(a, check.solve_dtype(a.dtype), for_own_gpu)


def _factored(rows: Rows, kind: str) -> tuple[Triangle, Triangle]:
    """On the GPU that holds the matrix, or else on this process's, if that has room."""
    with suppress(MemoryError):
        if is_cupy(rows.values):
            with rows.values.device:
                return incomplete_factors(rows, kind)
        if computes_on_gpu():
            import cupy

            return incomplete_factors(Rows(*map(cupy.asarray, rows)), kind)
    return incomplete_factors(on_host(rows), kind)


class PermutedFactors(Factors):
    """Those of SciPy's `splu` or `spilu`."""

    def __init__(self, lu: Any) -> None:
        def triangle(a: Any, lower: bool) -> Triangle:
            return triangle_of(rows_of(a, check.solve_dtype(a.dtype)), lower, lower, packed=True)

        super().__init__((triangle(lu.L, lower=True), triangle(lu.U, lower=False)))
        self._rows, self._columns = (
            _Permutation(x.get() if is_cupy(x) else np.array(x)) for x in (lu.perm_r, lu.perm_c)
        )

    @cached_property
    def maps(self) -> list[SparseView | StoredTriangle]:
        triangles = map(StoredTriangle, self._triangles)
        return [self._rows.inverse.matrix(), *triangles, self._columns.matrix()]

    def apply(self, x: Any, adjoint: bool) -> Any:
        first, last = (self._columns, self._rows) if adjoint else (self._rows, self._columns)
        return last(super().apply(first.inverse(x), adjoint))

    def arguments(self) -> tuple[Any, ...]:
        lower, upper = (as_csr(on_host(x.rows), self.shape) for x in self._triangles)
        rows, columns = self._rows.order, self._columns.order
        return (SimpleNamespace(L=lower, U=upper, perm_r=rows, perm_c=columns),)


class _Permutation:
    """Takes rows in an order, which is uploaded once for each GPU that it meets."""

    def __init__(self, order: HostArray) -> None:
        self.order, self._on_gpus = order, dict[int, Any]()

    @cached_property
    def inverse(self) -> "_Permutation":
        return _Permutation(self.order.argsort())

    def matrix(self) -> SparseView:
        n = len(self.order)
        arrays = np.ones(n, np.int8), self.order, np.arange(n + 1)
        return stored(scipy.sparse.csr_array(arrays, (n, n)))

    def __call__(self, x: Any) -> Any:
        if not is_cupy(x):
            return np.asarray(x)[self.order]
        with x.device as gpu:
            if gpu.id not in self._on_gpus:
                self._on_gpus[gpu.id] = sys.modules["cupy"].asarray(self.order)
            return x[self._on_gpus[gpu.id]]
