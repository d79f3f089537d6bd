"""The launchers of the kernels beside this file. They use the current stream."""

from functools import cache, partial
from importlib.resources import files
from math import ceil
from typing import Any

import cupy
import numpy as np

from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.backends._cuda._kernels import attributes, c_type
from graphmgpu.program._dtypes import DType

# These repeat constants of chase_bulges.cu and panel_qr.cu.
_PARTS, _PANEL_THREADS = 4, 512
_LANES, _THREADS = 32, 128
#: With fewer rows, a thread block updates them sooner, but more blocks must exchange their sums.
_LEAST_SHARE = 128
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
    code = "".join((files(__package__) / x).read_text("utf-8") for x in ("common.cuh", file))
    module = cupy.RawModule(code=code, options=("--std=c++17",), name_expressions=names)
    return {name: module.get_function(name) for name in names}


def band_kernel(name: str, dtype: DType, width: int) -> Any:
    instance = f"{name}<{c_type(dtype)}, {c_type(np.finfo(dtype).dtype)}, {width}>"
    return _compiled(f"{name}.cu", instance)[instance]


def secular_kernels() -> dict[str, Any]:
    return _compiled("secular.cu", *_SECULAR)


class PanelQR:
    def __init__(self, dtype: DType, width: int) -> None:
        kernel, has = band_kernel("panel_qr", dtype, width), attributes()
        self._room = has["MaxSharedMemoryPerBlockOptin"] - kernel.shared_size_bytes
        kernel.max_dynamic_shared_size_bytes = self._room
        self._launch = partial(kernel.kernel, enable_cooperative_groups=True)
        self._blocks, self._epsilon = has["MultiProcessorCount"], np.finfo(dtype).eps
        self._mail = cupy.empty((2, self._blocks + 1, width), dtype)

    def factor(self, panel: Tile, v: Tile, stored: Tile, taus: Tile) -> None:
        """The panel becomes X, for which Q^H is I - X V^H. `stored` gets what geqrf would leave."""
        height, width = panel.shape
        share = max(_LEAST_SHARE, ceil(height / self._blocks))
        cached = (size := share * width * panel.itemsize) <= self._room
        pitches = (np.int64(x // panel.itemsize) for x in (panel.strides[1], stored.strides[0]))
        arrays = panel, v, next(pitches), stored, next(pitches), taus
        rows = np.int32(height), np.int32(share), np.bool_(cached)
        arguments = *arrays, *rows, self._epsilon, self._mail, cupy.zeros(1, np.int32)
        self._launch((ceil(height / share),), (_PANEL_THREADS,), arguments, size * cached)


def chase_bulges(band: Tile, reflectors: Tile, blocks: int) -> None:
    n, width, info = len(band), band.shape[1] // 2, np.finfo(band.dtype)
    pitch, counts = reflectors.strides[0] // band.itemsize, cupy.zeros(n + 1, np.int32)
    arguments = band, reflectors, np.int64(pitch), np.int32(n), info.eps**4, counts
    band_kernel("chase_bulges", band.dtype, width)((blocks,), (_PARTS * width,), arguments)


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
