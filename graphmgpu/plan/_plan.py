"""All that has to run for one array."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphmgpu.plan._data import Chunked
from graphmgpu.plan._elementwise import with_elementwise_fused
from graphmgpu.plan._nodes import Foreign, Fused, Node, Operation, Recorded
from graphmgpu.plan._recording import declare
from graphmgpu.runtime.dask._graphs import futures_among, listed_tasks


@dataclass(frozen=True)
class Plan:
    name: str  # of the array
    nodes: list[Node]  # each after its inputs

    @classmethod
    def of(cls, array: Chunked) -> "Plan":
        return cls(array.name, with_elementwise_fused(array))

    @classmethod
    def joining(cls, plans: Sequence["Plan"]) -> "Plan":
        """The last of some plans, with the work of all."""
        return cls(plans[-1].name, [*dict.fromkeys(x for plan in plans for x in plan.nodes)])

    @property
    def sources(self) -> set[object]:
        """The arrays in shared memory or in files that its tasks may read."""
        return {source for node in self.nodes for source in node.sources}

    @property
    def clients(self) -> frozenset[Any]:
        return self.nodes[-1].clients

    @property
    def futures(self) -> list[Any]:
        """Of the persisted arrays that it reads."""
        foreign = (node for node in self.nodes if isinstance(node, Foreign))
        return futures_among(task for x in foreign for task in listed_tasks(x.graph, x.names))

    @property
    def names(self) -> set[str]:
        """Of the results of our operations, among them those inside a fused task."""
        inner = (x for node in self.nodes if isinstance(node, Fused) for x in node.operations)
        return {name for x in (*self.nodes, *inner) if isinstance(x, Recorded) for name in x.names}

    @property
    def writer(self) -> Operation | None:
        """The last operation, if it could write its tiles straight to an array in host memory."""
        last = self.nodes[-1]
        if not isinstance(last, Operation) or last.annotations or len(last.names) > 1:
            return None
        return None if last.declared.results[0].on_device else last

    def written(self) -> Operation:
        """A `writer` that does so. Its tiles may be others, and so it has another name."""
        assert self.writer
        return declare(replace(self.writer, options=replace(self.writer.options, written=True)))
