"""QR and the singular value decomposition."""

from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from graphmgpu.api import _checks as check
from graphmgpu.api._jobs import driven
from graphmgpu.drivers import _leading, _qr, _svd
from graphmgpu.graph._array import Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def qr(a: Any, mode: Literal["reduced", "r"] = "reduced", *, tile: int | None = None) -> Any:
    """``a = Q @ R`` with orthonormal columns in Q and an upper triangular R, as `numpy.linalg.qr`.

    Parameters
    ----------
    a : array_like
        A matrix of any shape, condition and rank, or a stack of them that one worker can hold.
    mode : {"reduced", "r"}
        With "r" only R is computed, and the Q of a tall matrix is never stored.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    Q, R : Array
        Lazy, of shapes (m, k) and (k, n) where k is the lesser of m and n. Compute them together.
        R has no negative entry on its diagonal, so the signs may differ from NumPy's.

    Raises
    ------
    MemoryError
        At the call, if the shorter side is too long for one worker.
    numpy.linalg.LinAlgError
        When the result is computed, if `a` has an infinity or a NaN.

    Examples
    --------
    >>> q, r = gm.wait(*gm.qr([[3.0, 3.0], [4.0, 4.0], [0.0, 2.0]]))
    >>> np.asarray(r).round(6)
    array([[5., 5.],
           [0., 2.]])
    """
    a, only_r = check.matrices(a, "a"), check.choice(mode, "mode", {"reduced": False, "r": True})
    results = driven(_qr.r_factor if only_r else _qr.qr, check.tile(tile), False, a)
    return results[0] if only_r else QRResult(*results)


def svd(
    a: Any, *, k: int | None = None, compute_uv: bool = True, seed: int = 0, tile: int | None = None
) -> Any:
    """``a = (U * S) @ Vh``, as `numpy.linalg.svd` with ``full_matrices=False``.

    Parameters
    ----------
    a : array_like
        As in `qr`.
    k : int, optional
        Approximate only the `k` largest singular values and their vectors, by a randomized method.
        It reads `a` ten times, and takes a matrix of any size, but no stack.
    compute_uv : bool
        If false, only S is computed and returned.
    seed : int
        For the random numbers that `k` needs.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    U, S, Vh : Array
        Lazy, with S in descending order. Compute them together. In each row of Vh, the entry of
        largest size is real and positive.

    Raises
    ------
    MemoryError, numpy.linalg.LinAlgError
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
    a, tile = check.matrices(a, "a"), check.tile(tile)
    k = check.count(k, "k", "how many singular values")
    vectors = check.flag(compute_uv, "compute_uv")
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be an integer that is not negative; got {seed!r}")
    if k is None and not vectors:
        return driven(_svd.singular_values, tile, False, a)[0]
    if k and (len(a.shape) > 2 or k > min(a.shape)):
        raise ValueError(f"k={k} needs one matrix with no side below {k}; a has shape {a.shape}")
    driver = partial(_leading.leading_svd, k=k, seed=seed) if k else _svd.svd
    result = SVDResult(*driven(driver, tile, False, a))
    return result if vectors else result.S
