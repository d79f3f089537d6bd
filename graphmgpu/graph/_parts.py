"""The parts of a sparse triangle, and the blocks of a sparse matrix, on the workers."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Self

from distributed import Client, Future, wait

from graphmgpu.algorithms._kept_values import KeptValues
from graphmgpu.algorithms._row_blocks import RowBlocks
from graphmgpu.algorithms._sparse_parts import Parts
from graphmgpu.backends._base import is_cupy
from graphmgpu.backends._sparse._base import Rows, Triangle
from graphmgpu.backends._sparse._rows import on_host
from graphmgpu.graph._executor import executor
from graphmgpu.graph._lowering import Lowering
from graphmgpu.graph._operand import private
from graphmgpu.program._dtypes import DType
from graphmgpu.program._program import Options, Program
from graphmgpu.program._steps import Value
from graphmgpu.program.passes._schedule import schedule
from graphmgpu.program.sparse._parts import analysis_bytes, kept_bytes
from graphmgpu.program.tiling._edges import Edges
from graphmgpu.runtime.dask._context import context_of
from graphmgpu.runtime.dask._progress import counting_tasks
from graphmgpu.runtime.device._process import device


class _OnWorkers(KeptValues):
    def _join(self, client: Client | None, dtype: DType) -> None:
        self.client, self.context = client, context_of(client)
        self._options = Options(self.context.machine, dtype)
        self._private = partial(private, context=self.context)

    def _keep(self, add: Callable[[Program], Value]) -> object:
        """Start on a value. Returns its future, or without a cluster the value itself."""
        value = add(program := Program(self._options))
        lowered = Lowering(program, schedule(program), [f"sparse-{uuid.uuid4().hex}"])
        tasks, key = lowered.tasks.by_key, lowered.key_of(value)
        return executor(self.client, brief=True, wait=False)(tasks, key)

    def serves(self, client: Client | None) -> bool:
        """Not another cluster, nor one that has been restarted since or has given up on a part."""
        states = {getattr(each, "status", None) for each in self._kept.values()}
        return client is self.client and not states & {"cancelled", "error"}

    def _await_kept(self) -> None:
        futures = [each for each in self._kept.values() if isinstance(each, Future)]
        if self.client and not self.client.asynchronous:
            with counting_tasks(self.client):
                wait(futures)
            for future in futures:
                if future.status == "error":
                    future.result()


def fits_own_gpu(rows: int, entries: int, itemsize: int) -> bool:
    """Whether this process's GPU has ample room for a plain and an analysed copy of a triangle."""
    machine = context_of(None).machine
    size = 2 * kept_bytes(rows, entries, itemsize, True) + analysis_bytes(rows, entries, itemsize)
    return machine.cuda and machine.is_lone_with_room(device().bytes_in_use + 2 * size)


def where_needed(triangle: Triangle, count: int | None, client: Client | None) -> Triangle:
    """A triangle stays on a GPU that is to solve it whole. Only the host can cut or send it."""
    values = triangle.rows.values
    is_whole = is_cupy(values) and not client and count in (None, 1)
    if is_whole and fits_own_gpu(triangle.n, len(values), values.itemsize):
        device().backend.join_caller()  # tasks in other threads will read it
        return triangle
    return triangle._replace(rows=on_host(triangle.rows))


class PlacedParts(_OnWorkers, Parts):
    def __init__(
        self, triangle: Triangle, count: int | None, client: Client | None, kept: bool
    ) -> None:
        self._join(client, triangle.rows.values.dtype)
        triangle = where_needed(triangle, count, client)
        super().__init__(triangle, count, self.context.machine, self._private, kept)

    def with_values(self, triangle: Triangle) -> Self:
        return super().with_values(where_needed(triangle, self.partition.count, self.client))

    def analyse(self) -> None:
        """Return when the first copy of every part is ready."""
        for part, rank in enumerate(self.layout.owners):
            self.values(Program(self._options), part, rank)
        self._await_kept()


class PlacedBlocks(_OnWorkers, RowBlocks):
    def __init__(
        self, rows: Rows, width: int, layout: tuple[Edges, bool], client: Client | None
    ) -> None:
        self._join(client, rows.values.dtype)
        super().__init__(rows, width, layout, self.context.machine, self._private)

    def upload(self) -> None:
        """Return when the workers have all blocks."""
        for block in range(self.count):
            self.block(Program(self._options), block)
        self._await_kept()
