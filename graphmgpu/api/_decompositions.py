"""QR, the singular value decomposition and the polar decomposition."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from graphmgpu.algorithms._copies import ResultType
from graphmgpu.algorithms._stacks import StackJob
from graphmgpu.api import _checks as check
from graphmgpu.api._jobs import DriverFunction, driven
from graphmgpu.api._leading import leading_svd
from graphmgpu.api._stacks import Stackable
from graphmgpu.backends._batched import Outcome
from graphmgpu.drivers import _polar, _qr, _svd
from graphmgpu.graph._array import Array
from graphmgpu.kernels import _decompositions
from graphmgpu.program._dtypes import DType
from graphmgpu.program._steps import Shape

#: A decomposition in a stack is predicted to take so many flops times m n min(m, n).
_ROUGH_FLOPS = 10


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def qr(
    a: Any,
    mode: Literal["reduced", "economic", "complete", "r"] = "reduced",
    *,
    tile: int | None = None,
) -> Any:
    """``a = Q @ R`` with orthonormal columns in Q and an upper triangular R, as `numpy.linalg.qr`.

    Parameters
    ----------
    a : array_like
        A matrix of any size, shape, condition and rank, or a stack of them.
    mode : {"reduced", "economic", "complete", "r"}
        "economic" is SciPy's name for "reduced". With "complete", Q is square. With "r" only R is
        computed, and the Q of a tall matrix is never stored.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    Q, R : Array
        Of shapes (m, k) and (k, n), where k is the lesser of m and n, or m for "complete". R has no
        negative entry on its diagonal, so the signs may differ from NumPy's. They are lazy, so
        compute them together. But if k is too large for one worker, they are computed at the call
        and kept.

    Raises
    ------
    numpy.linalg.LinAlgError
        When the result is computed, if `a` has an infinity or a NaN.

    Examples
    --------
    >>> q, r = gm.wait(*gm.qr([[3.0, 3.0], [4.0, 4.0], [0.0, 2.0]]))
    >>> np.asarray(r).round(6)
    array([[5., 5.],
           [0., 2.]])
    """
    a, tile = check.matrices(a, "a"), check.tile(tile)
    check.choice(mode, "mode", dict.fromkeys(["reduced", "economic", "complete", "r"]))
    *stack, m, n = a.shape
    shapes = (m, min(m, n)), (min(m, n), n)
    if mode == "r":
        return _of_each(a, tile, _qr.r_factor, _decompositions.r_factor, shapes[1])[0]
    q, r = _of_each(a, tile, _qr.qr, _decompositions.qr, *shapes)
    if mode != "complete" or m <= n:
        return QRResult(q, r)
    below = np.zeros_like(r, shape=(*stack, m - n, n))
    return QRResult(_joined(q, _complement(q, tile), axis=-1), _joined(r, below, axis=-2))


def _of_each(
    a: Any,
    tile: int | None,
    driver: DriverFunction,
    kernel: Callable[..., Outcome],
    *gives: Shape | ResultType,
    working: DType | None = None,
    finite: bool = False,
) -> Sequence[Array]:
    """The driver takes one matrix, and the kernel many small ones, in the `working` dtype."""
    dtype, (m, n) = check.solve_dtype(a.dtype), a.shape[-2:]
    results = (x if isinstance(x, ResultType) else ResultType(x, dtype) for x in gives)
    job = StackJob(kernel, (*results,), _ROUGH_FLOPS * m * n * min(m, n))
    single = partial(driven, driver, tile, finite)
    return Stackable("decompose", single, job, order=min)(tile, finite, working or dtype, a)


def _joined(*parts: Any, axis: int) -> Any:
    return np.concatenate(parts, axis)


def _complement(q: Array, tile: int | None) -> Any:
    """Orthonormal columns that complete those of a tall `q` to a basis. The QR of a square matrix
    has them, whatever its rank.
    """
    *stack, m, n = q.shape
    zeros = np.zeros_like(q, shape=(*stack, m, m - n))
    return qr(_joined(q, zeros, axis=-1), tile=tile).Q[..., n:]


def _with_signs(rows: Any) -> Any:
    """In each row, the entry of largest size becomes real and positive."""
    largest = abs(rows).argmax(-1, keepdims=True) == np.arange(rows.shape[-1])
    return rows * np.sign(np.where(largest, rows, 0).sum(-1, keepdims=True)).conj()


def svd(
    a: Any,
    full_matrices: bool = False,
    compute_uv: bool = True,
    *,
    k: int | None = None,
    tol: float | None = None,
    maxiter: int | None = None,
    seed: int = 0,
    tile: int | None = None,
) -> Any:
    """``a = (U * S) @ Vh``, as `numpy.linalg.svd`, but for the default of `full_matrices`.

    Parameters
    ----------
    a : array_like
        As in `qr`.
    full_matrices : bool
        Make U and Vh square.
    k : int, optional
        Find only the `k` largest singular values and their vectors, as `eigsh` would, at the call.
        Then `a` is one matrix of any kind that `cg` takes, which includes sparse ones.
    tol : float, optional
        With `k`, each ``norm(a.conj().T @ u - s * v)`` is to be at most `tol` times the largest
        value, or you get a `LinAlgWarning`. The default is 1e-4, and less for far smaller values.
    maxiter : int, optional
        As in `eigsh`.
    compute_uv : bool
        If false, only S is computed and returned.
    seed : int
        For the random start that `k` needs.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    U, S, Vh : Array
        S is in descending order. In each row of Vh, the entry of largest size is real and positive.
        They are lazy, so compute them together. But they are computed at the call and kept if the
        shorter side is too long for one worker, or is 2000 or more on a GPU.

    Raises
    ------
    numpy.linalg.LinAlgError
        As in `qr`.

    Examples
    --------
    >>> a = np.diag([1.0, 3.0, 2.0])
    >>> np.asarray(gm.svd(a, compute_uv=False))
    array([3., 2., 1.])
    >>> u, s, vh = gm.svd(a, k=1)
    >>> abs(np.asarray((u * s) @ vh)).round(6)[1]
    array([0., 3., 0.])
    """
    vectors, full = check.flag(compute_uv, "compute_uv"), check.flag(full_matrices, "full_matrices")
    if k is None:
        if (tol, maxiter) != (None, None):
            raise ValueError("tol and maxiter are for the iteration that k starts; pass k too")
        a, tile = check.matrices(a, "a"), check.tile(tile)
        return _whole_svd(a, full, tile) if vectors else svdvals(a, tile=tile)
    if full:
        raise ValueError("k gives only some singular vectors; leave out k or full_matrices")
    result = SVDResult(*leading_svd(a, k, tol, maxiter, seed, tile))
    return result if vectors else result.S


def _whole_svd(a: Any, full: bool, tile: int | None) -> SVDResult:
    (m, n), dtype = a.shape[-2:], check.solve_dtype(a.dtype)
    k, info = min(m, n), np.finfo(dtype)
    kernel, values = partial(_decompositions.svd, float(info.eps)), ResultType((k,), info.dtype)
    wide = np.result_type(dtype, float)
    u, s, vh = _of_each(a, tile, _svd.svd, kernel, (m, k), values, (k, n), working=wide)
    if full and m > n:
        u = _joined(u, _complement(u, tile), axis=-1)
    elif full and m < n:
        vh = _joined(vh, _with_signs(_complement(vh.mT, tile).mT), axis=-2)
    return SVDResult(u, s, vh)


def svdvals(
    a: Any, overwrite_a: bool = False, check_finite: bool = False, *, tile: int | None = None
) -> Array:
    """The singular values in descending order, as `scipy.linalg.svdvals`.

    They are the S of `svd`. `overwrite_a` and `check_finite` are as in `cholesky`.

    Examples
    --------
    >>> np.asarray(gm.svdvals([[0.0, 1.0], [-2.0, 0.0]]))
    array([2., 1.])
    """
    a, (tile, finite) = check.matrices(a, "a"), check.options(tile, check_finite)
    values = ResultType((min(a.shape[-2:]),), np.finfo(check.solve_dtype(a.dtype)).dtype)
    kernel = _decompositions.singular_values
    return _of_each(a, tile, _svd.singular_values, kernel, values, finite=finite)[0]


def polar(a: Any, side: Literal["right", "left"] = "right", *, tile: int | None = None) -> Any:
    """``a = U @ H`` with a positive semidefinite H, as `scipy.linalg.polar`.

    Parameters
    ----------
    a : array_like
        A matrix of any size, shape and rank, or a stack of them.
    side : {"right", "left"}
        With "left", ``a = H @ U``.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    U, H : Array
        U has orthonormal columns, or rows if it is wide. They are lazy, but where `svd` computes
        at the call, the iteration for U runs at the call too.

    Examples
    --------
    >>> u, h = gm.wait(*gm.polar([[0.0, -2.0], [3.0, 0.0]]))
    >>> np.asarray(h).diagonal().round(6)
    array([3., 2.])
    """
    a, tile = check.matrices(a, "a"), check.tile(tile)
    left, (m, n) = check.choice(side, "side", {"right": False, "left": True}), a.shape[-2:]
    driver, kernel = partial(_polar.polar, left=left), partial(_decompositions.polar, left)
    return (*_of_each(a, tile, driver, kernel, (m, n), (m, m) if left else (n, n)),)
