"""Moves a tile between the host and a device, or into an array of the caller's."""

from typing import Any

import numpy as np

from graphmgpu.backends import _host
from graphmgpu.backends._base import HostArray, Tile, is_cupy
from graphmgpu.program._dtypes import DType
from graphmgpu.runtime.device._process import computes_on_gpu, device
from graphmgpu.runtime.host._shared import SHARE_FROM_BYTES, try_sharing
from graphmgpu.runtime.host._targets import Target
from graphmgpu.runtime.tasks._declared import Declared
from graphmgpu.runtime.tasks._views import Box


def host_tile(shape: tuple[int, ...], dtype: DType) -> HostArray:
    """For the host's own work. Beside a GPU its pages are reused, and the GPU can read them."""
    is_pooled = computes_on_gpu() and not dtype.hasobject
    return _host.pinnable_empty(shape, dtype) if is_pooled else np.empty(shape, dtype)


def host_copy(array: HostArray, dtype: DType | None = None) -> HostArray:
    _host.copy(tile := host_tile(array.shape, dtype or array.dtype), array)
    return tile


def to_host(tile: Tile) -> Tile:
    if not is_cupy(tile):
        return tile
    own = device(needs_cuda=True)
    result = own.backend.host_empty(tile.shape, tile.dtype)
    own.copy_engine.fetch(tile, result)
    return result


def from_host(tile: Tile) -> Tile:
    if is_cupy(tile):
        return tile
    tile = np.asarray(tile, tile.dtype.newbyteorder("="))
    return device(needs_cuda=True).copy_engine.receive(tile)


def to_shared(tile: Tile) -> Any:
    """A tile in a form that reaches a process of this host without going through a socket."""
    large = (type(tile) is np.ndarray or is_cupy(tile)) and tile.nbytes >= SHARE_FROM_BYTES
    shared = try_sharing(tile.shape, tile.dtype) if large else None
    if shared is None:
        return to_host(tile)
    store_tile(tile, shared.array(), ())
    return shared.freeze()


def store_tile(tile: Tile, target: Any, box: Box, declared: Declared | None = None) -> None:
    """Write a tile into an array that this process can reach."""
    tile = declared.check(tile) if declared else tile
    view: Any = None if isinstance(target, Target) else target[(*box, ...)]
    if view is None:
        target[box] = to_host(tile)
    elif is_cupy(tile):
        device(needs_cuda=True).copy_engine.fetch(tile, view)
    elif type(tile) is np.ndarray and type(view) in (np.ndarray, np.memmap):
        _host.copy(view, tile)
    else:
        view[...] = tile


def constant(tile: Tile) -> Tile:
    return tile
