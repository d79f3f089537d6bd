"""A stand-in for `cupy.RawModule`, which compiles CUDA source for the processor with g++."""

import ctypes
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from stand_in_array import ndarray

#: These repeat constants of cuda_on_host.h.
ATTRIBUTES = {"MultiProcessorCount": 3, "MaxSharedMemoryPerBlockOptin": 2**16}
_ENTRY = """
extern "C" bool launch{}(int blocks, int threads, void** values, int* kinds, int count) {{
  return host::launch({}, blocks, threads, values, kinds, count);
}}"""
# A fortified longjmp refuses to go to another fiber's stack.
_COMPILE = (
    "g++ -std=c++17 -O1 -U_FORTIFY_SOURCE -fno-strict-aliasing -shared -fPIC -pthread -x c++ -"
)


class RawModule:
    def __init__(self, code, options, name_expressions):
        self._names = [*name_expressions]
        entries = (_ENTRY.format(*each) for each in enumerate(self._names))
        code = code.replace("extern __shared__", "extern thread_local")
        source = "".join(['#include "cuda_on_host.h"\n', code, *entries])
        with tempfile.TemporaryDirectory() as folder:
            paths = "-I", Path(__file__).parent / "include", "-o", f"{folder}/kernels.so"
            subprocess.run([*_COMPILE.split(), *paths], input=source, text=True, check=True)
            self._library = ctypes.CDLL(paths[-1])

    def get_function(self, name):
        entry = getattr(self._library, f"launch{self._names.index(name)}")
        entry.restype = ctypes.c_bool
        return _Kernel(entry)


class _Kernel(partial):
    shared_size_bytes = 0

    def __new__(cls, entry):
        return super().__new__(cls, _launch, entry)

    @property
    def kernel(self):
        return self


def _launch(entry, grid, block, arguments, shared=0, enable_cooperative_groups=False):
    ((blocks,), (threads,)) = grid, block
    too_many = enable_cooperative_groups and blocks > ATTRIBUTES["MultiProcessorCount"]
    if too_many or shared > ATTRIBUTES["MaxSharedMemoryPerBlockOptin"]:
        raise ValueError("the blocks cannot all be resident")
    if not all(isinstance(x, ndarray | np.generic) for x in arguments):
        raise TypeError("a kernel takes arrays on the device and NumPy's numbers")
    values = [np.array(x.data.ptr if isinstance(x, ndarray) else x) for x in arguments]
    kinds = np.array([x.itemsize * (-1 if x.dtype.kind == "f" else 1) for x in values], np.intc)
    addresses = np.array([x.ctypes.data for x in values], np.uintp)
    if blocks < 1 or not entry(blocks, threads, addresses.ctypes, kinds.ctypes, len(values)):
        raise TypeError("the grid is empty, or the arguments do not match the kernel's parameters")
