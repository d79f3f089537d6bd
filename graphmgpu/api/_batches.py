"""The user's own kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from graphmgpu.algorithms._batches import batches
from graphmgpu.api import _checks as check
from graphmgpu.graph._array import Array, as_array
from graphmgpu.graph._operand import operand
from graphmgpu.kernels._batches import RowType
from graphmgpu.plan._recording import run
from graphmgpu.program._program import Options
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.tasks._frozen import frozen


def map_batches(
    func: Callable[..., Any],
    x: Any,
    *,
    scratch: Sequence[tuple[int | Sequence[int], DTypeLike]] = (),
    dtype: DTypeLike | None = None,
    out_shape: int | Sequence[int] | None = None,
) -> Array:
    """Call ``func(rows, *buffers)`` on the devices for batches of `x`'s rows; stack the results.

    The size of a batch follows the workers' budget, not the number of rows.

    Parameters
    ----------
    func : callable
        Gets CuPy arrays on a GPU and NumPy arrays on CPU workers. It returns an array with one row
        for each row given, which may be a view of an argument. It may overwrite its arguments,
        and must not keep them. It is copied now, with the values that it refers to.
    x : array_like
        Any operand that `matmul` takes. Its first axis counts the rows.
    scratch : sequence of (shape, dtype)
        What one row needs. For each entry, `func` gets an uninitialized buffer of shape
        ``(len(rows), *shape)``.
    dtype : dtype, optional
        Of the result. The default is that of `x`.
    out_shape : int or tuple of int, optional
        The shape of one result row. The default is ``x.shape[1:]``.

    Returns
    -------
    Array
        Lazy. It has CuPy tiles if `x` is on a device, and NumPy tiles otherwise.

    Raises
    ------
    ValueError, TypeError
        At the call for a wrong argument; when computed, if `func` returns another shape, or a
        dtype of a wider kind.
    MemoryError
        At the call, if a single row does not fit a worker's budget.

    Examples
    --------
    >>> def squared_length(rows, squares):
    ...     return np.multiply(rows, rows, out=squares).sum(axis=1)
    >>> x = np.array([[3.0, 4.0], [5.0, 12.0]])
    >>> np.asarray(gm.map_batches(squared_length, x, scratch=[((2,), "float64")], out_shape=()))
    array([ 25., 169.])
    """
    if not callable(func):
        raise TypeError(f"func must be a function, and x comes second; got {type(func).__name__}")
    x = check.array(x, "x")
    if not x.shape:
        raise ValueError("x is a scalar, which has no rows; pass an array with at least one axis")
    buffers = _scratch(scratch)
    row_shape = check.shape(x.shape[1:] if out_shape is None else out_shape, "out_shape")
    kind = check.dtype(x.dtype if dtype is None else dtype, "dtype")
    rows = operand(x, context := context_of(current_client()))
    options = Options(context.machine_for(rows.dtype), kind)
    function = frozen(func, may_draw=True)
    return as_array(run("map-batches", options, batches, function, rows, buffers, row_shape))


def _scratch(entries: Any) -> tuple[RowType, ...]:
    def is_pair(entry: object) -> bool:
        return isinstance(entry, list | tuple) and len(entry) == 2

    if not (isinstance(entries, list | tuple) and all(map(is_pair, entries))):
        raise TypeError(
            f"scratch must be a list of (shape, dtype), as in [((64, 64), 'float64')]; "
            f"got {entries!r}"
        )
    return tuple(
        (check.shape(shape, f"scratch[{at}]'s shape"), check.dtype(dtype, f"scratch[{at}]'s dtype"))
        for at, (shape, dtype) in enumerate(entries)
    )
