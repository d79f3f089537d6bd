"""The engine that multiplies int8 matrices on tensor cores, into integers of any width."""

from collections import Counter
from contextlib import suppress
from itertools import product as combinations
from typing import Any

import cupy
import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._engine import Engine, Product, Room
from graphmgpu.program._emulation import DEPTH_UNIT, padded

#: The longest side of a block. Its inner length may be twice that, at which 32 bits hold its sums.
_LONGEST = 8192
_SHORTEST = 64
_BYTE = np.dtype(np.int8)


class CudaWholeEngine(Engine):
    takes_int8 = True

    def __init__(self, room: Room) -> None:
        self._room, self._side = room, _LONGEST
        self._memory: Tile = None

    def multiply(self, stream: Any, product: Product) -> Counter[str]:
        alpha, a, _, _, c, upper, _ = product
        extents = *c.shape, a.array.shape[-1]
        suits = a.array.dtype == _BYTE and c.ndim == 2 and alpha == 1 and min(extents) >= _SHORTEST
        if not (suits and self._has_room(*extents)):
            return super().multiply(stream, product)
        steps = self._side, self._side, 2 * self._side
        cuts = (
            [slice(at, at + step) for at in range(0, extent, step)]
            for extent, step in zip(extents, steps, strict=True)
        )
        for i, j, k in combinations(*cuts):
            if not (upper and j.start < i.start):
                stream.call(self._block, stream, product.part(i, j, k))
        return Counter()

    def _has_room(self, m: int, n: int, k: int) -> bool:
        def needed() -> int:
            rows, columns = (padded(min(x, self._side), DEPTH_UNIT) for x in (m, n))
            depth = padded(min(k, 2 * self._side), DEPTH_UNIT)
            return (rows + columns) * depth + 4 * rows * columns

        while needed() > self._room.size and self._side > DEPTH_UNIT:
            self._side //= 2
        if self._memory is None or self._memory.nbytes < needed():
            self._memory = None
            if needed() <= self._room.size:
                with suppress(MemoryError):
                    self._memory = self._room.empty((needed(),), _BYTE)
                    self._room.keep(self._memory)
        return self._memory is not None

    def _block(self, stream: Any, product: Product) -> None:
        """cuBLAS wants the inner dimension of both operands contiguous, and all sides aligned."""
        _, a, b, beta, c, _, _ = product
        m, n, k = (padded(x, DEPTH_UNIT) for x in (*c.shape, len(b.array)))
        left, right = self._memory[: m * k], self._memory[m * k : (m + n) * k]
        sums = self._memory[(m + n) * k :][: 4 * m * n].view(np.int32).reshape(m, n)
        for flat, x in (left, a.array), (right, b.array.T):
            if flat.size != x.size:
                flat.fill(0)
            cupy.copyto(flat.reshape(-1, k)[: len(x), : x.shape[1]], x)
        stream.blas.int8_gemm(left.data.ptr, right.data.ptr, sums.data.ptr, m, n, k, k)
        stream.combine(c, beta, sums[: len(c), : c.shape[1]])
