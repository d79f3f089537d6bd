"""Exact scaling around OpenBLAS, whose LU skips a subnormal pivot and so gives wrong factors, and
whose triangular solves multiply by reciprocals that overflow. Arrays may be stacks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np


@np.errstate(all="ignore")
def factored(getrf: Callable[[Any], tuple[Any, Any]], a: Any) -> tuple[Any, Any]:
    """The factors and pivots of `getrf`. Scaling a column changes no pivot, and scales U's."""
    info, sizes = np.finfo(a.dtype), abs(a).max(axis=-2, keepdims=True, initial=0)
    if not (is_tiny := (sizes > 0) & (sizes < info.tiny / info.eps**2)).any():
        return getrf(a)
    scales = np.where(is_tiny, info.eps**-3, 1).astype(info.dtype)
    lu, pivots = getrf(a * scales)
    return np.tril(lu, -1) + np.triu(lu) * (1 / scales), pivots


@np.errstate(all="ignore")
def substituted(
    solve: Callable[[Any, Any], Any], a: Any, b: Any, lower: bool, transposed: bool = False
) -> Any:
    """The result of `solve(a, b)`, which divides by the diagonal of a triangle T of `a`. It is
    given no subnormal there, as inv(T) is D inv(T D).
    """
    info = np.finfo(a.dtype)
    if not (is_tiny := abs(a.diagonal(0, -2, -1)) < info.tiny).any():
        return solve(a, b)
    scales = np.where(is_tiny, 1 / info.eps, 1).astype(info.dtype)[..., None]
    below = np.tri(a.shape[-1], dtype=bool)
    a = np.where(below if lower else below.T, a * scales.swapaxes(-1, -2), a)
    return solve(a, b * scales) if transposed else solve(a, b) * scales
