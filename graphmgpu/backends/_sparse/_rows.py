"""From the caller's sparse matrix, in any format, to checked CSR arrays of our own.

Each function works where the matrix is: with SciPy on the host, and with CuPy on a device.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import scipy.sparse

from graphmgpu.backends import _host
from graphmgpu.backends._base import Tile, is_cupy
from graphmgpu.backends._notices import warn
from graphmgpu.backends._sparse._base import Rows, Triangle
from graphmgpu.program._dtypes import DType

_LARGEST_SIDE = 2**31 - 1024  # kernels count rows in 32 bits, a block at a time


def is_sparse(value: object) -> bool:
    on_device = sys.modules.get("cupyx.scipy.sparse")
    return bool(scipy.sparse.issparse(value) or (on_device and on_device.issparse(value)))


def _arrays(like: Tile) -> Any:
    return sys.modules["cupy"] if is_cupy(like) else np


def _where(rows: Rows) -> AbstractContextManager[Any]:
    return rows.values.device if is_cupy(rows.values) else nullcontext()


def as_csr(rows: Rows, shape: tuple[int, ...]) -> Any:
    """A new object on the same arrays, which has no stale flags about the order of its indices."""
    if not is_cupy(rows.values):
        # Beside wider starts, SciPy would copy the columns to widen them too.
        starts = rows.starts.astype(np.int32) if len(rows.values) < 2**31 else rows.starts
        return scipy.sparse.csr_array((rows.values, rows.columns, starts), shape=shape)
    from cupyx.scipy.sparse import csr_matrix

    return csr_matrix(rows[::-1], shape=shape)


def _copied(array: Tile, dtype: DType | None = None) -> Tile:
    """On the host, reused memory and several threads take a tenth of the time of `astype`."""
    dtype = array.dtype.newbyteorder("=") if dtype is None else dtype
    if is_cupy(array):
        return array.astype(dtype)
    _host.copy(own := _host.pinnable_empty(array.shape, dtype), array)
    return own


def _as_rows(starts: Tile, columns: Tile, values: Tile, dtype: DType) -> Rows:
    count = int(starts[-1])
    dtypes: list[DType] = [np.dtype(np.int64), np.dtype(np.int32), dtype]
    pairs = zip((starts, columns[:count], values[:count]), dtypes, strict=True)
    return Rows(*(x if x.dtype == wanted else _copied(x, wanted) for x, wanted in pairs))


def _arrays_of(csr: Any) -> tuple[Tile, Tile, Tile]:
    return csr.indptr, csr.indices, csr.data


def to_csr(matrix: Any) -> Any:
    """A matrix that has this format already is not checked."""
    if max(matrix.shape) > _LARGEST_SIDE:
        raise ValueError(f"a has shape {matrix.shape}; a side may be at most {_LARGEST_SIDE}")
    if matrix.format != "csr":
        _check_indices(matrix)  # the libraries' own conversions trust them
    return matrix.tocsr()


def rows_of(matrix: Any, dtype: DType, upload: Callable[[Tile], Tile] | None = None) -> Rows:
    """A copy, with repeated entries summed. If `upload` makes it, the device checks it too."""
    starts, columns, values = map(upload or _copied, _arrays_of(to_csr(matrix)))
    _check_lines(starts, columns, len(values), matrix.shape, "column")
    rows = _as_rows(starts, columns, values, values.dtype)
    if len(rows.values) and not as_csr(rows, matrix.shape).has_canonical_format:
        # SciPy adds the entries up in a fixed order, and CuPy does not.
        (own := as_csr(on_host(rows) if upload else rows, matrix.shape)).sum_duplicates()
        return _as_rows(*_arrays_of(own), dtype)
    return rows if values.dtype == dtype else rows._replace(values=_copied(rows.values, dtype))


def _check_indices(matrix: Any) -> None:
    height, width = matrix.shape
    if matrix.format == "coo":
        _check_range(matrix.row, height, "row")
        _check_range(matrix.col, width, "column")
        if not len(matrix.row) == len(matrix.col) == len(matrix.data):
            raise ValueError("a's row, col and data differ in length; build the matrix again")
    elif matrix.format == "csc":
        _check_lines(matrix.indptr, matrix.indices, len(matrix.data), (width, height), "row")
    elif matrix.format == "bsr":
        blocks = height // matrix.blocksize[0], width // matrix.blocksize[1]
        _check_lines(matrix.indptr, matrix.indices, len(matrix.data), blocks, "column")


def _check_lines(
    starts: Tile, indices: Tile, values: int, shape: tuple[int, int], axis: str
) -> None:
    """The `shape` is the number of compressed rows or columns, and the length of each."""
    (lines, limit), stored = shape, min(len(indices), values)
    sound = starts.shape == (lines + 1,) and starts[0] == 0 and starts[-1] <= stored
    if not sound or (starts[1:] < starts[:-1]).any():
        raise ValueError(
            f"a.indptr is out of range or out of order; give it {lines + 1} entries that "
            f"rise from 0 to at most {stored}"
        )
    _check_range(indices[: int(starts[-1])], limit, axis)


def _check_range(indices: Tile, limit: int, axis: str) -> None:
    for index in (int(indices.min()), int(indices.max())) if len(indices) else ():
        if not 0 <= index < limit:
            raise ValueError(
                f"a has the {axis} index {index}, which is out of range; "
                f"indices count from 0 and must be below {limit}"
            )


def triangle_of(rows: Rows, lower: bool, unit: bool, packed: bool = False) -> Triangle:
    """Leave out the other triangle, and refuse a singular one. In a `packed` matrix, the other
    triangle is another factor.
    """
    xp, n = _arrays(rows.values), len(rows.starts) - 1
    numbers = xp.arange(n, dtype=np.int32)
    sides = (np.less, np.less_equal) if lower else (np.greater, np.greater_equal)
    inside = sides[not unit]
    filled, innermost = _innermost(rows, lower)
    only_other = False
    if len(rows.values) and (filled & ~inside(rows.columns[innermost], numbers)).any():
        keep = inside(rows.columns, of_entries := row_numbers(rows, n))
        off_diagonal = (rows.columns != of_entries) & (rows.values != 0)
        only_other = bool(off_diagonal.any()) and not (off_diagonal & keep).any()
        rows = selected(rows, keep)
        filled, innermost = _innermost(rows, lower)
    if not unit:
        if len(rows.values):
            filled &= (rows.columns[innermost] == numbers) & (rows.values[innermost] != 0)
        if not filled.all():
            raise np.linalg.LinAlgError(
                f"singular matrix: the diagonal is zero or missing in row {int(filled.argmin())}"
            )
    if only_other and not packed:
        used, other = ("lower", "upper") if lower else ("upper", "lower")
        warn(
            f"a has entries only in its {other} triangle, and the {used} one is used, so it is "
            f"solved as a diagonal matrix; pass lower={not lower} for the {other} triangle",
            RuntimeWarning,
        )
    return Triangle(rows, lower, unit)


def row_numbers(rows: Rows, width: int) -> Tile:
    """The row of each entry."""
    return as_csr(rows, (len(rows.starts) - 1, width)).tocoo(copy=False).row


def selected(rows: Rows, keep: Tile) -> Rows:
    """A copy with only the entries that are to be kept."""
    xp = _arrays(keep)
    kept_before = xp.zeros(len(keep) + 1, np.int64)
    xp.cumsum(keep, out=kept_before[1:])
    return Rows(kept_before[rows.starts], rows.columns[keep], rows.values[keep])


def _innermost(rows: Rows, lower: bool) -> tuple[Tile, Tile]:
    """Which rows have entries, and for those the entry that lies farthest towards the other
    triangle.
    """
    first, end = rows.starts[:-1], rows.starts[1:]
    filled = first < end
    return filled, (end - 1 if lower else first) * filled


def transposed(triangle: Triangle) -> Triangle:
    rows = (
        transposed_rows(triangle.rows, triangle.n) if len(triangle.rows.values) else triangle.rows
    )
    return Triangle(rows, not triangle.lower, triangle.unit)


def transposed_rows(rows: Rows, width: int) -> Rows:
    with _where(rows):
        csr = as_csr(rows, (len(rows.starts) - 1, width))
        return _as_rows(*_arrays_of(csr.T.tocsr()), rows.values.dtype)


def on_host(rows: Rows) -> Rows:
    if not is_cupy(rows.values):
        return rows
    return Rows(*(x.get(out=_host.pinnable_empty(x.shape, x.dtype)) for x in rows))


def require_pattern(old: Rows, new: Rows, remedy: str) -> Rows:
    """The new values beside the old indices, if those are the same."""
    xp = _arrays(old.values)
    with _where(old):
        starts, columns, values = map(xp.asarray, on_host(new) if xp is np else new)
        is_same = xp.array_equal(starts, old.starts) and bool(xp.array_equal(columns, old.columns))
    if not is_same:
        raise ValueError(
            "a has another pattern than the matrix that was analysed; store a zero where an entry "
            f"has vanished, or {remedy}"
        )
    return old._replace(values=values)
