"""Shared arrays that live exactly as long as some graph or view can still read them.

The client may drop a graph as soon as it has sent it, while the scheduler needs the data for as
long as it might recompute a task. So the process that unpickles a SharedArray takes a lease of
its own, and says so by writing a ticket into the header. Until then the sender holds on.
"""

import itertools
import os
import time
import weakref
from dataclasses import replace
from math import prod
from threading import Lock, Thread
from typing import Any
from weakref import WeakValueDictionary

import psutil
from distributed.system import MEMORY_LIMIT

from graphmgpu.backends._base import HostArray
from graphmgpu.backends._host import region_of
from graphmgpu.backends._notices import warn_once
from graphmgpu.backends._pool import Pool
from graphmgpu.program._dtypes import DType
from graphmgpu.runtime.host._memfd import (
    HEADER,
    TICKET,
    InMemory,
    Lease,
    MakersRegion,
    MemoryFile,
    path_of,
    read_number,
    write_number,
)
from graphmgpu.runtime.host._read_only import Views

#: Below this, an array is cheaper in a message than in shared memory.
SHARE_FROM_BYTES = 2**20

_POOLED_FROM_BYTES = 2**23
_PATIENCE = 600  # seconds for which a pickle that nobody loads keeps its memory

shared_pool = Pool(MemoryFile, MEMORY_LIMIT // 4)


class Holder:
    """Keeps shared memory alive. Its pickle is a plain reference, valid while `lease` lives."""

    def __init__(self, mapped: InMemory, lease: Lease) -> None:
        self.mapped = mapped
        self.lease: Lease | None = lease

    def __getitem__(self, box: Any) -> HostArray:
        return self.mapped[box]

    def __dask_tokenize__(self) -> object:
        return self.mapped

    def __reduce__(self) -> tuple[Any, ...]:
        return replace, (self.mapped,)


class SharedArray(Holder):
    """An array in memory that this process has made."""

    def __init__(self, mapped: InMemory, lease: Lease, memory: MemoryFile) -> None:
        super().__init__(mapped, lease)
        self.memory = memory

    @classmethod
    def leased(cls, mapped: InMemory, memory: MemoryFile) -> "SharedArray":
        """Raises FileNotFoundError if the memory has been put to another use."""
        return cls(mapped, Lease(mapped), memory)

    @classmethod
    def new(
        cls, shape: tuple[int, ...], dtype: DType, fortran: bool = False, pooled: bool = True
    ) -> "SharedArray":
        """Unless it is `pooled`, its file is new, and takes no memory until it is written to."""
        strides = tuple(
            dtype.itemsize * prod(shape[:axis] if fortran else shape[axis + 1 :])
            for axis in range(len(shape))
        )

        def claim(memory: MemoryFile) -> SharedArray:
            path, stamp = path_of(memory.descriptor), memory.new_stamp()
            mapped = InMemory(path, memory.inode, HEADER, shape, strides, dtype, True, path, stamp)
            return cls.leased(mapped, memory)

        size = prod(shape) * dtype.itemsize
        if pooled and size >= _POOLED_FROM_BYTES:
            return shared_pool.take(size, claim)
        return claim(MemoryFile(size, will_be_filled=False))

    @classmethod
    def behind(cls, array: HostArray) -> "SharedArray | None":
        """For an array that workers use in place, or any view of one."""
        region = region_of(array)
        if not (isinstance(region, MakersRegion) and region.shared and array.size):
            return None
        whole = region.shared()
        if not isinstance(whole, SharedArray) or whole.lease is None:
            return None
        if whole.mapped.path != path_of(whole.memory.descriptor):
            return None  # this process is a fork of its maker
        mapped = replace(
            whole.mapped,
            offset=array.ctypes.data - region.address,
            shape=array.shape,
            strides=array.strides,
            dtype=array.dtype,
        )
        return cls(mapped, whole.lease, whole.memory)

    def array(self, in_place: bool = False) -> HostArray:
        """The data, which stays for as long as any view of it does."""
        root, region = self.memory.view(self.mapped), self.memory.region
        weakref.finalize(root, id, self).atexit = False
        region.shared, region.views = (weakref.ref(self), Views(root)) if in_place else (None, None)
        return region.views.add(root.view()) if region.views else root

    def freeze(self) -> "SharedArray":
        """Make workers' views read-only."""
        self.mapped = replace(self.mapped, writable=False)
        return self

    def abandon(self) -> None:
        """Never reuse this memory, as a task may still write to it."""
        shared_pool.forget(self.memory)

    def last_ticket(self) -> int:
        return read_number(self.memory.descriptor, TICKET)

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (self.mapped, _loans.lend(self))


def try_sharing(
    shape: tuple[int, ...], dtype: DType, fortran: bool = False, pooled: bool = True
) -> SharedArray | None:
    """A new shared array, or one warning and None if the system has none to give."""
    if not hasattr(os, "memfd_create"):
        return None  # only Linux has it, and nothing can be done about that
    try:
        # Each costs descriptors, and sockets must never run short of them.
        if psutil.Process().num_fds() < os.sysconf("SC_OPEN_MAX") // 2:
            return SharedArray.new(shape, dtype, fortran, pooled)
        reason = "half of the open files allowed are in use; raise ulimit -n"
    except OSError as error:
        reason = error.strerror or str(error)
    warn_once("sharing", f"shared memory is short ({reason}), so arrays take a slower route")
    return None


#: A lease costs a descriptor, so all graphs that read one array share it.
_adopted: WeakValueDictionary[tuple[str, int, int], Lease] = WeakValueDictionary()


def _adopt(mapped: InMemory, ticket: int) -> Holder | InMemory:
    identity = mapped.home, mapped.inode, mapped.stamp
    try:
        lease = _adopted[identity] = _adopted.get(identity) or Lease(mapped)
    except OSError:
        return mapped  # raising here would lose the whole message; the task that reads it fails
    if ticket > read_number(lease.descriptor, TICKET):
        write_number(lease.descriptor, TICKET, ticket)
    return Holder(replace(mapped, path=path_of(lease.descriptor)), lease)


class _Loans:
    """Arrays that have been pickled and not yet adopted."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._tickets = itertools.count(1)
        self._open: dict[SharedArray, tuple[int, float]] = {}

    def lend(self, array: SharedArray) -> int:
        with self._lock:
            if not self._open:
                Thread(target=self._collect, name="graphmgpu-loans", daemon=True).start()
            self._open[array] = next(self._tickets), time.monotonic() + _PATIENCE
            return self._open[array][0]

    def _collect(self) -> None:
        while True:
            time.sleep(0.05)
            with self._lock:
                self._open = {
                    array: (ticket, deadline)
                    for array, (ticket, deadline) in self._open.items()
                    if array.last_ticket() < ticket and time.monotonic() < deadline
                }
                if not self._open:
                    return


_loans = _Loans()
