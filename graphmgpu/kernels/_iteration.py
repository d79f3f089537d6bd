"""The tasks that run a whole iteration on one device.

They are given each *map* of the iteration, such as its matrix, in one of four forms: a block of
sparse rows, a dense block, a sparse triangle to solve with, or a function of NumPy arrays.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from typing import Any

import numpy as np

from graphmgpu.backends._base import Stream, Tile
from graphmgpu.backends._sparse._base import SlicedRows
from graphmgpu.backends._sparse._kernels import multiply
from graphmgpu.backends._vectors._base import vector_kernels
from graphmgpu.iterative._gmres import table_shape
from graphmgpu.iterative._goal import Outcome, Request
from graphmgpu.iterative._lanczos import Wanted, lanczos
from graphmgpu.iterative._loops import (
    SCALARS,
    Loop,
    Orthogonalize,
    Product,
    basis_vector,
    with_product,
)
from graphmgpu.iterative._spaces import Small, Vectors
from graphmgpu.kernels import _tall_blocks
from graphmgpu.kernels._sparse_blocks import SparseBlock, cached_block
from graphmgpu.kernels._sparse_solves import Values, cached_factor
from graphmgpu.program._dtypes import DType
from graphmgpu.program._steps import Form
from graphmgpu.runtime.dask._long_tasks import reporting
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.device._queue import Queue
from graphmgpu.runtime.tasks._output import Output
from graphmgpu.runtime.tasks._staging import Stager, copy_of
from graphmgpu.runtime.tasks._views import BlockView, LazyView

Launch = Callable[[], object]
#: How many flops of a small eigenproblem on the host take as long as an entry of a product does.
_ENTRY_COST = 0.1, 5e-4  # on a CPU and on a GPU


class _Task:
    """A queue, with the maps on its device."""

    def __init__(self, queue: Queue, maps: Sequence[Any], dtype: DType) -> None:
        self.queue, self.maps, self.dtype = queue, maps, dtype
        self.runs_ahead = queue.backend.asynchronous and not any(map(callable, maps))
        self.report: Callable[[float], None]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function gets the stream first."""
        with self.queue.computing() as stream:
            return stream.call(function, stream, *arguments)

    def fetch(self, array: Tile) -> Small:
        return np.array(self.queue.read_back(array))

    def count_product(self, a: Any, columns: int) -> None:
        self.queue.flops += _entries(a) * columns * (8 if self.dtype.kind == "c" else 2)


def _entries(a: Any) -> int:
    return len(a.rows.values) if isinstance(a, SlicedRows) else prod(getattr(a, "shape", (0,)))


@contextmanager
def _task(name: str, form: Form, given: Sequence[Any]) -> Iterator[_Task]:
    own, maps = device(form.on_device), [x.open() if isinstance(x, LazyView) else x for x in given]
    with ExitStack() as stack:
        with own.cache.lock:
            cached: dict[type, Any] = {SparseBlock: cached_block, Values: cached_factor}
            maps = [cached[type(x)](x, own) if type(x) in cached else x for x in maps]
            queue = stack.enter_context(own.queue())
        for at, x in enumerate(maps):
            if isinstance(x, BlockView):
                maps[at] = stack.enter_context(Stager(queue, prod(x.shape), form.dtype).load(x))
        queue.keep(maps)
        task = _Task(queue, maps, form.dtype)
        task.report = stack.enter_context(reporting(name))
        yield task


def _on_host(function: Callable[[Small], Small], x: Tile) -> Tile:
    """Called on the stream that has made x."""
    y = function(x.copy() if isinstance(x, np.ndarray) else x.get())
    return np.asarray(np.ascontiguousarray(y, x.dtype), like=x)


