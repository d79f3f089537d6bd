"""The types of numbers."""

from typing import Any, Literal, TypeAlias, get_args

import numpy as np

DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = Any  # a Python or NumPy number

#: How floats are multiplied. Where workers are told different things, the last of these wins.
#: From the boldest to the most cautious.
Arithmetic: TypeAlias = Literal["emulated", "normwise", "auto", "native"]
ARITHMETICS: tuple[Arithmetic, ...] = get_args(Arithmetic)

BOOL = np.dtype(bool)
INDEX = np.dtype(np.int32)


def accumulator_dtype(dtype: DType) -> DType:
    """The dtype in which products of this dtype are summed."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def is_supported(dtype: DType) -> bool:
    """Whether the devices compute in it."""
    return dtype.kind in "biufc" and dtype.char not in "gG"


def working_itemsize(dtype: DType) -> int:
    """The bytes for each entry of a tile that is being summed, with any rounded copy of it."""
    wide = accumulator_dtype(dtype)
    return wide.itemsize + (dtype.itemsize if wide != dtype else 0)
