"""From the tile program of one operation to dask's tasks."""

from functools import partial
from itertools import product
from operator import getitem
from typing import Any

from dask.typing import Key

from graphmgpu.graph._prefetches import Prefetches
from graphmgpu.graph._reads import Reader
from graphmgpu.graph._tasks import Tasks
from graphmgpu.kernels._calls import run_call, skipped
from graphmgpu.plan._data import Chunked, Embedded, InPlace
from graphmgpu.plan._nodes import Fused, Operation
from graphmgpu.plan._recording import scheduled
from graphmgpu.program._matrix import Block, Label, spans_of
from graphmgpu.program._operand import Chunks, Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import (
    URGENT,
    Builtin,
    Call,
    Form,
    Kept,
    Panel,
    Value,
    Whole,
    reads_of,
)
from graphmgpu.program.passes._grouping import TileTask
from graphmgpu.program.passes._owners import line_of
from graphmgpu.program.passes._schedule import Schedule
from graphmgpu.program.tiling._edges import edges_of
from graphmgpu.runtime.dask._collector import collector_paused
from graphmgpu.runtime.dask._graphs import List, Task, TaskRef, literal
from graphmgpu.runtime.dask._placement import Placed, PlacedTask, as_one_task
from graphmgpu.runtime.tasks._output import OutPart
from graphmgpu.runtime.tasks._tile import run_tile
from graphmgpu.runtime.tasks._views import Source

#: By name, the tasks of each layer and the names of the layers that they read. Each result has a
#: layer. What several share is in one more, since a persisted result takes the place of its own.
Layers = dict[str, tuple[dict[Key, Any], set[str]]]


def tile_keys(name: str, chunks: tuple[Chunks, ...] | None) -> list[Key]:
    return [(name, *index) for index in product(*(range(len(along)) for along in chunks or ()))]


def layers_of(operation: Operation, out: Source | None = None) -> Layers:
    with collector_paused():  # the program is gone before the collector looks again
        return Lowering(*scheduled(operation), operation.names, operation, out).layers


def fused_layers(node: Fused) -> Layers:
    """One task makes a tuple of all tiles of the results, and a task for each picks it."""
    tasks: dict[Key, Any] = {}
    for operation in node.operations:
        for own, _ in layers_of(operation).values():
            tasks |= own
    whole, pick, tiles = node.name, Placed(getitem, 0, None, ()), list[TaskRef]()
    layers: Layers = {name: ({}, {whole}) for name in node.names}
    for name, original, x in zip(node.names, node.originals, node.declared.results, strict=True):
        for key in tile_keys(name, x.stored_chunks):
            layers[name][0][key] = PlacedTask(key, pick, TaskRef(whole), len(tiles))
            tiles.append(TaskRef((original.name, *key[1:])))  # type: ignore[index]
    tasks[whole] = Task(whole, tuple, List(*tiles))
    return {whole: (as_one_task(tasks, whole), {each.name for each in node.inputs})} | layers


