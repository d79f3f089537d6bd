"""cuSOLVER on column-major views. Calls use the current stream.

These are the routines of its 64-bit interface, for which CuPy has no bindings. The older ones count
a matrix's entries and their workspace in 32 bits.
"""

import ctypes
from ctypes import byref, c_byte, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
from cupy_backends.cuda.libs import cublas, cusolver

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.backends._cuda import _kernels, _scaling
from graphmgpu.backends._cuda._cublas import DATA_TYPES

PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_INT, _LONG = np.dtype(np.int32), np.dtype(np.int64)
_MOST_AT_ONCE = 2**14  # matrices of a stack

_spoil = cupy.ElementwiseKernel(
    "raw bool found, raw int32 status",
    "T a",
    'if (found[0] || status[0] < 0) a = T(nan(""))',
    "spoil",
)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cusolver").abs_path)


def _typed(a: Tile) -> tuple[Any, ...]:
    return DATA_TYPES[a.dtype.char], c_void_p(a.data.ptr)


def _pitch(a: Tile) -> int:
    return int(max(len(a), a.strides[1] // a.itemsize))


def _matrix(a: Tile) -> tuple[Any, ...]:
    return *_typed(a), c_int64(_pitch(a))


def _eigenproblem(n: int, a: Tile, w: Tile, vectors: bool) -> tuple[Any, ...]:
    job = cusolver.CUSOLVER_EIG_MODE_VECTOR if vectors else cusolver.CUSOLVER_EIG_MODE_NOVECTOR
    return job, cublas.CUBLAS_FILL_MODE_LOWER, c_int64(n), *_typed(a), c_int64(n), *_typed(w)


def require_zero(status: Tile, name: str, a: Tile) -> None:
    """A status that is an array on the device is waited for."""
    if code := int(status.item() if isinstance(status, cupy.ndarray) else status):
        raise np.linalg.LinAlgError(
            f"cuSOLVER's {name} has refused a {a.dtype} matrix of shape {a.shape}, or has not "
            f"converged on it (status {code}); use a CPU cluster for it"
        )


class SolverHandle:
    def __init__(self) -> None:
        self._handle, self._options = cusolver.create(), cusolver.createParams()

    def ready(self) -> int:
        cusolver.setStream(self._handle, cupy.cuda.get_current_stream().ptr)
        return int(self._handle)

    def _workspace(
        self, name: str, a: Tile, problem: tuple[Any, ...], count: int | None
    ) -> tuple[int, c_size_t, c_size_t]:
        """The query's status, and the routine's bytes on the device and on the host."""
        start = c_void_p(self.ready()), c_void_p(self._options), *problem
        kind, on_device, on_host = DATA_TYPES[a.dtype.char], c_size_t(), c_size_t()
        measure = getattr(_library(), f"cusolverDnX{name}_bufferSize")
        batch = [c_int64(count)] if count else []
        return measure(*start, kind, byref(on_device), byref(on_host), *batch), on_device, on_host

    def _run(
        self,
        name: str,
        a: Tile,
        empty: Allocator,
        *problem: Any,
        results: tuple[Any, ...] = (),
        count: int | None = None,
    ) -> Tile:
        """Returns the status that the routine leaves on the device. A batched one takes a `count`
        of matrices, and leaves a status for each.
        """
        refusal, on_device, on_host = self._workspace(name, a, problem, count)
        require_zero(refusal, name, a)
        work = empty((max(1, -(-on_device.value // a.itemsize)),), a.dtype)
        host_work, status = np.empty(on_host.value, np.uint8), empty((count or 1,), _INT)
        start = c_void_p(self.ready()), c_void_p(self._options), *problem, *results
        rooms = c_void_p(work.data.ptr), on_device, c_void_p(host_work.ctypes.data), on_host
        end = c_void_p(status.data.ptr), *([c_int64(count)] if count else [])
        routine = getattr(_library(), f"cusolverDnX{name}")
        require_zero(routine(*start, DATA_TYPES[a.dtype.char], *rooms, *end), name, a)
        return status

    def potrf(self, a: Tile, empty: Allocator) -> Tile:
        """Factors the lower triangle, which cuSOLVER does twice as fast as the upper."""
        problem = cublas.CUBLAS_FILL_MODE_LOWER, c_int64(len(a)), *_matrix(a)
        _kernels.note_failures(a[None], status := self._run("potrf", a, empty, *problem))
        return status

    def getrf(self, a: Tile, empty: Allocator) -> Tile:
        """The host does not wait for the status. A positive one is a zero on the diagonal, which
        callers look for, and a negative one spoils the factors as a NaN does.
        """
        pivots = empty((min(a.shape),), _LONG)
        problem = *map(c_int64, a.shape), *_matrix(a)
        with _scaling.for_lu(a[None], empty) as has_nan:
            status = self._run("getrf", a, empty, *problem, results=(c_void_p(pivots.data.ptr),))
        # Its search for pivots can drop a NaN, and leave numbers that look like an answer.
        _spoil(has_nan, status, a.T)
        return pivots

    def geqrf(self, a: Tile) -> Tile:
        """Householder's QR, in place. Returns the reflectors' factors."""
        tau = cupy.empty(min(a.shape), a.dtype)
        problem = *map(c_int64, a.shape), *_matrix(a), *_typed(tau)
        require_zero(self._run("geqrf", a, cupy.empty, *problem), "geqrf", a)
        return tau

    def orgqr(self, a: Tile, tau: Tile) -> None:
        """Q from the reflectors, in place. This routine has no 64-bit form."""
        name = PREFIXES[a.dtype.char] + ("ungqr" if a.dtype.kind == "c" else "orgqr")
        problem = self.ready(), *a.shape, len(tau), a.data.ptr, _pitch(a), tau.data.ptr
        size = getattr(cusolver, f"{name}_bufferSize")(*problem)
        work, status = cupy.empty(max(1, size), a.dtype), cupy.empty(1, _INT)
        getattr(cusolver, name)(*problem, work.data.ptr, size, status.data.ptr)
        require_zero(status, name, a)

    def gesvd(self, a: Tile, vectors: bool) -> tuple[Tile, Tile]:
        """S and Vh of a matrix that is not wide. With `vectors`, U takes the matrix's place."""
        n = a.shape[1]
        s = cupy.empty(n, np.finfo(a.dtype).dtype)
        vh = cupy.empty((n if vectors else 1, n), a.dtype).T
        jobs = map(c_byte, b"OS" if vectors else b"NN")
        problem = *jobs, *map(c_int64, a.shape), *_matrix(a), *_typed(s), *_matrix(a), *_matrix(vh)
        require_zero(self._run("gesvd", a, cupy.empty, *problem), "gesvd", a)
        return s, vh

    def syevd(self, a: Tile, vectors: bool) -> tuple[Tile, Tile]:
        """The eigenvalues of a dense stack of Hermitian matrices, by divide and conquer, and for
        each whether that has failed. With `vectors`, the eigenvectors take each matrix's place.
        """
        w, failed = cupy.empty(a.shape[:2], np.finfo(a.dtype).dtype), cupy.empty(len(a), bool)

        def problem(at: int) -> tuple[Any, ...]:
            return _eigenproblem(a.shape[1], a[at], w[at], vectors)

        step = self._eigenproblems_at_once(a, problem(0))
        for at in range(0, len(a), step):
            name, count = ("syevBatched", min(step, len(a) - at)) if step > 1 else ("syevd", None)
            status = self._run(name, a[at], cupy.empty, *problem(at), count=count)
            failed[at : at + step] = status != 0
        return w, failed

    def _eigenproblems_at_once(self, a: Tile, problem: tuple[Any, ...]) -> int:
        """The batched routine came with CUDA 12.6. Its workspace may be far larger than a stack of
        small matrices, and it refuses a long stack.
        """
        if len(a) == 1 or not hasattr(_library(), "cusolverDnXsyevBatched"):
            return 1
        limit = cupy.get_default_memory_pool().get_limit() or 2**62
        count, room = min(len(a), _MOST_AT_ONCE), max(4 * a.nbytes, min(limit // 16, 2**30))
        while count > 1:
            refusal, on_device, _ = self._workspace("syevBatched", a, problem, count)
            if not refusal and on_device.value <= room:
                break
            count //= 2
        return count
