"""cuSPARSE's SpSV and SpSM with their analysis kept, which CuPy does not offer."""

import ctypes
import weakref
from contextlib import ExitStack
from ctypes import byref, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from graphmgpu.backends._base import Tile
from graphmgpu.backends._sparse._base import Triangle

_DATA_TYPES = {"f": 0, "d": 1, "F": 4, "D": 5}  # cudaDataType by NumPy type code
_INDEX_32, _ROW_MAJOR, _FILL_MODE, _DIAG_TYPE = 2, 2, 0, 1
_PLAIN = 0  # no transpose, the default algorithm, indices from 0, an update of all values


class CusparseError(RuntimeError):
    pass


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cusparse").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cusparse{name}")(*arguments):
        raise CusparseError(f"cusparse{name} failed with status {status}")


def _address(array: Tile) -> c_void_p:
    return c_void_p(array.data.ptr)


class Analysis:
    """For right-hand sides like `b`. Its buffers change in a solve, so solves must not overlap."""

    def __init__(self, triangle: Triangle, b: Tile, x: Tile) -> None:
        self._made = ExitStack()
        weakref.finalize(self, self._made.close).atexit = False
        starts, columns, values = triangle.rows
        self._rows = cupy.asarray(starts, np.int32), cupy.asarray(columns), cupy.asarray(values)
        n, width, kind = c_int64(triangle.n), b.size // triangle.n, _DATA_TYPES[values.dtype.char]

        self._handle = self._make("Create", "Destroy")
        shape, indexing = (n, n, c_int64(len(values))), (_INDEX_32, _INDEX_32, _PLAIN, kind)
        matrix = self._make(
            "CreateCsr", "DestroySpMat", *shape, *map(_address, self._rows), *indexing
        )
        for attribute, value in (_FILL_MODE, not triangle.lower), (_DIAG_TYPE, triangle.unit):
            _call("SpMatSetAttribute", matrix, attribute, byref(ctypes.c_int(value)), c_size_t(4))

        self._routine, self._dense = ("SpSV", "DnVec") if width == 1 else ("SpSM", "DnMat")
        extents, order = ((n,), ()) if width == 1 else ((n, *[c_int64(width)] * 2), (_ROW_MAJOR,))
        self._sides = [
            self._make(
                f"Create{self._dense}",
                f"Destroy{self._dense}",
                *extents,
                _address(side),
                kind,
                *order,
            )
            for side in (b, x)
        ]
        self._state = self._make(f"{self._routine}_createDescr", f"{self._routine}_destroyDescr")
        self._one = np.ones((), values.dtype)
        operations = [_PLAIN] * (1 if width == 1 else 2)
        problem = c_void_p(self._one.ctypes.data), matrix, *self._sides, kind, _PLAIN, self._state
        self._problem = self._handle, *operations, *problem

        self._use_current_stream()
        size = c_size_t()
        _call(f"{self._routine}_bufferSize", *self._problem, byref(size))
        self._buffer = cupy.empty(size.value, np.uint8)
        _call(f"{self._routine}_analysis", *self._problem, _address(self._buffer))

    def _make(self, create: str, destroy: str, *arguments: Any) -> c_void_p:
        made = c_void_p()
        _call(create, byref(made), *arguments)
        self._made.callback(_call, destroy, made)
        return made

    def _use_current_stream(self) -> None:
        _call("SetStream", self._handle, c_void_p(cupy.cuda.get_current_stream().ptr))

    def update(self, values: Tile) -> None:
        self._use_current_stream()
        values = cupy.asarray(values)
        _call(f"{self._routine}_updateMatrix", self._handle, self._state, _address(values), _PLAIN)
        self._values = values

    def solve(self, b: Tile, x: Tile) -> None:
        self._use_current_stream()
        for side, array in zip(self._sides, (b, x), strict=True):
            _call(f"{self._dense}SetValues", side, _address(array))
        self.repeat()

    def repeat(self) -> None:
        """Solve with the same arrays and stream again."""
        _call(f"{self._routine}_solve", *self._problem)
