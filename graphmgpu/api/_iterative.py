"""Iterative solvers of linear systems, with SciPy's parameters."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import scipy

from graphmgpu.api import _checks as check
from graphmgpu.api._arrays import asarray, wait
from graphmgpu.api._maps import iterated, linear_map, tolerance
from graphmgpu.api._preconditioners import maps_of
from graphmgpu.backends._notices import warn
from graphmgpu.drivers._iterative import Method, iterate
from graphmgpu.drivers._matrix import Matrix
from graphmgpu.graph._array import Array
from graphmgpu.iterative import _gmres, _recurrences
from graphmgpu.iterative._goal import Outcome, Request

Callback = Callable[[Any], object] | None
METHODS: dict[str, Method] = {
    "cg": _recurrences.cg,
    "bicgstab": _recurrences.bicgstab,
    "gmres": _gmres.gmres,
}
_DEFAULT_RESTART = 20


def cg(
    a: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
    tile: int | None = None,
) -> tuple[Array, int]:
    """Solve ``a @ x = b`` for a positive definite `a`, as `scipy.sparse.linalg.cg`.

    The iteration runs at the call. If it fits one worker, it is one task there.

    Parameters
    ----------
    a : matrix
        A `SparseMatrix`, a SciPy or CuPy sparse matrix, or anything that `asarray` takes. It may
        also be a `LinearOperator`, which the calling process applies.
    b : array_like
        A vector, or one column.
    x0 : array_like or "Mb", optional
        Where to start. By default at zero.
    rtol, atol : float
        It has converged once ``norm(b - a @ x) <= max(rtol * norm(b), atol)``. That residual is
        computed from `x` itself.
    maxiter : int, optional
        The most steps. By default ten times the number of rows.
    M : {"jacobi", "ic0", "ilu0"} or matrix, optional
        An approximate inverse of `a`: a `preconditioner`, the kind of one to make, or a matrix of
        any kind that `a` may be.
    callback : callable, optional
        It gets `x` in NumPy after each step. On a cluster, each step then takes several tasks.
    tile : int, optional
        Spread the vectors over the workers in bands of so many rows, even if they fit one.

    Returns
    -------
    x : Array
        Kept, and on the devices if an operand is.
    info : int
        0 if it has converged. It is negative after a breakdown, and otherwise the steps taken.

    Warns
    -----
    LinAlgWarning
        If `info` is not 0. It gives the residual that was reached.

    Examples
    --------
    >>> from scipy.sparse import diags_array
    >>> a = diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(3, 3))
    >>> x, info = gm.cg(a, np.ones(3), M="ic0")
    >>> np.asarray(x).round(6), info
    (array([1.5, 2. , 1.5]), 0)
    """
    return _solved("cg", a, b, x0, rtol, atol, maxiter, M, callback, tile)


def bicgstab(
    a: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
    tile: int | None = None,
) -> tuple[Array, int]:
    """Solve ``a @ x = b`` for any square `a`, as `scipy.sparse.linalg.bicgstab`.

    Its parameters, results and warnings are those of `cg`.

    Examples
    --------
    >>> x, info = gm.bicgstab([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0])
    >>> np.asarray(x).round(6), info
    (array([1., 2.]), 0)
    """
    return _solved("bicgstab", a, b, x0, rtol, atol, maxiter, M, callback, tile)


def gmres(
    a: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    restart: int | None = None,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
    callback_type: Literal["x", "pr_norm", "legacy"] | None = None,
    tile: int | None = None,
) -> tuple[Array, int]:
    """Solve ``a @ x = b`` for any square `a`, as `scipy.sparse.linalg.gmres`.

    Its results, its warnings and its other parameters are those of `cg`.

    Parameters
    ----------
    restart : int, optional
        The steps of a cycle, each of which keeps one more vector. By default 20.
    maxiter : int, optional
        The most cycles. It is also the `info` of an iteration that has not converged.
    callback_type : {"x", "pr_norm", "legacy"}, optional
        With "x", `callback` gets `x` after each cycle. With "pr_norm", it gets the preconditioned
        residual over ``norm(b)`` after each step. The default, "legacy", is "pr_norm" with a
        `maxiter` that counts steps.

    Examples
    --------
    >>> x, info = gm.gmres([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0], M="jacobi")
    >>> np.asarray(x).round(6), info
    (array([1., 2.]), 0)
    """
    kinds = {each: each for each in ("x", "pr_norm", "legacy")}
    kind = check.choice(callback_type or "legacy", "callback_type", kinds)
    length = check.count(restart, "restart", "the steps of a cycle") or _DEFAULT_RESTART
    return _solved("gmres", a, b, x0, rtol, atol, maxiter, M, callback, tile, length, kind)


def _vector(value: Any, name: str, a: Any) -> Any:
    v = check.array(value, name)
    if v.shape not in (a.shape[:1], (a.shape[0], 1)):
        raise ValueError(
            f"shapes {a.shape} and {v.shape} do not match: "
            f"pass as {name} one vector of {a.shape[0]} entries"
        )
    return v[:, 0] if len(v.shape) == 2 else v


def _solved(method: str, *arguments: Any) -> tuple[Array, int]:
    x, outcome = iterated_solution(method, *arguments)
    if outcome.info:
        warn(f"{failure(method, outcome)}; {_remedy(method, outcome)}", scipy.linalg.LinAlgWarning)
    return x, outcome.info


def iterated_solution(
    method: str,
    a: Any,
    b: Any,
    x0: Any,
    rtol: Any,
    atol: Any,
    maxiter: Any,
    m: Any,
    callback: Callback,
    tile: Any,
    restart: int = 0,
    callback_type: str = "x",
) -> tuple[Array, Outcome]:
    check.require_square(a := linear_map(a, "a"), "a")
    b, n, tile = _vector(b, "b", a), a.shape[0], check.tile(tile)
    if from_mb := isinstance(x0, str) and check.choice(x0, "x0", {"Mb": True}):
        x0 = None
    x0 = None if x0 is None else _vector(x0, "x0", a)
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function, or None; got {callback!r}")
    most = check.count(maxiter, "maxiter", "the most iterations") or 10 * n
    tolerances = tolerance(rtol, "rtol"), tolerance(atol, "atol")
    request = Request(*tolerances, most, from_mb, min(restart, n), callback, callback_type)
    dtype, preconditioner = check.solve_dtype(a.dtype, b.dtype), maps_of(m, a)
    if any(x is not None and x.dtype.kind == "c" for x in (x0, *preconditioner)):
        dtype = np.result_type(dtype, np.complex64)
    if not n:
        return wait(asarray(np.empty(0, dtype))), Outcome(0, 0, 0, 0)

    def driver(b: Matrix, x0: Matrix | None, *maps: Any) -> tuple[list[Matrix], Outcome]:
        x, outcome = iterate(METHODS[method], request, maps, b, x0)
        return [x], outcome

    (x,), outcome = iterated(driver, dtype, tile, b, x0, a, *preconditioner)
    return x, outcome


def failure(method: str, outcome: Outcome) -> str:
    return (
        f"{method} has {'broken down' if outcome.info < 0 else 'not converged'} after "
        f"{outcome.steps} steps: norm(b - a @ x) / norm(b) is {outcome.residual:.1e}, and is to be "
        f"at most {outcome.tolerance:.1e}"
    )


def _remedy(method: str, outcome: Outcome) -> str:
    if not np.isfinite(outcome.residual):
        return "make sure that a, M and x0 have no infinity or NaN, and that a is not singular"
    if outcome.info < 0:
        return "use gmres" + " if a or M is not positive definite" * (method == "cg")
    limits = "maxiter, restart or rtol" if method == "gmres" else "maxiter or rtol"
    other = "; use gmres if a or M is not Hermitian and positive definite" * (method == "cg")
    return f"raise {limits}, or pass a better preconditioner as M{other}"
