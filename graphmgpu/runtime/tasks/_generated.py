"""Blocks that a task makes for itself, with the function that `from_function` was given."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from graphmgpu.backends._base import Tile, is_cupy
from graphmgpu.backends._diagonals import add_to_diagonal
from graphmgpu.program._dtypes import DType
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.tasks._declared import check_returned
from graphmgpu.runtime.tasks._staging import as_one_array
from graphmgpu.runtime.tasks._views import BlockView, Box

#: The function is given bands of at most this size, which bounds the arrays that it allocates.
#: The second is for a GPU, which is done with a smaller one before Python has queued the next.
_BAND_BYTES = 2**27, 2**29
_BANDS_IN_BUDGET = 128
_TEMPORARIES = 4  # bands for which room is made


class Formula(NamedTuple):
    function: Callable[..., Any]
    dtype: DType
    on_device: bool
    tile: int | None
    budget: int  # of the plan, for a process that has none of its own
    #: So many last arguments are not the function's, but vectors that are added to the diagonal.
    diagonals: int = 0


class FunctionSource:
    def __init__(self, formula: Formula, *arguments: Any) -> None:
        self._formula, self._arguments = formula, arguments

    def __getitem__(self, box: Box) -> Tile:
        function, dtype, on_device, side, budget, diagonals = self._formula
        own, (rows, columns) = device(on_device), (np.r_[span] for span in box[:2])
        most = (
            min(_BAND_BYTES[on_device], (own.budget or budget) // _BANDS_IN_BUDGET)
            // dtype.itemsize
        )
        width = max(1, min(len(columns), side or most))
        height = max(1, min(most // width, side or most))
        with own.queue() as queue:
            result = queue.empty((len(rows), len(columns)), dtype)
            if not result.size:
                return result
            i, j = (as_one_array(queue, BlockView.of(each)) for each in (rows, columns))
            arguments = [
                _read_only(as_one_array(queue, BlockView.of(x))) if x.size else x
                for x in self._arguments
            ]
            addends = [arguments.pop() for _ in range(diagonals)][::-1]
            own.make_room(_TEMPORARIES * min(height, len(rows)) * width * dtype.itemsize)
            for top, left in product(range(0, len(i), height), range(0, len(j), width)):
                band = slice(top, top + height), slice(left, left + width)
                indices = i[band[0], None], j[None, band[1]]
                with queue.computing() as compute:
                    compute.call(_write, result[band], function, indices, arguments)
            for values in addends:
                with queue.computing() as compute:
                    compute.call(add_to_diagonal, int(rows[0]), int(columns[0]), result, values)
        return result


def _read_only(array: Tile) -> Tile:
    """Other blocks are made from it too. CuPy has no such flag."""
    return array if is_cupy(array) else np.broadcast_to(array, array.shape)


def _write(target: Tile, function: Callable[..., Any], indices: Any, arguments: Any) -> None:
    values = function(*(each.copy() for each in indices), *arguments)
    if not (isinstance(values, np.ndarray) or is_cupy(values)):
        values = np.asarray(values)
    check_returned(values, target.dtype)
    pairs = zip(values.shape[::-1], target.shape[::-1], strict=False)
    if values.ndim > 2 or any(own not in (1, full) for own, full in pairs):
        raise ValueError(
            f"func returned shape {values.shape} for {target.shape[0]} rows and {target.shape[1]} "
            "columns; it must return one entry for each pair of i and j"
        )
    if not is_cupy(values) and is_cupy(target):
        values = np.asarray(values, like=target)
    np.copyto(target, values, casting="unsafe")


def with_constants(
    function: Callable[..., Any], constants: dict[int, Any], i: Tile, j: Tile, *arrays: Tile
) -> Any:
    """`constants` are the function's arguments that are no arrays, by their place after `j`."""
    others, places = iter(arrays), range(len(constants) + len(arrays))
    return function(i, j, *(constants[at] if at in constants else next(others) for at in places))
