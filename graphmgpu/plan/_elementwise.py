"""The pass that fuses elementwise operations, so that no matrix is stored between them.

An operation joins a group only if that group has all operations that read its result. So no entry
is computed twice, unless its matrix is read both as it is and transposed.

The first plan in which an operation ends a group settles that group for good. dask's scheduler
keeps the tasks of earlier graphs, and one key must not stand for two different tasks.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod
from threading import Lock
from typing import Any, TypeGuard

from graphmgpu.algorithms._elementwise import elementwise
from graphmgpu.backends._expression import Term
from graphmgpu.plan._data import Chunked
from graphmgpu.plan._nodes import Node, Operation, in_order
from graphmgpu.plan._recording import declare
from graphmgpu.plan._sharing import identity_of
from graphmgpu.program._operand import Axes, Operand

_MOST_TERMS = 32
_settling = Lock()


@dataclass
class _Group:
    last: Operation
    members: list[Operation]  # the others


def with_elementwise_fused(array: Chunked) -> list[Node]:
    """The nodes that lead to an array, in order."""
    with _settling:
        nodes, readers, groups = in_order([array]), defaultdict(list), dict[Node, _Group]()
        for node in reversed(nodes):
            for each in node.inputs:
                readers[each.node].append(node)
            if _is_elementwise(node):
                group = groups.get(readers[node][0]) if readers[node] else None
                alone = group and all(groups.get(x) is group for x in readers[node])
                if group and alone and not group.last.is_settled and _can_join(node, group):
                    group.members.append(node)
                else:
                    group = _Group(node, [])
                groups[node] = group
        for node, group in groups.items():
            if group.last is node:
                _settle(group)
    kept = (x for x in nodes if x not in groups or groups[x].last is x)
    return [x.form if isinstance(x, Operation) else x for x in kept]


def only_launches(node: Node) -> bool:
    """Whether its tasks hand kernels to a GPU and return, with no work for the host and no wait."""
    return _is_elementwise(node) and _runs_on(node) == (True, True)


def entries_for_host(node: Node) -> int:
    """How many it goes over, if it is an elementwise operation that the host computes."""
    return _entries(node) if _is_elementwise(node) and not _runs_on(node)[1] else 0


def _is_elementwise(node: Node) -> TypeGuard[Operation]:
    if not (isinstance(node, Operation) and node.algorithm is elementwise):
        return False
    return not (node.annotations or node.branch or node.keywords["terms"][-1].has_table)


def _entries(operation: Operation) -> int:
    return prod(map(sum, operation.keywords["chunks"]))


def _runs_on(operation: Operation) -> tuple[bool, bool]:
    """Whether its tiles are on the devices, and whether its functions run there."""
    on_device = operation.declared.results[0].on_device
    return on_device, on_device and all(term.on_device for term in operation.keywords["terms"])


def _can_join(operation: Operation, group: _Group) -> bool:
    last, (result,) = group.last, operation.declared.results
    members = {last, operation, *group.members}
    terms = sum(len(each.form.keywords["terms"]) for each in members)
    if operation.keywords.get("reduction") or terms > _MOST_TERMS:
        return False
    if _entries(operation) != _entries(last):  # it is broadcast, so it is cheaper to read
        return False
    if _runs_on(operation) != _runs_on(last) or operation.checks != last.checks:
        return False
    reads = [(x, getattr(x.data, "node", None)) for each in members for x in each.form.operands]
    if any(x.conjugated or x.stored_shape != result.shape for x, of in reads if of is operation):
        return False
    # The rounding errors of a sum follow the layout of its tile, so fusion must not change that.
    summed = last.operands if last.keywords.get("reduction") else ()
    if any(x.is_transposed and getattr(x.data, "node", None) is operation for x in summed):
        return False
    # A task holds a tile of each operand of full size that no member makes.
    full = (x for x, of in reads if of not in members and prod(x.shape) == _entries(last))
    itemsizes = {(identity_of(x.data), x.axes): x.dtype.itemsize for x in full}.values()
    room = last.options.machine.panel_bytes(result.on_device)
    return len(itemsizes) < 3 or sum(itemsizes) * prod(map(max, last.keywords["chunks"])) <= room


def _settle(group: _Group) -> None:
    """Give the last operation of a group a form that does the work of all, under its own name."""
    last, members = group.last, frozenset(group.members)
    last.is_settled = True
    if not members:
        return
    arguments: list[Any] = []
    terms: list[Term] = []
    numbers: dict[object, int] = {}

    def number_of(x: Any, axes: Axes) -> int:
        """As in `Term.inputs`, for an argument of an operation whose result is seen by `axes`."""
        if not isinstance(x, Operand):
            arguments.append(x)
            return len(arguments) - 1
        own = x.padded(sum(axis is not None for axis in axes)).axes
        x = replace(x, axes=tuple(None if axis is None else own[axis] for axis in axes))
        if (key := (identity_of(x.data), x.axes, x.conjugated, x.stored_shape)) not in numbers:
            if (maker := getattr(x.data, "node", None)) in members:
                numbers[key] = add_terms(maker.form, x.axes)
            else:
                numbers[key] = len(arguments)
                arguments.append(x)
        return numbers[key]

    def add_terms(operation: Operation, axes: Axes) -> int:
        own = [number_of(x, axes) for x in operation.arguments]
        first = len(terms)
        for term in operation.keywords["terms"]:
            inputs = (own[at] if at >= 0 else at - first for at in term.inputs)
            terms.append(term._replace(inputs=(*inputs,)))
        return -len(terms)

    add_terms(last, tuple(range(len(last.keywords["chunks"]))))
    options = replace(last.options, on_device=last.declared.results[0].on_device)
    keywords = last.keywords | {"terms": (*terms,)}
    fused = replace(last, options=options, arguments=(*arguments,), keywords=keywords)
    declare(fused).names = last.names
    fused.is_settled = True
    last.fusion, last.inputs = fused, fused.inputs
