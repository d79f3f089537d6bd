"""Cholesky and LU, and solving with their factors."""

from functools import partial
from typing import Any

import numpy as np

from graphmgpu.algorithms._copies import ResultType
from graphmgpu.algorithms._stacks import StackJob
from graphmgpu.api import _checks as check
from graphmgpu.api._jobs import on_square
from graphmgpu.api._stacks import Stackable, sliceable, solved
from graphmgpu.drivers import _basics, _lu, _systems
from graphmgpu.graph._array import Array
from graphmgpu.kernels import _small_systems
from graphmgpu.kernels._pivots import require_rows
from graphmgpu.program._dtypes import INDEX


def _pair(value: Any, name: str, example: str) -> tuple[Any, Any]:
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise TypeError(f"{name} must be a pair, as in {example}; got {type(value).__name__}")
    return value[0], value[1]


def _two_triangles(n: int, width: int) -> int:
    return 2 * n * n * width


def cholesky(
    a: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = False,
    *,
    tile: int | None = None,
) -> Array:
    """The Cholesky factor of a positive definite matrix, as `scipy.linalg.cholesky`.

    Parameters
    ----------
    a : array_like
        A square matrix, or a stack of them. Only the named triangle is read.
    lower : bool
        Give ``L`` with ``a = L @ L.conj().T``, not ``U`` with ``a = U.conj().T @ U``.
    overwrite_a : bool
        It has no effect, as no operand is ever changed.
    check_finite : bool
        Read `a` once more, and raise ValueError when computed if it has an infinity or a NaN.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    Array
        Lazy. The tiles of its other triangle are zeros that take no memory.

    Raises
    ------
    ValueError, TypeError, MemoryError
        At the call, as in `matmul`.
    LinAlgError
        When the result is computed, if `a` is not positive definite. It names the row.

    Examples
    --------
    >>> np.asarray(gm.cholesky([[4.0, 2.0], [2.0, 10.0]], lower=True))
    array([[2., 0.],
           [1., 3.]])
    """
    a, lower = check.squares(a, "a", scalars=True), check.flag(lower, "lower")
    tile, finite = check.options(tile, check_finite)
    single = partial(on_square, partial(_basics.cholesky, lower=lower), tile, finite)
    job = StackJob(
        partial(_small_systems.cholesky, lower), (ResultType(a.shape[-2:]),), a.shape[-1] ** 3 / 3
    )
    return Stackable("cholesky", single, job)(tile, finite, check.solve_dtype(a.dtype), a)[0]


def cho_factor(
    a: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = False,
    *,
    tile: int | None = None,
) -> tuple[Array, Any]:
    """``(cholesky(a, lower), lower)``, which is what `cho_solve` takes. As in SciPy, `lower` is
    repeated for each matrix of a stack.

    Examples
    --------
    >>> c, lower = gm.cho_factor([[4.0, 2.0], [2.0, 10.0]])
    >>> np.asarray(c)
    array([[2., 1.],
           [0., 3.]])
    """
    c = cholesky(a, lower, overwrite_a, check_finite, tile=tile)
    return c, np.full(c.shape[:-2], bool(lower)) if c.ndim > 2 else bool(lower)


def cho_solve(
    c_and_lower: tuple[Any, bool],
    b: Any,
    overwrite_b: bool = False,
    check_finite: bool = False,
    *,
    tile: int | None = None,
) -> Array:
    """Solve ``a @ x = b``, given the ``(c, lower)`` of `cho_factor` or of SciPy's.

    `b` and the other parameters are as in `solve_triangular`, and the result is lazy. Persist `c`
    to use it more than once.

    Examples
    --------
    >>> np.asarray(gm.cho_solve(gm.cho_factor([[4.0, 2.0], [2.0, 10.0]]), [6.0, 12.0]))
    array([1., 1.])
    """
    c, lower = _cholesky_factor(c_and_lower, "cho_solve((c, True), b)")
    tile, finite = options = check.options(tile, check_finite)
    single = partial(on_square, partial(_basics.cho_solve, lower=lower), tile, finite)
    batched, b = partial(_small_systems.cho_solve, lower), check.right_hand_side(b, c)
    return solved("cho-solve", single, batched, _two_triangles, options, c, b)


