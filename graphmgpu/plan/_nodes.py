"""The nodes of a plan. Each refers only to its inputs, so adding one takes constant time."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, NamedTuple

from graphmgpu.plan._data import Chunked, Generated
from graphmgpu.program._limits import Size
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Options, Program
from graphmgpu.program.passes._schedule import Schedule


class Node:
    inputs: list[Chunked]
    #: The clients whose workers hold results that this node or an ancestor of it reads.
    clients: frozenset[Any] = frozenset()
    #: The arrays in shared memory or in files that its own tasks may read.
    sources: Collection[object] = ()

    def read(self, inputs: Iterable[Chunked]) -> None:
        self.inputs = [*inputs]
        for each in self.inputs:
            self.clients = self.clients | each.node.clients if self.clients else each.node.clients


class Foreign(Node):
    """Tasks that dask or the user has made, or tiles that exist already."""

    graph: Any
    names: list[str]  # of the layers of that graph which no other node stands for
    #: Two arrays of one name have the same values if their nodes have the same identity.
    identity: Hashable
    is_computed: bool  # all of its layers are tiles that exist


class Declaration(NamedTuple):
    """What is known of a node before it is lowered."""

    results: tuple[Operand, ...]  # without data
    stored_bytes: tuple[int, ...]  # of each result, without its tiles of zeros
    working_bytes: float  # of the results together, as `Program.live` says
    size: Size
    known: list[
        tuple[Program, Schedule]
    ]  # the tile program and its schedule, once they have been made and kept


class Recorded(Node):
    """A node whose tasks are ours."""

    names: list[str]  # of its results
    declared: Declaration
    lowered: Any = None  # its tasks, once they have been made
    annotations: dict[str, Any] | None = None  # dask's, at the call
    #: For the warning about repeated work: the slow computations that it has been a part of since
    #: the program last called for it, their seconds, and those seconds when it was last weighed.
    runs = run_seconds = weighed_at = 0.0

    def results(self, kind: type[Operand] = Operand) -> list[Any]:
        return [
            kind(
                Chunked(name, self),
                x.shape,
                x.dtype,
                x.on_device,
                x.axes,
                x.stored_chunks,
                lazy=True,
            )
            for name, x in zip(self.names, self.declared.results, strict=True)
        ]


class Branch(NamedTuple):
    """Work that is skipped unless `flag`, a lazy boolean in host memory, is true."""

    flag: Operand
    otherwise: tuple[Operand | None, ...]  # what takes the place of each of its results
    code: CodeType  # of the function that records it


@dataclass(eq=False)
class Operation(Recorded):
    """An algorithm with its arguments."""

    label: str  # the start of its tasks' names
    options: Options
    algorithm: Callable[..., None]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    #: Lazy scalars that may raise or warn. No task of the operation starts before they exist.
    checks: tuple[Operand, ...] = ()
    branch: Branch | None = None
    #: For each result that leaves the branch, its place among the results of the branch.
    exits: dict[int, int] = field(default_factory=dict)
    #: Set once for an elementwise operation: whether it is settled, and what is lowered for it.
    is_settled: bool = field(default=False, init=False)
    fusion: "Operation | None" = field(default=None, init=False)

    @property
    def form(self) -> "Operation":
        """With any elementwise operations that have been fused into it."""
        return self.fusion or self

    @property
    def operands(self) -> list[Operand]:
        values = *self.arguments, *self.keywords.values()
        return [each for each in values if isinstance(each, Operand)]

    @property
    def otherwise(self) -> dict[int, Operand]:
        """What some results are if the operation is skipped. The others are then zero."""
        given = self.branch.otherwise if self.branch else ()
        return {result: x for result, at in self.exits.items() if (x := given[at])}

    def all_read(self) -> list[Operand]:
        condition = (self.branch.flag, *self.otherwise.values()) if self.branch else ()
        return [*self.operands, *self.checks, *condition]

    def with_each(self, change: Callable[[Any], Any], **fields: Any) -> "Operation":
        """A copy that is yet to be declared, in which `change` has been applied to each value."""
        branch = self.branch and Branch(
            change(self.branch.flag), (*map(change, self.branch.otherwise),), self.branch.code
        )
        arguments, checks = (*map(change, self.arguments),), (*map(change, self.checks),)
        keywords = {name: change(value) for name, value in self.keywords.items()}
        return replace(
            self, arguments=arguments, keywords=keywords, checks=checks, branch=branch, **fields
        )


class Fused(Recorded):
    """Operations that run as one task. It makes all of its results or none."""

    name: str  # of that task
    operations: list[Operation]
    originals: list[Chunked]  # for each result, that of an operation with the same tiles


def inputs_of(operands: Iterable[Operand]) -> list[Chunked]:
    found: list[Chunked] = []
    for x in operands:
        if isinstance(x.data, Chunked):
            found.append(x.data)
        elif isinstance(x.data, Generated):
            found += x.data.inputs
    return found


def in_order(ends: Iterable[Chunked], is_wanted: Callable[[Any], bool] = bool) -> list[Any]:
    """The nodes that lead to some arrays, each after its inputs. The search does not pass through
    a node that is not wanted.
    """
    order, seen, path = list[Any](), set[Node](), [(None, iter(ends))]
    while path:
        for _, node in path[-1][1]:
            if node not in seen and is_wanted(node):
                seen.add(node)
                path.append((node, iter(node.inputs)))
                break
        else:
            order.append(path.pop()[0])
    return order[:-1]
