"""Compiling and calling the kernels in the .cu files beside this one."""

import struct
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.program._dtypes import DType

_THREADS = 256
_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "complex64": "complex<float>",
    "complex128": "complex<double>",
    "int32": "int",
    "int64": "long long",
}


def c_type(dtype: DType) -> str:
    return _C_TYPES[dtype.name]


@cache
def module(file: str, *instances: str) -> Any:
    folder = files(__package__)
    source = "".join(folder.joinpath(name).read_text("utf-8") for name in ("common.cuh", file))
    return cupy.RawModule(code=source, options=("--std=c++17",), name_expressions=instances)


def over(count: int, kernel: Any, *arguments: Any, layers: int = 1) -> None:
    """Run a kernel with a thread for each of `count` items, in each layer of its grid."""
    if count:
        kernel((-(-count // _THREADS), layers), (_THREADS,), arguments)


def structure(arrays: Sequence[Tile], numbers: Sequence[int]) -> Any:
    """A C struct of pointers followed by ints, to be passed by value."""
    fields = *(array.data.ptr for array in arrays), *map(int, numbers)
    packed = bytearray(struct.pack(f"{len(arrays)}P{len(numbers)}i0P", *fields))
    return np.frombuffer(packed, f"V{len(packed)}")
