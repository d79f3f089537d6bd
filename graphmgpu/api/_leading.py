"""A few eigenvalues or singular values, by iteration."""

from functools import partial
from typing import Any, Literal

import numpy as np
import scipy

from graphmgpu.api import _checks as check
from graphmgpu.api._maps import iterated, linear_map, tolerance
from graphmgpu.backends._notices import warn
from graphmgpu.drivers import _leading
from graphmgpu.graph._array import Array
from graphmgpu.iterative._lanczos import Wanted

_DEFAULT_MAXITER = 1000


def eigsh(
    a: Any,
    k: int = 6,
    *,
    which: Literal["LM", "LA", "SA"] = "LM",
    tol: float = 0,
    maxiter: int | None = None,
    return_eigenvectors: bool = True,
    seed: int = 0,
    tile: int | None = None,
) -> Any:
    """`k` eigenvalues of a Hermitian matrix and their vectors, as `scipy.sparse.linalg.eigsh`.

    The method is block Lanczos, which finds a multiple eigenvalue as often as it occurs. It runs at
    the call, and its results are kept.

    Parameters
    ----------
    a : matrix
        Real symmetric or complex Hermitian, of any kind that `cg` takes. All of it is read.
    k : int
        How many eigenvalues.
    which : {"LM", "LA", "SA"}
        Those of largest magnitude, the largest, or the smallest.
    tol : float
        Each ``norm(a @ v - w * v)`` is to be at most ``tol * abs(w)``, or else within the rounding
        errors of `a`. The default asks for the latter.
    maxiter : int, optional
        The most restarts, each of which takes about 8 products with a block. By default 1000.
    return_eigenvectors : bool
        If false, only `w` is returned.
    seed : int
        For the random start.
    tile : int, optional
        As in `cg`.

    Returns
    -------
    w, v : Array
        `w` is in ascending order. In each column of `v`, the entry of largest size is real and
        positive.

    Warns
    -----
    LinAlgWarning
        If the tolerance is not met. It gives the residual that was reached.

    Examples
    --------
    >>> w, v = gm.eigsh(np.diag([1.0, -5.0, 3.0, 3.0]), k=3)
    >>> np.asarray(w).round(6)
    array([-5.,  3.,  3.])
    """
    check.require_square(a := linear_map(a, "a"), "a")
    name = check.choice(which, "which", {each: each for each in ("LM", "LA", "SA")})
    vectors = check.flag(return_eigenvectors, "return_eigenvectors")
    wanted = _wanted(a, k, name, tol, maxiter, seed)
    remedy = "make sure that a is Hermitian, or raise maxiter or tol"
    w, v = _found(_leading.leading_eigenpairs, a, wanted, tile, "eigsh", remedy)
    return (w, v) if vectors else w


def leading_svd(
    a: Any, k: int, tol: float | None, maxiter: int | None, seed: int, tile: int | None
) -> list[Array]:
    wanted = _wanted(a := linear_map(a, "a"), k, None, tol, maxiter, seed)
    return _found(_leading.leading_svd, a, wanted, tile, "svd", "raise maxiter or tol")


def _wanted(a: Any, k: Any, which: str | None, tol: Any, maxiter: Any, seed: Any) -> Wanted:
    if isinstance(k, bool) or not isinstance(k, int | np.integer):
        raise TypeError(f"k must be an integer, how many values; got {k!r}")
    if (k := int(k)) < 1:
        raise ValueError(f"k must be at least 1; got {k}")
    if k > min(a.shape):
        raise ValueError(f"k must be at most {min(a.shape)}, as a has shape {a.shape}; got {k}")
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be an integer that is not negative; got {seed!r}")
    maxiter = check.count(maxiter, "maxiter", "the most restarts") or _DEFAULT_MAXITER
    return Wanted(k, which, None if tol is None else tolerance(tol, "tol"), maxiter, int(seed))


def _found(
    driver: Any, a: Any, wanted: Wanted, tile: int | None, name: str, remedy: str
) -> list[Array]:
    dtype = check.solve_dtype(a.dtype)
    results, residual = iterated(partial(driver, wanted=wanted), dtype, check.tile(tile), a)
    if residual:
        warn(
            f"{name} has not converged: a residual is still {residual:.1e} of the largest value; "
            + remedy,
            scipy.linalg.LinAlgWarning,
        )
    return results
