"""The batched routines of cuBLAS and cuSOLVER. Calls use the current stream."""

from contextlib import nullcontext
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy_backends.cuda.libs import cublas, cusolver

from graphmgpu.backends import _augmented
from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.backends._batched import Batched, Op, Outcome
from graphmgpu.backends._cuda import _kernels, _scaling
from graphmgpu.backends._cuda._cublas import BlasHandle
from graphmgpu.backends._cuda._cusolver import PREFIXES, SolverHandle, require_zero
from graphmgpu.backends._sparse._embedding import uniform_like

_OPS = {"N": cublas.CUBLAS_OP_N, "T": cublas.CUBLAS_OP_T, "C": cublas.CUBLAS_OP_C}
_LOWER, _UPPER = cublas.CUBLAS_FILL_MODE_LOWER, cublas.CUBLAS_FILL_MODE_UPPER
#: Eigenvectors whose inner products are off by more rounding units than this are made again.
_MOST_LOST_UNITS = 100
#: From this order on, and up to so many bytes, an SVD is made from the augmented matrix.
_AUGMENTED_FROM, _MOST_AUGMENTED = 64, 2**32


def _routine(library: Any, name: str, a: Tile) -> Any:
    return getattr(library, f"{PREFIXES[a.dtype.char]}{name}Batched")


