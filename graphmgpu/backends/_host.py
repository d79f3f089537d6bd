"""Host memory that a device can reach, and copies between host arrays."""

import mmap
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import pairwise
from math import prod
from threading import Lock
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT
from numpy.lib.array_utils import byte_bounds

from graphmgpu.backends._base import HostArray
from graphmgpu.backends._cleanup import cleanup
from graphmgpu.backends._file_rows import move_rows
from graphmgpu.backends._pool import Pool
from graphmgpu.program._dtypes import DType

#: Smaller arrays are left to the allocator.
POOLED_FROM_BYTES = 2**22

HUGE_PAGE = 2**21
#: For large arrays, whose pages are often new. A short copy is slower with more than half of them.
FILL_THREADS = min(16, CPU_COUNT)

_COPY_THREADS = min(8, CPU_COUNT)
_FILLED_FROM_BYTES = 2**28
_BYTES_PER_THREAD = 2**21
_SHORTEST_ROW = 1024  # bytes that are worth a system call
_COMPILED_FROM_BYTES = 2**29
#: A tile has at most so many slabs. Each has at least so many entries, and is at least so thick.
_MOST_SLABS, _SLAB_ENTRIES, _THINNEST_SLAB = 16, 2**18, 32


class Region(mmap.mmap):
    """Memory that this library has mapped. It stays mapped until it has been unpinned."""

    #: Set by whoever pins it.
    unpin: Callable[["Region"], None] | None = None

    @cached_property
    def address(self) -> int:
        return int(np.frombuffer(self, np.uint8, 1).ctypes.data)

    @cached_property
    def pinned(self) -> set[int]:
        """The offsets of its pinned segments."""
        return set()

    @property
    def segment(self) -> int:
        """How much is pinned at a time. The driver refuses a copy that spans two segments, so
        memory that the user's own code can reach is pinned whole.
        """
        return len(self)

    def pinnable(self) -> "Region | None":
        """The map of this same memory through which a device may reach it."""
        return None

    def after_pinning(self, offset: int, size: int) -> None:
        pass

    def __del__(self) -> None:
        if self.unpin is not None:
            # Unpinning waits for the device. The action keeps this object alive until then.
            cleanup.soon(partial(self.unpin, self))


