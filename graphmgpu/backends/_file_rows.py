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

#: In LLVM's language. It gives the number of rows before the first that was not moved whole.
_LOOP = """
declare i64 @move(i32, i64, i64, i64)

define i64 @loop(i32 %file, i64 %first, i64 %stride, i64 %offset, i64 %pitch, i64 %rows,
                 i64 %size) {
start:
  br label %test
test:
  %row = phi i64 [0, %start], [%next_row, %step]
  %address = phi i64 [%first, %start], [%next_address, %step]
  %at = phi i64 [%offset, %start], [%next_at, %step]
  %more = icmp slt i64 %row, %rows
  br i1 %more, label %step, label %end
step:
  %moved = call i64 @move(i32 %file, i64 %address, i64 %size, i64 %at)
  %next_row = add i64 %row, 1
  %next_address = add i64 %address, %stride
  %next_at = add i64 %at, %pitch
  %whole = icmp eq i64 %moved, %size
  br i1 %whole, label %test, label %end
end:
  ret i64 %row
}
"""
_compiling = Lock()


def move_rows(
    descriptor: int, offset: int, pitch: int, rows: HostArray, write: bool, compiled: bool
) -> None:
    """Row i, which is dense, lies in the file at `offset + i * pitch`. Only a `compiled` loop lets
    threads work side by side, but its compiler takes a tenth of a second and 60 MB.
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
    """Made by numba's code generator alone, as the readers would wait far longer for numba."""
    from llvmlite import binding as llvm  # type: ignore[import-untyped]

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly(_LOOP.replace("@move", "@pwrite" if write else "@pread"))
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    address = engine.get_function_address("loop")
    engine.detach()  # so that its code is never freed
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int32, *[ctypes.c_int64] * 6)(address)