def cho_inverse(c_and_lower: tuple[Any, bool], *, tile: int | None = None) -> Array:
    """The lazy inverse of a matrix, given the ``(c, lower)`` of `cho_factor` or of SciPy's.

    It takes ⅔ n³ flops, as LAPACK's potri does, and has both triangles. `c` may be a stack.

    Examples
    --------
    >>> np.asarray(gm.cho_inverse(gm.cho_factor([[4.0, 2.0], [2.0, 2.0]])))
    array([[ 0.5, -0.5],
           [-0.5,  1. ]])
    """
    (c, lower), tile = _cholesky_factor(c_and_lower, "cho_inverse((c, True))"), check.tile(tile)
    single, n = (
        partial(on_square, partial(_systems.cho_inverse, lower=lower), tile, False),
        c.shape[-1],
    )
    job = StackJob(partial(_small_systems.cho_inverse, lower), (ResultType((n, n)),), 2 * n**3)
    return Stackable("cho-inverse", single, job)(tile, False, check.solve_dtype(c.dtype), c)[0]


def _cholesky_factor(c_and_lower: Any, example: str) -> tuple[Any, bool]:
    c, lower = _pair(c_and_lower, "c_and_lower", example)
    if isinstance(lower, np.ndarray) and len(np.unique(lower)) < 2:
        lower = lower.any() if lower.dtype == bool else lower
    return check.squares(c, "c"), check.flag(lower, "lower")


def lu_factor(
    a: Any, overwrite_a: bool = False, check_finite: bool = False, *, tile: int | None = None
) -> tuple[Array, Array]:
    """``(lu, piv)`` as `scipy.linalg.lu_factor` gives them, with pivots from the whole column.

    Parameters
    ----------
    a : array_like
        A matrix of any shape, or a stack of them. If it is singular, ``U`` has a zero on its
        diagonal, which `lu_solve` refuses.
    overwrite_a, check_finite : bool
        As in `cholesky`.
    tile : int, optional
        The number of columns that one task factors.

    Returns
    -------
    lu, piv : Array
        Lazy. Compute them together, as with ``gm.wait(lu, piv)``, or each does all the work.

    Examples
    --------
    >>> lu, piv = gm.wait(*gm.lu_factor([[1.0, 2.0], [4.0, 4.0]]))
    >>> np.asarray(gm.lu_solve((lu, piv), [3.0, 8.0]))
    array([1., 1.])
    """
    a, (tile, finite) = check.matrices(a, "a"), check.options(tile, check_finite)
    m, n = a.shape[-2:]
    gives = (ResultType((m, n)), ResultType((min(m, n),), INDEX))
    flops = (max(m, n) - min(m, n) / 3) * min(m, n) ** 2
    single = partial(on_square, _lu.lu_factor, tile, finite)
    operation = Stackable("lu-factor", single, StackJob(_small_systems.lu_factor, gives, flops))
    lu, piv = operation(tile, finite, check.solve_dtype(a.dtype), a)
    return lu, piv


def lu_solve(
    lu_and_piv: tuple[Any, Any],
    b: Any,
    trans: check.Trans = "N",
    overwrite_b: bool = False,
    check_finite: bool = False,
    *,
    tile: int | None = None,
) -> Array:
    """Solve ``op(a) @ x = b``, given the ``(lu, piv)`` of `lu_factor` or of SciPy's.

    The other parameters are as in `solve_triangular`, and so are the lazy result and the errors.

    Examples
    --------
    >>> factors = gm.wait(*gm.lu_factor([[1.0, 2.0], [4.0, 4.0]]))
    >>> np.asarray(gm.lu_solve(factors, [5.0, 6.0], trans="T"))
    array([1., 1.])
    """
    lu, piv = _pair(lu_and_piv, "lu_and_piv", "lu_solve(lu_factor(a), b)")
    lu, piv = check.squares(lu, "lu"), check.array(piv, "piv")
    op, n = check.choice(trans, "trans", check.TRANS), lu.shape[-1]
    tile, finite = options = check.options(tile, check_finite)
    if piv.shape[-1:] != (n,) or (piv.dtype.kind not in "iu" and n):
        raise ValueError(
            f"piv has shape {piv.shape} and dtype {piv.dtype}; "
            f"pass the {n} integers that lu_factor gave with lu"
        )
    if isinstance(piv, np.ndarray):
        require_rows(piv)
    b = check.right_hand_side(b, lu)
    if max(len(lu.shape), len(piv.shape) + 1, len(b.shape)) > 2:
        piv = sliceable(piv)[..., None]

    def single(lu: Any, piv: Any, b: Any) -> list[Array]:
        pivots = piv[:, 0] if len(piv.shape) == 2 else piv
        return on_square(partial(_lu.lu_solve, trans=op), tile, finite, lu, b, pivots=pivots)

    batched = partial(_small_systems.lu_solve, op)
    return solved("lu-solve", single, batched, _two_triangles, options, lu, piv, b)
