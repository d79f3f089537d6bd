"""Takes the matrix of an iterative method, of whichever kind, and runs the method's driver."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import dask.array as da
import numpy as np

from graphmgpu.api import _checks as check
from graphmgpu.api._sparse_matrix import SparseMatrix, stored, view_of
from graphmgpu.backends._base import HostArray, is_cupy
from graphmgpu.backends._sparse._rows import is_sparse
from graphmgpu.drivers._maps import OnClient
from graphmgpu.drivers._matrix import Matrix, drive
from graphmgpu.graph._array import Array, as_array, kept
from graphmgpu.graph._operand import operand
from graphmgpu.graph._result import finished
from graphmgpu.graph._sparse import SparseView, StoredTriangle
from graphmgpu.program._dtypes import DType
from graphmgpu.program._program import Options
from graphmgpu.runtime.dask._context import context_of, current_client

T = TypeVar("T")


def linear_map(a: Any, name: str) -> Any:
    """A checked matrix or `LinearOperator`. Nothing is copied yet."""
    if hasattr(a, "matvec") and hasattr(a, "shape") and not isinstance(a, Array):
        if not hasattr(a, "dtype"):
            from scipy.sparse.linalg import aslinearoperator  # SciPy's solvers take long to import

            a = aslinearoperator(a)
    elif hasattr(a, "perm_r"):
        raise TypeError(f"{name} is a SuperLU; gm.preconditioner({name}) gives its inverse")
    elif callable(a) and not hasattr(a, "shape"):
        raise TypeError(f"{name} is a function; wrap it in a scipy.sparse.linalg.LinearOperator")
    elif not is_sparse(a):
        a = check.array(a, name)
    if len(a.shape) != 2:
        raise ValueError(f"{name} has shape {a.shape}; pass one matrix")
    check.supported(np.dtype(a.dtype), name)
    return a


def is_dense(a: Any) -> bool:
    others = SparseView | StoredTriangle
    return isinstance(a, Array) or not (
        isinstance(a, others) or is_sparse(a) or hasattr(a, "matvec")
    )


def _is_on_device(a: Any) -> bool:
    return isinstance(a, SparseMatrix) or type(a).__module__.startswith("cupyx")


def _taken(a: Any) -> Any:
    """A map that is not dense, with the values that it has now."""
    if isinstance(a, SparseView | StoredTriangle):
        return a
    if isinstance(a, SparseMatrix):
        return view_of(a)
    if is_sparse(a):
        return stored(a)
    return OnClient(a.shape, partial(_apply, a, "matvec"), partial(_apply, a, "rmatvec"))


def _apply(a: Any, method: str, x: HostArray) -> HostArray:
    """SciPy's `matmat` may hand columns of shape (n, 1) to a function that was written for vectors,
    and keep what that returns without a copy. So an operator gets only vectors, as in its `eigsh`.
    """
    if x.ndim == 2:
        return np.stack([_apply(a, method, v.copy()).copy() for v in x.T], axis=1)
    if not hasattr(a, method):
        raise NotImplementedError(f"{method} is not defined")  # as SciPy says it
    y = getattr(a, method)(sys.modules["cupy"].asarray(x) if _is_on_device(a) else x)
    y = np.asarray(y.get() if is_cupy(y) else y).reshape(-1)
    if y.dtype.kind == "c" and x.dtype.kind != "c":
        if _is_complex(y, x.dtype):
            raise TypeError(
                f"an operator of dtype {a.dtype} gave a complex vector; give it a complex dtype"
            )
        y = y.real
    return np.asarray(y)


def _is_complex(y: HostArray, dtype: DType) -> bool:
    """By more than rounding errors, such as an FFT leaves."""
    epsilon = max(np.finfo(dtype).eps, np.finfo(y.dtype).eps)
    return bool(abs(y.imag).max() > np.sqrt(epsilon) * abs(y.real).max())


def iterated(
    driver: Callable[..., tuple[Sequence[Matrix], T]],
    dtype: DType,
    tile: int | None,
    *given: Any,
) -> tuple[list[Array], T]:
    """The driver gets a map or a `Matrix` for each array. Its arrays are computed and kept."""
    client = current_client()
    if client and client.asynchronous:
        raise RuntimeError("an iteration waits for the workers; use a synchronous client")
    context, rest = context_of(client), list[T]()
    dense = {at: _operand(x) for at, x in enumerate(given) if x is not None and is_dense(x)}
    others = [None if x is None or at in dense else _taken(x) for at, x in enumerate(given)]

    def on_operands(*matrices: Matrix) -> Sequence[Matrix]:
        own = dict(zip(dense, matrices, strict=True))
        results, more = driver(*(own.get(at, x) for at, x in enumerate(others)))
        rest.append(more)
        return results

    on_device = context.machine.cuda and any(map(_is_on_device, given))
    options = Options(context.machine_for(dtype), dtype, tile, on_device)
    results = drive(on_operands, [*dense.values()], context, options)
    arrays: list[Any] = [*map(as_array, results)]
    if any(x.lazy for x in results):
        arrays = finished(arrays, in_this_thread=True)
    return arrays, rest[-1]


def _operand(x: Any) -> Any:
    """A lazy array is computed first, since an iteration reads it many times."""
    context = context_of(current_client())
    own = operand(x, context)
    return operand(finished([kept(x)])[0], context) if own.lazy and isinstance(x, da.Array) else own


def tolerance(value: Any, name: str) -> float:
    is_real = isinstance(value, int | float | np.integer | np.floating) and value is not True
    if not (is_real and value >= 0):
        raise ValueError(f"{name} must be a real number that is not negative; got {value!r}")
    return float(value)
