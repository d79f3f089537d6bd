"""The functions of NumPy that run our operations on an `Array`, with NumPy's conventions."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import dask.array as da
import numpy as np

from graphmgpu.api import _checks as check
from graphmgpu.api._arrays import asarray
from graphmgpu.api._contractions import einsum, tensordot
from graphmgpu.api._decompositions import qr, svd
from graphmgpu.api._determinants import det, slogdet
from graphmgpu.api._factorizations import cholesky
from graphmgpu.api._least_squares import lstsq
from graphmgpu.api._linalg import matmul
from graphmgpu.api._systems import inv, solve
from graphmgpu.backends._sparse._rows import is_sparse
from graphmgpu.graph._array import OURS, Array
from graphmgpu.graph._mixing import is_plain

Function = Callable[..., Any]


def _in_place_of(*functions: Function) -> Callable[[Function], Function]:
    """Arrays that our operations do not take, such as masked ones, are left to dask."""

    def register(ours: Function) -> Function:
        @wraps(ours)
        def checked(*arguments: Any, **options: Any) -> Any:
            if options.pop("out", None) is not None:
                raise TypeError(
                    f"{functions[0].__name__} of a graphmgpu array is lazy and takes no out; "
                    "call gm.to_numpy(result, out=...) on what it returns"
                )
            arrays = (
                x for x in (*arguments, *options.values()) if isinstance(x, np.ndarray | da.Array)
            )
            if not all(is_plain(x) and not np.isnan(x.shape).any() for x in arrays):
                return NotImplemented
            return ours(*arguments, **options)

        OURS.update(dict.fromkeys(functions, checked))
        return ours

    return register


_in_place_of(np.tensordot, np.linalg.tensordot)(tensordot)


@_in_place_of(np.matmul, np.linalg.matmul)
def _matmul(a: Any, b: Any, dtype: Any = None, **others: Any) -> Any:
    refused = any(getattr(x, "__array_ufunc__", True) is None for x in (a, b) if not is_sparse(x))
    labelled = any(type(x).__module__.startswith(("xarray.", "pandas.")) for x in (a, b))
    return NotImplemented if others or refused or labelled else matmul(a, b, dtype=dtype)


@_in_place_of(np.dot)
def _dot(a: Any, b: Any) -> Any:
    dimensions = np.ndim(a), np.ndim(b)
    if 0 in dimensions:
        return asarray(a) * asarray(b)
    return matmul(a, b) if dimensions[1] <= 2 else tensordot(a, b, (-1, -2))


@_in_place_of(np.einsum)
def _einsum(*operands: Any, dtype: Any = None, optimize: Any = False, **others: Any) -> Any:
    return NotImplemented if others else einsum(*operands, dtype=dtype, optimize=optimize)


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
    return [x if x.dtype.kind in "fc" else asarray(x).astype(float) for x in arrays]


@_in_place_of(np.linalg.solve)
def _solve(a: Any, b: Any) -> Array:
    a, b = _as_numpy_computes(_squares(a), b)
    return solve(a, check.right_hand_side(b, a))


@_in_place_of(np.linalg.cholesky)
def _cholesky(a: Any, upper: bool = False) -> Array:
    return cholesky(_squares(a), lower=not upper)


@_in_place_of(np.linalg.inv)
def _inv(a: Any) -> Array:
    return inv(_squares(a))


@_in_place_of(np.linalg.det)
def _det(a: Any) -> Any:
    return det(a := _squares(a)).astype(check.solve_dtype(a.dtype))


@_in_place_of(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    return slogdet(_squares(a))


@_in_place_of(np.linalg.qr)
def _qr(a: Any, mode: Any = "reduced") -> Any:
    return qr(_matrices(a), mode) if mode in ("reduced", "r") else NotImplemented


@_in_place_of(np.linalg.svd)
def _svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    a = _matrices(a)
    if hermitian or (full_matrices and compute_uv and a.shape[-2] != a.shape[-1]):
        return NotImplemented
    return svd(a, compute_uv=compute_uv)


@_in_place_of(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    a, b = _as_numpy_computes(a, b)
    return lstsq(a, b, rcond)
