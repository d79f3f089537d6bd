"""The one way in which a function is applied to each entry of arrays that broadcast."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import funcname

from graphmgpu.algorithms._elementwise import Reduction, elementwise
from graphmgpu.api import _checks as check
from graphmgpu.arrays._cuda_code import code_of, in_cuda
from graphmgpu.arrays._tiles import (
    Chunking,
    Function,
    NotLazy,
    fitted,
    require_few,
    require_numeric,
    shape_of,
    tiles_of,
)
from graphmgpu.backends._expression import Code, Fold, Term
from graphmgpu.backends._notices import warn
from graphmgpu.graph._array import plain
from graphmgpu.graph._mixing import is_resident, on_host
from graphmgpu.graph._operand import operand
from graphmgpu.plan._recording import run
from graphmgpu.program._dtypes import DType, is_supported
from graphmgpu.program._program import Options
from graphmgpu.runtime.dask._context import context_of, current_client

NUMBERS = int, float, complex, np.number, np.bool_


def taken(x: Any) -> Any:
    """A number, a plain dask array, or an array that an operation can take as it is."""
    if isinstance(x, NUMBERS):
        return x
    if isinstance(x, da.Array):
        return tiles_of(x)
    if not is_supported((x := check.array_of_any_dtype(x, "an operand")).dtype):
        raise NotLazy
    return x[()] if isinstance(x, np.ndarray) and not x.ndim else x


def stand_in(x: Any) -> Any:
    """What has the same part in NumPy's choice of a dtype, and no entries."""
    return x if isinstance(x, NUMBERS) else np.empty(0, x.dtype)


def mapped(
    function: Function,
    *inputs: Any,
    code: Code | None = None,
    dtype: DType | None = None,
    chunks: Chunking | None = None,
    on_device: bool = False,
    has_table: bool = False,
) -> da.Array:
    """NumPy's `function` of numbers and arrays, tile by tile.

    `code` is the same for a GPU, if `_cuda_code` does not have it. `chunks` give the result's
    shape, if the inputs are to be broadcast to that. `has_table` is as in `Term`.
    """
    inputs = tuple(map(taken, inputs))
    arrays = [x for x in inputs if not isinstance(x, NUMBERS)]
    on_device = on_device or any(map(is_resident, arrays))
    if dtype is None:
        dtype = np.asarray(function(*map(stand_in, inputs))).dtype
    tiled = sorted(
        (x for x in arrays if isinstance(x, da.Array)), key=lambda x: (-x.size, not is_resident(x))
    )
    chunks = chunks or _chunks_for(np.broadcast_shapes(*(x.shape for x in arrays)), tiled)
    if not all(map(sum, chunks)):
        function, code, inputs, arrays = same, None, (0,), []
        chunks = tuple((sum(along),) for along in chunks)
    chunks = fitted(chunks, require_numeric(dtype).itemsize, on_device, tiled)

    term = term_of(function, code or code_of(function, inputs, dtype), dtype, *range(len(inputs)))
    return _recorded(term._replace(has_table=has_table), inputs, chunks, dtype, on_device)


def term_of(function: Function, on_device: Code | Fold | None, dtype: DType, *inputs: int) -> Term:
    return Term(function, on_device, dtype, inputs, (*np.geterr().items(),))


def reduced(term: Term, reduction: Reduction, *arrays: da.Array) -> da.Array:
    """`term` makes a part from a tile of each array."""
    require_few(arrays[0].npartitions)
    dtype = (reduction.finish or term).dtype
    return _recorded(term, arrays, arrays[0].chunks, dtype, False, reduction)


def _recorded(
    term: Term,
    inputs: Sequence[Any],
    chunks: Chunking,
    dtype: DType,
    on_device: bool,
    reduction: Reduction | None = None,
) -> da.Array:
    context, arrays = context_of(current_client()), {id(x): x for x in inputs}
    taken = {at: x if isinstance(x, NUMBERS) else operand(x, context) for at, x in arrays.items()}
    name = "copy" if term.on_host is same else funcname(term.on_host).strip("_")
    options = Options(context.machine_for(dtype), dtype, None, on_device)
    arguments = (taken[id(x)] for x in inputs)
    return plain(
        run(
            name,
            options,
            elementwise,
            *arguments,
            terms=(term,),
            chunks=chunks,
            reduction=reduction,
        )
    )


def _chunks_for(shape: tuple[int, ...], tiled: Sequence[da.Array]) -> Chunking:
    """Along each axis, those of the first array that is not broadcast along it."""

    def along(axis: int) -> tuple[int, ...]:
        spanning = (x for x in tiled if x.ndim >= -axis and x.shape[axis] == shape[axis])
        return next((x.chunks[axis] for x in spanning), (shape[axis],))

    return tuple(map(along, range(-len(shape), 0)))


@in_cuda("out0 = convert<out0_type>(in0)")
def same(x: Any) -> Any:
    return x


def filled(shape: Sequence[int], value: Any, dtype: DType, on_device: bool) -> da.Array:
    return mapped(same, value, dtype=dtype, chunks=tuple((n,) for n in shape), on_device=on_device)


def broadcast(x: da.Array, shape: tuple[int, ...]) -> da.Array:
    if shape_of(x) == shape:
        return x
    if np.broadcast_shapes(shape_of(x), shape) != shape:
        raise ValueError(f"shape {x.shape} does not broadcast to {shape}; make a new array instead")
    return mapped(same, x, dtype=x.dtype, chunks=_chunks_for(shape, [tiles_of(x)]))


def converted(x: da.Array, dtype: DType) -> da.Array:
    """As `astype`."""
    if x.dtype == require_numeric(dtype):
        return x
    if dtype.kind == "b":
        return mapped(np.not_equal, x, 0)
    if x.dtype.kind == "c" != dtype.kind:
        warn("Casting complex values to real discards the imaginary part", _DISCARDING)
        return converted(mapped(np.real, x), dtype)
    wraps = x.dtype.kind == "f" and dtype.kind in "iu"
    return mapped(same, x, dtype=dtype, code=Code(_WRAPPING, (np.dtype(float),)) if wraps else None)


_DISCARDING = np.exceptions.ComplexWarning
#: A float beyond an integer's range wraps around on the host, and would saturate on a GPU.
_WRAPPING = "out0 = in0 < 0 || out0_type(-1) < 0 ? (long long)in0 : (unsigned long long)in0"


def moved(x: da.Array, on_device: bool) -> da.Array:
    if is_resident(x) == on_device:
        return x
    result: da.Array = mapped(same, x, on_device=True) if on_device else on_host(x)
    return result
