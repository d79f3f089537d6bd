"""The engine that emulates float products on a GPU. It cuts them into blocks that fit its room."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise, starmap
from itertools import product as combinations
from threading import Lock
from typing import Any
from weakref import ref

import numpy as np

from graphmgpu.backends._base import Stream
from graphmgpu.backends._cuda import _memory
from graphmgpu.backends._cuda._int8 import _kernels, _speeds
from graphmgpu.backends._cuda._int8._block import CudaBlockProduct, Method
from graphmgpu.backends._cuda._int8._panel import Workspace
from graphmgpu.backends._engine import Engine, Product, Room
from graphmgpu.program._blocking import Extents, best_block, rounded_workspace
from graphmgpu.program._dtypes import Arithmetic, DType
from graphmgpu.program._emulation import (
    NO_ROOM,
    SLOWER,
    Prices,
    Speeds,
    guard_spacing,
    may_pay,
)
from graphmgpu.program.tiling._edges import regular


class Refusal(Exception):
    """Its text says why a whole product runs natively."""


def _extents_of(product: Product) -> Extents:
    return Extents(len(product.c), product.c.shape[1], len(product.b.array))


class SharedWorkspace:
    """The one workspace of a device. It lives only while tasks that use it are running, so an idle
    worker holds none.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._current: Callable[[], Workspace | None] = lambda: None
        self._last_use: Any = None

    @contextmanager
    def taken(self, stream: Stream, least: int, wanted: int, room: Room) -> Iterator[Workspace]:
        """For work on this stream, which follows that of any other in it. Tiles are spilled to
        make room for the `least` bytes, but not for more.
        """
        with self._lock:
            if self._last_use:
                stream.follow(self._last_use)
            workspace = self._current()
            present = workspace.memory.nbytes if workspace else 0
            if present < wanted and (size := _free_size(wanted, room) or least) > present:
                try:
                    workspace = stream.call(Workspace, room.empty((size,), np.dtype(np.uint8)))
                except MemoryError:
                    raise Refusal(NO_ROOM) from None
                self._current = ref(workspace)
            assert workspace
            room.keep(workspace)
            try:
                yield workspace
            finally:
                self._last_use = stream.record()


def _free_size(wanted: int, room: Room) -> int | None:
    """What the plan has counted, so that no later product needs another workspace, or else what
    this one wants. None says that neither is free.
    """
    sizes = (rounded_workspace(size, room.size) for size in (max(wanted, room.planned), wanted))
    return next(filter(_memory.is_free, sizes), None)


def _blocks(product: Product, largest: Extents) -> Iterator[Product]:
    """Row by row, back and forth, so that each has a panel of the one before it."""
    edges = _extents_of(product).edges(largest)
    if product.upper:  # the blocks on the diagonal must start on it
        edges[:2] = (regular(extent, min(largest.m, largest.n)) for extent in product.c.shape)
    rows, columns, inner = ([*starmap(slice, pairwise(each))] for each in edges)
    # Even an operand for which the worker keeps nothing stays as it is during one product.
    a, b = (x._replace(derived=cache(x.derived)) for x in (product.a, product.b))
    for k, (at, i) in combinations(inner, enumerate(rows)):
        for j in columns[:: -1 if at % 2 else 1]:
            if not (product.upper and j.start < i.start):
                yield product._replace(a=a, b=b).part(i, j, k)


class CudaInt8Engine(Engine):
    def __init__(self, shared: SharedWorkspace, room: Room, arithmetic: Arithmetic) -> None:
        self._shared, self._room = shared, room
        self._always, self._normwise = arithmetic == "emulated", arithmetic == "normwise"

    def multiply(self, stream: Any, product: Product) -> Counter[str]:
        a, c, flops = product.a.array, product.c, Counter[str]()
        if c.ndim != 2 or a.dtype != c.dtype or not (a.size and c.size):
            return super().multiply(stream, product)
        whole = _extents_of(product)
        try:
            if not self.pays(stream, *whole[:3], c.dtype, product.upper):
                raise Refusal(SLOWER)
            speeds = self._speeds(stream, c.dtype)
            if not (largest := best_block(whole, c.dtype, self._room.size, speeds, product.upper)):
                raise Refusal(NO_ROOM)
            least, wanted = (x.workspace(c.dtype) for x in (largest.plain(), largest))
            with self._shared.taken(stream, least, wanted, self._room) as workspace:
                # The levels change no bit of the result, so free memory may have a say in them.
                levels = largest.levels if workspace.memory.nbytes >= wanted else 0
                for block in _blocks(product, largest):
                    method = self._method(block, levels, speeds)
                    flops += stream.call(CudaBlockProduct(stream, block, workspace, method).run)
        except Refusal as refusal:  # of all blocks, before any has begun
            super().multiply(stream, product)
            flops[str(refusal)] = product.flops
        return flops

    def _speeds(self, stream: Any, dtype: DType) -> Speeds | None:
        _kernels.compile_usual(dtype, stream.multiplier.tiled)
        return None if self._always else _speeds.speeds_of(stream, dtype, self._room)

    def pays(self, stream: Stream, m: int, n: int, k: int, dtype: DType, upper: bool) -> bool:
        speeds = self._speeds(stream, dtype) if may_pay(m, n, k) else None
        return speeds.emulation_pays(m, n, k, dtype, upper) if speeds else self._always

    def _method(self, block: Product, levels: int, speeds: Speeds | None) -> Method:
        m, n, k, _ = _extents_of(block)
        prices = speeds.prices(m, n, k, block.c.dtype) if speeds else Prices()
        spacing = 1 if self._always else guard_spacing(k)
        return Method(levels, self._normwise or block.is_normwise, spacing, prices)
