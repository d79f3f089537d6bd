"""What iterations do to a band of rows of their long vectors, in NumPy or CuPy.

Each function is called on a device's stream. It gets that stream, and arrays that it may change.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from graphmgpu.backends._base import HostArray, Stream, Tile, is_cupy
from graphmgpu.backends._sparse._embedding import uniform_at
from graphmgpu.backends._vectors._base import VectorKernels, vector_kernels
from graphmgpu.iterative._loops import Loop
from graphmgpu.program._dtypes import DType
from graphmgpu.runtime.device._process import device

_SEEDS = 2**22  # that `uniform_at` tells apart


def empty(like: Tile, shape: tuple[int, ...], dtype: DType | None = None) -> Tile:
    return np.empty_like(like, dtype, order="C", shape=shape)


def _kernels(like: Tile, columns: int = 0) -> VectorKernels:
    return vector_kernels(is_cupy(like), like.dtype, columns, partial(empty, like))


def random(seed: int, columns: int, dtype: DType, rows: range, _: Stream) -> Tile:
    like = device().backend.empty((0,), dtype)
    i, j = np.arange(rows.start, rows.stop, like=like), np.arange(columns, like=like)
    return uniform_at(seed % _SEEDS, i[:, None], j).astype(dtype)


def gram(stream: Stream, w: Tile, *blocks: Tile) -> Tile:
    """[blocks]^H W. Only the one block W is conjugated."""
    is_complex, edges = w.dtype.kind == "c", _edges(blocks)
    w, result = w.conj() if is_complex else w, empty(w, (edges[-1], w.shape[1]))
    for block, top, bottom in zip(blocks, edges, edges[1:], strict=False):
        stream.gemm(1, block.T, w, 0, result[top:bottom])
    return result.conj() if is_complex else result


def combination(weights: HostArray, stream: Stream, *blocks: Tile) -> Tile:
    first, edges = blocks[0], _edges(blocks)
    own = np.asarray(np.ascontiguousarray(weights, first.dtype), like=first)
    result = empty(first, (len(first), weights.shape[1]))
    for block, top, bottom in zip(blocks, edges, edges[1:], strict=False):
        stream.gemm(1, block, own[top:bottom], int(top > 0), result)
    return result


def _edges(blocks: Sequence[Tile]) -> list[int]:
    return [*accumulate((block.shape[1] for block in blocks), initial=0)]


def run_loop(loop: Loop, scalars: HostArray, _: Stream, *read: Tile) -> Tile | list[Tile]:
    """The vectors that a loop writes, and then the scalars if it has sums."""
    vectors = {name: np.empty_like(read[0]) for name in loop.written if name not in loop.read}
    vectors |= zip(loop.read, read, strict=True)
    own = np.array(scalars, like=read[0])
    _kernels(read[0]).launcher(loop, vectors, own, None)()
    results = [vectors[name] for name in loop.written] + [own] * bool(loop.sums)
    return results if results[1:] else results[0]


def projections(_: Stream, *basis: Tile) -> Tile:
    sums = empty(basis[0], (2, len(basis)), np.result_type(basis[0].dtype, float))
    _kernels(basis[0], len(basis)).project(np.stack(basis), sums)
    return sums


def subtracted(weights: HostArray, _: Stream, w: Tile, *basis: Tile) -> tuple[Tile, Tile]:
    """As `VectorKernels.subtract`: the new w, and its squared norm."""
    square = empty(w, (1,), weights.dtype)
    _kernels(w).subtract(np.stack(basis), np.array(weights, like=w), w, square)
    return w, square
