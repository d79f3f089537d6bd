"""From the caller's sparse matrix, in any format, to checked CSR arrays of our own.

Each function works where the matrix is: with SciPy on the host, and with CuPy on a device.
"""

import sys
from typing import Any

import numpy as np
import scipy.sparse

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


def _csr(rows: Rows, shape: tuple[int, ...]) -> Any:
    """A new object, which has no stale flags about the order of its indices."""
    if not is_cupy(rows.values):
        return scipy.sparse.csr_array(rows[::-1], shape=shape)
    from cupyx.scipy.sparse import csr_matrix

    return csr_matrix(rows[::-1], shape=shape)


def _as_rows(csr: Any, dtype: DType, copy: bool) -> Rows:
    count = int(csr.indptr[-1])
    return Rows(
        csr.indptr.astype(np.int64, copy=copy),
        csr.indices[:count].astype(np.int32, copy=copy),
        csr.data[:count].astype(dtype, copy=copy),
    )


def rows_of(matrix: Any, dtype: DType) -> Rows:
    """A copy, with repeated entries summed."""
    if max(matrix.shape) > _LARGEST_SIDE:
        raise ValueError(f"a has shape {matrix.shape}; a side may be at most {_LARGEST_SIDE}")
    _check_indices(matrix)  # the libraries' own conversions trust them
    csr = matrix.tocsr()
    if matrix.format == "lil":
        _check_indices(csr)
    rows = _as_rows(csr, csr.dtype.newbyteorder("="), copy=True)
    if len(rows.values) and not (own := _csr(rows, matrix.shape)).has_canonical_format:
        own.sum_duplicates()
        return _as_rows(own, dtype, copy=False)
    return rows._replace(values=rows.values.astype(dtype, copy=False))


def _check_indices(matrix: Any) -> None:
    height, width = matrix.shape
    if matrix.format == "coo":
        _check_range(matrix.row, height, "row")
        _check_range(matrix.col, width, "column")
        if not len(matrix.row) == len(matrix.col) == len(matrix.data):
            raise ValueError("a's row, col and data differ in length; build the matrix again")
    elif matrix.format in ("csr", "csc", "bsr"):
        tall, wide = getattr(matrix, "blocksize", (1, 1))
        lines, limit = (
            (width, height) if matrix.format == "csc" else (height // tall, width // wide)
        )
        starts, stored = matrix.indptr, min(len(matrix.indices), len(matrix.data))
        sound = starts.shape == (lines + 1,) and starts[0] == 0 and starts[-1] <= stored
        if not sound or (starts[1:] < starts[:-1]).any():
            raise ValueError(
                f"a.indptr is out of range or out of order; give it {lines + 1} entries that "
                f"rise from 0 to at most {stored}"
            )
        axis = "row" if matrix.format == "csc" else "column"
        _check_range(matrix.indices[: int(starts[-1])], limit, axis)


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
    return _csr(rows, (len(rows.starts) - 1, width)).tocoo(copy=False).row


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
    csr = _csr(rows, (len(rows.starts) - 1, width))
    return _as_rows(csr.T.tocsr(), rows.values.dtype, copy=False)


def on_host(rows: Rows) -> Rows:
    return Rows(*(array.get() for array in rows)) if is_cupy(rows.values) else rows


def require_pattern(old: Rows, new: Rows, remedy: str) -> Rows:
    """The new values beside the old indices, if those are the same."""
    xp = _arrays(old.values)
    starts, columns, values = map(xp.asarray, on_host(new) if xp is np else new)
    if not (xp.array_equal(starts, old.starts) and xp.array_equal(columns, old.columns)):
        raise ValueError(
            "a has another pattern than the matrix that was analysed; store a zero where an entry "
            f"has vanished, or {remedy}"
        )
    return old._replace(values=values)
