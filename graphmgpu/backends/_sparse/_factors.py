"""ILU(0) and IC(0) as pairs of triangles, computed where the matrix is."""

import numpy as np

from graphmgpu.backends._base import Tile, is_cupy
from graphmgpu.backends._notices import warn
from graphmgpu.backends._sparse._base import Rows, Triangle
from graphmgpu.backends._sparse._rows import on_host, row_numbers, selected, transposed

_SHIFT = "add a small multiple of the identity to a"
REMEDIES = {
    "ilu0": f"{_SHIFT}, or pass scipy.sparse.linalg.spilu(a), which swaps rows",
    "ic0": f"{_SHIFT}, or use kind='ilu0' if a is not positive definite",
}
_BREAKDOWNS = {
    "ilu0": "its pivot is zero, or an entry is not finite",
    "ic0": "its pivot is not a positive number",
}


def _breakdown(kind: str, row: int, cause: str) -> Exception:
    return np.linalg.LinAlgError(f"{kind} breaks down in row {row}, as {cause}; {REMEDIES[kind]}")


def incomplete_factors(a: Rows, kind: str) -> tuple[Triangle, Triangle]:
    """L and U, whose product is near A."""
    n = len(a.starts) - 1
    if n and not len(a.values):
        raise _breakdown(kind, 0, "it has no diagonal entry")
    if not n:
        return Triangle(a, True, False), Triangle(a, False, False)
    sides = a.columns - row_numbers(a, n)
    if len(diagonal := np.flatnonzero(sides == 0)) < n:
        has_one = np.zeros(n, bool, like=diagonal)
        has_one[a.columns[diagonal]] = True
        raise _breakdown(kind, int(has_one.argmin()), "it has no diagonal entry")
    if kind == "ilu0":
        lower = Triangle(selected(a, below := sides < 0), lower=True, unit=True)
        _factor(kind, packed := a._replace(values=a.values.copy()), diagonal, lower)
        lower = lower._replace(rows=lower.rows._replace(values=packed.values[below]))
        return lower, Triangle(selected(packed, ~below), lower=False, unit=False)
    is_filled = a.values != 0
    if not (is_filled & (sides < 0)).any() and (is_filled & (sides > 0)).any():
        warn(
            "a has entries only in its upper triangle, and ic0 reads the lower one, so the "
            "preconditioner is a's diagonal alone; pass a.conj().T, or the whole matrix",
            RuntimeWarning,
        )
    lower = Triangle(selected(a, sides <= 0), lower=True, unit=False)
    _factor(kind, lower.rows, lower.rows.starts[1:] - 1, lower)
    upper = transposed(lower)
    return lower, upper._replace(rows=upper.rows._replace(values=upper.rows.values.conj()))


def _factor(kind: str, rows: Rows, diagonal: Tile, lower: Triangle) -> None:
    """In place. numba and CuPy load slowly, so each waits until it is needed."""
    row = None
    if on_device := is_cupy(diagonal):
        from graphmgpu.backends._cuda._sparse._incomplete import factor

        row = factor(kind, rows, diagonal, lower)
    if row is None:
        from graphmgpu.backends._sparse import _incomplete

        own = on_host(rows)
        row = getattr(_incomplete, kind)(*own, diagonal.get() if on_device else diagonal)
        if on_device:
            rows.values.set(own.values)
    if row >= 0:
        raise _breakdown(kind, row, _BREAKDOWNS[kind])
