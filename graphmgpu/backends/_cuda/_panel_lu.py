"""The launcher of panel_lu.cu. Calls use the current stream, and the host never waits."""

from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import driver

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.backends._cuda._compiling import side_by_side
from graphmgpu.backends._cuda._kernels import attributes, substitution
from graphmgpu.program._dtypes import INDEX, DType

# These repeat constants of panel_lu.cu.
_STRIP, _WIDTH, _MOST_THREADS, _SWAPPING_THREADS, _LETTER_BYTES = 32, 128, 256, 512, 16
#: With fewer threads, a block's rows are updated sooner, but more blocks must agree on each pivot.
_FEWEST_THREADS, _FEW_BLOCKS = 128, 128


class _Kernels(NamedTuple):
    factor: Any
    swap: Any
    tallest: int  # rows, for all of which threads can be resident at once


def _shared_bytes(threads: int, dtype: DType) -> int:
    return int(threads * (_STRIP * dtype.itemsize + 16))


def compiled(dtype: DType) -> list[Any]:
    types = f"{'double' if dtype.char in 'dD' else 'float'}, {1 + (dtype.kind == 'c')}"
    names = f"factor_panel<{types}>", f"swap_rows<{types}>"
    code = files(__package__).joinpath("panel_lu.cu").read_text(encoding="utf-8")
    module = cupy.RawModule(code=code, options=("--std=c++17",), name_expressions=names)
    return [*map(module.get_function, names)]


@cupy.memoize(for_each_device=True)  # type: ignore[untyped-decorator]
def kernels_for(dtype: DType) -> _Kernels:
    solves = [] if dtype.kind == "c" else [partial(substitution, dtype)]
    (factor, swap), *_ = side_by_side(partial(compiled, dtype), *solves)
    has = attributes()
    shared = _shared_bytes(_MOST_THREADS, dtype)
    room = has["MaxSharedMemoryPerBlockOptin"] - factor.shared_size_bytes
    if shared > room or not has["CooperativeLaunch"]:
        return _Kernels(None, None, 0)
    factor.max_dynamic_shared_size_bytes = shared
    each = driver.occupancyMaxActiveBlocksPerMultiprocessor(
        factor.kernel.ptr, _MOST_THREADS, shared
    )
    return _Kernels(factor.kernel, swap.kernel, each * has["MultiProcessorCount"] * _MOST_THREADS)


class CudaPanels:
    width = _WIDTH

    def __init__(self, a: Tile, empty: Allocator) -> None:
        self._a, self._kernels = a, kernels_for(a.dtype)
        self.pivots = empty((min(a.shape),), INDEX)
        self._outcome = empty(
            (2 * INDEX.itemsize * _WIDTH + a.itemsize * _WIDTH**2,), np.dtype("u1")
        )
        self._mailbox_bytes = 2 * _LETTER_BYTES * (1 + -(-a.itemsize // 8) * _STRIP)
        self._mail = empty((-(-len(a) // _FEWEST_THREADS) * self._mailbox_bytes,), np.dtype("u1"))

    @staticmethod
    def can_factor(a: Tile) -> bool:
        return bool(
            a.size and a.strides[1] == a.itemsize and len(a) <= kernels_for(a.dtype).tallest
        )

    def factor(self, start: int, stop: int) -> None:
        a, outcome, mail = self._a, self._outcome.data.ptr, self._mail.data
        (height, columns), pitch = a.shape, a.strides[0] // a.itemsize
        height, rows, width = height - start, a.data.ptr + start * a.strides[0], stop - start
        is_short = height <= min(_FEW_BLOCKS * _FEWEST_THREADS, self._kernels.tallest // 2)
        threads = _FEWEST_THREADS if is_short else _MOST_THREADS
        blocks, shared = -(-height // threads), _shared_bytes(threads, a.dtype)
        mail.memset_async(0, blocks * self._mailbox_bytes)
        panel = rows + start * a.itemsize, pitch, height, width, start
        arguments = *panel, self.pivots.data.ptr, outcome, mail.ptr
        self._kernels.factor(
            (blocks,), (threads,), arguments, shared, enable_cooperative_groups=True
        )
        swapped = rows, pitch, columns, start, width, outcome
        self._kernels.swap((-(-columns // 32),), (_SWAPPING_THREADS,), swapped)
