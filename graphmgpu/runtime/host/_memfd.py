"""Shared memory as files without a name, and how a device comes to reach them.

The memory is a memfd, which other processes of the same user open through /proc. It has no name
in /dev/shm, so that directory's size does not limit it and a killed process leaves nothing.

Whoever needs the contents holds a lease: a shared lock on a descriptor of their own. The maker
reuses a file that has no lease, with its pages still there and still pinned by the workers. A
stamp in the header changes then, so that an old reference fails and does not read new data.
"""

import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Lock

import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.backends._cleanup import cleanup
from graphmgpu.backends._host import HUGE_PAGE, Region
from graphmgpu.runtime.host._huge_pages import aligned_map, fill_with_huge_pages
from graphmgpu.runtime.host._mapped import MappedArray
from graphmgpu.runtime.host._read_only import Views

if sys.platform != "win32":
    import fcntl

HEADER = mmap.PAGESIZE
TICKET, STAMP = 0, 8  # where the header has these numbers
#: Flags of a snapshot on a GPU: its values are in the file too, and a worker is waiting for that.
FILLED, WANTED = 16, 24

_HUGE_FROM_BYTES = 16 * HUGE_PAGE  # so that the last page wastes little

_stamps = itertools.count(1)


def read_number(descriptor: int, at: int) -> int:
    return int.from_bytes(os.pread(descriptor, 8, at))


def write_number(descriptor: int, at: int, number: int) -> None:
    os.pwrite(descriptor, number.to_bytes(8), at)


def path_of(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


@contextmanager
def _if_unleased(descriptor: int) -> Iterator[bool]:
    """Whether the file has no lease. If so, none can be taken inside the block."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        yield False
        return
    try:
        yield True
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


class MakersRegion(Region):
    #: Gives what the array in it belongs to, if workers are to use that array in place.
    shared: Callable[[], object] | None = None
    views: Views | None = None  # of that array

    def pinnable(self) -> Region:
        return self


class MemoryFile:
    """A file that this process has made, and its one lasting map."""

    def __init__(self, size: int, will_be_filled: bool = True) -> None:
        self.size = size
        self.descriptor = os.memfd_create("graphmgpu")
        # The thread that gives memory back may still read the file while Python exits.
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.inode = os.fstat(self.descriptor).st_ino
        os.fchmod(self.descriptor, 0o600)
        page = HUGE_PAGE if will_be_filled and size >= _HUGE_FROM_BYTES else 1
        os.ftruncate(self.descriptor, -(-(HEADER + size) // page) * page)
        self.region = aligned_map(MakersRegion, self.descriptor)
        if page == HUGE_PAGE:
            fill_with_huge_pages(self.region)

    def new_stamp(self) -> int:
        stamp = next(_stamps)
        write_number(self.descriptor, STAMP, stamp)
        return stamp

    def view(self, array: MappedArray) -> HostArray:
        view: HostArray = np.ndarray(
            array.shape, array.dtype, self.region, array.offset, array.strides
        )
        return view

    def is_idle(self) -> bool:
        with _if_unleased(self.descriptor) as idle:
            if idle:
                write_number(self.descriptor, STAMP, 0)
            return idle


@dataclass(frozen=True)
class InMemory(MappedArray):
    """An array in such a file."""

    home: str = ""  # the maker's path to it
    stamp: int = 0

    def is_in(self, descriptor: int) -> bool:
        return super().is_in(descriptor) and read_number(descriptor, STAMP) == self.stamp

    def _map(self, descriptor: int, access: int) -> mmap.mmap:
        region = aligned_map(_PassingRegion, descriptor, access == mmap.ACCESS_WRITE)
        region.array = self
        return region


class Lease:
    def __init__(self, array: InMemory) -> None:
        self.descriptor = array.open(os.O_RDWR)
        self.end = weakref.finalize(self, os.close, self.descriptor)
        fcntl.flock(self.descriptor, fcntl.LOCK_SH)
        if not array.is_in(self.descriptor):
            self.end()
            raise FileNotFoundError(array.path)


class _PassingRegion(Region):
    array: InMemory

    def pinnable(self) -> Region:
        return _twins.of(self.array)


class _Twin(Region):
    """A lasting map that only the device uses. It is pinned as copies first need its parts."""

    segment = 256 * 2**20

    def after_pinning(self, offset: int, size: int) -> None:
        # The pages stay pinned, but no longer count as this worker's, which dask would stop.
        with suppress(OSError):
            self.madvise(mmap.MADV_DONTNEED, offset, size)


class _Twins:
    """Pinning is slower than the bus. So each file is pinned once, and stays so until
    its maker and all others have let go of it.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._by_inode: dict[int, tuple[_Twin, int, str]] = {}

    def of(self, array: InMemory) -> Region:
        with self._lock:
            if array.inode not in self._by_inode:
                descriptor = array.open(os.O_RDWR)
                self._by_inode[array.inode] = aligned_map(_Twin, descriptor), descriptor, array.home
                cleanup.keep_swept(self)
            return self._by_inode[array.inode][0]

    def sweep(self) -> None:
        with self._lock:
            for inode, (_, descriptor, home) in list(self._by_inode.items()):
                with suppress(OSError):
                    if os.stat(home).st_ino == inode:
                        continue
                with _if_unleased(descriptor) as unused:
                    pass
                if unused:
                    del self._by_inode[inode]
                    os.close(descriptor)


_twins = _Twins()
