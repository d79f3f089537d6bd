"""Warns when a program computes the same costly operation again and again.

Each operation counts the slow computations that it has been a part of. The count lives in its node,
so it goes when that does, and a quick computation only reads the clock.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod

import dask.array as da
from distributed import Client

from graphmgpu.backends._notices import warn
from graphmgpu.graph._layers import data_of
from graphmgpu.plan._nodes import Fused, Node, Operation, Recorded, inputs_of
from graphmgpu.plan._recording import scheduled
from graphmgpu.program._steps import flops_of
from graphmgpu.runtime.dask._graphs import array_name

#: The warning needs so many computations, which take so many seconds each and together.
RUNS, SECONDS_EACH, SECONDS_IN_ALL = 5, 0.1, 3.0
#: A CPU's flops and bytes in a second, and the seconds of a task. They only weigh operations.
_FLOP_RATE, _BYTE_RATE, _TASK_SECONDS = 1e10, 1e9, 1e-3

_has_warned = False


@contextmanager
def counting_repeats(arrays: Sequence[da.Array], client: Client | None) -> Iterator[None]:
    """Encloses one computation of all these arrays."""
    start = time.monotonic()
    yield
    if (seconds := time.monotonic() - start) >= SECONDS_EACH and not _has_warned:
        _count(_computed(arrays, client), seconds)


def _computed(arrays: Sequence[da.Array], client: Client | None) -> dict[Recorded, float]:
    """The operations that have run, each with the least part of its tiles that was made.

    dask's own functions, such as a slice, may read only one tile. A result that a cluster keeps is
    not made again, even if the program reads its lazy array.
    """
    kept = {array_name(key) for key in [*client.futures]} if client else set()
    parts, seen = dict[Recorded, float](), set[tuple[Node, bool]]()
    waiting = [(data_of(x).node, True) for x in arrays]
    while waiting:
        if (visit := waiting.pop()) in seen:
            continue
        seen.add(visit)
        node, is_whole = visit
        if isinstance(node, Recorded):
            parts[node] = max(parts.get(node, 0), 1 if is_whole else 1 / _tiles(node))
        # An operation's `inputs` skip those that were fused into it, which differ in each plan.
        inputs = inputs_of(node.all_read()) if isinstance(node, Operation) else node.inputs
        reads_whole = is_whole and isinstance(node, Recorded)
        waiting += ((each.node, reads_whole) for each in inputs if each.name not in kept)
    return parts


def _tiles(node: Recorded) -> int:
    return max(1, sum(prod(map(len, x.stored_chunks or ())) for x in node.declared.results))


def _count(parts: dict[Recorded, float], seconds: float) -> None:
    global _has_warned
    is_due = False
    for node, part in parts.items():
        node.runs, node.run_seconds = node.runs + part, node.run_seconds + seconds
        # Weighing writes each tile program anew, so it is done only when the time has doubled.
        if node.runs >= RUNS and node.run_seconds >= max(SECONDS_IN_ALL, 2 * node.weighed_at):
            node.weighed_at, is_due = node.run_seconds, True
    if not is_due:
        return
    weights = [
        (part * _weight(operation), operation.label, node.runs)
        for node, part in parts.items()
        for operation in _operations(node)
    ]
    repeated = [each for each in weights if each[2] >= RUNS]
    if sum(x[0] for x in repeated) >= max(SECONDS_EACH, sum(x[0] for x in weights) / 2):
        _has_warned, (_, label, runs) = True, max(repeated)
        warn(
            f"the same {label} operation has now been computed {int(runs)} times, since a lazy "
            "array is computed from its operands at each use; keep an array that you use again "
            "with x = gm.wait(x), and in a loop do that in each step",
            RuntimeWarning,
        )


def _operations(node: Recorded) -> list[Operation]:
    if isinstance(node, Fused):
        return node.operations
    assert isinstance(node, Operation)
    return [node]


def _weight(operation: Operation) -> float:
    """Roughly the seconds that it would take on a CPU."""
    schedule = scheduled(operation)[1]
    flops = sum(flops_of(step, task.target.shape) for task in schedule.tasks for step in task.steps)
    flops += sum(call.effort.flops for call in schedule.calls if call.effort)
    arrays = *operation.operands, *operation.declared.results
    size = sum(prod(x.shape) * x.dtype.itemsize for x in arrays)
    tasks = len(schedule.tasks) + len(schedule.calls)
    return flops / _FLOP_RATE + size / _BYTE_RATE + tasks * _TASK_SECONDS
