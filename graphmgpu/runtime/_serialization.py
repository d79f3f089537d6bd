"""How CuPy tiles leave and enter a process: between workers, to the client, and when spilled.

distributed's own serializer needs numba or RMM, allocates outside the budgeted pool, and waits for
the whole device. This one writes the same header, so either can read what the other sent.
"""

import sys
from typing import Any

import numpy as np
from distributed.protocol import dask_deserialize, dask_serialize

from graphmgpu.backends._base import Tile
from graphmgpu.runtime._process import device
from graphmgpu.runtime._tasks import to_host


def install() -> None:
    """Take over CuPy arrays, without importing CuPy before one turns up."""
    for registry in dask_serialize, dask_deserialize:
        registry.register_lazy("cupy", _register)
    if "cupy" in sys.modules:
        _register()


def _register() -> None:
    array_type = sys.modules["cupy"].ndarray
    dask_serialize.register(array_type, _serialize)
    dask_deserialize.register(array_type, _deserialize)


def _serialize(tile: Tile) -> tuple[dict[str, Any], list[memoryview]]:
    column_major = tile.ndim > 1 and tile.strides[0] < tile.strides[-1]
    dense = to_host(tile.T if column_major else tile)
    strides = dense.strides[::-1] if column_major else dense.strides
    header = {"shape": tile.shape, "typestr": tile.dtype.str, "strides": strides}
    return header, [dense.reshape(-1).view(np.uint8).data]


def _deserialize(header: dict[str, Any], frames: list[memoryview]) -> Tile:
    array: Any = np.ndarray(header["shape"], header["typestr"], frames[0], 0, header["strides"])
    receive = device(needs_cuda=True).receive
    return receive(array) if array.flags.c_contiguous else receive(array.T).T
