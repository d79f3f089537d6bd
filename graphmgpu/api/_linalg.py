"""Products, and solves with a triangle that is used once."""

from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from graphmgpu.algorithms import _gemm
from graphmgpu.algorithms._sparse import sparse_product, sparse_solve
from graphmgpu.api import _checks as check
from graphmgpu.api import _sparse_checks as sparse
from graphmgpu.api._arrays import asarray
from graphmgpu.api._jobs import on_square
from graphmgpu.api._sparse_matrix import SparseMatrix, dense_times_kept, kept_times_dense
from graphmgpu.api._stacks import sliceable, solved, transposed
from graphmgpu.backends._base import is_cupy
from graphmgpu.backends._sparse import _rows
from graphmgpu.backends._sparse._base import Rows
from graphmgpu.backends._sparse._rows import is_sparse, on_host, rows_of
from graphmgpu.drivers import _basics
from graphmgpu.drivers._matrix import Matrix, drive
from graphmgpu.graph._array import Array, as_array
from graphmgpu.graph._layers import lowered_now
from graphmgpu.graph._mirrored import mirror_of
from graphmgpu.graph._operand import operand, private
from graphmgpu.graph._parts import PlacedParts, where_needed
from graphmgpu.kernels import _small_systems
from graphmgpu.plan._recording import run
from graphmgpu.program._dtypes import DType, accumulator_dtype
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Options
from graphmgpu.program.sparse._product import for_sparse_product
from graphmgpu.runtime.dask._context import Context, context_of, current_client
from graphmgpu.runtime.tasks._verdicts import require_finite


def dense_or_sparse(a: Any) -> Any:
    return sparse.matrix(a) if is_sparse(a) or isinstance(a, SparseMatrix) else check.array(a, "a")


def matmul(a: Any, b: Any, *, dtype: DTypeLike | None = None, tile: int | None = None) -> Array:
    """The matrix product ``a @ b``, as `numpy.matmul`.

    Parameters
    ----------
    a, b : array_like
        Vectors, matrices or stacks of matrices: anything that `asarray` takes. float16 is
        accumulated in float32; integers and booleans are exact.
        ``matmul(x.T, x)`` and ``matmul(x, x.conj().T)`` compute one triangle and mirror it.
        One may be sparse or a `SparseMatrix`, if the other is a vector or a matrix.
    dtype : dtype, optional
        Of the arithmetic and the result. With "int32", int8 operands do not wrap at 127.
    tile : int, optional
        The side of a tile. By default it follows from the shapes, chunks and devices.

    Returns
    -------
    Array
        Lazy. It has CuPy tiles if either operand is on a device, and NumPy tiles otherwise.

    Raises
    ------
    ValueError, TypeError
        For a wrong shape, dtype or option, or chunks of unknown size.
    MemoryError
        If the tiles do not fit a worker's budget.

    Examples
    --------
    >>> np.asarray(gm.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0]))
    array([3., 7.])
    >>> x = np.array([100, 100], "int8")
    >>> int(gm.matmul(x, x, dtype="int32"))
    20000
    """
    if isinstance(a, SparseMatrix):
        return kept_times_dense(a, b, dtype, tile)
    if isinstance(b, SparseMatrix):
        return dense_times_kept(a, b, dtype, tile)
    if is_sparse(b) and not is_sparse(a):
        check.product_shape(a := check.array(a, "a"), dense_or_sparse(b))
        if len(a.shape) > 2:
            raise ValueError(f"a has shape {a.shape}; a sparse b takes a vector or a matrix")
        transpose: Array = matmul(b.T, asarray(a).T, dtype=dtype, tile=tile).T
        return transpose
    a, b, tile = dense_or_sparse(a), check.array(b, "b"), check.tile(tile)
    check.product_shape(a, b)
    dtype = check.product_dtype(dtype, a, b)
    context = context_of(current_client())
    if is_sparse(a):
        if len(b.shape) > 2:
            raise ValueError(f"b has shape {b.shape}; a sparse a takes a vector or a matrix")
        rows = rows_of(a, sparse.arithmetic_dtype(dtype))
        dense, on_device = operand(b, context), is_cupy(rows.values)
        return as_array(sparse_times(on_host(rows), dense, dtype, on_device, context, tile))
    options = Options(context.machine_for(dtype), dtype, tile)
    right = operand(b, context, conjugates=True)
    if mirroring := mirror_of(a, b):
        return as_array(run("matmul", options, _gemm.syrk, right, mirroring == "hermitian"))
    left = right if a is b else operand(a, context, conjugates=True)
    return as_array(run("matmul", options, _gemm.gemm, left, right))


