"""Solves, inverses and determinants of one square matrix.

The first two warn if the matrix is singular to working precision. Their last operation waits for
the estimate of its condition that `kernels._condition` explains.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from graphmgpu.algorithms import _condition, _copies, _lu
from graphmgpu.algorithms._gemm import gemm, syrk
from graphmgpu.algorithms._triangles import trmm, trtri
from graphmgpu.drivers._basics import cho_solve, cholesky, completed, scalar, solve_triangular
from graphmgpu.drivers._lu import block_columns, in_lapacks_form, lu_solve, packed, permuted, pivots
from graphmgpu.drivers._matrix import Matrix, job, options, run
from graphmgpu.kernels._condition import PROBES, Probes
from graphmgpu.kernels._structures import TRIANGULAR, Structure
from graphmgpu.plan._conditions import after
from graphmgpu.plan._data import Generated
from graphmgpu.plan._fusion import in_one_task
from graphmgpu.plan._recording import scope
from graphmgpu.program._dtypes import BOOL, DType
from graphmgpu.runtime.dask._warnings import THIS_PROCESS

#: The probes of the condition estimate are solved in the same tiles as right-hand sides of up to
#: so many columns or entries, which are copied for that. With more, they are solved apart.
_FEW_COLUMNS, _FEW_ENTRIES = 512, 2**22


def solve(a: Matrix, b: Matrix, *, structure: Structure, lower: bool) -> Matrix:
    factors, probes = _factored(a, structure, lower), _probes(a)
    if 0 in b.shape:
        return factors.solve(b)
    if prod(b.shape[1:]) > _FEW_COLUMNS and prod(b.shape) > _FEW_ENTRIES:
        return after(_condition_check(factors, probes, factors.solve(probes)), factors.solve(b))
    both = factors.solve(run("probed", options(), _condition.with_probes, b, probes))
    form = {"vector": b.ndim == 1, "on_device": job().on_device}
    x = run("solution", options(), _condition.without_probes, both, **form)
    x = after(_condition_check(factors, probes, both), x)
    if not _is_tiled_on_one_worker(a):
        return x
    # The operations after the factorization are shorter than their trips to the scheduler.
    return in_one_task(x, since=[a, b, probes, *factors.matrices, *scope.get().checks])[0]


def inverse(a: Matrix, *, structure: Structure, lower: bool) -> Matrix:
    factors, probes = _factored(a, structure, lower, in_order=True), _probes(a)
    if 0 in a.shape:
        return factors.solve(a)
    return after(_condition_check(factors, probes, factors.solve(probes)), factors.inverse())


def cho_inverse(c: Matrix, *, lower: bool, checked: bool = True) -> Matrix:
    """W^H W, with W = inv(L). If `checked`, a zero on the factor's diagonal raises."""
    w = _inverted(c, lower=lower, checked=checked and 0 not in c.shape)
    own, conjugate = options(tile=max(1, *w.chunks[0] or ()), on_device=False), w.dtype.kind == "c"
    return run("inverse", own, syrk, w if lower else w.H, conjugate=conjugate, lower=True)


def checked_lu_factor(a: Matrix) -> tuple[Matrix, Matrix]:
    """As `lu_factor`, but the pivots wait for the error or the warning that `solve` would give."""
    columns = block_columns(a)
    lu, piv = in_lapacks_form(columns)
    if 0 in a.shape:
        return lu, piv
    factors, probes = _Lu(columns, False, a), _probes(a)
    return lu, after(_condition_check(factors, probes, factors.solve(probes)), piv)


def from_diagonal(
    a: Matrix, *, structure: Structure, functions: dict[Callable[..., Any], DType]
) -> list[Matrix]:
    """Scalars of some dtypes, such as the determinant, from a factor's diagonal and any pivots."""
    if structure == "positive":
        factor, swaps = cholesky(a), []
    else:
        columns = block_columns(completed(a, structure, lower=False))
        factor, swaps = columns.leading_square(), [pivots(columns)]
    diagonal = run("diagonal", options(tile=None), _copies.diagonal, factor)
    return [scalar(each, diagonal, *swaps, dtype=dtype) for each, dtype in functions.items()]


