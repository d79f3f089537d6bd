"""cuBLASXt, NVIDIA's own BLAS for operands in host memory."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_double, c_int, c_size_t, c_void_p
from typing import Any

from cupy.cuda import runtime
from cupy_backends.cuda.libs import cublas

from benchmarks import on_host, timing
from benchmarks.cases import Case

_BLOCKS = (4096, 8192, 11008, 16384)  # 8, 4, 3 and 2 to a side


def _call(name: str, *arguments: Any) -> None:
    library = ctypes.CDLL(f"libcublas.so.{runtime.runtimeGetVersion() // 1000}")
    if status := getattr(library, f"cublasXt{name}")(*arguments):
        raise RuntimeError(f"cublasXt{name} gave status {status}")


@contextmanager
def pinned(*arrays: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for array in arrays:
            runtime.hostRegister(array.ctypes.data, array.nbytes, 1)
            stack.callback(runtime.hostUnregister, array.ctypes.data)
        yield


def _seconds(handle: c_void_p, case: Case, a: Any, b: Any, out: Any) -> float:
    """The row-major arrays are seen transposed."""
    n, plain = c_size_t(case.n), cublas.CUBLAS_OP_N
    zero, one = byref(c_double(0)), byref(c_double(1))
    at_a, at_b, at_out = (c_void_p(x.ctypes.data) for x in (a, b, out))
    if case.kind == "matmul":
        product = plain, plain, n, n, n, one, at_b, n, at_a, n, zero, at_out, n
        return timing.once(lambda: _call("Dgemm", handle, *product))
    out[...] = b  # trsm works in place; the copy is not timed
    form = cublas.CUBLAS_SIDE_RIGHT, cublas.CUBLAS_FILL_MODE_UPPER, plain
    solve = *form, cublas.CUBLAS_DIAG_NON_UNIT, n, n, one, at_a, n, at_out, n
    return timing.once(lambda: _call("Dtrsm", handle, *solve))


def best(case: Case, a: Any, b: Any, out: Any, shrink: int) -> tuple[float, int]:
    """The faster of two runs at the best block size, and that size. The arrays must be pinned."""
    found = []
    for block in (size // shrink for size in _BLOCKS):
        handle = c_void_p()
        _call("Create", byref(handle))
        try:
            _call("DeviceSelect", handle, 1, byref(c_int(0)))
            _call("SetBlockDim", handle, block)
            times = [_seconds(handle, case, a, b, out) for _ in range(2)]
        finally:
            _call("Destroy", handle)
        timing.require(on_host.error(case, a, b, out), f"cuBLASXt, {case}")
        timing.log(f"cuBLASXt, blocks of {block}: {times}")
        found.append((min(times), block))
    return min(found)
