"""Device buffers, from CuPy's default pool, which the user's own code shares.

CuPy keeps an arena for each stream. Our buffers come back only when their work is done, so any
stream may use any arena.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from math import prod
from typing import Any

import cupy
from cupy.cuda.memory import PooledMemory

from graphmgpu.backends import _watchers
from graphmgpu.backends._base import Tile
from graphmgpu.program._dtypes import DType

_SMALL = 256  # a buffer is small if so many fit the limit

_limit: int | None = None
#: Called before the pool may give blocks back to the driver.
before_freeing: list[Callable[[], None]] = []


def limit(size: int) -> None:
    global _limit
    _limit = size
    cupy.get_default_memory_pool().set_limit(size=size)


def empty(shape: tuple[int, ...], dtype: DType) -> Tile:
    """The pool cuts small buffers out of large free blocks, and cannot give such a block back
    while any part is in use. Under a limit, each power of two therefore has an arena of its own.
    """
    size = prod(shape) * dtype.itemsize
    if is_short(size):
        _announce_freeing()
    with _arena_for(size) or cupy.cuda.Stream.null, watched():
        return cupy.empty(shape, dtype)


def _arena_for(size: int) -> Any:
    """None for a buffer that shares the default stream's. One that is just over a power of two, as
    a block column with its row of pivots is, goes with that power.
    """
    large = _is_pooled() and _limit is not None and size * _SMALL > _limit
    return _arena((size - size // 64).bit_length()) if large else None


def free_blocks_of(size: int) -> None:
    """Give the driver those idle blocks that only buffers of about this size could use."""
    if arena := _arena_for(size):
        _announce_freeing()
        cupy.get_default_memory_pool().free_all_blocks(arena)


def _is_pooled() -> bool:
    return getattr(cupy.cuda.get_allocator(), "__self__", None) is cupy.get_default_memory_pool()


def is_short(size: int = 0) -> bool:
    """Whether so many more bytes bring the pool near its limit, at which it frees idle blocks."""
    total = cupy.get_default_memory_pool().total_bytes()
    return _limit is not None and total + size > _limit - _limit // 16


def keeps_block_of(tile: Tile) -> bool:
    """Whether the block that a tile lies in stays allocated until memory is short."""
    return _limit is not None and _is_pooled() and isinstance(tile.data.mem, PooledMemory)


def _announce_freeing() -> None:
    for listener in before_freeing:
        listener()


class _Reporter(cupy.cuda.MemoryHook):  # type: ignore[misc]
    name = "graphmgpu"

    def alloc_preprocess(self, **_: int) -> None:
        self._start = time.monotonic()

    def alloc_postprocess(self, **_: int) -> None:
        _watchers.allocated(self._start, time.monotonic(), on_device=True)

    def malloc_postprocess(self, **_: int) -> None:
        _watchers.in_use(used_bytes())


def watched() -> AbstractContextManager[Any]:
    """Reports this thread's allocations meanwhile, if anyone listens."""
    if _watchers.watchers and _Reporter.name not in cupy.cuda.memory_hook.get_memory_hooks():
        reporter: AbstractContextManager[Any] = _Reporter()
        return reporter
    return nullcontext()


def require_room(size: int) -> None:
    """Free blocks go back first, as a lasting buffer cut from a larger one would waste the rest."""
    pool = cupy.get_default_memory_pool()
    if _limit is not None and pool.total_bytes() + size > _limit // 2:
        _announce_freeing()
        pool.free_all_blocks()
        if pool.total_bytes() + size > _limit:
            raise cupy.cuda.memory.OutOfMemoryError(size, pool.total_bytes(), _limit)


@cache
def _arena(size_class: int) -> Any:
    return cupy.cuda.Stream()


def used_bytes() -> int:
    return int(cupy.get_default_memory_pool().used_bytes())


def is_free(size: int) -> bool:
    """The driver is slow to ask, and need not be if the pool's idle blocks suffice."""
    return bool(size <= cupy.get_default_memory_pool().free_bytes() or size <= free_bytes())


def free_bytes() -> int:
    """What the pool could still supply on the current device."""
    pool = cupy.get_default_memory_pool()
    free = int(cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes())
    return min(free, pool.get_limit() - used_bytes()) if pool.get_limit() else free
