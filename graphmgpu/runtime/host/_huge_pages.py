"""Huge pages for shared memory, which are filled, pinned and freed several times as fast.

Most hosts give them to private memory alone, unless they are asked with MADV_COLLAPSE (Linux 6.1).
That needs a map whose address is aligned as its offset in the file is. Since Linux 6.7 an anonymous
map is so aligned, and the file's map takes its place. On older kernels the pages stay small.
"""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numpy as np
import psutil

from graphmgpu.backends._host import FILL_THREADS, HUGE_PAGE, Region

_Region = TypeVar("_Region", bound=Region)

_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
_PIECE = 32 * HUGE_PAGE  # for one thread at a time


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    return libc


def map_over(region: Region, descriptor: int, protection: int, flags: int) -> None:
    """Put a map of a file in the place of a region's pages."""
    place = ctypes.c_void_p(region.address), ctypes.c_size_t(len(region))
    found = _libc().mmap(*place, protection, flags | _MAP_FIXED, descriptor, ctypes.c_long(0))
    if found != region.address:
        raise OSError(ctypes.get_errno(), "shared memory cannot be mapped")


def aligned_map(kind: type[_Region], descriptor: int, writable: bool = True) -> _Region:
    protection = mmap.PROT_READ | mmap.PROT_WRITE * writable
    try:
        region = kind(-1, os.fstat(descriptor).st_size, mmap.MAP_PRIVATE, protection)
    except OSError:  # a host that never overcommits counts this map beside the file
        return kind(descriptor, 0, mmap.MAP_SHARED, protection)
    map_over(region, descriptor, protection, mmap.MAP_SHARED)
    return region


def fill_with_huge_pages(region: Region) -> None:
    """Give a new file all of its memory now, if the host has that much to spare."""

    def collapse(start: int) -> bool:
        piece = memory[start : start + _PIECE]
        piece[::HUGE_PAGE] = 0  # the kernel passes over a range that has no page
        place = ctypes.c_void_p(piece.ctypes.data), ctypes.c_size_t(len(piece))
        return not _libc().madvise(*place, _MADV_COLLAPSE)

    memory = np.frombuffer(region, np.uint8)
    if len(region) < psutil.virtual_memory().available and collapse(0):
        with ThreadPoolExecutor(FILL_THREADS, "graphmgpu-pages") as threads:
            list(threads.map(collapse, range(_PIECE, len(region), _PIECE)))
