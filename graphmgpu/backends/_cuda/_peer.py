"""One process's reading of another's device memory, by CUDA IPC."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from cupy.cuda import runtime

from graphmgpu.backends._base import Exported, Tile


def bus_id() -> str:
    return str(runtime.deviceGetPCIBusId(runtime.getDevice()))


def can_read(other: str) -> bool:
    """Whether the driver lets this GPU read the one with that bus id."""
    try:
        return bool(
            runtime.deviceCanAccessPeer(runtime.getDevice(), runtime.deviceGetByPCIBusId(other))
        )
    except runtime.CUDARuntimeError:
        return False  # it is not visible to this process


@cache
def _address_range() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2


def export(tile: Tile) -> Exported:
    """A handle names a whole allocation, of which a pool may have given the tile a part."""
    runtime.setDevice(tile.device.id)  # the driver needs a context in this thread
    base = ctypes.c_uint64()
    if status := _address_range()(ctypes.byref(base), None, ctypes.c_uint64(tile.data.ptr)):
        raise RuntimeError(f"the driver does not know the tile's allocation (error {status})")
    return Exported(runtime.ipcGetMemHandle(base.value), tile.data.ptr - base.value)


def queue_import(stream: Any, target: Tile, source: Exported) -> Callable[[], None]:
    base = runtime.ipcOpenMemHandle(source.handle)
    try:
        ends = target.data.ptr, base + source.offset
        runtime.memcpyAsync(*ends, target.nbytes, runtime.memcpyDefault, stream.ptr)
    except BaseException:
        runtime.ipcCloseMemHandle(base)
        raise
    return partial(runtime.ipcCloseMemHandle, base)
