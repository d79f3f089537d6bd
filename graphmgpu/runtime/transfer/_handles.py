"""Tiles that another worker of this host fetches by itself, from a description of their place."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphmgpu.backends._base import Exported, Tile, is_cupy
from graphmgpu.program._dtypes import DType
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.device._recording import peer_copy
from graphmgpu.runtime.host._memfd import InMemory
from graphmgpu.runtime.host._shared import try_sharing
from graphmgpu.runtime.tasks._copies import host_copy, store_tile
from graphmgpu.runtime.transfer._routes import DASK, IPC

#: A smaller tile goes in the message itself.
HANDLE_FROM_BYTES = 2**18


@dataclass(frozen=True)
class TransferHandle:
    place: Exported | InMemory
    shape: tuple[int, ...]
    dtype: DType
    transposed: bool  # what is in that place is the tile's transpose
    on_device: bool


def is_plain_array(value: object) -> bool:
    kind = type(value)
    if not (kind is np.ndarray or (kind.__module__, kind.__name__) == ("cupy", "ndarray")):
        return False
    array: Tile = value
    return array.dtype.kind in "biufc"


def pack(value: Tile, route: str, spilled: bool) -> tuple[object, object]:
    """What to send, and what to keep until the receiver is done. A `spilled` value is the host
    copy of a device tile.
    """
    on_device = spilled or is_cupy(value)
    if route != DASK and is_plain_array(value) and value.nbytes >= HANDLE_FROM_BYTES:
        transposed = value.ndim > 1 and value.strides[0] < value.strides[-1]
        tile = value.T if transposed else value
        form = tile.shape, tile.dtype, transposed, on_device
        if route == IPC and is_cupy(tile):
            own = device(needs_cuda=True)
            tile = own.copy_engine.finished(tile)
            return TransferHandle(own.backend.export(tile), *form), tile
        if shared := try_sharing(tile.shape, tile.dtype):
            with peer_copy("tiles out", by_host=not is_cupy(tile)):
                store_tile(tile, shared.array(), ())
            return TransferHandle(shared.mapped, *form), shared
    return (device(needs_cuda=True).copy_engine.receive(value) if spilled else value), None


def unpack(sent: object, closers: list[Callable[[], None]]) -> Tile:
    """This worker's own copy. The sender's memory is in use until `closers` have been called."""
    if not isinstance(sent, TransferHandle):
        return sent
    with peer_copy("tiles in", by_host=not sent.on_device):
        if isinstance(sent.place, Exported):
            copy_engine = device(needs_cuda=True).copy_engine
            tile, let_go = copy_engine.read_peer(sent.place, sent.shape, sent.dtype)
            closers.append(let_go)
        elif sent.on_device:
            tile = device(needs_cuda=True).copy_engine.receive(sent.place[...])
        else:
            tile = host_copy(sent.place[...])
    return tile.T if sent.transposed else tile