def sparse_times(
    a: Rows, b: Operand, dtype: DType, on_device: bool, context: Context, tile: int | None
) -> Operand:
    """`a` is on the host, and has the dtype of the arithmetic."""
    shape, machine = b.as_columns().shape, context.machine
    tiling = for_sparse_product(
        a.starts, a.columns, (shape[0], shape[1]), a.values.itemsize, machine, tile
    )
    machine.require(tiling.working_bytes)
    blocks = []
    for (top, bottom), reach in zip(pairwise(tiling.rows), tiling.reaches, strict=True):
        starts = a.starts[top : bottom + 1]
        entries = slice(starts[0], starts[-1])
        arrays = (
            starts - starts[0],
            a.columns[entries] - np.int32(tiling.inner[reach.start]),
            a.values[entries],
        )
        blocks.append([private(x, context) for x in arrays])
    options = Options(machine, dtype, tile, on_device)
    return lowered_now(run("matmul-sparse", options, sparse_product, blocks, b, tiling))


def gemm(
    a: Any, b: Any, c: Any, *, alpha: complex = 1, beta: complex = 1, tile: int | None = None
) -> Array:
    """``alpha * a @ b + beta * c``, in one pass.

    Parameters
    ----------
    a, b : array_like
        Dense, as in `matmul`.
    c : array_like
        Of the product's shape, or one that broadcasts to it. It is not changed.
    alpha, beta : scalar
        As in BLAS, `c` is not read if `beta` is 0, nor `a` and `b` if `alpha` is 0.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    Array
        Lazy, in the dtype that NumPy gives the expression.

    Examples
    --------
    >>> a = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> np.asarray(gm.gemm(a, np.eye(2), np.ones((2, 2)), alpha=2, beta=-1))
    array([[1., 3.],
           [5., 7.]])
    """
    a, b, c = check.array(a, "a"), check.array(b, "b"), check.array(c, "c")
    alpha, beta, tile = check.scalar(alpha, "alpha"), check.scalar(beta, "beta"), check.tile(tile)
    shape = check.product_shape(a, b)
    pairs = zip(reversed(c.shape), reversed(shape), strict=False)
    if len(c.shape) > len(shape) or any(extent not in (1, full) for extent, full in pairs):
        raise ValueError(
            f"c has shape {c.shape} and a @ b has shape {shape}; "
            "give c that shape, or one that broadcasts to it"
        )
    # In two steps, as in the expression: a Python float makes integers float64.
    terms = np.result_type(np.result_type(alpha, a.dtype), b.dtype), np.result_type(beta, c.dtype)
    dtype = np.result_type(*terms).newbyteorder("=")
    if dtype.char in "gG":
        raise TypeError("alpha or beta is a long double, which is not supported; use float()")
    wide = accumulator_dtype(dtype)
    scales = check.scale(alpha, "alpha", wide), check.scale(beta, "beta", wide)
    context = context_of(current_client())
    left, right, addend = (operand(x, context, conjugates=True) for x in (a, b, c))
    options = Options(context.machine_for(dtype), dtype, tile)
    return as_array(run("gemm", options, _gemm.gemm, left, right, addend, *scales))


