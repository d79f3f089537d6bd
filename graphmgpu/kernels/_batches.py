"""The task that passes rows through the user's function, a batch at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphmgpu.backends._base import Event, Tile, is_cupy
from graphmgpu.program._dtypes import DType
from graphmgpu.program._steps import Form
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.tasks._declared import check_returned
from graphmgpu.runtime.tasks._output import Output
from graphmgpu.runtime.tasks._views import LazyView

#: The shape of one row, and its dtype.
RowType = tuple[tuple[int, ...], DType]


def batches(
    form: Form,
    function: Callable[..., Any],
    most_rows: int,
    in_dtype: DType,
    per_row: Sequence[RowType],
    rows: LazyView,
    *scalars: LazyView,
) -> Tile:
    """The function gets a copy of the rows, which it may overwrite. The next batch is copied into
    a second buffer, and the last one's result downloads, while it runs.
    """
    view, values = rows.open(), [each.open().pieces[0][1][()] for each in scalars]
    count, *row_shape = view.shape
    batch = min(most_rows, count)
    with device(form.on_device).queue() as queue:
        result = queue.empty(form.shape, form.dtype)
        output = Output(queue, result, form)
        scratch = [queue.empty((batch, *shape), kind) for shape, kind in per_row]
        used: deque[tuple[Tile, Event | None]] = deque()
        for start in range(0, count, most_rows):
            span, size = slice(start, start + batch), min(batch, count - start)
            if len(used) < 2:
                buffer = queue.empty((batch, *row_shape), in_dtype)
            else:
                buffer, last_read = used.popleft()
                queue.lane.upload.follow(last_read)
            queue.fill(buffer[:size], view.cut(0, span))
            with queue.computing() as compute:
                returned = compute.call(function, *(x[:size] for x in (buffer, *scratch)), *values)
                compute.call(_check, returned, result[span])
                if compute.copy(result[span], returned):
                    compute.record().wait()  # it is the function's own host memory
            del returned
            used.append((buffer, queue.last_kernel))
            output.send_above(start + size)
        return output.close()


def _check(returned: object, expected: Tile) -> None:
    if not (isinstance(returned, np.ndarray) or is_cupy(returned)):
        raise TypeError(
            f"func returned {type(returned).__name__}; it must return an array, "
            "with one row for each row that it is given"
        )
    got: Tile = returned
    if got.shape != expected.shape:
        raise ValueError(
            f"func returned shape {got.shape} for {len(expected)} rows, where {expected.shape} "
            "was expected; set out_shape to the shape of one result row"
        )
    check_returned(got, expected.dtype)
