"""Launches the kernels in the .cu files beside this one, on the current stream."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.backends._cuda._kernels import attributes
from graphmgpu.backends._cuda._sparse._launch import c_type, structure
from graphmgpu.backends._cuda._sparse._product import multiply_pieces
from graphmgpu.backends._cuda._vectors._source import source_of, vectors_of
from graphmgpu.backends._sparse._base import SlicedRows
from graphmgpu.backends._sparse._slices import places_of_pieces
from graphmgpu.iterative._loops import Loop
from graphmgpu.program._dtypes import DType

#: These repeat constants of sums.cuh and gram_schmidt.cu.
_THREADS, _GROUP = 256, 8
_MOST_SUMS = 4  # of a loop
_MOST_BLOCKS = 2048
#: A product's blocks differ in their work. With several rounds of them, the device evens that out.
_PRODUCT_ROUNDS = 3
#: The kernels that are compiled together.
_MODULES = (
    ("loops.cu", ("plain_loop",)),
    ("loops.cu", ("product_loop",)),
    ("gram_schmidt.cu", ("project", "add_parts", "substitute_table", "subtract")),
)


class _Kernel(NamedTuple):
    function: Any
    #: A multiple of as many as the device runs at once, so that they end together.
    blocks: int


@cache
def _module(file: str, written: str, dtype: DType, names: tuple[str, ...]) -> Any:
    folder, sparse = files(__package__), files(f"{__package__.rpartition('.')[0]}._sparse")
    types = f"using T = {c_type(dtype)};\nusing S = {c_type(np.result_type(dtype, float))};\n"
    common, sums, own = (
        path.read_text("utf-8")
        for path in (sparse / "common.cuh", folder / "sums.cuh", folder / file)
    )
    code = common + types + sums + written + own
    return cupy.RawModule(code=code, options=("--std=c++17",), name_expressions=names)


@cache
def _kernel(device: int, name: str, dtype: DType, written: str = "") -> _Kernel:
    file, names = next((file, names) for file, names in _MODULES if name in names)
    function = _module(file, written, dtype, names).get_function(name)
    rounds = _PRODUCT_ROUNDS if name == "product_loop" else 1
    return _Kernel(function, min(_MOST_BLOCKS, rounds * _resident_blocks(function)))


def _resident_blocks(function: Any) -> int:
    has = attributes()
    registers = -(-max(1, function.num_regs) // 8) * 8 * _THREADS
    each = min(
        has["MaxThreadsPerMultiProcessor"] // _THREADS,
        has["MaxRegistersPerMultiprocessor"] // registers,
        has["MaxSharedMemoryPerMultiprocessor"] // (function.shared_size_bytes + 1024),
    )
    return int(max(1, each) * has["MultiProcessorCount"])


def _blocks(kernel: _Kernel, threads: int) -> tuple[int]:
    return (max(1, min(kernel.blocks, -(-threads // _THREADS))),)


def _launch(kernel: _Kernel, threads: int, arrays: list[Tile], count: int) -> Callable[[], None]:
    """It holds on to the arrays, of which the kernel's argument has only the addresses."""
    grid, arguments = _blocks(kernel, threads), (structure(arrays, [count]),)
    return partial(lambda _: kernel.function(grid, (_THREADS,), arguments), arrays)


class CudaVectorKernels:
    def __init__(self, dtype: DType, columns: int, empty: Allocator) -> None:
        self._dtype, self._empty, self._device = dtype, empty, cupy.cuda.runtime.getDevice()
        sums = 2 * _GROUP * max(_MOST_BLOCKS, columns) if columns else _MOST_SUMS * _MOST_BLOCKS
        self._of_blocks = empty((sums,), np.result_type(dtype, float))
        self._ticket = empty((1,), np.dtype(np.uint32))
        self._ticket.fill(0)
        self._of_pieces: dict[int, Tile] = {}

    def _kernel(self, name: str, written: str = "") -> _Kernel:
        return _kernel(self._device, name, self._dtype, written)

    def launcher(
        self, loop: Loop, vectors: Mapping[str, Tile], scalars: Tile, a: SlicedRows | None
    ) -> Callable[[], None]:
        assert len(loop.sums) <= _MOST_SUMS
        written = source_of(loop, a is not None)
        own = [vectors[name] for name in vectors_of(loop, a is not None)]
        pointers = *own, scalars, self._of_blocks, self._ticket
        if a is None:
            kernel, unused = self._kernel("plain_loop", written), [scalars] * 6
            return _launch(kernel, len(own[0]), [*pointers, *unused], len(own[0]))
        assert a.slices
        (_, columns, values), (tops, firsts, offsets, pieces) = a.rows, a.slices
        if (size := places_of_pieces(len(values)) if len(pieces) else 1) not in self._of_pieces:
            self._of_pieces[size] = self._empty((size, 1), self._dtype)
        kernel, of_pieces = self._kernel("product_loop", written), self._of_pieces[size]
        matrix, count = (columns, values, tops, firsts, offsets, of_pieces), len(tops) - 1
        launch = _launch(kernel, 32 * count, [*pointers, *matrix], count)
        if not len(pieces):
            return launch

        def with_long_rows() -> None:
            multiply_pieces(pieces, a.rows, own[0], of_pieces)
            launch()

        return with_long_rows

    def project(self, basis: Tile, sums: Tile) -> None:
        (count, n), kernel = basis.shape, self._kernel("project")
        groups = -(-count // _GROUP)
        parts = max(1, min(kernel.blocks // groups, -(-n // _THREADS)))
        arguments = basis, np.int32(n), np.int32(count), np.int32(groups), self._of_blocks
        kernel.function((groups * parts,), (_THREADS,), arguments)
        arguments = self._of_blocks, np.int32(parts), np.int32(count), sums, np.int32(sums.shape[1])
        self._kernel("add_parts").function((2 * count,), (_THREADS,), arguments)

    def substitute(self, table: Tile, column: int) -> None:
        arguments = table, np.int32(table.shape[2]), np.int32(column)
        self._kernel("substitute_table").function((1,), (32,), arguments)

    def subtract(self, basis: Tile, weights: Tile, w: Tile, square: Tile) -> None:
        (count, n), kernel = basis.shape, self._kernel("subtract")
        own = basis, np.int32(n), np.int32(count), weights, w, square
        kernel.function(_blocks(kernel, n), (_THREADS,), (*own, self._of_blocks, self._ticket))
