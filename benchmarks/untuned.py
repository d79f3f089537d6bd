"""Products at drawn orders and of data that decays, and solves of middle size, with no cluster."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import dask
import numpy as np

import graphmgpu as gm
from benchmarks import on_worker, timing
from graphmgpu.backends._cuda._cublas import BlasHandle

_SEED, _ORDERS, _SAMPLES = 2027, 5, 16
#: The dimension of a Gaussian kernel's points, which lie in the unit cube, and its length scale.
_KERNELS = (1, 0.05), (3, 0.3)
_NOISE = 1e-4  # on a kernel's diagonal


def _seconds(label: str, call: Callable[[], object], repeats: int) -> float:
    return timing.timed(label, lambda: (call(), on_worker.synchronize()), repeats).warm


def _normal(shape: tuple[int, ...], dtype: str, seed: int) -> Any:
    kind, rng = np.dtype(dtype), cupy.random.default_rng(seed)
    parts = 2 if kind.kind == "c" else 1
    return rng.standard_normal((*shape[:-1], parts * shape[-1]), kind.char.lower()).view(kind)


def _product(label: str, operands: list[Any], repeats: int) -> str:
    """It empties the list, so that only one copy of the operands is left at a time."""
    a, b = operands
    some = np.s_[:: len(a) // _SAMPLES]
    expected = a[some].get().astype(np.longdouble) @ b[:, some].get().astype(np.longdouble)
    native = partial(BlasHandle().gemm, 1, a, b, 0, cupy.empty_like(a))
    theirs = _seconds(f"cuBLAS, {label}", native, repeats)
    del a, b, native
    on_worker.trim()
    x, y = (gm.wait(gm.to_device(operands.pop(0))) for _ in range(2))
    on_worker.trim()
    ours = _seconds(label, lambda: gm.wait(gm.matmul(x, y)), repeats)
    timing.require(timing.distance(gm.wait(gm.matmul(x, y))[some, some], expected), label)
    return timing.compared(label, ours, theirs, theirs / ours)


def _kernel(n: int, dimension: int, scale: float) -> Any:
    points = cupy.random.default_rng(dimension).random((n, dimension))
    points = points[points[:, 0].argsort()]
    kernel = cupy.exp(sum((x[:, None] - x) ** 2 for x in points.T) / (-2 * scale**2))
    cupy.fill_diagonal(kernel, 1 + _NOISE)
    return kernel


def _solve(n: int, dtype: str, repeats: int) -> str:
    label, a, b = f"`solve`, {dtype}, n = {n}", _normal((n, n), dtype, 0), _normal((n,), dtype, 1)
    theirs = _seconds(f"CuPy, {label}", partial(cupy.linalg.solve, a, b), repeats)
    operands = gm.wait(gm.to_device(a), gm.to_device(b))
    ours = _seconds(label, lambda: gm.wait(gm.solve(*operands)), repeats)
    x, norm = gm.solve(*operands).compute(), cupy.linalg.norm
    timing.require(float(norm(a @ x - b) / norm(a) / norm(x)), label, 100 * np.finfo(dtype).eps)
    return timing.compared(label, ours, theirs, theirs / ours)


def report(shrink: int, repeats: int) -> Iterator[str]:
    yield timing.heading(repeats)
    yield "| job | graphmgpu | peer | speed against it |"
    yield "|---" * 4 + "|"
    for n in sorted(np.random.default_rng(_SEED).integers(20000, 45000, _ORDERS) // shrink):
        operands = [_normal((n, n), "float64", seed) for seed in (0, 1)]
        yield _product(f"matmul, n = {n}", operands, repeats)
    n = 15000 // shrink
    for dimension, scale in _KERNELS:
        kernel, name = _kernel(n, dimension, scale), f"Gaussian kernel in {dimension}D, n = {n}"
        operands = [cupy.linalg.cholesky(kernel), _normal((n, n), "float64", 0)]
        yield _product(f"{name}: its Cholesky factor times a normal matrix", operands, repeats)
        yield _product(f"{name}: squared", [kernel, kernel], repeats)
        with dask.config.set({"graphmgpu.arithmetic": "normwise"}):
            yield _product(f"{name}: squared, with `normwise`", [kernel, kernel], repeats)
    for dtype in "float32", "float64", "complex64", "complex128":
        yield _solve(14000 // shrink, dtype, repeats)
    on_worker.trim()
