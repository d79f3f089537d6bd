"""Operations that copy tiles, or hand small arrays to a function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from graphmgpu.kernels import _copies, _vectors
from graphmgpu.kernels._decompositions import on_copies
from graphmgpu.kernels._vectors import on_host
from graphmgpu.program._dtypes import DType
from graphmgpu.program._matrix import spans_of
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import URGENT, Effort, Mirroring, Shape
from graphmgpu.program.tiling._dense import for_distribution, for_rows, for_square_copy
from graphmgpu.program.tiling._edges import Tiling, edges_of

_CAVEAT = "The time of QR and the SVD on one device is not known, and is left out."
_ITERATING = "Iterations are counted with the steps that a random matrix takes."


def distribute(p: Program, x: Operand) -> None:
    """X in tiles on the devices that own them."""
    stack = x if x.ndim >= 2 else x.padded(1).with_axis(1)
    tiling = for_distribution(p.options, stack)
    X = p.input("x", stack, *tiling.edges)
    R = p.result(tiling, range(x.ndim), on_device=p.options.machine.cuda)
    for tile in product(*map(spans_of, tiling.edges)):
        p.tile(R[tile]).start(X[tile])


def download(p: Program, x: Operand) -> None:
    """Another operation's device tiles in host memory, each as soon as it is made."""
    tiling = Tiling(tuple(edges_of(chunks or ()) for chunks in x.chunks))
    X, R = p.input("x", x, *tiling.edges), p.result(tiling, on_device=False)
    for tile in product(*map(spans_of, tiling.edges)):
        p.call(R[tile], _copies.download, X[tile], effort=Effort(), priority=URGENT)


def part(
    p: Program, x: Operand, rows: range, columns: range, shown: Sequence[int] = (0, 1)
) -> None:
    """Some rows and columns of X. Axes that are not `shown` have length 1."""
    shape = tuple(len((rows, columns)[axis]) for axis in x.shown)
    own = replace(x, stored_shape=shape, stored_chunks=None, dtype=p.options.dtype)
    tiling = for_distribution(p.options, own)
    X = p.input("x", x, *for_rows(p.options, x, range(x.shape[0])).edges)
    R = p.result(tiling, shown)
    for i, j in product(R.rows, R.columns):
        p.tile(R[i, j]).start(X[rows[i.start : i.stop], columns[j.start : j.stop]])


def _usual_tiling(p: Program, shape: Shape) -> Tiling:
    return for_distribution(p.options, Operand(None, shape, p.options.dtype, False, (0, 1)))


def side_by_side(p: Program, *parts: Operand) -> None:
    """The columns of several matrices as one."""
    edges = edges_of(tuple(x.shape[1] for x in parts))
    tiling = _usual_tiling(p, (parts[0].shape[0], edges[-1]))
    inputs = [
        p.input(f"x{at}", x, *for_rows(p.options, x, range(x.shape[0])).edges)
        for at, x in enumerate(parts)
    ]
    R = p.result(tiling)
    for i, j in product(R.rows, R.columns):
        blocks = [
            X[i, range(max(j.start, own.start) - own.start, min(j.stop, own.stop) - own.start)]
            for X, own in zip(inputs, spans_of(edges), strict=True)
            if max(j.start, own.start) < min(j.stop, own.stop)
        ]
        owner = p.usual_owner(R[i, j])
        p.call(R[i, j], _copies.side_by_side, *blocks, owner=owner, effort=Effort())


def from_indices(p: Program, function: Callable[..., Any], shape: Shape) -> None:
    """A matrix whose entries are a function of their row and column numbers."""
    R = p.result(_usual_tiling(p, shape))
    for i, j in product(R.rows, R.columns):
        size = len(i) * len(j) * p.options.dtype.itemsize
        effort = Effort(touched=size, scratch=size, caveat=_ITERATING)
        p.call(R[i, j], _copies.from_indices, function, i.start, j.start, effort=effort)


def mirrored(p: Program, a: Operand, lower: bool, mirroring: Mirroring) -> None:
    """The whole of a symmetric or Hermitian matrix, from one of its triangles."""
    tiling = for_square_copy(p.options, a)
    A, R = p.input("a", a, *tiling.edges, triangular=True), p.result(tiling)
    for i, j in product(R.rows, R.columns):
        T = p.tile(R[i, j])
        if i == j:
            T.start(A[i, j]).mirror(lower, mirroring)
        elif (i.start > j.start) == lower:
            T.start(A[i, j])
        else:
            T.transpose(A[j, i], conjugate=mirroring == "hermitian")


def diagonal(p: Program, a: Operand) -> None:
    """The diagonal of a square matrix, in host memory."""
    rows = for_square_copy(p.options, a).inner
    A, R = p.input("a", a, rows, rows), p.result(Tiling((rows,)), on_device=False)
    for i in A.rows:
        p.call(R[(i,)], _vectors.diagonal, a.on_device, A[i, i])


def scalar(p: Program, function: Callable[..., Any], *arrays: Operand, on_device: bool) -> None:
    """A function of some small arrays, which it gets in NumPy."""
    blocks = [p.input(f"x{at}", x).whole for at, x in enumerate(arrays)]
    p.call(p.result(Tiling(()), on_device=on_device).whole, on_host, function, *blocks)


class ResultType(NamedTuple):
    """One result of `on_one_device`. What is None follows the program's options."""

    shape: Shape
    dtype: DType | None = None
    on_device: bool | None = None


def on_one_device(
    p: Program,
    function: Callable[..., Any],
    *arrays: Operand,
    gives: tuple[ResultType, ...],
    effort: Effort | None = None,
    owner: int | None = None,
) -> None:
    """A function of the device's stream and of copies of the arrays, in the dtype of the widest.
    If its `effort` is known, the device counts those flops and makes room for that scratch.
    """
    blocks = [p.input(f"x{at}", x).whole for at, x in enumerate(arrays)]
    dtype = np.result_type(p.options.dtype, *(x.dtype for x in arrays if x.shape))
    size = sum(prod(x.shape) for x in arrays) * dtype.itemsize
    kernel = partial(on_copies, effort=effort)
    if effort:
        effort = effort._replace(scratch=effort.scratch + size)
    else:
        effort = Effort(scratch=3 * size, caveat=_CAVEAT)
    results = [
        p.result(Tiling(tuple((0, n) for n in x.shape)), dtype=x.dtype, on_device=x.on_device).whole
        for x in gives
    ]
    p.call(results, kernel, function, dtype, *blocks, effort=effort, owner=owner)
