"""The parts of a sparse triangle on the workers of a cluster."""

import uuid
from collections.abc import Callable
from functools import partial

from distributed import Client, Future, wait

from graphmgpu.algorithms._sparse_parts import Parts
from graphmgpu.backends._sparse._base import Triangle
from graphmgpu.graph._executor import executor
from graphmgpu.graph._lowering import Lowering
from graphmgpu.graph._operand import private
from graphmgpu.program._program import Options, Program
from graphmgpu.program._steps import Value
from graphmgpu.program.passes._schedule import schedule
from graphmgpu.runtime.dask._context import context_of
from graphmgpu.runtime.dask._progress import counting_tasks


class PlacedParts(Parts):
    def __init__(
        self, triangle: Triangle, count: int | None, client: Client | None, kept: bool
    ) -> None:
        self.client, self.context = client, context_of(client)
        self._options = Options(self.context.machine, triangle.rows.values.dtype)
        wrap = partial(private, context=self.context)
        super().__init__(triangle, count, self.context.machine, wrap, kept)

    def _keep(self, add: Callable[[Program], Value]) -> object:
        """Start on a value. Returns its future, or without a cluster the value itself."""
        value = add(program := Program(self._options))
        lowered = Lowering(program, schedule(program), [f"sparse-{uuid.uuid4().hex}"])
        tasks, key = lowered.tasks.by_key, lowered.key_of(value)
        return executor(self.client, brief=True, wait=False)(tasks, key)

    @property
    def is_gone(self) -> bool:
        """Whether the cluster has been restarted since, or has given up on a part."""
        states = {getattr(each, "status", None) for each in self._kept.values()}
        return bool(states & {"cancelled", "error"})

    def analyse(self) -> None:
        """Return when the first copy of every part is ready."""
        for part, rank in enumerate(self.layout.owners):
            self.values(Program(self._options), part, rank)
        futures = [each for each in self._kept.values() if isinstance(each, Future)]
        if self.client and not self.client.asynchronous:
            with counting_tasks(self.client):
                wait(futures)
            for future in futures:
                if future.status == "error":
                    future.result()
