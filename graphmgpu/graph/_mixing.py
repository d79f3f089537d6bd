"""Brings host and device operands to one side for dask's own functions, which cannot mix them."""

from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np

from graphmgpu.backends._base import is_cupy
from graphmgpu.program._dtypes import is_supported
from graphmgpu.runtime.dask._graphs import meta_of
from graphmgpu.runtime.device._meta import device_meta, is_device_meta
from graphmgpu.runtime.tasks._copies import from_host, to_host


def is_plain(x: Any, any_dtype: bool = False) -> bool:
    """Whether it is an array of NumPy's or CuPy's own kind, or a dask array of those."""
    tile = meta_of(x) if isinstance(x, da.Array) else x
    if not (type(tile) in (np.ndarray, np.memmap) or is_device_meta(tile)):
        return False
    return any_dtype or is_supported(x.dtype)


def is_resident(x: object) -> bool:
    """Whether an array's entries are on a device."""
    return is_device_meta(meta_of(x) if isinstance(x, da.Array) else x)


def on_host(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(on_host, x))
    if not (isinstance(x, da.Array) and is_resident(x)):
        return x.get() if is_cupy(x) else x
    return x.map_blocks(to_host, meta=np.empty((0,) * x.ndim, x.dtype))


def on_device(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(on_device, x))
    if not is_plain(x) or (isinstance(x, da.Array) and is_resident(x)):
        return x
    if not isinstance(x, da.Array):  # a CuPy array in a graph would give the scheduler a context
        x = da.from_array(np.asarray(on_host(x)))
    return x.map_blocks(from_host, meta=device_meta(x.ndim, x.dtype.newbyteorder("=")))


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, tuple | list):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def without_empty_chunks(x: Any) -> Any:
    """Nested arguments, whose arrays have lost the empty chunks that a mask can leave. With those,
    some of dask's functions fail, and some are wrong on an axis of length 1.
    """
    if type(x) in (tuple, list):
        return type(x)(map(without_empty_chunks, x))
    chunks = x.chunks if isinstance(x, da.Array) else ()
    axes = {
        axis: tuple(filter(None, sizes))
        for axis, sizes in enumerate(chunks)
        if 0 in sizes and sum(sizes) > 0
    }
    return da.rechunk(x, axes) if axes else x


def together(arguments: Any) -> Any:
    """Nested arguments, with all their arrays on the devices if any of them is."""
    arguments = without_empty_chunks(arguments)
    return on_device(arguments) if any(map(is_resident, _leaves(arguments))) else arguments
