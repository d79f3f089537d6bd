"""Streams, events and memory of one GPU.

A task's streams are of CUDA's blocking kind: they run beside each other, but in order with the
default stream. A task can therefore return a tile whose kernels are still queued, and any plain
CuPy code that dask runs on that tile will wait for them.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from itertools import pairwise, product, starmap
from threading import RLock
from typing import Any

import cupy
import numpy as np
from cupy.cuda import nvtx

from graphmgpu.backends._base import Allocator, Backend, Exported, HostArray, Role, Tile
from graphmgpu.backends._cuda import _cusolver, _direct, _kernels, _memory, _peer, _transfer
from graphmgpu.backends._cuda._batched import CudaBatched
from graphmgpu.backends._cuda._cublas import BlasHandle
from graphmgpu.backends._cuda._elementwise._launch import evaluate
from graphmgpu.backends._cuda._int8._engine import CudaInt8Engine, SharedWorkspace
from graphmgpu.backends._cuda._int8._planes import Multiplier, best_multiplier
from graphmgpu.backends._cuda._int8._speeds import speeds_of
from graphmgpu.backends._cuda._int8._whole import CudaWholeEngine
from graphmgpu.backends._cuda._panel_lu import CudaPanels
from graphmgpu.backends._cuda._two_stage._products import Products
from graphmgpu.backends._cuda._two_stage._solver import eigh as two_stage_eigh
from graphmgpu.backends._engine import Engine, Room
from graphmgpu.backends._expression import Expression
from graphmgpu.backends._host import pinnable_empty, region_of
from graphmgpu.backends._substitution import solve_by_halves
from graphmgpu.program._dtypes import Arithmetic, DType, Scalar
from graphmgpu.program._emulation import Speeds
from graphmgpu.program._machine import FULL_WORKSPACE, GPU_LANES, workspace_bytes
from graphmgpu.program._steps import Mirroring
from graphmgpu.program.tiling._edges import even
from graphmgpu.program.tiling._two_stage import Blocking

# On Hopper, cuBLAS takes a large float64 product faster in blocks of this side than in one call.
# For float32 it is the other way round.
_FASTEST_SIDE = 8192

#: The errors that last as long as the process: of memory checks and links, and of a kernel's run.
_FATAL = {214, 220, 226, 700, 702, 709, 710, *range(714, 720), 721, 999}


class CudaEvent:
    def __init__(self, stream: Any) -> None:
        self.raw = cupy.cuda.Event(block=True)
        self.raw.record(stream)

    def wait(self) -> None:
        self.raw.synchronize()

    def seconds_since(self, earlier: "CudaEvent") -> float:
        return float(cupy.cuda.get_elapsed_time(earlier.raw, self.raw)) / 1000


class CudaStream:
    def __init__(self, pinned: _transfer.PinnedPool, role: Role) -> None:
        priority = 0 if role == "compute" else -1
        self._raw = cupy.cuda.Stream(non_blocking=role == "peer", priority=priority)
        self._pinned = pinned
        self.lock: AbstractContextManager[Any] = RLock()
        self._computes = role in ("compute", "urgent")
        if self._computes:
            self.blas = BlasHandle()

    def record(self) -> CudaEvent:
        return CudaEvent(self._raw)

    def follow(self, event: CudaEvent) -> None:
        self._raw.wait_event(event.raw)

    def copy(self, target: Tile, source: Tile) -> bool:
        if _is_here(source):
            if all(x.ndim == 2 and x.strides[0] < x.strides[1] for x in (target, source)):
                target, source = target.T, source.T  # CuPy's threads run along the last axis
            with self._raw:
                if not (self._computes and self.blas.try_transposing(target, source)):
                    cupy.copyto(target, source, casting="unsafe")
            return _peer.is_far(source)
        host = source.get() if isinstance(source, cupy.ndarray) else source
        if _direct.try_copy(self._raw, target, host, upward=True):
            return True
        _transfer.upload(self._pinned, self._raw, target, host)
        return False

    def download(self, source: Tile, target: HostArray) -> None:
        if not _transfer.can_transfer(source):
            dense = _memory.empty(source.shape, source.dtype)
            self.copy(dense, source)
            source = dense
        if self.try_download(source, target):
            self.record().wait()
        else:
            _transfer.download(self._pinned, self._raw, source, target)

    def try_download(self, source: Tile, target: HostArray) -> bool:
        return _direct.try_copy(self._raw, source, target, upward=False)

    def call(self, function: Callable[..., Any], *arguments: Tile) -> Any:
        with self._raw, _memory.watched():
            return function(*arguments)

    def combine(self, target: Tile, scale: Scalar, addend: Tile | None = None) -> None:
        with self._raw:
            if scale == 0:
                target.fill(0)
            elif scale != 1:
                target *= target.dtype.type(scale)
            if addend is not None:
                target += addend

    def conjugate(self, target: Tile) -> None:
        with self._raw:
            cupy.conjugate(target, out=target)

    def gemm(self, alpha: Scalar, a: Tile, b: Tile, beta: Scalar, c: Tile) -> None:
        exact = c.dtype.kind in "biu"
        with self._raw:
            if c.ndim == 2 and not exact:
                if c.dtype == np.float64 and min(*c.shape, len(b)) >= _FASTEST_SIDE // 2:
                    self._gemm_in_blocks(alpha, a, b, beta, c)
                else:
                    self.blas.gemm(alpha, a, b, beta, c)
                return
            # Kernels take one stack axis. They get the longest; a loop takes the others.
            stack = c.shape[:-2] or (1,)
            longest = stack.index(max(stack))
            a, b, c = (
                cupy.moveaxis(cupy.broadcast_to(x, stack + x.shape[-2:]), longest, -3)
                for x in (a, b, c)
            )
            kernel = _kernels.exact_gemm if exact else self.blas.gemm
            for index in np.ndindex(c.shape[:-3]):
                kernel(alpha, a[index], b[index], beta, c[index])

    def _gemm_in_blocks(self, alpha: Scalar, a: Tile, b: Tile, beta: Scalar, c: Tile) -> None:
        cuts = (starmap(slice, pairwise(even(n, _FASTEST_SIDE))) for n in (*c.shape, len(b)))
        for rows, columns, inner in product(*cuts):
            scale = 1 if inner.start else beta
            self.blas.gemm(alpha, a[rows, inner], b[inner, columns], scale, c[rows, columns])

    def trsm(self, a: Tile, x: Tile, lower: bool, unit: bool) -> None:
        with self._raw:
            if x.dtype.kind == "c" or x.shape[1] == 1:
                self.blas.trsm(a, x, lower, unit)
            else:
                leaf = partial(_kernels.substitute, lower=lower, unit=unit)
                solve_by_halves(self.gemm, leaf, _kernels.SUBSTITUTE_ORDER, a, x, lower)

    @cached_property
    def _solver(self) -> _cusolver.SolverHandle:
        return _cusolver.SolverHandle()

    @cached_property
    def multiplier(self) -> Multiplier:
        return best_multiplier(self.blas)

    @cached_property
    def batched(self) -> CudaBatched:
        return CudaBatched(self.blas, self._solver)

    def potrf(self, a: Tile, empty: Allocator) -> Tile:
        with self._raw:
            if a.strides[1] <= a.strides[0]:
                status = self._solver.potrf(a.T, empty)
                _kernels.mirror(a, "zero")
            else:  # the fast triangle is the other one
                _kernels.mirror(a, "symmetric")
                status = self._solver.potrf(a, empty)
                _kernels.mirror(a.T, "symmetric")
                _kernels.mirror(a, "zero")
        return status

    def getrf(self, a: Tile, empty: Allocator) -> Tile:
        with self._raw:
            return self._solver.getrf(a, empty)

    def eigh_in_two_stages(
        self, engine: Engine, a: Tile, chosen: range, vectors: Tile | None, blocking: Blocking
    ) -> tuple[HostArray, Counter[str]]:
        """The eigenvalues that `two_stage_eigh` gives, and the flops that the engine counts."""
        with self._raw:
            values = two_stage_eigh(
                products := Products(self, engine), a, chosen, vectors, blocking
            )
        return values, products.flops

    def panels_of(self, a: Tile, empty: Allocator) -> CudaPanels | None:
        return CudaPanels(a, empty) if CudaPanels.can_factor(a) else None

    def evaluate(
        self, expression: Expression, result: Tile, values: Sequence[Any], empty: Allocator
    ) -> None:
        with self._raw:
            evaluate(expression, result, values, empty)

    def column_squares(self, x: Tile) -> Tile:
        with self._raw:
            return _kernels.column_squares(x)

    def mirror(self, a: Tile, mirroring: Mirroring) -> None:
        with self._raw:
            _kernels.mirror(a, mirroring)

    def row_order(self, order: Tile, pivots: Tile) -> None:
        with self._raw:
            _kernels.row_order(order, pivots)

    def move_rows(self, target: Tile, to: Tile | None, source: Tile, origin: Tile | None) -> None:
        with self._raw:
            _kernels.move_rows(target, to, source, origin)


class CudaBackend(Backend):
    lanes = GPU_LANES
    asynchronous = True

    def __init__(self) -> None:
        self._pinned = _transfer.PinnedPool()
        self._workspace = SharedWorkspace()

    def stream(self, role: Role) -> CudaStream:
        return self._compute if role == "compute" else CudaStream(self._pinned, role)

    @cached_property
    def _compute(self) -> CudaStream:
        # One product fills the device, and two side by side are slower than one after the other.
        return CudaStream(self._pinned, "compute")

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tile:
        return _memory.empty(shape, dtype)

    def allocation(self, array: Tile) -> int | None:
        return int(array.data.mem.ptr) if _is_here(array) and not _peer.is_far(array) else None

    def engine_for(self, arithmetic: Arithmetic, dtype: DType, room: Room) -> Engine:
        if dtype.kind in "fc" and arithmetic != "native":
            return CudaInt8Engine(self._workspace, room, arithmetic)
        return CudaWholeEngine(room) if dtype.kind == "i" else self.engine

    def speeds(self, stream: Any, dtype: DType, room: Room) -> Speeds | None:
        return speeds_of(stream, dtype, room)

    def host_empty(self, shape: tuple[int, ...], dtype: DType) -> HostArray:
        return pinnable_empty(shape, dtype)

    def pin(self, array: HostArray) -> None:
        if region := region_of(array):
            _direct.pin(region, 0)

    def operand_dtype(self, dtype: DType) -> DType:
        return dtype  # cuBLAS multiplies float16 into a float32 accumulator

    def limit(self, budget: int) -> None:
        _memory.limit(budget - workspace_bytes(budget))
        if workspace_bytes(budget) < FULL_WORKSPACE:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":16:8")  # 128 KiB for each handle

    def require_room(self, size: int) -> None:
        _memory.require_room(size)

    def used_bytes(self) -> int:
        return _memory.used_bytes()

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        if not nvtx.available:
            yield
            return
        nvtx.RangePush(name)
        try:
            yield
        finally:
            nvtx.RangePop()

    def join_caller(self) -> bool:
        current = cupy.cuda.get_current_stream()
        if current.ptr == 0:
            return True
        current.synchronize()
        return False

    def await_others(self) -> None:
        cupy.cuda.Stream.null.synchronize()

    def fault(self) -> str | None:
        status = cupy.cuda.runtime.streamQuery(0)
        return str(cupy.cuda.runtime.CUDARuntimeError(status)) if status in _FATAL else None

    def uuid(self) -> str:
        return _peer.uuid()

    def can_read(self, uuid: str) -> bool:
        return _peer.can_read(uuid)

    def export(self, tile: Tile) -> Exported:
        return _peer.export(tile)

    def queue_import(self, stream: Any, target: Tile, source: Exported) -> Callable[[], None]:
        return _peer.queue_import(stream._raw, target, source)


def _is_here(array: Tile) -> bool:
    return isinstance(array, cupy.ndarray) and array.device.id == cupy.cuda.runtime.getDevice()


def meta(ndim: int, dtype: DType) -> Tile:
    """What tells dask that an array has CuPy tiles. It is empty, so it needs no CUDA context."""
    return cupy.empty((0,) * ndim, dtype)
