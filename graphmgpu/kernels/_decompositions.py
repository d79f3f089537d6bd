"""The kernel for matrices that one device holds, and their decompositions in NumPy or CuPy. Those
take one matrix or a stack.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphmgpu.backends._base import Stream, Tile
from graphmgpu.backends._batched import Batched, Outcome
from graphmgpu.backends._reductions import all_of
from graphmgpu.kernels import _signs
from graphmgpu.program._dtypes import DType
from graphmgpu.program._steps import Effort, Form
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.tasks._output import closed
from graphmgpu.runtime.tasks._staging import copy_of
from graphmgpu.runtime.tasks._vectors import joined
from graphmgpu.runtime.tasks._views import LazyView


def on_copies(
    forms: Form | tuple[Form, ...],
    function: Callable[..., Any],
    dtype: DType,
    *blocks: LazyView,
    effort: Effort | None = None,
) -> Any:
    """Call a function with the stream, and a copy of each block on the device. A scalar comes as a
    NumPy number instead. `forms` is one form, or a tuple of them if the function returns a tuple.
    """
    forms = (forms,) if isinstance(forms, Form) else forms
    with (own := device(any(form.on_device for form in forms))).queue() as queue:
        results = [queue.empty(form.shape or (1,), form.dtype) for form in forms]
        arrays = [copy_of(queue, x, dtype) if x.shape else joined(x)[()] for x in blocks]
        if effort:
            own.make_room(effort.scratch)
            queue.flops += effort.flops
        with queue.computing() as compute:
            compute.call(partial(_store, results, function, compute), *arrays)
        return closed(queue, results, forms)


def _store(results: list[Tile], function: Callable[..., Any], *arguments: Any) -> None:
    values = function(*arguments)
    for result, value in zip(results, values if results[1:] else [values], strict=True):
        result[...] = value


def require_finite(a: Tile, name: str = "the matrix") -> None:
    if not all_of(np.isfinite(a)):
        raise np.linalg.LinAlgError(
            f"{name} has an infinity or a NaN, or entries so large that their sums overflow"
        )


def identity_like(square: Tile) -> Tile:
    """NumPy's `eye` with `like` passes on an argument that CuPy's does not take."""
    return np.diag(np.ones_like(square[0]))


def _diagonal_signs(r: Tile) -> Tile:
    """Householder's R has a real diagonal."""
    return np.where(r.diagonal(0, -2, -1).real < 0, -1, 1).astype(r.dtype)


def qr(batched: Batched, a: Tile) -> Outcome:
    """R has no negative entry on its diagonal. Adding zero leaves it no -0.0 either."""
    require_finite(a)
    q, r = batched.qr(a)
    signs = _diagonal_signs(r)
    q *= signs[..., None, :]
    return Outcome((q, r * signs[..., None] + 0))


def r_factor(batched: Batched, a: Tile) -> Outcome:
    require_finite(a)
    r = batched.r_factor(a)
    return Outcome(r * _diagonal_signs(r)[..., None] + 0)


def svd(epsilon: float, batched: Batched, a: Tile) -> Outcome:
    """`epsilon` is that of the caller's dtype, by which `_signs` tells entries apart."""
    require_finite(a)
    u, s, vh = batched.svd(a)
    if s.size:
        found = _signs.leaders(epsilon, 0, None, vh)
        _signs.turn_rows(epsilon, 0, vh, found)
        _signs.turn_columns(epsilon, 0, u, found)
    return Outcome((u, s, vh))


def singular_values(batched: Batched, a: Tile) -> Outcome:
    require_finite(a)
    return Outcome(batched.singular_values(a))


def negated_without_sign(_: Stream, w: Tile) -> Tile:
    """Singular values from the eigenvalues of -H, which rounding errors may leave above zero."""
    return np.maximum(-w.real, 0) + 0


def polar(left: bool, batched: Batched, a: Tile) -> Outcome:
    """U and H with A = U H, or with A = H U if H is on the `left`."""
    require_finite(a)
    u, s, vh = batched.svd(a)
    v = u if left else vh.conj().swapaxes(-1, -2)
    half = (v * (s[..., None, :] / 2)) @ v.conj().swapaxes(-1, -2)
    return Outcome((u @ vh, half + half.conj().swapaxes(-1, -2)))


def on_stream(function: Callable[..., Outcome], stream: Stream, a: Tile) -> Any:
    """One of the decompositions, in the form that `on_copies` calls."""
    return function(stream.batched, a).values
