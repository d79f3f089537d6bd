"""The launchers of chase_bulges.cu and secular.cu. They use the current stream."""

from functools import cache
from importlib.resources import files
from math import ceil
from typing import Any

import cupy
import numpy as np

from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.backends._cuda._kernels import c_type
from graphmgpu.program._dtypes import DType

# These repeat constants of chase_bulges.cu and secular.cu.
_PARTS, _LANES = 4, 8
_THREADS = 128
#: Each pole is so far above the one before, at least, as a share of the matrix's norm.
_APART = 2.0**-80
_SECULAR = (
    "find_roots",
    "fit_weights",
    "find_lengths",
    "write_vectors<float>",
    "write_vectors<double>",
)


@cache
def _compiled(file: str, *names: str) -> dict[str, Any]:
    code = files(__package__).joinpath(file).read_text(encoding="utf-8")
    module = cupy.RawModule(code=code, options=("--std=c++17",), name_expressions=names)
    return {name: module.get_function(name) for name in names}


def chasing_kernel(dtype: DType, width: int) -> Any:
    name = f"chase_bulges<{c_type(dtype)}, {c_type(np.finfo(dtype).dtype)}, {width}>"
    return _compiled("chase_bulges.cu", name)[name]


def secular_kernels() -> dict[str, Any]:
    return _compiled("secular.cu", *_SECULAR)


def chase_bulges(band: Tile, reflectors: Tile, blocks: int) -> None:
    n, width, info = len(band), band.shape[1] // 2, np.finfo(band.dtype)
    pitch, counts = reflectors.strides[0] // band.itemsize, cupy.zeros(n + 1, np.int32)
    arguments = band, reflectors, np.int64(pitch), np.int32(n), info.eps**4, counts
    chasing_kernel(band.dtype, width)((blocks,), (_PARTS * width,), arguments)


class RankOneUpdate:
    """The eigenpairs of D + z z^T. The diagonal of D ascends, and no entry of z is zero."""

    def __init__(self, diagonal: HostArray, z: HostArray, norm: float) -> None:
        count = len(z)
        self._diagonal, weights = cupy.asarray(diagonal), cupy.asarray(z)
        self._origins, self._offsets = cupy.empty(count, np.int32), cupy.empty(count)
        self._weights, self._scales = cupy.empty(count), cupy.empty(count)
        poles = self._diagonal, np.int32(count), np.float64(_APART * norm)
        self._roots = *poles, self._origins, self._offsets
        self._launch("find_roots", count * _LANES, weights, np.float64(2 * z @ z))
        self._launch("fit_weights", count * _LANES, weights, self._weights)
        self._launch("find_lengths", count * _LANES, self._weights, self._scales)

    def _launch(self, name: str, threads: int, *arguments: Any) -> None:
        if threads:
            kernel = secular_kernels()[name]
            kernel((ceil(threads / _THREADS),), (_THREADS,), (*self._roots, *arguments))

    def eigenvalues(self) -> HostArray:
        return np.asarray((self._diagonal[self._origins] + self._offsets).get())

    def eigenvectors(self, rows: Tile, columns: range, dtype: DType) -> Tile:
        part = cupy.empty((len(rows), len(columns)), dtype)
        place = rows, np.int64(part.size), np.int32(columns.start), np.int32(len(columns))
        name = f"write_vectors<{c_type(dtype)}>"
        self._launch(name, part.size, self._weights, self._scales, *place, part)
        return part
