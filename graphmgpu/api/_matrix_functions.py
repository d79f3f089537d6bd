"""Functions of matrices: of a Hermitian one, the exponential, and the pseudoinverse."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from graphmgpu.algorithms._copies import ResultType
from graphmgpu.algorithms._stacks import StackJob
from graphmgpu.api import _checks as check
from graphmgpu.api._arrays import asarray, wait
from graphmgpu.api._decompositions import svd
from graphmgpu.api._eigenvalues import eigh
from graphmgpu.api._factorizations import lu_factor, lu_solve
from graphmgpu.api._jobs import driven, on_devices_meanwhile
from graphmgpu.api._linalg import matmul
from graphmgpu.api._stacks import Stackable
from graphmgpu.drivers._basics import on_one_device
from graphmgpu.drivers._matrix import Matrix, copied, options
from graphmgpu.graph._array import Array
from graphmgpu.graph._result import finished
from graphmgpu.kernels._exponential import Tools, exponential, of_one, of_stack
from graphmgpu.program._dtypes import DType
from graphmgpu.program._machine import running_bytes
from graphmgpu.program._steps import Effort
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.dask._progress import stage

#: The most matrices of the operand's size that exist at a time.
_KEPT_BY_EXPM, _KEPT_BY_DECOMPOSITIONS = 12, 8
#: Up to this order, a GPU takes about 3 ms for a real product.
_SHORT_ORDER = 4500


def hermitian_function(
    a: Any, func: Callable[[Any], Any], *, lower: bool = True, tile: int | None = None
) -> Array:
    """``v @ diag(func(w)) @ v.conj().T``, for the eigenvalues `w` and eigenvectors `v` of `a`.

    Those are computed at the call, and the last product is lazy.

    Parameters
    ----------
    a, lower, tile
        As in `eigh`.
    func : callable
        It is called once, with `w` as a NumPy array, and returns a number for each eigenvalue.
        Rounding errors may leave an eigenvalue of a singular matrix slightly negative.

    Examples
    --------
    >>> root = gm.hermitian_function([[5.0, 4.0], [4.0, 5.0]], np.sqrt)
    >>> np.asarray(root).round(6)
    array([[2., 1.],
           [1., 2.]])
    """
    if not callable(func):
        raise TypeError(f"func must be a function of the eigenvalues; got {type(func).__name__}")
    a, back = on_devices_meanwhile(check.squares(a, "a"), _KEPT_BY_DECOMPOSITIONS, tile)
    w, v = wait(*eigh(a, lower=lower, tile=tile))
    values = np.asarray(check.array(func(np.array(w)), "the result of func"))
    if values.shape != w.shape:
        raise ValueError(
            f"func returned shape {values.shape} for eigenvalues of shape {w.shape}; "
            "it must return one number for each"
        )
    dtype = np.result_type(v.dtype, 1j) if values.dtype.kind == "c" else v.dtype
    return back(matmul(v * values.astype(dtype)[..., None, :], v.mT.conj(), tile=tile))


def expm(a: Any, *, tile: int | None = None) -> Array:
    """The exponential of a square matrix, or of each in a stack, as `scipy.linalg.expm`.

    It is lazy for small matrices, up to an order of 512. That of a larger one is computed at the
    call and kept. An infinity or a NaN in `a` raises `LinAlgError`.

    Examples
    --------
    >>> np.asarray(gm.expm([[0.0, 2.0], [0.0, 0.0]])).round(6)
    array([[1., 2.],
           [0., 1.]])
    """
    a, tile = check.squares(a, "a", scalars=True), check.tile(tile)
    n, dtype = a.shape[-1], check.solve_dtype(a.dtype)

    def solve(q: Array, p: Array) -> Array:
        return lu_solve(lu_factor(q, tile=tile), p, tile=tile)

    def single(matrix: Any) -> list[Array]:
        if not tile and _suits_one_task(n, dtype):
            return [wait(*driven(_in_one_task, None, False, matrix))]
        matrix, back = on_devices_meanwhile(matrix, _KEPT_BY_EXPM, tile)
        x = wait(*driven(copied, tile, False, matrix))
        if not n:
            return [back(x)]
        identity = np.eye(n, dtype=bool, like=x)
        tools = Tools(identity, solve, _kept, lambda number: np.asarray(number)[0, 0])
        with stage("scaling and squaring"), np.errstate(all="ignore"):
            return [wait(back(exponential(x, tools)))]

    job = StackJob(of_stack, (ResultType((n, n)),), 20 * n**3)
    return Stackable("expm", single, job, batches_one=True)(tile, False, dtype, a)[0]


def _kept(x: Array) -> Any:
    return finished([x], idle=False)[0]


def _suits_one_task(n: int, dtype: DType) -> bool:
    """Whether a GPU's products would take less time than recording their operations."""
    machine, flops = (
        context_of(current_client()).machine_for(dtype),
        n**3 * (4 if dtype.kind == "c" else 1),
    )
    size = _KEPT_BY_EXPM * n * n * dtype.itemsize
    return (
        machine.cuda
        and 0 < flops <= _SHORT_ORDER**3
        and size <= running_bytes(machine.budget) // machine.lanes
    )


