"""cuBLAS on strided views, with no copies. Calls use the current stream.

cuBLAS is column-major: it sees a row-major matrix as that matrix's transpose.
"""

from functools import lru_cache

import numpy as np
from cupy_backends.cuda.libs import cublas

from graphmgpu.backends._base import HostArray, Tile, column_pitch, leading_dimension
from graphmgpu.program._dtypes import DType, Scalar

DATA_TYPES = {"f": 0, "d": 1, "e": 2, "F": 4, "D": 5}  # cudaDataType by NumPy type code
_INT8, _INT32 = 3, 10
_INTEGER_SCALES = np.array([0, 1], np.int32)
_TRSM = {"f": cublas.strsm, "d": cublas.dtrsm, "F": cublas.ctrsm, "D": cublas.ztrsm}
# Multiplying a complex infinity by one would make a NaN of it.
_GEAM = {np.dtype(np.float32): cublas.sgeam, np.dtype(np.float64): cublas.dgeam}


def _column_major(array: Tile) -> int | None:
    return column_pitch(array.shape, array.strides, array.itemsize)


def _orient(array: Tile, transposed: bool = False) -> tuple[int, int | None]:
    """The operation that turns what cuBLAS sees into this matrix or into its transpose, and its
    leading dimension.
    """
    return _orientation(array.shape, array.strides, array.itemsize, transposed)


# A recursive factorization makes hundreds of short products, and waits for the host in each.
@lru_cache(4096)
def _orientation(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, transposed: bool
) -> tuple[int, int | None]:
    plain, other = (column_pitch, leading_dimension)[:: -1 if transposed else 1]
    if pitch := plain(shape, strides, itemsize):
        return cublas.CUBLAS_OP_N, pitch
    return cublas.CUBLAS_OP_T, other(shape, strides, itemsize)


@lru_cache(64)
def _scales(alpha: Scalar, beta: Scalar, dtype: DType) -> tuple[HostArray, int, int]:
    """An array, which must be kept meanwhile, and the addresses of the two in it."""
    scales = np.array([alpha, beta], dtype)
    return scales, scales.ctypes.data, scales.ctypes.data + dtype.itemsize


class BlasHandle:
    """A cuBLAS handle in the default math mode, which never lowers precision to TF32."""

    def __init__(self) -> None:
        self.handle = cublas.create()

    def gemm(self, alpha: Scalar, a: Tile, b: Tile, beta: Scalar, c: Tile) -> None:
        """c = alpha * a @ b + beta * c, for matrices or for equally long stacks of them."""
        (c_op, c_pitch), (m, n), k = _orient(c), c.shape[-2:], a.shape[-1]
        if transposed := c_op == cublas.CUBLAS_OP_T:  # then c.T = b.T @ a.T
            a, b, m, n = b, a, n, m
        (a_op, a_pitch), (b_op, b_pitch) = _orient(a, transposed), _orient(b, transposed)
        _kept, alpha_at, beta_at = _scales(alpha, beta, c.dtype)
        stacked = c.ndim == 3

        def matrix(x: Tile, pitch: int | None) -> tuple[int | None, ...]:
            place = x.data.ptr, DATA_TYPES[x.dtype.char], pitch
            return (*place, x.strides[0] // x.itemsize) if stacked else place

        (cublas.gemmStridedBatchedEx if stacked else cublas.gemmEx)(
            self.handle,
            a_op,
            b_op,
            m,
            n,
            k,
            alpha_at,
            *matrix(a, a_pitch),
            *matrix(b, b_pitch),
            beta_at,
            *matrix(c, c_pitch),
            *c.shape[:-2],
            cublas.CUBLAS_COMPUTE_64F if c.dtype.char in "dD" else cublas.CUBLAS_COMPUTE_32F,
            cublas.CUBLAS_GEMM_DEFAULT,
        )

    def int8_gemm(self, a: int, b: int, c: int, m: int, n: int, k: int, pitch: int) -> None:
        """c = a @ b.T at these addresses, from int8 to int32. All are row-major, and c is dense."""
        zero, one = _INTEGER_SCALES.ctypes.data, _INTEGER_SCALES[1:].ctypes.data
        operations = cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N
        operands, result = (b, _INT8, pitch, a, _INT8, pitch), (c, _INT32, n)
        how = cublas.CUBLAS_COMPUTE_32I, cublas.CUBLAS_GEMM_DEFAULT
        cublas.gemmEx(self.handle, *operations, n, m, k, one, *operands, zero, *result, *how)

    def try_transposing(self, target: Tile, source: Tile) -> bool:
        """target = source, if one is row-major and one column-major. CuPy is slower at that."""
        geam = _GEAM.get(target.dtype)
        alike = (source.shape, source.dtype) == (target.shape, target.dtype)
        if not (geam and alike and target.ndim == 2 and min(target.shape) > 1):
            return False
        if not _column_major(target):
            target, source = target.T, source.T
        pitch, source_pitch = _column_major(target), _column_major(source.T)
        if not (pitch and source_pitch):
            return False
        (_kept, one, zero), place = _scales(1, 0, target.dtype), (target.data.ptr, pitch)
        operations = cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N
        addends = one, source.data.ptr, source_pitch, zero, *place
        geam(self.handle, *operations, *target.shape, *addends, *place)
        return True

    def trsm(self, a: Tile, x: Tile, lower: bool, unit: bool) -> None:
        """x = inv(a) @ x."""
        side = cublas.CUBLAS_SIDE_LEFT
        if not _column_major(x):
            side, a, x, lower = cublas.CUBLAS_SIDE_RIGHT, a.T, x.T, not lower
        op, pitch = _orient(a)
        stored_lower = lower == (op == cublas.CUBLAS_OP_N)
        _kept, one, _ = _scales(1, 0, x.dtype)
        _TRSM[x.dtype.char](
            self.handle,
            side,
            cublas.CUBLAS_FILL_MODE_LOWER if stored_lower else cublas.CUBLAS_FILL_MODE_UPPER,
            op,
            cublas.CUBLAS_DIAG_UNIT if unit else cublas.CUBLAS_DIAG_NON_UNIT,
            *x.shape,
            one,
            a.data.ptr,
            pitch,
            x.data.ptr,
            _column_major(x),
        )