def solve_triangular(
    a: Any,
    b: Any,
    trans: check.Trans = "N",
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = False,
    *,
    side: Literal["left", "right"] = "left",
    tile: int | None = None,
) -> Array:
    """Solve ``op(a) @ x = b`` for a triangular `a`, as `scipy.linalg.solve_triangular`.

    Parameters
    ----------
    a : array_like
        A square matrix, dense or sparse, or a dense stack. Only the named triangle is read. To
        solve with a sparse one more than once, use `TriangularSolver`.
    b : array_like
        A vector or a matrix. With a dense `a` it may be a stack, and stacks are broadcast.
    trans : {"N", "T", "C", 0, 1, 2}
        ``op(a)`` is `a`, its transpose, or its conjugate transpose.
    lower : bool
        Use the lower triangle of `a`, not the upper.
    unit_diagonal : bool
        Take the diagonal to be 1, without reading it.
    overwrite_b, check_finite : bool
        As in `cholesky`.
    side : {"left", "right"}
        ``"right"`` solves ``x @ op(a) = b``.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    Array
        Lazy, of `b`'s shape. Integers are solved in float64, and float16 in float32.

    Raises
    ------
    ValueError, TypeError, MemoryError
        At the call, as in `matmul`.
    LinAlgError
        When the result is computed, if the diagonal has a zero. It names the first such row.
        For a sparse `a` it is raised at the call.

    Examples
    --------
    >>> np.asarray(gm.solve_triangular([[2.0, 0.0], [1.0, 4.0]], [2.0, 9.0], lower=True))
    array([1., 2.])
    """
    a, b = dense_or_sparse(a), check.array(b, "b")
    tile, finite = options = check.options(tile, check_finite)
    lower, unit = check.flag(lower, "lower"), check.flag(unit_diagonal, "unit_diagonal")
    op = check.choice(trans, "trans", check.TRANS)
    right = check.choice(side, "side", {"left": False, "right": True})
    check.require_square(a, "a", stacks=not is_sparse(a))
    if not b.shape or (len(b.shape) > 2 and is_sparse(a)):
        raise ValueError(f"b has shape {b.shape}; pass a vector or a matrix")
    if b.shape[-2:][-1 if right else 0] != (n := a.shape[-1]):
        raise ValueError(
            f"shapes {a.shape} and {b.shape} do not match: with side={side!r}, b needs "
            f"{n} {'columns' if right else 'rows'}; transpose b or change side"
        )
    if is_sparse(a):
        return _solve_sparse(a, b, lower, op, unit, right, *options)
    if right and max(len(a.shape), len(b.shape)) > 2:  # x @ op(a) = b is op(a.T) @ x.T = b.T
        flip = transposed if len(b.shape) > 1 else sliceable
        arguments = transposed(a), flip(b), op, not lower, unit, overwrite_b, finite
        x: Array = flip(solve_triangular(*arguments, tile=tile))
        return x

    driver = partial(_basics.solve_triangular, lower=lower, trans=op, unit=unit, side=side)
    single = partial(on_square, driver, *options)
    batched = partial(_small_systems.solve_triangular, lower, op, unit)
    return solved("solve-triangular", single, batched, lambda n, k: n * n * k, options, a, b)


def _solve_sparse(
    a: Any, b: Any, lower: bool, op: str, unit: bool, right: bool, tile: int | None, finite: bool
) -> Array:
    client, dtype = current_client(), check.solve_dtype(a.dtype, b.dtype)
    own = where_needed(sparse.triangle(a, lower, unit, not client, dtype), None, client)
    if finite and len(own.rows.values):
        require_finite(own.rows.values)
    # x @ op(a) = b is op(a).T @ x.T = b.T.
    own = _rows.transposed(own) if (op != "N") != right else own
    parts = PlacedParts(own, None, client, kept=False)
    options = Options(parts.context.machine, dtype, tile, sparse.is_on_device(a))
    conjugate = op == "C" and a.dtype.kind == "c"

    def driver(b: Matrix) -> Matrix:
        return Matrix.of(
            lowered_now(run("solve-sparse", options, sparse_solve, parts, b, conjugate, right))
        )

    return as_array(drive(driver, [operand(b, parts.context)], parts.context, options, finite)[0])