def _in_one_task(a: Matrix) -> list[Matrix]:
    effort = Effort(scratch=_KEPT_BY_EXPM * prod(a.shape) * options().dtype.itemsize)
    return on_one_device(of_one, a, gives=[a.shape], effort=effort)


def pinv(
    a: Any,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    return_rank: bool = False,
    check_finite: bool = False,
    tile: int | None = None,
) -> Any:
    """The pseudoinverse of a matrix, or of each in a stack, as `scipy.linalg.pinv`.

    It is lazy wherever `svd` is. To solve with it, `lstsq` is faster and more accurate.

    Parameters
    ----------
    a : array_like
        As in `svd`.
    atol, rtol : float, optional
        Singular values count as zero up to `atol` plus `rtol` times the largest. The defaults are
        0, and the dtype's epsilon times the longer side of `a`.
    return_rank : bool
        Return the rank too.
    check_finite : bool
        It has no effect, since an infinity or a NaN always raises `LinAlgError`.
    tile : int, optional
        As in `matmul`.

    Examples
    --------
    >>> np.asarray(gm.pinv([[1.0, 1.0], [1.0, 1.0]])).round(6)
    array([[0.25, 0.25],
           [0.25, 0.25]])
    """
    a, with_rank = check.matrices(a, "a"), check.flag(return_rank, "return_rank")
    usual = max(a.shape[-2:]) * float(np.finfo(check.solve_dtype(a.dtype)).eps)
    cutoffs = _tolerance(atol, "atol", 0), _tolerance(rtol, "rtol", usual)
    inverse, rank = pseudoinverse(a, *cutoffs, check.tile(tile))
    return (inverse, rank) if with_rank else inverse


def _tolerance(value: object, name: str, default: float) -> float:
    number = default if value is None else check.scalar(value, name)
    if np.iscomplexobj(number) or not number >= 0:
        raise ValueError(f"{name} must be a real number that is not negative; got {value!r}")
    return float(number)


def pseudoinverse(a: Any, atol: float, rtol: Any, tile: int | None = None) -> tuple[Array, Array]:
    """With the rank. `rtol` may be an array, with a last axis of length 1."""
    if 0 in a.shape:
        x = asarray(a).astype(check.solve_dtype(a.dtype))
        return x.mT.copy(), asarray(np.zeros(a.shape[:-2], int))
    a, back = on_devices_meanwhile(a, _KEPT_BY_DECOMPOSITIONS, tile)
    u, s, vh = svd(a, tile=tile)
    counts = s > atol + rtol * s[..., :1]
    scaled = vh.mT.conj() * counts[..., None, :] / np.where(counts, s, 1)[..., None, :]
    return back(matmul(scaled, u.mT.conj(), tile=tile)), back(counts.sum(axis=-1))
