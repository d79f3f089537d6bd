"""Adds an operation to the plan. Its algorithm runs only until it has declared its results."""

import uuid
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import count
from math import prod
from typing import Any, Concatenate, NamedTuple, ParamSpec

import dask

from graphmgpu.plan._data import InPlace
from graphmgpu.plan._nodes import Branch, Declaration, Operation, inputs_of
from graphmgpu.plan._sharing import shared, signature_of
from graphmgpu.program._dtypes import working_itemsize
from graphmgpu.program._limits import Size
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Options, Program, ResultsKnown
from graphmgpu.program.passes._schedule import Schedule, schedule
from graphmgpu.program.tiling._edges import counts

P = ParamSpec("P")

_MOST_DECLARATIONS, _MOST_SHARED_TASKS = 1024, 8
#: By signature. Drivers and users' loops repeat the same few operations on other data.
declarations: dict[Hashable, Declaration] = {}


class Scope(NamedTuple):
    """What each operation that is recorded now has to wait for."""

    checks: tuple[Operand, ...] = ()
    branch: Branch | None = None


scope: ContextVar[Scope] = ContextVar("scope", default=Scope())  # noqa: B039


@contextmanager
def within(**changes: Any) -> Iterator[None]:
    token = scope.set(scope.get()._replace(**changes))
    try:
        yield
    finally:
        scope.reset(token)


def record(
    label: str,
    options: Options,
    algorithm: Callable[Concatenate[Program, P], None],
    /,
    *arguments: P.args,
    **keywords: P.kwargs,
) -> Operation:
    """The results are on the devices if the options say so, or if any operand is."""
    return added(Operation(label, options, algorithm, arguments, keywords, *scope.get()))


def run(
    label: str,
    options: Options,
    algorithm: Callable[Concatenate[Program, P], None],
    /,
    *arguments: P.args,
    **keywords: P.kwargs,
) -> Operand:
    """The lazy result of an algorithm that has one."""
    result: Operand = record(label, options, algorithm, *arguments, **keywords).results()[0]
    return result


def added(new: Operation) -> Operation:
    """An equal operation if the plan has one, and otherwise this one with its results declared."""
    new.annotations = dask.get_annotations().copy() or None
    operation, signature = shared(new)
    if operation is not new and hasattr(operation, "names"):  # or its declaration has raised
        operation.runs = 0  # NumPy too would compute it once for each call
        return operation
    return declare(new, signature)


def declare(new: Operation, signature: Hashable = None) -> Operation:
    """The operation with its results and their new names, and linked to its inputs."""
    signature = signature or signature_of(new, [])
    if (declaration := declarations.get(signature)) is None:
        declaration = _declaration(new)
        if len(declarations) >= _MOST_DECLARATIONS:
            declarations.clear()
        if signature:
            declarations[signature] = declaration
    new.declared = declaration
    link(new)
    # Operands can change in place between calls, so no name is ever used twice.
    label, token = new.label, uuid.uuid4().hex
    others = (f"{label}-result{at}-{token}" for at in range(1, len(declaration.results)))
    new.names = [f"{label}-{token}", *others]
    return new


def link(operation: Operation) -> None:
    operation.read(inputs_of(operands := operation.all_read()))
    operation.sources = [x.data.source for x in operands if isinstance(x.data, InPlace)]


def scheduled(operation: Operation) -> tuple[Program, Schedule]:
    """Its tile program, in which the `data` of an operand is its place among the operands.
    Operations with one signature share a short program.
    """
    if known := operation.declared.known:
        return known[0]
    program = _write(operation, _new_program(operation))
    both = program, schedule(program)
    if len(both[1].calls) + len(both[1].tasks) <= _MOST_SHARED_TASKS:
        known.append(both)
    return both


def _new_program(operation: Operation, declaring: bool = False) -> Program:
    on_device = operation.options.on_device or any(x.on_device for x in operation.operands)
    return Program(replace(operation.options, on_device=on_device), declaring)


def _write(operation: Operation, program: Program) -> Program:
    places = count()

    def without_data(x: Any) -> Any:
        return replace(x, data=next(places)) if isinstance(x, Operand) else x

    arguments = [*map(without_data, operation.arguments)]
    keywords = {name: without_data(x) for name, x in operation.keywords.items()}
    operation.algorithm(program, *arguments, **keywords)
    return program


def _declaration(operation: Operation) -> Declaration:
    """It raises the errors that belong to the call: too many tiles, or tiles that are too large."""
    program, machine = _new_program(operation, declaring=True), operation.options.machine
    with suppress(ResultsKnown):
        _write(operation, program)
    tilings, itemsize = program.tilings.values(), working_itemsize(operation.options.dtype)
    of_matrices = (each.task_bytes(itemsize) for each in tilings if len(each.edges) >= 2)
    try:
        machine.require(machine.lanes * max(of_matrices, default=0))
    except MemoryError:  # that is only a bound, and the schedule knows what the tasks need
        schedule(_write(operation, _new_program(operation)))

    results, stored, full = [], [], 0
    for matrix in program.results:
        x = matrix.operand
        results.append(replace(x, axes=tuple(range(len(x.stored_shape)))))
        full += (size := prod(x.shape) * x.dtype.itemsize)
        stored.append((size + size // len(matrix.rows)) // 2 if matrix.triangular else size)
    tasks = sum(max(each.size.tasks, prod(counts(*each.edges))) for each in tilings)
    size_of_graph = Size(tasks, sum(each.size.products for each in tilings))
    return Declaration((*results,), (*stored,), program.live * full, size_of_graph, [])
