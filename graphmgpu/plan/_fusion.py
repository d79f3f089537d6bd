"""The pass that finds operations to run as one task, because a trip to the scheduler between each
two of them would take longer than they do. Nothing can be spilled inside a task, so all of their
results have to fit in memory.
"""

from collections.abc import Sequence
from math import prod
from typing import TypeVar

from xxhash import xxh3_128_hexdigest

from graphmgpu.plan._lifetimes import between, peak_bytes
from graphmgpu.plan._nodes import Declaration, Foreign, Fused, Node, Operation, Recorded
from graphmgpu.program._limits import Size
from graphmgpu.program._machine import Machine
from graphmgpu.program._operand import Operand

M = TypeVar("M", bound=Operand)

#: A small plan has at most so many tasks, whose results take at most this part of the budget.
MOST_SMALL_TASKS, _BUDGET_SHARE = 32, 1 / 8


def is_small(nodes: Sequence[Node], machine: Machine) -> bool:
    """Whether a whole plan is a few operations of one tile each, on operands that exist."""
    size = 0.0
    for node in nodes:
        if isinstance(node, Recorded):
            tiles = (prod(map(len, x.stored_chunks or ())) for x in node.declared.results)
            if node.annotations or max(tiles) > 1:
                return False
            size += node.declared.working_bytes
        elif isinstance(node, Foreign) and not node.is_computed:
            return False
    return any(isinstance(x, Recorded) for x in nodes) and size <= _BUDGET_SHARE * machine.budget


def in_one_task(*results: M, since: Sequence[Operand]) -> Sequence[M]:
    """The same results. If a lone worker has room, one task makes them from those `since`."""
    nodes = between(since, results)
    operations = [x for x in nodes if isinstance(x, Operation) and not x.annotations]
    peak = peak_bytes(nodes, only_on_device=False)
    held = peak + sum(x.held_bytes for x in {id(x): x for x in since}.values())
    if not (operations == nodes and operations[0].options.machine.is_lone_with_room(held)):
        return results

    fused, inside = Fused(), set(nodes)
    fused.operations, fused.originals = [x.form for x in operations], [x.data for x in results]
    fused.name = f"fused-{xxh3_128_hexdigest(repr([x.data.name for x in results]).encode())}"
    fused.names = [f"picked{at}-{fused.name}" for at in range(len(results))]
    fused.read(each for x in nodes for each in x.inputs if each.node not in inside)
    fused.sources = [source for x in nodes for source in x.sources]
    layouts = [x.data.node.declared.results[x.data.node.names.index(x.data.name)] for x in results]
    stored = tuple(x.held_bytes for x in results)
    fused.declared = Declaration(
        (*layouts,), stored, peak, Size.of(x.declared.size for x in nodes), []
    )
    return fused.results(type(results[0]))
