"""The solvers and decompositions of `numpy.linalg` as graphmgpu's, with NumPy's conventions."""

import operator
from typing import Any

import numpy as np

from graphmgpu.api import _checks as check
from graphmgpu.api import _decompositions, _determinants, _factorizations, _least_squares, _systems
from graphmgpu.arrays._products import powered
from graphmgpu.arrays._tiles import NotLazy, lazy
from graphmgpu.graph._array import Array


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
    x = _matrices(a)
    if hermitian or not x.size:
        raise NotLazy
    return _decompositions.svd(x, bool(full_matrices), bool(compute_uv))


def svdvals(x: Any, /) -> Any:
    return svd(x, compute_uv=False)
