"""The rates by which a GPU chooses between native and emulated products."""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas

from graphmgpu.backends._base import Stream, Tile
from graphmgpu.backends._cuda import _memory
from graphmgpu.backends._cuda._int8._kernels import source
from graphmgpu.backends._cuda._int8._planes import Multiplier, Planes
from graphmgpu.backends._cuda._kernels import attributes
from graphmgpu.backends._cuda._peer import uuid
from graphmgpu.backends._engine import Product, ProductOperand, Room
from graphmgpu.backends._user_cache import cached
from graphmgpu.program._blocking import Extents
from graphmgpu.program._dtypes import DType
from graphmgpu.program._emulation import EMULATED, Speeds

_SIDE, _DEPTH, _PLANES = 2048, 4096, 8
_RUNS = 5
#: The memory that measuring takes.
_SAMPLE_BYTES = 256 * 2**20
#: A card whose float64 instructions take this many times as long as those of float32 is weak.
_WEAK = 8
#: A whole block is timed with the first of these sides that there is room for.
_BLOCK_SIDES = 4096, 2048, 1024
#: Rates in the user's cache are measured again after this, as a busy card may have given them.
_KEPT_SECONDS = 24 * 3600

_measured: dict[tuple[int, DType], Speeds] = {}  # by device and precision


def speeds_of(stream: Any, dtype: DType, room: Room) -> Speeds | None:
    """They are measured for each precision, and kept. None says that there is too little room."""
    if room.size < _SAMPLE_BYTES:
        return None
    real = np.finfo(dtype).dtype
    if (key := (cupy.cuda.runtime.getDevice(), real)) not in _measured:
        with suppress(MemoryError):
            _measured[key] = _from_cache(room, stream, real)
    return _measured.get(key)


def _from_cache(room: Room, stream: Any, real: DType) -> Speeds:
    versions = cupy.cuda.runtime.driverGetVersion(), cublas.getVersion(stream.blas.handle)
    kernels = [source(f"{name}.cu", False) for name in ("convert", "hopper", "join")]
    key = uuid(), real.name, versions, kernels, Speeds._fields

    def measured() -> bytes:
        return np.array(_measure_anew(room, stream, real), float).tobytes()

    return Speeds(*np.frombuffer(cached("speeds", key, measured, _KEPT_SECONDS)).tolist())


def _measure_anew(room: Room, stream: Any, real: DType) -> Speeds:
    speeds = _measure_in(room, stream, real)
    _memory.free_blocks_of(_SAMPLE_BYTES)  # the job may have no buffer of that size
    ratio = attributes().get("SingleToDoublePrecisionPerfRatio", 0)
    return _with_block(speeds, room, stream, real) if ratio >= _WEAK else speeds


def _measure_in(room: Room, stream: Any, real: DType) -> Speeds:
    memory = room.empty((_SAMPLE_BYTES,), np.dtype(np.uint8))
    try:
        speeds: Speeds = stream.call(_measure, stream, stream.multiplier, memory, real)
    finally:
        stream.record().wait()  # even after an error, no kernel may outlast the memory
    return speeds


def _measure(stream: Stream, multiplier: Multiplier, memory: Tile, real: DType) -> Speeds:
    halves, start = memory.reshape(2, -1), int(memory.data.ptr)
    a, b = (half.view(real)[: _SIDE * _DEPTH].reshape(_SIDE, _DEPTH) for half in halves)
    c = halves[1].view(real)[-(_SIDE**2) :].reshape(_SIDE, _SIDE)
    planes, to = Planes(start, _SIDE, _DEPTH, _SIDE * _DEPTH), start + _SAMPLE_BYTES // 2
    calls: list[Callable[[], object]] = [
        lambda: stream.gemm(1, a, b.T, 0, c),
        lambda: multiplier.multiply(planes, planes, _PLANES, 1, to),
        lambda: halves[1].data.copy_from_device_async(halves[0].data, _SAMPLE_BYTES // 2),
    ]
    memory.fill(0x3C)  # which makes an ordinary number of every type
    cupy.cuda.Stream.null.record().synchronize()  # it follows the work of all other tasks
    marks = [stream.record()]
    for call in calls * _RUNS:
        call()
        marks.append(stream.record())
    marks[-1].wait()
    seconds = [later.seconds_since(earlier) for earlier, later in pairwise(marks)]
    amounts = np.array([2 * _SIDE**2 * _DEPTH, 2 * _SIDE**2 * _DEPTH * _PLANES, _SAMPLE_BYTES])
    rates = amounts / np.reshape(seconds, (_RUNS, -1)).min(axis=0)
    return Speeds(*rates.tolist())


def _with_block(speeds: Speeds, room: Room, stream: Any, real: DType) -> Speeds:
    """Conversion takes float64 instructions, which on a weak card outlast its reads and writes.

    Other cards are not timed so. The host takes part in a block, and a busy one would make
    emulation seem slow for good.
    """
    for side in _BLOCK_SIDES:
        operands = 3 * side**2 * real.itemsize
        workspace = Extents(side, side, side).workspace(real)
        if operands + workspace <= room.size:
            seconds = _block_seconds(room._replace(size=workspace, planned=0), stream, side, real)
            for size in operands // 3, workspace:
                _memory.free_blocks_of(size)
            if seconds:
                return speeds.fitted(side, real, seconds)
    return speeds


def _block_seconds(room: Room, stream: Any, side: int, real: DType) -> float | None:
    """Of an emulated product of normal random squares. None if there was no memory for it."""
    from graphmgpu.backends._cuda._int8._engine import CudaInt8Engine, SharedWorkspace

    kept: list[object] = []
    engine = CudaInt8Engine(SharedWorkspace(), room._replace(keep=kept.append), "emulated")
    try:
        a, b, c = (room.empty((side, side), real) for _ in range(3))
    except MemoryError:
        return None
    rows, seconds = np.random.default_rng(0).standard_normal((2, 256, side)).astype(real), []
    try:
        for top in range(0, side, 256):
            stream.copy(a[top : top + 256], rows[0])
            stream.copy(b[top : top + 256], rows[1])
        for _ in range(_RUNS):
            start = stream.record()
            done = engine.multiply(stream, Product(1, ProductOperand(a), ProductOperand(b.T), 0, c))
            (stop := stream.record()).wait()
            if set(done) != {EMULATED}:
                return None
            seconds.append(stop.seconds_since(start))
    finally:
        stream.record().wait()  # even after an error, no kernel may outlast the memory
    return float(min(seconds))
