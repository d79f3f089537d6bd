"""op(A) X = B and X op(A) = B, for a triangular A."""

from collections.abc import Iterable
from typing import Literal

import dask.array as da

from graphmgpu.algorithms._blocks import Blocks
from graphmgpu.algorithms._graph import NO_CHECKS, Graph
from graphmgpu.algorithms._operand import Chunked, Operand
from graphmgpu.backends._base import DType
from graphmgpu.plan._machine import Machine
from graphmgpu.plan._runs import Run
from graphmgpu.plan._triangular import plan_solve
from graphmgpu.runtime._accumulator import Arithmetic
from graphmgpu.runtime._placement import List, Task
from graphmgpu.runtime._tasks import Diagonal, Stage, first_zero


def solve(
    a: Operand,
    b: Operand,
    lower: bool,
    trans: Literal["N", "T", "C"],
    unit_diagonal: bool,
    right: bool,
    dtype: DType,
    machine: Machine,
    tile: int | None,
) -> da.Array:
    # Reduce to T X = B with views alone: X op(A) = B is op(A)' X' = B'.
    t, lower = (a.T, not lower) if (trans != "N") != right else (a, lower)
    transposed = right and b.ndim == 2
    shown = (1, 0) if transposed else (0, 1)[: b.ndim]
    b = b.with_axis(1) if b.ndim == 1 else b.T if right else b

    on_device = a.on_device or b.on_device
    plan = plan_solve(t.layout, b.layout, transposed, lower, dtype.itemsize, machine, tile)
    machine.require(plan.working_bytes)
    how = Arithmetic(
        dtype,
        on_device,
        plan.depth,
        alpha=-1,
        conjugate=trans == "C" and a.dtype.kind == "c",
        transposed=transposed,
        lower=lower,
        unit_diagonal=unit_diagonal,
    )

    graph = Graph("solve-triangular", plan.edges, shown)
    stored_shape = tuple(b.shape[axis] for axis in shown)
    x_axes = (1, 0) if transposed else (0, 1 if len(shown) == 2 else None)
    x = Operand(Chunked(graph.name, graph.chunks), stored_shape, dtype, on_device, x_axes)
    t_block = Blocks(graph, "a", t, (plan.inner, plan.inner), machine.workers)
    b_block = Blocks(graph, "b", b, plan.edges, machine.workers)
    x_block = Blocks(graph, "x", x, plan.edges, machine.workers)
    block_rows = list(map(slice, plan.inner, plan.inner[1:]))

    def stages(run: Run) -> Iterable[Task]:
        if plan.whole:
            # X[i] = T[i, i] \ (B[i] - sum of T[i, k] X[k]), every X[k] being in this task's tile.
            for position, i in enumerate(plan.sweep):
                solved = plan.sweep[:position]
                lefts = t_block.row((i,), solved, run.owner)
                own_rows = [block_rows[k] for k in solved]
                yield Task(None, Stage, block_rows[i], lefts, own_rows, t_block((i, i), run.owner))
            return
        # The dependency on X[k, j] is all that orders the sweep.
        i, j = run.tile
        lefts = t_block.row((i,), run.steps, run.owner)
        rights = x_block.column((j,), run.steps, run.owner)
        triangle = t_block((i, i), run.owner) if run.final else None
        height = block_rows[i].stop - block_rows[i].start
        yield Task(None, Stage, slice(0, height), lefts, rights, triangle)

    def diagonals(rows: Iterable[int], reader: int) -> Task:
        return List(*(Task(None, Diagonal, plan.inner[i], t_block((i, i), reader)) for i in rows))

    # Every tile depends on the sweep's first row, so that is where a singular matrix is refused.
    # The whole diagonal is searched, so that the row named is the first whichever way we sweep.
    checks: tuple[object, object] = NO_CHECKS
    if not unit_diagonal and 0 not in b.shape:
        scans = [
            graph.add(graph.key("scan", n), owner, first_zero, on_device, diagonals(rows, owner))
            for n, (owner, rows) in enumerate(plan.scans)
        ]
        checks = ((), List(*scans)) if scans else (diagonals(plan.sweep, 0), ())

    for number, run in enumerate(plan.runs):
        seed = b_block(run.tile, run.owner) if run.seeded else None
        first = plan.whole or run.tile[0] == plan.sweep[0]
        turn = number / len(plan.runs)
        graph.add_run(run, how, seed, list(stages(run)), checks if first else NO_CHECKS, turn=turn)
    return graph.array(dtype, on_device)
