"""NumPy and SciPy kernels. A stream does its work at once, and an event reads the clock."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy
from dask.system import CPU_COUNT

from graphmgpu.backends import _host, _watchers
from graphmgpu.backends._base import Allocator, Backend, HostArray, Role, Tile, is_cupy
from graphmgpu.backends._batched import Batched
from graphmgpu.backends._engine import Engine, Room
from graphmgpu.backends._host_scaling import factored, substituted
from graphmgpu.backends._int8._engine import NumpyInt8Engine
from graphmgpu.backends._substitution import solve_by_halves
from graphmgpu.program._dtypes import Arithmetic, DType, Scalar
from graphmgpu.program._steps import Mirroring

# NumPy cannot add a product in place. Bands of this many rows keep its temporary small.
_BAND = 512
# SciPy's BLAS copies strided arguments and holds the GIL, so it gets only small triangles.
_LEAF = 256


@dataclass(frozen=True)
class CpuEvent:
    at: float = field(default_factory=time.perf_counter)

    def wait(self) -> None:
        pass

    def seconds_since(self, earlier: "CpuEvent") -> float:
        return self.at - earlier.at


def _apart(b: Tile, a: Tile) -> Tile:
    """NumPy multiplies an array by its own transpose in another routine, which gives other bits.
    Whether a worker has one copy of a tile or two is a matter of timing.
    """
    square = a.shape[-2] == b.shape[-1] and a.strides[-2:] == b.strides[:-3:-1]
    return b.copy("K") if square and a.ctypes.data == b.ctypes.data else b


class CpuStream:
    lock: AbstractContextManager[Any] = nullcontext()
    batched = Batched()

    def record(self) -> CpuEvent:
        return CpuEvent()

    def follow(self, event: CpuEvent) -> None:
        pass

    def copy(self, target: Tile, source: Tile) -> bool:
        _host.copy(target, source.get() if is_cupy(source) else source)
        return False

    def download(self, source: Tile, target: HostArray) -> None:
        self.copy(target, source)

    def try_download(self, source: Tile, target: HostArray) -> bool:
        self.copy(target, source)
        return True

    def call(self, function: Callable[..., Any], *arguments: Tile) -> Any:
        return function(*arguments)

    @np.errstate(all="ignore")
    def combine(self, target: Tile, scale: Scalar, addend: Tile | None = None) -> None:
        if scale == 0:
            target.fill(0)
        elif scale != 1:
            target *= scale
        if addend is not None:
            target += addend

    def conjugate(self, target: Tile) -> None:
        np.conjugate(target, out=target)

    @np.errstate(all="ignore")
    def gemm(self, alpha: Scalar, a: Tile, b: Tile, beta: Scalar, c: Tile) -> None:
        if beta == 0:
            self.combine(np.matmul(a, _apart(b, a), out=c), alpha)
            return
        for start in range(0, c.shape[-2], _BAND):
            band = np.s_[..., start : start + _BAND, :]
            product = a[band] @ _apart(b, a[band])
            self.combine(product, alpha)
            self.combine(c[band], beta, product)

    def trsm(self, a: Tile, x: Tile, lower: bool, unit: bool) -> None:
        blas_trsm = scipy.linalg.get_blas_funcs("trsm", dtype=x.dtype)

        def solved(triangle: Tile, rows: Tile) -> Tile:
            return blas_trsm(1, np.array(triangle, order="F"), rows, lower=lower, diag=unit)

        def leaf(t: Tile, rows: Tile) -> None:
            rows[...] = solved(t, rows) if unit else substituted(solved, t, rows, lower)

        solve_by_halves(self.gemm, leaf, _LEAF, a, x, lower)

    def potrf(self, a: Tile, empty: Allocator) -> Tile:
        factor, status = scipy.linalg.get_lapack_funcs("potrf", dtype=a.dtype)(
            np.array(a, order="F"), overwrite_a=1
        )
        a[...] = factor
        return np.array([status])

    def getrf(self, a: Tile, empty: Allocator) -> Tile:
        getrf = scipy.linalg.get_lapack_funcs("getrf", dtype=a.dtype)
        a[...], pivots = factored(lambda x: getrf(x, overwrite_a=True)[:2], a)
        return pivots + 1

    def panels_of(self, a: Tile, empty: Allocator) -> None:
        return None

    def column_squares(self, x: Tile) -> Tile:
        squares = np.square(x.real, dtype=np.float64)
        return squares + np.square(x.imag, dtype=np.float64) if x.dtype.kind == "c" else squares

    def mirror(self, a: Tile, mirroring: Mirroring) -> None:
        below = np.tri(len(a), k=-1, dtype=bool)
        image = a.T.conj() if mirroring == "hermitian" else a.T
        np.copyto(a, 0 if mirroring == "zero" else image, where=below)
        if mirroring == "hermitian":
            np.fill_diagonal(a, a.diagonal().real.copy())

    def row_order(self, order: Tile, pivots: Tile) -> None:
        places = np.arange(len(order))
        rows = np.clip(pivots.astype(order.dtype) - 1, places, len(order) - 1)
        order[...] = scipy.linalg.lapack.dlaswp(places[:, None], rows)[:, 0]

    def move_rows(self, target: Tile, to: Tile | None, source: Tile, origin: Tile | None) -> None:
        target[... if to is None else to] = source[... if origin is None else origin]


class CpuBackend(Backend):
    lanes = max(2, CPU_COUNT)
    asynchronous = False

    def stream(self, role: Role) -> CpuStream:
        return CpuStream()

    def engine_for(self, arithmetic: Arithmetic, dtype: DType, room: Room) -> Engine:
        return NumpyInt8Engine() if arithmetic == "emulated" else self.engine

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tile:
        start, buffer = time.monotonic(), np.empty(shape, dtype)
        _watchers.allocated(start, time.monotonic(), on_device=True)  # there is no pool
        return buffer

    def allocation(self, array: Tile) -> int | None:
        # Tiles that came through a socket can be unaligned, which BLAS does not accept.
        if not isinstance(array, np.ndarray) or not array.flags.aligned or _host.is_in_file(array):
            return None
        return id(array if array.base is None else array.base)
