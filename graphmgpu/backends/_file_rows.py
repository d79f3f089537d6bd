"""Rows between memory and a file, by system calls. A map's page faults are far slower."""

import ctypes
import errno
import os
from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any

import numpy as np

from graphmgpu.backends._base import HostArray

_compiling = Lock()


def move_rows(
    descriptor: int, offset: int, pitch: int, rows: HostArray, write: bool, compiled: bool
) -> None:
    """Row i, which is dense, lies in the file at `offset + i * pitch`. Only a `compiled` loop lets
    threads work side by side, but its compiler takes a second and 100 MB.
    """
    rows, done = rows.view(np.uint8), 0
    if pitch == rows.shape[1] and rows.flags.c_contiguous:
        rows = rows.reshape(1, -1)
    elif compiled:
        with _compiling:
            loop = _loop(write)
        done = loop(descriptor, rows.ctypes.data, rows.strides[0], offset, pitch, *rows.shape)
    call: Callable[..., int] = os.pwritev if write else os.preadv
    for number in range(done, len(rows)):  # which also meets the error that has ended that loop
        row, at = rows[number], offset + number * pitch
        while (size := call(descriptor, [row], at)) < len(row):
            if not size:
                raise OSError(errno.EIO, "a file has become shorter while it was read")
            row, at = row[size:], at + size


@cache
def _loop(write: bool) -> Any:
    import numba

    call = ctypes.CDLL(None)["pwrite" if write else "pread"]
    call.restype, call.argtypes = ctypes.c_int64, [ctypes.c_int, *[ctypes.c_int64] * 3]

    def loop(
        file: int, address: int, stride: int, at: int, pitch: int, rows: int, size: int
    ) -> int:
        for row in range(rows):
            if call(file, address + row * stride, size, at + row * pitch) != size:
                return row
        return rows

    return numba.njit(numba.int64(numba.int32, *[numba.int64] * 6), nogil=True)(loop)
