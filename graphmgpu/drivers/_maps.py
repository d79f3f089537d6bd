"""The linear maps of an iteration, and the choice between one task and all workers."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from graphmgpu.algorithms import _iteration
from graphmgpu.algorithms._copies import ResultType, distribute
from graphmgpu.algorithms._row_blocks import RowBlocks, kept_product
from graphmgpu.algorithms._sparse import sparse_solve
from graphmgpu.algorithms._sparse_parts import Parts
from graphmgpu.backends._base import HostArray
from graphmgpu.drivers._matrix import Matrix, job, options, run, run_all, wait
from graphmgpu.graph._array import as_array
from graphmgpu.graph._layers import lowered_now
from graphmgpu.graph._operand import private
from graphmgpu.graph._sparse import SparseView, StoredTriangle
from graphmgpu.plan._data import Generated
from graphmgpu.program._limits import require_size
from graphmgpu.program.sparse._blocks import Beside, fits_one_worker, for_vectors
from graphmgpu.program.tiling._edges import Edges
from graphmgpu.runtime.dask._context import current_client
from graphmgpu.runtime.dask._long_tasks import following

#: About so many tasks for each band of rows make one step.
_TASKS_PER_BAND = 20


class OnClient(NamedTuple):
    """A map that only the caller's process can apply, such as a SciPy `LinearOperator`."""

    shape: tuple[int, int]
    plain: Callable[[HostArray], HostArray]
    adjoint: Callable[[HostArray], HostArray]


Map = Matrix | SparseView | StoredTriangle | OnClient
#: A map as the workers have it.
Placed = Matrix | RowBlocks | Parts | Callable[[HostArray], HostArray]


def adjoint(a: Matrix | SparseView | OnClient) -> Matrix | SparseView | OnClient:
    return OnClient(a.shape[::-1], a.adjoint, a.plain) if isinstance(a, OnClient) else a.T.conj()


def _bytes_of(a: Map) -> int:
    """A task copies a dense matrix, unless that is one tile which it can read in place."""
    dtype = options().dtype
    if not isinstance(a, Matrix):
        return 0 if isinstance(a, OnClient) else a.nbytes(dtype)
    is_whole = all(len(along or "-") == 1 for along in a.chunks) and a.dtype == dtype
    is_near = a.on_device or (a.held and not options().machine.cuda)
    copies = 2 if is_near and not (is_whole and not a.conjugated) else 1
    return copies * prod(a.shape) * dtype.itemsize


class Placement:
    """Where the maps and the vectors of an iteration are."""

    def __init__(self, maps: Sequence[Map], rows: int, columns: int, needs_client: bool) -> None:
        """The vectors have so many `rows` and `columns` in all."""
        machine, dtype, tile = options().machine, options().dtype, options().tile
        sizes, self._per_row = [*map(_bytes_of, maps)], columns * dtype.itemsize
        require_size(_TASKS_PER_BAND * (rows // tile) if tile else 0)
        needs_client |= any(isinstance(a, OnClient) for a in maps)
        tiles = tile, *(a.stored.tile for a in maps if isinstance(a, SparseView))
        fits = fits_one_worker(sum(sizes) + rows * self._per_row, machine)
        fits &= not any(side and side < rows for side in tiles)
        self.is_one_task = fits and not (needs_client and job().context.clustered)
        self.maps = [
            self._placed(a, Beside(self._per_row, sum(sizes) - size), fits)
            for a, size in zip(maps, sizes, strict=True)
        ]

    def _placed(self, a: Map, beside: Beside, fits: bool) -> Placed:
        machine, dtype, tile = options().machine, options().dtype, options().tile
        if isinstance(a, SparseView):
            return a.blocks(dtype, beside, tile)
        if isinstance(a, StoredTriangle):
            return a.parts(dtype, 1 if fits else None)
        if isinstance(a, OnClient):
            return a.plain
        is_far = not a.on_device or isinstance(a.data, Generated)
        if is_far and not self.is_one_task and machine.can_keep(2 * _bytes_of(a)):
            return wait(run("to-device", options(), distribute, a))[0]
        return a

    def edges(self, rows: int) -> Edges:
        """Of the bands of vectors that are spread over the workers."""
        own = (a.edges for a in self.maps if isinstance(a, RowBlocks) and a.shape[0] == rows)
        machine, tile = options().machine, options().tile
        return next(own, None) or for_vectors(rows, Beside(self._per_row), machine, tile)


def times(a: Placed, x: Matrix) -> Matrix:
    if isinstance(a, Matrix):
        return a @ x
    if isinstance(a, RowBlocks):
        return Matrix.of(lowered_now(run("matmul-sparse", options(), kept_product, a, x)))
    if isinstance(a, Parts):
        return Matrix.of(
            lowered_now(run("solve-sparse", options(), sparse_solve, a, x, False, False))
        )
    return from_host(a(fetched(x)))


def fetched(x: Matrix) -> HostArray:
    """The result of an operation, in a new NumPy array."""
    return np.array(as_array(x))


def from_host(x: HostArray) -> Matrix:
    return Matrix.of(private(np.array(x, options().dtype, order="C"), job().context))


def in_one_task(
    label: str, kernel: Callable[..., Any], *arguments: Any, gives: Sequence[ResultType]
) -> list[Matrix]:
    """Run a kernel of `kernels._iteration` now, and keep its results."""
    with following(current_client()) as name:
        own = name, *arguments
        results = run_all(label, options(), _iteration.in_one_task, kernel, *own, gives=gives)
        lowered_now(results[0])
        return wait(*results, in_this_thread=True)
