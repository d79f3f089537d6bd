"""Shared memory that lives exactly as long as some graph can still read it.

The memory is a memfd, which other processes of the same user open through /proc. It has no name
in /dev/shm, so that directory's size does not limit it and a killed process leaves nothing.

The client may drop a graph as soon as it has sent it, while the scheduler needs the data for as
long as it might recompute a task. So the process that unpickles a SharedArray opens a descriptor
of its own, and says so by writing a ticket into the header. Until then the sender holds on.
"""

import itertools
import mmap
import os
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from math import prod
from threading import Lock, Thread
from typing import Any

import numpy as np
import psutil

from graphmgpu.backends._base import DType, HostArray
from graphmgpu.runtime._mapped import MappedArray

_HEADER = mmap.PAGESIZE
_TICKET_BYTES = 8
_PATIENCE = 600  # seconds for which a pickle that nobody loads keeps its memory


class _File:
    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor)


class Holder:
    """Keeps shared memory alive. Its pickle is a plain reference, valid while `file` lives."""

    def __init__(self, descriptor: int, like: MappedArray) -> None:
        self.file: object = _File(descriptor)
        self.descriptor = descriptor
        self.mapped = replace(like, path=f"/proc/{os.getpid()}/fd/{descriptor}")

    def __getitem__(self, box: Any) -> HostArray:
        return self.mapped[box]

    def __dask_tokenize__(self) -> object:
        return self.mapped

    def __reduce__(self) -> tuple[Any, ...]:
        return replace, (self.mapped,)

    def last_ticket(self) -> int:
        return int.from_bytes(os.pread(self.descriptor, _TICKET_BYTES, 0))


class SharedArray(Holder):
    def __init__(self, shape: tuple[int, ...], dtype: DType, fortran: bool = False) -> None:
        descriptor = os.memfd_create("graphmgpu")
        inode = os.fstat(descriptor).st_ino
        strides = tuple(
            dtype.itemsize * prod(shape[:axis] if fortran else shape[axis + 1 :])
            for axis in range(len(shape))
        )
        super().__init__(descriptor, MappedArray("", inode, _HEADER, shape, strides, dtype, True))
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, _HEADER + prod(shape) * dtype.itemsize)

    def freeze(self) -> None:
        """Make every later view read-only."""
        self.mapped = replace(self.mapped, writable=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (self.mapped, _loans.lend(self))


def _adopt(mapped: MappedArray, ticket: int) -> Holder | MappedArray:
    try:
        holder = Holder(mapped.open(os.O_RDWR), mapped)
    except OSError:
        return mapped  # raising here would lose the whole message; the task that reads it fails
    if ticket > holder.last_ticket():
        os.pwrite(holder.descriptor, ticket.to_bytes(_TICKET_BYTES), 0)
    return holder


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


def has_descriptors_to_spare() -> bool:
    """Each shared array costs descriptors, and sockets must never run short of them."""
    return psutil.Process().num_fds() < os.sysconf("SC_OPEN_MAX") // 2


class Probe:
    """Tells whether another process can map this one's shared memory and files."""

    def __init__(self) -> None:
        self.array = SharedArray((1,), np.dtype(np.uint8)) if hasattr(os, "memfd_create") else None

    def challenge(self) -> tuple[MappedArray | None, str]:
        return self.array.mapped if self.array else None, _file_system()


def passes(mapped: MappedArray | None, file_system: str) -> bool:
    """Answer a probe's challenge."""
    if mapped is not None and file_system and file_system == _file_system():
        with suppress(OSError):
            os.close(mapped.open(os.O_RDWR))
            return True
    return False


def _file_system() -> str:
    """Equal in two processes if a path means the same file to both."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read() + os.readlink("/proc/self/ns/mnt")
    return ""
