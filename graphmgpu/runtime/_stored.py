"""Arrays in files that `load` has opened. Once a file has changed, reading it fails."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

from graphmgpu.backends import _host
from graphmgpu.backends._base import HostArray
from graphmgpu.runtime._mapped import MappedArray
from graphmgpu.runtime._window import Box


@dataclass(frozen=True)
class ArrayFile(MappedArray):
    version: tuple[int, int] = (0, 0)  # the file's size, and when it was last written

    def is_in(self, descriptor: int) -> bool:
        status = os.fstat(descriptor)
        return super().is_in(descriptor) and (status.st_size, status.st_mtime_ns) == self.version

    def check(self) -> None:
        os.close(self.open(os.O_RDONLY))


class ZarrFolder:
    """zarr itself would read a directory that has gone as an array of zeros."""

    def __init__(self, array: Any, path: Path) -> None:
        self._array, self._path = array, path
        self._identity = self._identify()
        self.shape, self.chunks = tuple(array.shape), tuple(array.chunks)
        self.dtype = np.dtype(array.dtype)

    def _identify(self) -> list[tuple[int, int]]:
        names = "zarr.json", ".zarray", ".zgroup"
        found = [path.stat() for name in names if (path := self._path / name).exists()]
        return [(status.st_ino, status.st_mtime_ns) for status in found]

    def check(self) -> None:
        if self._identify() != self._identity:
            raise FileNotFoundError(
                f"the array in {self._path} was removed or replaced, or this worker cannot see "
                "it; load it again"
            )

    def __getitem__(self, box: Any) -> HostArray:
        try:
            block = np.asarray(self._array[box])
        except (OSError, MemoryError):
            raise
        except Exception as error:  # each codec has its own
            raise ValueError(f"{self._path}: a chunk is damaged ({error})") from None
        self.check()
        return block

    def __setitem__(self, box: Any, block: HostArray) -> None:
        self.check()  # zarr would make the directory again
        self._array[box] = block


Stored = ArrayFile | ZarrFolder


def is_within_reach(array: Stored, client: Client) -> bool:
    """Whether every worker sees this very file, as on a shared disk."""
    return all(client.run(_is_here, array, on_error="ignore").values())


def _is_here(array: Stored) -> bool:
    try:
        array.check()
    except OSError:
        return False
    return True


def read_block(array: Stored, box: Box) -> HostArray:
    """In memory of its own, and in this machine's byte order."""
    view = array[(*box, ...)]
    if isinstance(array, ZarrFolder):
        return view.astype(view.dtype.newbyteorder("="), copy=False)
    block = np.empty_like(view, view.dtype.newbyteorder("="))
    _host.copy(block, view)
    return block
