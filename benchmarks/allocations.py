"""Counts a process's allocations in the CUDA driver, those of cuBLAS included, through CUPTI."""

import ctypes
import re

from cuda.pathfinder import load_nvidia_dynamic_lib

_DRIVER_DOMAIN = 1
_LAST_CALLBACK_ID = 2000
# What cudaMalloc, cudaMallocAsync, cudaHostAlloc and cudaHostRegister come down to.
_ALLOCATORS = re.compile(rb"cuMem(Alloc|HostAlloc|HostRegister|Create)")
_Callback = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(ctypes.c_int)
)

_subscriber = ctypes.c_void_p()
_names: dict[int, str] = {}
_calls: list[str] = []


@_Callback
def _note(
    _user: int, _domain: int, callback_id: int, site: "ctypes._Pointer[ctypes.c_int]"
) -> None:
    if site[0] == 0:  # on entering the call, not on leaving it
        _calls.append(_names[callback_id])


def _cupti() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)


def start() -> None:
    cupti = _cupti()
    _calls.clear()
    if status := cupti.cuptiSubscribe(ctypes.byref(_subscriber), _note, None):
        raise RuntimeError(f"CUPTI refused to subscribe, with status {status}")
    for callback_id in range(1, _LAST_CALLBACK_ID):
        name = ctypes.c_char_p()
        cupti.cuptiGetCallbackName(_DRIVER_DOMAIN, callback_id, ctypes.byref(name))
        if name.value and _ALLOCATORS.match(name.value):
            _names[callback_id] = name.value.decode()
            cupti.cuptiEnableCallback(1, _subscriber, _DRIVER_DOMAIN, callback_id)


def stop() -> list[str]:
    """The allocating calls since `start`."""
    _cupti().cuptiUnsubscribe(_subscriber)
    return list(_calls)
