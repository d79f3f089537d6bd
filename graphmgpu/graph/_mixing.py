"""Tells arrays on the host from those on the devices."""

from typing import Any

import dask.array as da
import numpy as np

from graphmgpu.backends._base import is_cupy
from graphmgpu.program._dtypes import is_supported
from graphmgpu.runtime.dask._arrays import meta_of
from graphmgpu.runtime.device._meta import is_device_meta
from graphmgpu.runtime.tasks._copies import to_host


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
    if not (isinstance(x, da.Array) and is_resident(x)):
        return x.get() if is_cupy(x) else x
    return da.map_blocks(to_host, x, meta=np.empty((0,) * x.ndim, x.dtype))
