"""Solves with the kernels of solve.cu."""

from typing import Any

import cupy
import numpy as np

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.backends._cuda._kernels import attributes
from graphmgpu.backends._cuda._sparse._launch import c_type, module, structure
from graphmgpu.backends._cuda._sparse._levels import Levels
from graphmgpu.backends._sparse._base import Triangle
from graphmgpu.program._dtypes import DType
from graphmgpu.program.sparse._kernels import Launch, Processors, choose_launch

_BYTE = np.dtype(np.uint8)
_TICKET_BYTES = 4


class CudaPattern:
    def __init__(self, triangle: Triangle, empty: Allocator | None) -> None:
        self.levels = Levels(triangle, empty or cupy.empty)
        self.nbytes = self.levels.nbytes
        device = attributes()
        self._processors = Processors(
            device["MultiProcessorCount"], device["MaxSharedMemoryPerBlockOptin"]
        )
        self._launches: dict[tuple[int, DType, DType], tuple[Any, Launch]] = {}

    def factor(self, triangle: Triangle, empty: Allocator | None) -> "CudaFactor":
        return CudaFactor(self, self.levels.values(triangle, empty or cupy.empty))

    def launch(self, width: int, values: DType, dtype: DType) -> tuple[Any, Launch]:
        if found := self._launches.get((width, values, dtype)):
            return found
        launch = choose_launch(self.levels.shape, width, dtype.itemsize, self._processors)
        name = f"solve_{launch.kernel}<{c_type(values)}, {c_type(dtype)}>"
        kernel = module("solve.cu", name).get_function(name)
        if launch.kernel == "small":
            kernel.max_dynamic_shared_size_bytes = self._processors.shared_bytes
        return self._launches.setdefault((width, values, dtype), (kernel, launch))


class CudaFactor:
    def __init__(self, pattern: CudaPattern, values: Tile) -> None:
        self._pattern = pattern
        self._values = values
        self.nbytes = values.nbytes
        at = pattern.levels
        arrays = at.starts, at.columns, values, at.rows, at.slices, at.shifts, at.gates
        self._structs = [
            structure(arrays, [at.shape.rows, at.shape.slices, at.diagonal, conjugate])
            for conjugate in (False, True)
        ]

    def solve(self, b: Tile, x: Tile, conjugate: bool, empty: Allocator) -> None:
        width = x.size // len(x)
        kernel, (kind, blocks, threads) = self._pattern.launch(width, self._values.dtype, x.dtype)
        arguments = self._structs[conjugate], b, x, np.int32(width)
        if kind == "small":
            kernel((blocks,), (threads,), arguments, shared_mem=len(x) * x.itemsize)
            return
        work = empty((x.nbytes + _TICKET_BYTES,), _BYTE)
        work.data.memset_async(0xFF, work.size)
        kernel((blocks,), (threads,), (*arguments, work))
