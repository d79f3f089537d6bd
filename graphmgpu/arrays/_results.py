"""Hands a result to the caller: as a new array, or in the `out` that the caller has passed."""

from typing import Any

import dask.array as da
import numpy as np

from graphmgpu.api._data import to_numpy
from graphmgpu.arrays._mapping import broadcast, converted
from graphmgpu.arrays._tiles import lazy, tiles_of
from graphmgpu.backends._base import is_cupy
from graphmgpu.graph._array import Array, holding
from graphmgpu.runtime.dask._arrays import replace


def delivered(result: Any, out: Any) -> Any:
    """`out`, with the values of `result`. An array that is not lazy gets them now."""
    if not (isinstance(out, da.Array | np.ndarray) or is_cupy(out)):
        raise TypeError(f"out must be an array; got {type(out).__name__}")
    shape = (lazy(out) if isinstance(out, da.Array) else out).shape
    values = broadcast(converted(tiles_of(result), out.dtype.newbyteorder("=")), shape)
    if isinstance(out, Array):
        out._variable.assign(values)
    elif isinstance(out, da.Array):
        replace(out, holding(values))
    elif is_cupy(out):
        out[...] = np.asarray(to_numpy(holding(values)), like=out)
    else:
        to_numpy(holding(values), out)
    return out
