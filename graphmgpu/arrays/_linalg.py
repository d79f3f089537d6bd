"""The solvers and decompositions of `numpy.linalg` as graphmgpu's, with NumPy's conventions."""

import operator
import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy

from graphmgpu.api import _checks as check
from graphmgpu.api import (
    _decompositions,
    _determinants,
    _eigenvalues,
    _factorizations,
    _least_squares,
    _systems,
)
from graphmgpu.api._arrays import wait
from graphmgpu.api._matrix_functions import pseudoinverse
from graphmgpu.arrays._products import powered
from graphmgpu.arrays._tiles import NotLazy, lazy
from graphmgpu.graph._array import Array

_UNSET: Any = object()


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


def _squares(a: Any) -> Any:
    a = check.array(a, "a")
    if len(a.shape) < 2 or a.shape[-2] != a.shape[-1]:
        raise np.linalg.LinAlgError(f"a has shape {a.shape}; its last two axes must be square")
    return a


def _matrices(a: Any) -> Any:
    if len((a := check.array(a, "a")).shape) < 2:
        raise np.linalg.LinAlgError(f"a has shape {a.shape}; it must have two axes or more")
    return a


def _as_numpy_computes(*arrays: Any) -> list[Any]:
    """NumPy takes integers for float64, even beside float32."""
    arrays = tuple(check.array(x, "b") for x in arrays)
    return [x if x.dtype.kind in "fc" else lazy(x).astype(float) for x in arrays]


def solve(a: Any, b: Any) -> Array:
    a, b = _as_numpy_computes(_squares(a), b)
    return _systems.solve(a, check.right_hand_side(b, a))


def cholesky(a: Any, /, *, upper: bool = False) -> Array:
    return _factorizations.cholesky(_squares(a), lower=not upper)


def inv(a: Any) -> Array:
    return _systems.inv(_squares(a))


def det(a: Any) -> Any:
    return _determinants.det(a := _squares(a)).astype(check.solve_dtype(a.dtype))


def slogdet(a: Any) -> Any:
    return _determinants.slogdet(_squares(a))


def lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    a, b = _as_numpy_computes(a, b)
    return _least_squares.lstsq(a, b, rcond)


def matrix_power(a: Any, n: Any) -> Any:
    x, n = lazy(_squares(a)), operator.index(n)
    if n:
        return powered(x if n > 0 else inv(x), abs(n))
    identity = np.eye(x.shape[-1], dtype=x.dtype, like=x)
    return np.broadcast_to(identity, x.shape).copy()


def qr(a: Any, mode: Any = "reduced") -> Any:
    x = _matrices(a)
    if mode not in ("reduced", "r", "complete") or not x.size:
        raise NotLazy
    return _decompositions.qr(x, mode)


def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if not (x := _matrices(a)).size:
        raise NotLazy
    if hermitian and not compute_uv:
        return np.sort(abs(eigvalsh(x)))[..., ::-1]
    x = _from_lower_triangle(x) if hermitian else x
    return _decompositions.svd(x, bool(full_matrices), bool(compute_uv))


def _from_lower_triangle(a: Any) -> Any:
    (x,) = _as_numpy_computes(lazy(_squares(a)))
    half = (np.tril(x) + np.tril(x, -1)) / 2  # with half of the diagonal
    return half + half.mT.conj()


def svdvals(x: Any, /) -> Any:
    return svd(x, compute_uv=False)


def eigh(a: Any, UPLO: str = "L") -> Any:
    return EighResult(*_eigenvalues.eigh(_squares(a), lower=_is_lower(UPLO)))


def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return _eigenvalues.eigvalsh(_squares(a), lower=_is_lower(UPLO))


def _is_lower(triangle: str) -> bool:
    return check.choice(triangle.upper(), "UPLO", {"L": True, "U": False})


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _UNSET) -> Any:
    if not (x := _matrices(a)).size:
        raise NotLazy
    if rcond is not None and rtol is not _UNSET:
        raise ValueError("rcond is another name for rtol; pass only one of them")
    if rcond is None:
        rcond = 1e-15 if rtol is _UNSET else _usual_rtol(x) if rtol is None else rtol
    x = _from_lower_triangle(x) if hermitian else x
    return pseudoinverse(x, 0, _for_each_matrix(rcond))[0]


def _usual_rtol(x: Any) -> float:
    return int(max(x.shape[-2:])) * float(np.finfo(check.solve_dtype(x.dtype)).eps)


def _for_each_matrix(tolerance: Any) -> Any:
    return lazy(tolerance)[..., None] if np.ndim(tolerance) else np.float64(tolerance)


def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise ValueError("pass either tol or rtol, and not both")
    if (x := lazy(A)).ndim < 2:
        return x.any().astype(int)
    s = svd(x, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return (s > _for_each_matrix(tol)).sum(axis=-1)
    return (s > s[..., :1] * _for_each_matrix(_usual_rtol(x) if rtol is None else rtol)).sum(
        axis=-1
    )


def cond(x: Any, p: Any = None) -> Any:
    if p is None or p in (2, -2):
        s = svdvals(x)
        above, below = (s[..., -1], s[..., 0]) if p == -2 else (s[..., 0], s[..., -1])
        with np.errstate(all="ignore"):
            return np.where(below > 0, above / below, np.inf)[()]
    if not (a := lazy(_squares(x))).size:
        raise NotLazy
    (a,) = _as_numpy_computes(a)
    norm = partial(np.linalg.norm, ord=p, axis=(-2, -1))
    try:
        with warnings.catch_warnings(action="ignore", category=scipy.linalg.LinAlgWarning):
            return wait(norm(a) * norm(inv(a)))
    except np.linalg.LinAlgError:
        if a.ndim > 2:  # only NumPy goes on to the other matrices
            raise NotLazy from None
        return wait(norm(a)) + np.inf