def _column_major(a: Tile, copy: bool) -> tuple[Tile, Tile]:
    """The stack with column-major matrices, and the address of each."""
    stored = a.swapaxes(1, 2).astype(a.dtype, order="C", copy=copy)
    offsets = cupy.arange(len(a), dtype=np.int64) * (stored.nbytes // len(a))
    return stored.swapaxes(1, 2), offsets + stored.data.ptr


def _near_one(a: Tile, out: Tile | None = None) -> tuple[Tile, Tile]:
    """Each matrix over a power of two, as LAPACK's SVD scales it, and those powers."""
    if not a.size:
        return a, cupy.ones((), a.real.dtype)
    # CuPy gives each result of a reduction one block of threads, which is slow for a whole matrix.
    info, largest = np.finfo(a.dtype), abs(a).max(axis=-1).max(axis=-1)
    exponents = cupy.frexp(largest)[1].clip(info.minexp, info.maxexp - 3)
    scales = cupy.ldexp(cupy.ones_like(largest), exponents)[..., None]
    return cupy.multiply(a, 1 / scales[..., None], out=out), scales


def _is_one_matrix(a: Tile) -> bool:
    """Others are left to CuPy, which reads cuSOLVER's status only under `errstate`."""
    return bool(a.ndim == 2 and a.size)


def _suits_augmenting(a: Tile) -> bool:
    """No plan counts that method's workspace, so it may take only a small part of the budget."""
    limit, n = cupy.get_default_memory_pool().get_limit() or _MOST_AUGMENTED * 8, a.shape[1]
    size = _augmented.SQUARES * n * n * a.itemsize
    return bool(n >= _AUGMENTED_FROM and size <= min(limit // 8, _MOST_AUGMENTED))


class CudaBatched(Batched):
    def __init__(self, blas: BlasHandle, solver: SolverHandle) -> None:
        self._blas, self._solver = blas, solver

    def gesv(self, a: Tile, b: Tile) -> Outcome | None:
        if max(b.shape[1:]) > _kernels.SMALL_ORDER:
            return None
        x, singular, rcond = _kernels.small_solve(a, b)
        return Outcome(x, singular=singular, rcond=rcond)

    def getrf(self, a: Tile) -> tuple[Tile, Tile]:
        count, rows, columns = a.shape
        n = max(rows, columns)  # cuBLAS takes only squares, and no pivot comes from added zeros
        square = cupy.zeros((count, n, n), a.dtype).swapaxes(1, 2)
        square[:, :rows, :columns] = a
        lu, places = _column_major(square, copy=False)
        pivots, statuses = cupy.empty((count, n), np.int32), cupy.empty(count, np.int32)
        arrays = places.data.ptr, n, pivots.data.ptr, statuses.data.ptr
        with _scaling.for_lu(lu, cupy.empty) as has_nan:
            _routine(cublas, "getrf", a)(self._blas.handle, n, *arrays, count)
        # The search for pivots can drop a NaN, and leave numbers that look like an answer.
        cupy.copyto(lu, np.nan, where=has_nan[:, None, None])
        return lu[:, :rows, :columns], (pivots[:, : min(rows, columns)] - 1).clip(0, rows - 1)

    def getrs(self, lu: Tile, pivots: Tile, b: Tile, op: Op) -> Tile:
        (lu, factors), (x, solutions) = _column_major(lu, copy=False), _column_major(b, copy=True)
        (count, n, width), status = b.shape, np.zeros(1, np.int32)
        rows = (pivots + 1).astype(np.int32, order="C", copy=False)
        arrays = factors.data.ptr, n, rows.data.ptr, solutions.data.ptr, n, status.ctypes.data
        with _scaling.for_substitution(lu, x, False, op != "N"):
            _routine(cublas, "getrs", lu)(self._blas.handle, _OPS[op], n, width, *arrays, count)
        return x

    def potrf(self, a: Tile, lower: bool) -> tuple[Tile, Tile]:
        # The transpose of A has A's upper triangle for its lower one, and that of U for L.
        a = a if lower else a.swapaxes(1, 2)
        (factor, places), (count, n, _) = _column_major(a, copy=True), a.shape
        statuses = cupy.empty(count, np.int32)
        arrays = places.data.ptr, n, statuses.data.ptr
        with _scaling.for_cholesky(factor):
            _routine(cusolver, "potrf", a)(self._solver.ready(), _LOWER, n, *arrays, count)
            _kernels.note_failures(factor, statuses)
        return factor if lower else factor.swapaxes(1, 2), statuses

    def trsm(self, a: Tile, b: Tile, lower: bool, op: Op, unit: bool = False) -> Tile:
        (a, triangles), (x, solutions) = _column_major(a, copy=False), _column_major(b, copy=True)
        (count, n, width), one = b.shape, np.ones((), b.dtype)
        diagonal = cublas.CUBLAS_DIAG_UNIT if unit else cublas.CUBLAS_DIAG_NON_UNIT
        form = cublas.CUBLAS_SIDE_LEFT, _LOWER if lower else _UPPER, _OPS[op], diagonal
        arrays = one.ctypes.data, triangles.data.ptr, n, solutions.data.ptr, n
        with nullcontext() if unit else _scaling.for_substitution(a, x, lower, op != "N"):
            _routine(cublas, "trsm", a)(self._blas.handle, *form, n, width, *arrays, count)
        return x

    def qr(self, a: Tile) -> tuple[Tile, Tile]:
        if not _is_one_matrix(a):
            with cupyx.errstate(linalg="raise"):
                return super().qr(a)
        tau = self._solver.geqrf(q := a.T.copy().T)
        q, r = q[:, : len(tau)], cupy.triu(q[: len(tau)])
        self._solver.orgqr(q, tau)
        return q, r

    def r_factor(self, a: Tile) -> Tile:
        if not _is_one_matrix(a):
            with cupyx.errstate(linalg="raise"):
                return super().r_factor(a)
        self._solver.geqrf(r := a.T.copy().T)
        return cupy.triu(r[: min(a.shape)])

    def svd(self, a: Tile) -> tuple[Tile, Tile, Tile]:
        a, scales = _near_one(a)
        if not _is_one_matrix(a):
            with cupyx.errstate(linalg="raise"):
                u, s, vh = super().svd(a)
            return u, s * scales, vh
        wide = len(a) < a.shape[1]
        if _suits_augmenting(a := a.T if wide else a):
            u, s, vh = _augmented.svd(self, a)
        else:
            s, vh = self._solver.gesvd(u := cupy.asfortranarray(a), True)
        return (vh.T, s * scales, u.T) if wide else (u, s * scales, vh)

    def singular_values(self, a: Tile) -> Tile:
        a, scales = _near_one(a)
        if not _is_one_matrix(a):
            with cupyx.errstate(linalg="raise"):
                return super().singular_values(a) * scales
        if _suits_augmenting(a := a.T if len(a) < a.shape[1] else a):
            return _augmented.singular_values(self, a) * scales
        return self._solver.gesvd(cupy.asfortranarray(a), False)[0] * scales

    def eigh(self, a: Tile, vectors: bool) -> tuple[Tile, Tile]:
        given, epsilon = a, float(np.finfo(a.dtype).eps)
        a, scales = _near_one(given, out=cupy.empty(a.shape, a.dtype))
        if a.dtype.kind == "c":  # cuSOLVER reads by columns, and so sees the conjugate
            cupy.conjugate(a, out=a)
        w, failed = self._checked_syevd(a, vectors)
        for at in np.flatnonzero(failed).tolist():
            a[at] = given[at].conj() * (1 / scales[at]) + epsilon / 2 * uniform_like(a[at].real)
            w[at : at + 1], again = self._checked_syevd(a[at : at + 1], vectors)
            require_zero(again[0], "syevd", a[at])
        w.sort()  # cuSOLVER may leave values out of order that differ by rounding errors
        return w * scales, a.swapaxes(1, 2) if vectors else None

    def _checked_syevd(self, a: Tile, vectors: bool) -> tuple[Tile, HostArray]:
        """The eigenvalues, and for each matrix whether cuSOLVER has failed on it.

        If a matrix has exactly a low rank, its reduction can shrink columns until they underflow.
        cuSOLVER then does not converge, or its vectors are not orthonormal. Noise as small as a
        rounding error prevents that.
        """
        w, failed = self._solver.syevd(a, vectors)
        if vectors and a.size:
            n, info = a.shape[1], np.finfo(a.dtype)
            probe = cupy.asarray(np.cos(np.arange(n)), a.dtype)
            errors = abs((a @ probe).conj()[:, None] @ a - probe)[:, 0].max(axis=1)
            failed |= ~(errors <= _MOST_LOST_UNITS * n**0.5 * float(info.eps))
        return w, failed.get()