class _DeviceVectors:
    def __init__(self, task: _Task, vectors: dict[str, Tile], restart: int) -> None:
        queue, self._task, self._vectors = task.queue, task, vectors
        self.size, self.dtype, self.report = len(vectors["b"]), task.dtype, task.report
        self.is_preconditioned = len(task.maps) > 1
        self.runs_ahead = task.runs_ahead
        self._maps: Mapping[str, Sequence[Any]] = {"A": task.maps[:1], "M": task.maps[1:]}
        wide, columns = np.result_type(self.dtype, float), restart and restart + 1
        self._scalars = queue.empty((SCALARS,), wide)
        self._table = queue.empty(table_shape(restart), wide)
        self._basis = queue.empty((columns, self.size), self.dtype)
        vectors |= {basis_vector(at): self._basis[at] for at in range(columns)}
        arguments = queue.backend.asynchronous, self.dtype, columns, queue.empty
        self._kernels = task.call(lambda _: vector_kernels(*arguments))
        self._launches: dict[Loop | Orthogonalize, list[Launch]] = {}

    def _vector(self, name: str) -> Tile:
        if name not in self._vectors:
            self._vectors[name] = self._task.queue.empty((self.size,), self.dtype)
        return self._vectors[name]

    def run(self, loops: Sequence[Loop | Orthogonalize]) -> None:
        self._task.call(self._run, loops)
        products = sum(
            1 for x in loops if isinstance(x, Loop) and x.product and x.product[0] == "A"
        )
        self._task.count_product(self._task.maps[0], products)

    def _run(self, stream: Stream, loops: Sequence[Loop | Orthogonalize]) -> None:
        for loop in loops:
            if loop not in self._launches:
                self._launches[loop] = [*self._prepared(stream, loop)]
            for launch in self._launches[loop]:
                launch()

    def _prepared(self, stream: Stream, loop: Loop | Orthogonalize) -> Iterator[Launch]:
        kernels, table = self._kernels, self._table
        if isinstance(loop, Orthogonalize):
            j, basis = loop.column, self._basis
            yield partial(kernels.project, basis[: j + 2], table[j])
            yield partial(kernels.substitute, table, j)
            weights, square = table[j, 1, : j + 2], table[j, 0, j + 1 : j + 2]
            yield partial(kernels.subtract, basis[: j + 1], weights, basis[j + 1], square)
            return
        for name in *loop.read, *loop.written:
            self._vector(name)
        if not loop.product:
            yield kernels.launcher(loop, self._vectors, self._scalars, None)
            return
        matrix, source, target = loop.product
        for at, a in enumerate(maps := self._maps[matrix], 1):
            own = Product(matrix, source, target if at == len(maps) else f"between{at % 2}")
            x, y, source = self._vector(source), self._vector(own.target), own.target
            rest = loop if at == len(maps) and (loop.updates or loop.sums or loop.ending) else None
            if isinstance(a, SlicedRows):
                yield kernels.launcher(with_product(rest, own), self._vectors, self._scalars, a)
                continue
            yield self._applying(stream, a, x, y)
            if rest:
                yield kernels.launcher(with_product(rest, None), self._vectors, self._scalars, None)

    def _applying(self, stream: Stream, a: Any, x: Tile, y: Tile) -> Launch:
        if hasattr(a, "solve"):  # its scratch is allocated and freed in the order of the stream
            return partial(a.solve, x, y, False, partial(_tall_blocks.empty, x))
        if callable(a):
            return lambda: np.copyto(y, _on_host(a, x))
        return partial(stream.gemm, 1, a, x[:, None], 0, y[:, None])

    def read(self) -> Small:
        return self._task.fetch(self._scalars)

    def write(self, scalars: Small) -> None:
        self._task.call(lambda _: np.copyto(self._scalars, np.asarray(scalars, like=self._scalars)))

    def gram_schmidt_table(self) -> Small:
        return self._task.fetch(self._table)

    def advance(self, weights: Small) -> None:
        def subtract(_: Stream) -> None:
            own, unused = (
                np.asarray(np.append(-weights, 1), like=self._table),
                self._table[0, 0, :1],
            )
            self._kernels.subtract(self._basis[: len(weights)], own, self._vectors["x"], unused)

        self._task.call(subtract)

    def solution(self) -> Small:
        return self._task.fetch(self._vectors["x"])


