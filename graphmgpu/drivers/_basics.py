"""Single operations as functions of matrices, from which drivers are written."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, Literal

import numpy as np

from graphmgpu.algorithms import _cholesky, _copies, _diagonals, _gemm, _trsm
from graphmgpu.backends._batched import Outcome
from graphmgpu.drivers._matrix import Matrix, job, options, run, run_all
from graphmgpu.graph._operand import private
from graphmgpu.kernels._decompositions import on_stream
from graphmgpu.kernels._structures import BANDS, Structure
from graphmgpu.program._dtypes import DType
from graphmgpu.program._machine import stored_bytes
from graphmgpu.program._steps import Effort, Shape
from graphmgpu.program.tiling._dense import for_solve

#: The copies of a matrix that a device needs, for its factors and for LAPACK's workspace.
_COPIES = 6


def solve_triangular(
    t: Matrix,
    b: Matrix,
    *,
    lower: bool = False,
    trans: str = "N",
    unit: bool = False,
    side: Literal["left", "right"] = "left",
) -> Matrix:
    """inv(op(T)) B, or B inv(op(T)). If both are in host memory, they are streamed."""
    flags: dict[str, Any] = {"lower": lower, "trans": trans, "unit": unit, "right": side == "right"}
    return run("solve-triangular", options(on_device=False), _trsm.trsm, t, b, **flags)


def cholesky(a: Matrix, *, lower: bool = False, name: str = "the matrix") -> Matrix:
    return run("cholesky", options(), _cholesky.cholesky, a, lower=lower, name=name)


def cho_solve(c: Matrix, b: Matrix, *, lower: bool = False) -> Matrix:
    tiling = for_solve(options(), c, b.as_columns())
    if 0 not in b.shape and len(tiling.inner) == len(tiling.edges[1]) == 2:  # one tile each
        return run("cho-solve", options(on_device=False), _trsm.potrs, c, b, lower=lower)
    y = solve_triangular(c, b, lower=lower, trans="N" if lower else "C")
    return solve_triangular(c, y, lower=lower, trans="C" if lower else "N")


def hermitian_product(a: Matrix, b: Matrix) -> Matrix:
    """A^H B, if that is Hermitian but for rounding errors. It takes half of a product's work."""
    return run("matmul", options(), _gemm.syrk, a, conjugate=options().dtype.kind == "c", b=b)


def add_diagonal(a: Matrix, value: complex) -> Matrix:
    """A + value I, for the result A of an operation."""
    values = private(np.full(1, value, options().dtype), job().context)
    return run("add-diagonal", options(), _diagonals.add_diagonal, a, a.chunks, values)  # type: ignore[arg-type]


def completed(a: Matrix, structure: Structure, *, lower: bool) -> Matrix:
    """The matrix, from those of its entries that its structure says are read."""
    if structure in BANDS:
        return run("band", options(), _diagonals.banded, a, *BANDS[structure])
    if structure == "general":
        return a
    mirroring: Any = "symmetric" if structure == "symmetric" else "hermitian"
    return run("mirror", options(), _copies.mirrored, a, lower=lower, mirroring=mirroring)


def corner(x: Matrix, rows: int, columns: int, shown: Sequence[int] = (0, 1)) -> Matrix:
    """A copy of the first rows and columns. Axes that are not `shown` have length 1."""
    return run("part", options(dtype=x.dtype), _copies.part, x, range(rows), range(columns), shown)


def scalar(function: Callable[..., Any], *arrays: Matrix, dtype: DType) -> Matrix:
    """A scalar for the caller, from small arrays that the function gets in NumPy."""
    label, own = function.__name__, options(dtype=dtype)
    return run(label, own, _copies.scalar, function, *arrays, on_device=job().on_device)


def on_one_device(
    function: Callable[..., Any],
    *arrays: Matrix,
    gives: Sequence[Shape | _copies.ResultType],
    effort: Effort | None = None,
    owner: int | None = None,
) -> list[Matrix]:
    """A function of arrays that one device holds, as `algorithms._copies.on_one_device` says.
    It `gives` results of these shapes, which are in the job's dtype unless another is named.
    """
    results = [x if isinstance(x, _copies.ResultType) else _copies.ResultType(x) for x in gives]
    how: dict[str, Any] = {"gives": (*results,), "effort": effort, "owner": owner}
    return run_all("decompose", options(), _copies.on_one_device, function, *arrays, **how)


def decomposed(
    function: Callable[..., Outcome], a: Matrix, *gives: Shape | _copies.ResultType
) -> list[Matrix]:
    """One of the functions in `kernels._decompositions`, on one device."""
    return on_one_device(partial(on_stream, function), a, gives=gives)


def has_room(*shapes: Shape, dtype: DType | None = None) -> bool:
    """Whether one device can decompose arrays of these shapes, by default in the job's dtype."""
    size = sum(map(prod, shapes)) * (dtype or options().dtype).itemsize
    return _COPIES * size <= stored_bytes(options().machine.budget)