class PrivateRegion(Region):
    @classmethod
    def of_size(cls, size: int) -> "PrivateRegion":
        try:
            region = cls(-1, size, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(f"{size} bytes of host memory are not to be had: {error}") from None
        with suppress(OSError, AttributeError):
            region.madvise(mmap.MADV_HUGEPAGE)
        return region

    def pinnable(self) -> Region:
        return self


class FileRegion(Region):
    """A map of a file. Its pages count as this process's memory for as long as they are mapped, and
    the system maps up to megabytes around each entry that is touched. So only `copy` touches it.
    """

    descriptor: int

    @classmethod
    def of(cls, descriptor: int, access: int) -> "FileRegion":
        region = cls(descriptor, 0, access=access)
        region.descriptor = os.dup(descriptor)
        weakref.finalize(region, os.close, region.descriptor)
        return region

    def try_moving(self, view: HostArray, other: HostArray, write: bool) -> bool:
        """Copy between a view of this file and memory with no use of the map, if both have rows."""
        if view.dtype != other.dtype or view.shape != other.shape or not hasattr(os, "preadv"):
            return False
        view, other = (np.atleast_2d(x.squeeze()) for x in (view, other))
        if view.ndim == 2 and view.strides[1] != view.itemsize:
            view, other = view.T, other.T
        if view.ndim != 2 or {view.strides[1], other.strides[1]} != {view.itemsize}:
            return False
        if view.shape[1] * view.itemsize < _SHORTEST_ROW and not (
            view.flags.c_contiguous and other.flags.c_contiguous
        ):
            return False
        place = self.descriptor, view.ctypes.data - self.address, view.strides[0]
        worth_it = len(self) >= _COMPILED_FROM_BYTES and private_pool.limit >= _COMPILED_FROM_BYTES
        move_rows(*place, other, write, compiled=worth_it and _COPY_THREADS > 2)
        return True

    def let_go(self, view: HostArray) -> None:
        low, high = (at - self.address for at in byte_bounds(view))
        start = low // HUGE_PAGE * HUGE_PAGE
        with suppress(OSError, AttributeError):
            self.madvise(mmap.MADV_DONTNEED, start, high - start + HUGE_PAGE)


def is_in_file(array: HostArray) -> bool:
    return isinstance(region_of(array), FileRegion)


def region_of(array: HostArray) -> Region | None:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner if isinstance(owner, Region) else None


class _PrivateBuffer:
    def __init__(self, size: int) -> None:
        self.size = size
        self._region = PrivateRegion.of_size(size)
        self._user: Callable[[], object] = lambda: None

    def is_idle(self) -> bool:
        return self._user() is None

    def array(self, shape: tuple[int, ...], dtype: DType) -> HostArray:
        array: HostArray = np.ndarray(shape, dtype, self._region)
        self._user = weakref.ref(array)  # every view refers to it
        return array


private_pool = Pool(_PrivateBuffer, MEMORY_LIMIT // 8)


def pinnable_empty(shape: tuple[int, ...], dtype: DType) -> HostArray:
    """An array of this process's own, which stays pinned for the next one of its size."""
    size = prod(shape) * dtype.itemsize
    if size < POOLED_FROM_BYTES:
        return np.empty(shape, dtype)
    return private_pool.take(size, lambda buffer: buffer.array(shape, dtype))


def copy(target: HostArray, source: HostArray) -> None:
    """Copy and convert. One thread reaches a quarter of the bus's rate, so several take part."""
    threads = FILL_THREADS if target.nbytes >= _FILLED_FROM_BYTES else _COPY_THREADS
    parts = min(threads, target.nbytes // _BYTES_PER_THREAD)
    if parts < 2 or target.dtype.hasobject or np.may_share_memory(target, source):
        _copy_part(target, source)
        return
    # Along the slowest axis that is long enough to be shared out.
    axis = max(
        range(target.ndim), key=lambda at: (min(target.shape[at], parts), abs(target.strides[at]))
    )
    arrays = np.asarray(target), np.broadcast_to(source, target.shape)
    pieces = (np.array_split(x, parts, axis) for x in arrays)
    _share_out(_copiers(os.getpid(), threads, is_in_file(target)), _copy_part, *pieces)


def slabs_of(shape: Sequence[int], whole: Collection[int]) -> list[tuple[slice, ...]]:
    """Indices that share a large tile out among threads, or none if it is small. They follow from
    its shape alone, and cut none of the `whole` axes.
    """
    most = min(_MOST_SLABS, prod(shape) // _SLAB_ENTRIES)
    counts = [min(most, n // _THINNEST_SLAB) * (at not in whole) for at, n in enumerate(shape)]
    if (count := max(counts, default=0)) < 2:
        return []
    axis, everything = counts.index(count), (slice(None),) * len(shape)
    edges = (shape[axis] * at // count for at in range(count + 1))
    return [(*everything[:axis], slice(*span), *everything[axis + 1 :]) for span in pairwise(edges)]


def in_threads(function: Callable[[Any], object], items: Iterable[Any]) -> None:
    """For NumPy's work on the parts of an array. The function must not call `copy`."""
    _share_out(_copiers(os.getpid(), FILL_THREADS, False), function, items)


def _share_out(
    pool: ThreadPoolExecutor, function: Callable[..., object], *items: Iterable[Any]
) -> None:
    """After an error or an interrupt too, no thread writes once this has returned."""
    has_failed, begun = False, list[Lock]()

    def call(*arguments: Any) -> None:
        with (own := Lock()):
            begun.append(own)
            if not has_failed:
                function(*arguments)

    try:
        list(pool.map(call, *items))
    except BaseException:
        has_failed = True
        for each in begun:
            with each:
                pass
        raise


def _copy_part(target: HostArray, source: HostArray) -> None:
    files = [
        (region, x)
        for x in (target, source)
        if x.size and isinstance(region := region_of(x), FileRegion)
    ]
    if len(files) == 1 and target.flags.writeable:
        (region, view), writing = files[0], files[0][1] is target
        if region.try_moving(view, source if writing else target, writing):
            return
    most = max(HUGE_PAGE, private_pool.limit // (2 * FILL_THREADS))
    for _, view in files:
        reaches = [abs(step) * (n - 1) for step, n in zip(view.strides, view.shape, strict=True)]
        if max(reaches, default=0) > most and view.shape == target.shape:
            axis = int(np.argmax(reaches))
            parts = min(view.shape[axis], -(-reaches[axis] // most))
            arrays = target, np.broadcast_to(source, target.shape)
            for pair in zip(*(np.array_split(x, parts, axis) for x in arrays), strict=True):
                _copy_part(*pair)
            return
    with np.errstate(all="ignore"):
        np.copyto(target, source, casting="unsafe")
    for region, view in files:
        region.let_go(view)


@cache
def _copiers(process: int, threads: int, to_files: bool) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own. Writes to a file wait for each
    other and for the disk, and so have threads apart.
    """
    return ThreadPoolExecutor(threads, "graphmgpu-copy")
