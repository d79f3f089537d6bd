"""What CUDA itself says about its devices. Nothing here initializes CUDA but `start`,
`make_context` and `select`, and only the last two make a context.

Run as a script, this prints the UUIDs in CUDA's order. It therefore imports none of our modules.
"""

import ctypes
import sys
from functools import cache
from typing import Any
from uuid import UUID

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@cache
def library() -> Any:
    """None if there is no driver. Its calls keep the GIL, as getting it back can take 5 ms."""
    try:
        return ctypes.PyDLL(LIBRARY)
    except OSError:
        return None


def start() -> None:
    """The first call in a process reads CUDA_VISIBLE_DEVICES. Later changes have no effect."""
    if library():
        ctypes.CDLL(LIBRARY).cuInit(0)  # which lets go of the GIL, for a fifth of a second


def make_context(ordinal: int) -> None:
    """The one that CuPy will use, made without the GIL. CuPy meets and reports any failure."""
    start()
    cuda, device, context = ctypes.CDLL(LIBRARY), ctypes.c_int(), ctypes.c_void_p()
    if not cuda.cuDeviceGet(ctypes.byref(device), ordinal):
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device.value)


def uuids() -> list[str]:
    """By ordinal, which is CUDA's number for a device. Empty until CUDA has been initialized.

    NVML puts "GPU-" or "MIG-" before these. The slices of one card have one bus id, but each has
    a UUID of its own.
    """
    cuda, count, device = library(), ctypes.c_int(), ctypes.c_int()
    if cuda is None or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found, uuid = [], ctypes.create_string_buffer(16)
    for ordinal in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid_v2(uuid, device):
            break
        found.append(str(UUID(bytes=uuid.raw)))
    return found


def current_ordinal() -> int:
    """This thread's device, as CuPy or PyTorch has chosen it. A new thread has 0."""
    cuda, device = library(), ctypes.c_int()
    return 0 if cuda is None or cuda.cuCtxGetDevice(ctypes.byref(device)) else device.value


def select(ordinal: int) -> None:
    """Make a device this thread's."""
    if ordinal != current_ordinal():
        import cupy

        cupy.cuda.runtime.setDevice(ordinal)


if __name__ == "__main__":
    start()
    print(*uuids())
