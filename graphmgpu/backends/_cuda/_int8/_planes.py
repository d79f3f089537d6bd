"""Products of planes, which are matrices of bytes. Calls use the current stream."""

from typing import NamedTuple, Protocol

import cupy
import numpy as np

from graphmgpu.backends._cuda._cublas import BlasHandle
from graphmgpu.backends._cuda._int8 import _kernels
from graphmgpu.program._emulation import DEPTH_UNIT, SIDE_UNIT

#: Tiles times their inner length that a cluster of Hopper's kernel takes: about a tenth of a
#: millisecond's work.
_CLUSTER_DEPTH = 32768
#: One for each block of the inner dimension. It is 0 if the block has only zeros, in all planes.
OCCUPIED_BYTES = 128


class Planes(NamedTuple):
    """Some rows of each of a panel's planes. Their number is a multiple of `SIDE_UNIT`."""

    address: int
    rows: int
    depth: int
    stride: int  # from one plane to the next
    #: The address of `OCCUPIED_BYTES` for each `SIDE_UNIT` of rows, or 0 if they are not known.
    occupied: int = 0


class Multiplier(Protocol):
    #: Whether it wants planes in blocks, and not in plain rows.
    tiled: bool

    def multiply(
        self, a: Planes, b: Planes, count: int, kinds: int, to: int, is_complex: bool = False
    ) -> None:
        """The planes of a @ b.T: `kinds` for each of `count` moduli. With no `kinds`, `count`
        planes of the guard. It may use four bytes for each entry after the planes that it makes.
        """


class CublasMultiplier:
    tiled = False

    def __init__(self, blas: BlasHandle) -> None:
        self._blas = blas

    def multiply(
        self, a: Planes, b: Planes, count: int, kinds: int, to: int, is_complex: bool = False
    ) -> None:
        planes, entries, inner = count * (kinds or 1), a.rows * b.rows, _occupied_part(a, b)
        sums, extents = to + planes * entries, (a.rows, b.rows, len(inner), a.depth)
        for at in range(planes):
            left, right = (x.address + at * x.stride + inner.start for x in (a, b))
            self._blas.int8_gemm(left, right, sums, *extents)
            arguments = sums, to + at * entries, at // kinds if kinds else -1
            _kernels.reducer(is_complex)((entries // 1024,), (256,), arguments)


def _occupied_part(a: Planes, b: Planes) -> range:
    """The part of the inner dimension outside which one operand has only zeros. It is not empty."""
    if not a.occupied:
        return range(a.depth)
    stream, runtime = cupy.cuda.get_current_stream(), cupy.cuda.runtime
    left, right = (np.empty((x.rows // SIDE_UNIT, OCCUPIED_BYTES), bool) for x in (a, b))
    for flags, x in (left, a), (right, b):
        kind = runtime.memcpyDeviceToHost
        runtime.memcpyAsync(flags.ctypes.data, x.occupied, flags.nbytes, kind, stream.ptr)
    stream.synchronize()
    blocks = np.flatnonzero(left.any(axis=0) & right.any(axis=0)).tolist() or [0]
    return range(blocks[0] * DEPTH_UNIT, (blocks[-1] + 1) * DEPTH_UNIT)


class HopperMultiplier:
    tiled = True

    def __init__(self, multiprocessors: int) -> None:
        self._clusters = multiprocessors // 2

    def multiply(
        self, a: Planes, b: Planes, count: int, kinds: int, to: int, is_complex: bool = False
    ) -> None:
        planes, down, across = count * (kinds or 1), a.rows // SIDE_UNIT, b.rows // SIDE_UNIT
        rounds = max(1, _CLUSTER_DEPTH // a.depth)
        waves = -(-planes * down * across // (rounds * self._clusters))
        sizes = down, across, a.depth // DEPTH_UNIT, planes, kinds, self._clusters, rounds
        operands = a.address, a.stride, a.occupied, b.address, b.stride, b.occupied
        arguments = *operands, to, *map(np.int32, sizes)
        blocks, shared = 2 * waves * self._clusters, _kernels.HOPPER_SHARED_BYTES
        _kernels.hopper_products(is_complex)((blocks,), (288,), arguments, shared_mem=shared)


@cupy.memoize(for_each_device=True)  # type: ignore[untyped-decorator]
def _hoppers_multiprocessors() -> int | None:
    device = cupy.cuda.Device()
    return device.attributes["MultiProcessorCount"] if device.compute_capability == "90" else None


def best_multiplier(blas: BlasHandle) -> Multiplier:
    count = _hoppers_multiprocessors()
    return HopperMultiplier(count) if count else CublasMultiplier(blas)