def solve_system(
    forms: tuple[Form, Form],
    name: str,
    method: Callable[[Vectors, Request], Outcome],
    request: Request,
    b: LazyView,
    x0: LazyView | None,
    *maps: Any,
) -> tuple[Tile, Small]:
    """x, and the outcome. The first map is the matrix, and the others are the preconditioner."""
    with _task(name, form := forms[0], maps) as task:
        queue = task.queue
        x = copy_of(queue, x0, form.dtype) if x0 else queue.empty(form.shape, form.dtype)
        if not x0:
            task.call(lambda stream: stream.combine(x, 0))
        vectors = {"b": copy_of(queue, b, form.dtype), "x": x}
        outcome = method(_DeviceVectors(task, vectors, request.restart), request)
        return Output(queue, x, form).close(), np.array(outcome, forms[1].dtype)


class _DeviceBlocks:
    """Its blocks are allocated and freed in the order of the compute stream."""

    def __init__(self, task: _Task, shape: tuple[int, int]) -> None:
        self._task, self.shape, self.dtype, self.report = task, shape, task.dtype, task.report
        entries = max(_entries(task.maps[0]), shape[0]) + 100 * shape[0]  # with its Gram-Schmidt
        self.product_cost = entries * _ENTRY_COST[task.queue.backend.asynchronous]
        self.runs_ahead = task.runs_ahead

    def random(self, rows: int, columns: int, seed: int) -> Tile:
        return self._task.call(partial(_tall_blocks.random, seed, columns, self.dtype, range(rows)))

    def product(self, x: Tile, adjoint: bool) -> Tile:
        self._task.count_product(self._task.maps[0], x.shape[1])
        return self._task.call(self._product, x, adjoint)

    def _product(self, stream: Stream, x: Tile, adjoint: bool) -> Tile:
        maps = self._task.maps
        if callable(a := maps[-1] if adjoint else maps[0]):
            return _on_host(a, x)
        y = _tall_blocks.empty(x, (self.shape[adjoint], x.shape[1]))
        if isinstance(a, SlicedRows):
            multiply(self._task.queue.backend.asynchronous, a.rows, x, y, a.slices)
        elif adjoint:
            return _tall_blocks.gram(stream, x, a)
        else:
            stream.gemm(1, a, x, 0, y)
        return y

    def appended(self, basis: Sequence[Tile], x: Tile, room: int) -> list[Tile]:
        """A basis is the first columns of one array, so that one BLAS call reads it all."""

        def append(stream: Stream) -> Tile:
            known = basis[0].shape[1] if basis else 0
            rows = basis[0].base if basis else _tall_blocks.empty(x, (room, len(x)))
            longer = rows[: known + x.shape[1]].T
            stream.copy(longer[:, known:], x)
            return longer

        return [self._task.call(append)]

    def gram(self, blocks: Sequence[Tile], w: Tile) -> Small:
        return self._task.fetch(self._task.call(_tall_blocks.gram, w, *blocks))

    def combine(self, blocks: Sequence[Tile], weights: Small) -> Tile:
        return self._task.call(partial(_tall_blocks.combination, weights), *blocks)


def find_leading(
    forms: tuple[Form, ...], name: str, wanted: Wanted, shape: tuple[int, int], *maps: Any
) -> tuple[Tile, ...]:
    """The vectors, the values and the residual. Unless the matrix is dense, its adjoint follows."""
    with _task(name, forms[0], maps) as task:
        queue, columns = task.queue, wanted.columns(shape[1])
        device(forms[0].on_device).make_room(columns * sum(shape) * task.dtype.itemsize)
        values, vectors, residual = lanczos(_DeviceBlocks(task, shape), wanted)
        tiles = [queue.empty(form.shape, form.dtype) for form in forms[:-1]]
        queue.fill(tiles[-1], BlockView.of(values))
        for tile, block in zip(tiles, vectors, strict=False):
            task.call(lambda _, *pair: np.copyto(*pair), tile, block)
        closed = (Output(queue, *pair).close() for pair in zip(tiles, forms, strict=False))
        return *closed, np.array([residual])
