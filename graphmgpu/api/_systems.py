"""Solving a system, and inverting a matrix."""

from functools import partial
from math import prod
from typing import Any

from graphmgpu.algorithms import _stacks
from graphmgpu.algorithms._copies import ResultType
from graphmgpu.algorithms._stacks import StackJob
from graphmgpu.api import _checks as check
from graphmgpu.api._jobs import on_square
from graphmgpu.api._stacks import Stackable, sliceable, solved
from graphmgpu.api._stacks import transposed as mirror_image
from graphmgpu.drivers import _systems
from graphmgpu.drivers._matrix import Matrix, job, options, run
from graphmgpu.graph._array import Array
from graphmgpu.kernels import _small_systems
from graphmgpu.kernels._stacks import StackTask
from graphmgpu.kernels._structures import Structure
from graphmgpu.runtime.dask._warnings import THIS_PROCESS

#: With no cluster, a matrix up to this size is solved or inverted as a stack of one. That is one
#: operation, and the many for a large one would take far longer to build than to compute.
_SMALL_SIDE = 128

_STRUCTURES: dict[str, Structure] = {
    **{"gen": "general", "general": "general", "banded": "general"},
    **{"sym": "symmetric", "symmetric": "symmetric", "her": "hermitian", "hermitian": "hermitian"},
    **{"pos": "positive", "positive definite": "positive"},
    **{"upper triangular": "upper", "lower triangular": "lower"},
    **{"diagonal": "diagonal", "tridiagonal": "tridiagonal"},
}
_TRANSPOSED: dict[Structure, Structure] = {"upper": "lower", "lower": "upper"}


class _UnknownStructure(ValueError, KeyError):
    """SciPy raises the first in `solve`, and the second in `inv`."""

    __str__ = ValueError.__str__


def structure_of(assume_a: object) -> Structure:
    try:
        return "general" if assume_a is None else check.choice(assume_a, "assume_a", _STRUCTURES)
    except ValueError as error:
        raise _UnknownStructure(*error.args) from None


def factoring_flops(structure: Structure, n: int) -> float:
    return {"positive": 1, "upper": 0, "lower": 0, "diagonal": 0}.get(structure, 2) * n**3 / 3


def _is_small(a: Matrix, b: Matrix) -> bool:
    """Tiles that the caller has chosen are kept."""
    cut = options().tile or any(len(sizes or ()) > 1 for sizes in a.chunks)
    return not (cut or job().context.clustered) and 0 < min(b.shape) <= max(b.shape) <= _SMALL_SIDE


def _as_stack_of_one(name: str, stack: StackJob, *matrices: Matrix) -> Matrix:
    task = StackTask(options().dtype, False, THIS_PROCESS)
    return run(name, options(on_device=False), _stacks.stacked, stack, task, *matrices)


def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = False,
    assume_a: str | None = "gen",
    transposed: bool = False,
    *,
    tile: int | None = None,
) -> Array:
    """Solve ``a @ x = b``, as `scipy.linalg.solve`.

    Parameters
    ----------
    a : array_like
        A dense square matrix, or a stack of them.
    b : array_like
        A vector, a matrix or a stack of matrices. Stacks are broadcast.
    lower : bool
        Of a symmetric, Hermitian or positive definite `a`, read the lower triangle, not the upper.
    overwrite_a, overwrite_b, check_finite : bool
        As in `cholesky`.
    assume_a : str, optional
        "gen", "sym", "her", "pos", "upper triangular", "lower triangular", "diagonal",
        "tridiagonal", "banded", or SciPy's long names for the first four. It says which entries are
        read. "pos" takes Cholesky's factorization, in half the time of LU.
    transposed : bool
        Solve ``a.T @ x = b``.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    Array
        Lazy, of `b`'s shape with the broadcast stack.

    Raises
    ------
    ValueError, TypeError, MemoryError
        At the call, as in `matmul`.
    LinAlgError
        When the result is computed, if a pivot is exactly zero or `a` is not positive definite as
        assumed. It names the row.

    Warns
    -----
    LinAlgWarning
        When the result is computed, if `a` is singular to working precision.

    Examples
    --------
    >>> np.asarray(gm.solve([[1.0, 2.0], [4.0, 4.0]], [3.0, 8.0]))
    array([1., 1.])
    """
    structure, lower = structure_of(assume_a), check.flag(lower, "lower")
    a, b = check.squares(a, "a", scalars=True), check.array(b, "b")
    tile, finite = given = check.options(tile, check_finite)
    if a.shape == (1, 1) and b.shape[-2:][:1] != (1,):  # SciPy divides any array by one number
        row = sliceable(b).reshape(1, prod(b.shape))
        quotient: Array = solve(a, row, check_finite=finite, assume_a=assume_a, tile=tile)
        return quotient.reshape(b.shape or (1,))  # type: ignore[no-any-return]
    if check.flag(transposed, "transposed"):
        a, lower, structure = mirror_image(a), not lower, _TRANSPOSED.get(structure, structure)

    def driver(a: Matrix, b: Matrix) -> Matrix:
        if not _is_small(a, b):
            return _systems.solve(a, b, structure=structure, lower=lower)
        stack = StackJob(batched, (ResultType(b.shape),), flops(*b.as_columns().shape))
        return _as_stack_of_one("solve", stack, a, b.as_columns())

    def flops(n: int, width: int) -> float:
        return factoring_flops(structure, n) + 2 * n * n * (width + 2)

    single = partial(on_square, driver, *given)
    batched = partial(_small_systems.solve, structure, lower)
    return solved("solve", single, batched, flops, given, a, check.right_hand_side(b, a))


def inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = False,
    *,
    assume_a: str | None = None,
    lower: bool = False,
    tile: int | None = None,
) -> Array:
    """The lazy inverse of a square matrix, or of each in a stack, as `scipy.linalg.inv`.

    The parameters, errors and warning are as in `solve`, which is faster and more accurate than
    multiplying by this. It takes 2 n³ flops, and n³ with ``assume_a="pos"``.

    Examples
    --------
    >>> np.asarray(gm.inv([[1.0, 2.0], [4.0, 4.0]]))
    array([[-1.  ,  0.5 ],
           [ 1.  , -0.25]])
    """
    structure, lower = structure_of(assume_a), check.flag(lower, "lower")
    a, (tile, finite) = check.squares(a, "a"), check.options(tile, check_finite)
    n = a.shape[-1]
    flops = factoring_flops(structure, n) + 2 * n**3
    stack = StackJob(partial(_small_systems.solve, structure, lower), (ResultType((n, n)),), flops)

    def driver(a: Matrix) -> Matrix:
        if _is_small(a, a):
            return _as_stack_of_one("inv", stack, a)
        return _systems.inverse(a, structure=structure, lower=lower)

    single = partial(on_square, driver, tile, finite)
    return Stackable("inv", single, stack)(tile, finite, check.solve_dtype(a.dtype), a)[0]
