"""Each backend's sparse kernels. numba and CuPy load slowly, so each waits until needed."""

import scipy.sparse

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.backends._sparse._base import Pattern, Rows, Slices, Triangle


def analyse(cuda: bool, triangle: Triangle, empty: Allocator | None = None) -> Pattern:
    """With `empty`, all that is kept comes from it, so that a budget holds. Without, the result
    may keep the triangle itself, and try cuSPARSE.
    """
    if not cuda:
        from graphmgpu.backends._sparse._cpu import CpuPattern

        return CpuPattern(triangle, empty)
    from graphmgpu.backends._cuda._sparse._autotuner import TunedPattern
    from graphmgpu.backends._cuda._sparse._factor import CudaPattern

    return CudaPattern(triangle, empty) if empty else TunedPattern(triangle)


def multiply(cuda: bool, a: Rows, b: Tile, c: Tile, slices: Slices | None = None) -> None:
    """c = a @ b, for row-major matrices of one dtype on the device."""
    if cuda:
        from graphmgpu.backends._cuda._sparse._product import multiply

        multiply(a, b, c, slices and slices.pieces)
    else:
        c[...] = scipy.sparse.csr_array(a[::-1], shape=(len(c), len(b))) @ b