def _is_tiled_on_one_worker(a: Matrix) -> bool:
    machine = options().machine
    in_tiles = len(a.chunks[0] or ()) > 1 and a.on_device == machine.cuda
    return in_tiles and machine.is_lone_with_room(a.held_bytes)


def _probes(a: Matrix) -> Matrix:
    n, real = a.shape[0], np.finfo(options().dtype).dtype
    source = Generated(Probes(n, real == np.float32))
    probes = Matrix(source, (n, PROBES), real, False, (0, 1), held=False)
    if _is_tiled_on_one_worker(a):  # or each product would upload them in panels
        return run("probes", options(dtype=real), _copies.distribute, probes)
    return probes


def _condition_check(factors: "_Triangle", probes: Matrix, solutions: Matrix) -> Matrix:
    operands = solutions, factors.times(probes)
    return run("condition", options(dtype=BOOL), _condition.judge, THIS_PROCESS, *operands)


def _factored(a: Matrix, structure: Structure, lower: bool, in_order: bool = False) -> "_Triangle":
    if structure == "positive":
        return _Cholesky(cholesky(a, lower=lower), lower)
    full = completed(a, structure, lower=lower)
    if structure in TRIANGULAR:
        return _Triangle(full if structure == "diagonal" else a, structure == "lower", full)
    return _Lu(block_columns(full), in_order, full)


def _inverted(t: Matrix, *, lower: bool, unit: bool = False, checked: bool = False) -> Matrix:
    return run("invert", options(), trtri, t, lower=lower, unit=unit, checked=checked)


class _Triangle:
    """A matrix that is its own factor. Those that have other factors override some methods."""

    def __init__(self, factor: Matrix, lower: bool, *full: Matrix) -> None:
        """`full` is the matrix itself, unless its factor can stand for it in a product."""
        self.matrices, self._factor, self._lower = (factor, *full), factor, lower

    def times(self, b: Matrix) -> Matrix:
        return run("norm", options(on_device=False), gemm, self.matrices[-1], b)

    def solve(self, b: Matrix) -> Matrix:
        return solve_triangular(self._factor, b, lower=self._lower)

    def inverse(self) -> Matrix:
        return _inverted(self._factor, lower=self._lower)


class _Cholesky(_Triangle):
    def times(self, b: Matrix) -> Matrix:
        """U^H (U B), so that the matrix need not be kept or made again."""
        kept = replace(self._factor, lazy=False)  # the solves need all of it anyway
        u, own = kept.H if self._lower else kept, options(on_device=False)
        return run("norm", own, trmm, u.H, run("norm", own, trmm, u, b, lower=False), lower=True)

    def solve(self, b: Matrix) -> Matrix:
        return cho_solve(self._factor, b, lower=self._lower)

    def inverse(self) -> Matrix:
        return cho_inverse(self._factor, lower=self._lower, checked=False)


class _Lu(_Triangle):
    def __init__(self, columns: Matrix, in_order: bool, full: Matrix) -> None:
        """`in_order` says that the rows of L will be put in their final order anyway."""
        super().__init__(columns, False, full)
        self._in_order = in_order

    def _packed(self) -> tuple[Matrix, Matrix]:
        return packed(self._factor, on_device=options().on_device), pivots(self._factor)

    def solve(self, b: Matrix) -> Matrix:
        columns, machine = self._factor, options().machine
        in_memory = options().on_device or columns.held_bytes <= machine.host_limit // 2
        one_column = len(columns.chunks[1] or ()) == 1
        if (self._in_order and not one_column) or not in_memory:
            lu, piv = self._packed()
            return lu_solve(lu, b, piv)
        # This spares putting L in order, but a row of U's tiles lies in every block column.
        narrow = 0 not in b.shape and prod(b.shape[1:]) <= _FEW_COLUMNS + PROBES
        if narrow and (one_column or machine.workers > 1):  # one worker at a time is busy
            return run("lu-solve", options(), _lu.substitute, columns, b, and_back=True)
        y = run("lu-forward", options(), _lu.substitute, columns, b, and_back=False)
        return solve_triangular(columns.leading_square(), y)

    def inverse(self) -> Matrix:
        """inv(U) inv(L) P."""
        lu, piv = self._packed()
        x = solve_triangular(lu, _inverted(lu, lower=True, unit=True))
        return permuted(x, piv, back=True, columns=True)