class Lowering:
    """With `out`, tasks write their tiles to that host array, and return their places in it."""

    def __init__(
        self,
        program: Program,
        schedule: Schedule,
        names: list[str],
        operation: Operation | None = None,
        out: Source | None = None,
    ) -> None:
        self._program, self._out, self._operation = program, out, operation
        self._schedule, self._matrices = schedule, dict(program.matrices)
        self._data = [x.data for x in operation.operands] if operation else []
        self._names = {x.label: name for x, name in zip(program.results, names, strict=False)}
        self._otherwise = {}
        for at, x in operation.otherwise.items() if operation else ():
            edges = map(edges_of, program.results[at].operand.stored_chunks or ())
            matrix = Program(program.options).input(f"otherwise{at}", x, *edges)
            self._otherwise[program.results[at].label] = self._matrices[matrix.label] = matrix

        arguments = (each for call in schedule.calls for each in call.arguments)
        read: Any = *self._matrices.values(), *(x for x in arguments if isinstance(x, Whole))
        data = (self._data_of(each.operand) for each in read)
        sources = {id(each.source): each.source for each in data if isinstance(each, InPlace)}
        count, local = len(schedule.calls) + len(schedule.tasks), bool(sources) or out is not None
        checks: list[Key] = [(x.data.name,) for x in operation.checks] if operation else []
        self.tasks = Tasks(
            operation.label if operation else "sparse",
            names[0],
            count,
            (*sources.values(),),
            local,
            checks,
        )

        self._prefetches, machine = None, program.options.machine
        if len(schedule.replica_bytes) > 1:
            held = sum(matrix.operand.held_bytes for matrix in schedule.read_matrices)
            self._prefetches = Prefetches(self.tasks, machine, schedule.replica_bytes, held)
        self._readers: dict[Label, Reader] = {}
        self._inner = {label: spans_of(each.inner) for label, each in program.tilings.items()}
        # The scheduler would have to hear of all tiles of zeros before the first that others need.
        finals = (task for task in schedule.tasks[::-1] if task.final)
        firsts = {task.owner: task.target for task in finals} if machine.is_large else {}
        for call in schedule.calls:
            self._add_call(call, firsts.get(call.owner) if call.kernel is Builtin.ZEROS else None)
        for task in schedule.tasks:
            self._add_tile_task(task)

    @property
    def layers(self) -> Layers:
        tasks, shared = self.tasks.by_key, self.tasks.name_for("shared")
        inputs = {each.name for each in self._operation.inputs} if self._operation else set()
        if len(self._names) == 1:
            return {self.tasks.name: (tasks, inputs)}
        layers: Layers = {shared: (tasks, inputs)}
        for x in self._program.results:
            # Tiles that the program itself reads stay where their readers are.
            name, is_read = self._names[x.label], x.label in self._readers
            keys = [] if is_read else tile_keys(name, x.operand.stored_chunks)
            layers[name] = {key: tasks.pop(key) for key in keys}, {shared}
        return layers

    def _add_call(self, call: Call, after: Block | None) -> None:
        inputs = [self._argument(each, call.owner) for each in call.arguments]
        forms = tuple(map(self._placed_form, call.forms, call.results))
        blocks = tuple(x for x in call.arguments if isinstance(x, Block))
        keys, spec = [*map(self.key_of, call.results)], call._replace(arguments=blocks, forms=forms)
        key = self.tasks.key("tiles", len(self.tasks.by_key)) if keys[1:] else keys[0]
        waits = self._condition(dict(zip(call.results, forms, strict=False)), call.owner)
        waits |= {"after": self.tasks.reference(self.key_of(after))} if after else {}
        made = self.tasks.placed(key, call.owner, call.priority, run_call, spec, *inputs, **waits)
        for at, own in enumerate(keys if keys[1:] else ()):
            self.tasks.placed(own, call.owner, URGENT, getitem, made, at)

    def _add_tile_task(self, task: TileTask) -> None:
        if prefetches := self._prefetches:
            prefetches.priority = task.priority
        rank, label = task.owner, task.target.matrix
        index = self._matrices[label].index_of(task.target)
        purpose = "sum" if self._names.get(label) == self.tasks.name else f"{label.name}-sum"
        reads = []
        for read in (read for step in task.steps for read in reads_of(step)):
            if prefetches:
                # dask fetches nothing for a final task before its diagonal tile exists too.
                prefetches.ahead = task.final and type(read) is Panel and read.block.matrix == label
            reads.append(self._argument(read, rank, label))
        start = task.start and self._argument(task.start.a, rank, label)
        sums = [self.tasks.reference(self.tasks.key(purpose, *index, part)) for part in task.sums]
        after = [self.tasks.reference(self.key_of(value)) for value in task.after]
        after += prefetches.gate(rank) if prefetches else ()
        key = self.key_of(task.target) if task.final else self.tasks.key(purpose, *index, task.part)
        if task.final and self._out is not None:
            task = task._replace(form=self._placed_form(task.form, task.target))
        waits = self._condition({task.target: task.form} if task.final else {}, rank)
        inputs = task, start, List(*sums) if sums else (), *reads, *after
        added = self.tasks.placed(key, rank, task.priority, run_tile, *inputs, **waits)
        if prefetches:
            prefetches.served(rank, added, sums)

    def _condition(self, results: dict[Any, Form], rank: int) -> dict[str, Any]:
        """The keywords that tell a task whether it is needed, and what to return if it is not."""
        if not (self._operation and (branch := self._operation.branch)):
            return {}
        tiles, otherwise = [x for x in results if isinstance(x, Block)], []
        for tile in tiles:
            matrix = self._otherwise.get(tile.matrix)
            block = matrix and matrix[self._as_stored(tile, tile.spans)]
            otherwise.append(self._argument(block, rank))
        forms = literal(tuple(results[tile] for tile in tiles))
        instead = Task(None, partial, skipped, forms, *otherwise)
        return {"needed": self.tasks.reference((branch.flag.data.name,)), "instead": instead}

    def key_of(self, result: Block | Value) -> Key:
        if isinstance(result, Value):
            return self.tasks.key(result.purpose, *result.at)
        index = self._matrices[result.matrix].index_of(result)
        return (self._name_of(result.matrix), *self._as_stored(result, index))

    def _data_of(self, x: Operand) -> Any:
        return self._data[x.data] if isinstance(x.data, int) else x.data

    def _name_of(self, label: Label) -> str:
        return self._names.get(label) or self.tasks.name_for(label.name)

    def _as_stored(self, block: Block, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Values for each of a block's axes, in the order of those that the caller sees."""
        return tuple(map(values.__getitem__, self._matrices[block.matrix].operand.shown))

    def _placed_form(self, form: Form, result: Block | Value) -> Form:
        if self._out is None or isinstance(result, Value) or result.matrix not in self._names:
            return form
        box = tuple(slice(span.start, span.stop) for span in self._as_stored(result, result.spans))
        return form._replace(out=OutPart(self._out, box))

    def _argument(self, value: object, rank: int, made: Label | None = None) -> object:
        """`made` is the matrix whose step reads the value, unless a call reads it."""
        if isinstance(value, Block | Panel):
            lines, machine = self._schedule.relayed, self._program.options.machine
            relayed = lines is None or (line_of(value), machine.host_of(rank)) in lines
            if isinstance(value, Panel):
                assert made
                return self._reader(value.block.matrix).panel(
                    value, self._inner[made], rank, relayed
                )
            # All hosts wait for a diagonal tile. Asked for by all at once, it might reach the next
            # on the critical path last.
            relayed |= value.matrix == made and machine.has_many_hosts and machine.cuda
            return self._reader(value.matrix).block(value, rank, relayed, prefetch=bool(made))
        if isinstance(value, Value):
            return self.tasks.reference(self.key_of(value))
        if isinstance(value, Whole):
            data = value.operand.data
            return data.array if isinstance(data, Embedded) else data.source
        return self.tasks.kept(value.result) if isinstance(value, Kept) else value

    def _reader(self, label: Label) -> Reader:
        if label not in self._readers:
            matrix, machine = self._matrices[label], self._program.options.machine
            data, owner_of = self._data_of(matrix.operand), None
            prefetches = self._prefetches if label in self._schedule.prefetched else None
            if data is None:  # the program makes it
                tasks = self._schedule.tasks if prefetches else ()
                finals = (x for x in tasks if x.final and x.target.matrix == label)
                owners: dict[Any, int] = {self.key_of(x.target): x.owner for x in finals}
                data = Chunked(name := self._name_of(label), None)
                owner_of = (lambda *at: owners.get((name, *at), 0)) if owners else None
            self._readers[label] = Reader(self.tasks, matrix, data, machine, prefetches, owner_of)
        return self._readers[label]
