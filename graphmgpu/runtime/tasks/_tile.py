"""The task that runs the steps of a tile. It writes only to memory that is its own."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from graphmgpu.backends._base import Tile, is_cupy
from graphmgpu.program._dtypes import accumulator_dtype
from graphmgpu.program._steps import (
    Gemm,
    Getrf,
    Laswp,
    Mirror,
    Potrf,
    RequireNonzero,
    Scatter,
    Step,
    Transpose,
    Trsm,
    flops_of,
)
from graphmgpu.program.passes._grouping import TileTask
from graphmgpu.runtime.device._process import device, gpu_lock
from graphmgpu.runtime.tasks import _lu
from graphmgpu.runtime.tasks._accumulator import Accumulator
from graphmgpu.runtime.tasks._output import Output
from graphmgpu.runtime.tasks._vectors import zeros_in
from graphmgpu.runtime.tasks._verdicts import singular
from graphmgpu.runtime.tasks._views import BlockView, LazyView


def run_tile(task: TileTask, start: LazyView | None, sums: Sequence[Tile], *reads: Any) -> Tile:
    """`reads` has the data of what each step reads, in order."""
    form, steps, shape = task.form, task.steps, task.target.shape
    only_a_copy = not (steps or sums) and task.start is not None and task.start.scale == 1
    chunk = start.chunk(form.transposed) if only_a_copy and start and form.out is None else None
    if chunk is not None and _can_stand_for(chunk, task):
        return chunk.reshape(form.shape)

    with device(form.on_device).queue(gpu_lock()) as queue:
        dtype = form.dtype if only_a_copy and task.final else accumulator_dtype(form.dtype)
        tile = Accumulator(queue, task, dtype)
        output = Output(queue, tile.buffer, form) if task.final else None
        if prod(shape):
            if task.start and start:
                in_bands = task.staging.streamed and any(isinstance(s, Trsm) for s in steps)
                tile.start_from(task.start.rows, start.open(), task.start.scale, in_bands)
            for partial_sum in sums:
                tile.add(partial_sum)
            data = iter(reads)
            for at, step in enumerate(steps):
                _run_step(tile, step, data, steps[at + 1 :], output)
            tile.settle()
        return output.close() if output else tile.buffer


def _can_stand_for(chunk: Tile, task: TileTask) -> bool:
    """Nobody changes a dask chunk, so one that is as the tile should be need not be copied."""
    alike = task.final and chunk.dtype == task.form.dtype and chunk.size == prod(task.form.shape)
    return bool(alike and is_cupy(chunk) == task.form.on_device and chunk.flags.c_contiguous)


def _run_step(
    tile: Accumulator, step: Step, data: Iterator[Any], later: Sequence[Step], output: Output | None
) -> None:
    """Rows start to download as soon as no later step writes them."""
    rows, writers = slice(step.rows.start, step.rows.stop), [s.rows for s in later if s.rows]
    done = output.send_above if output and not writers and rows.stop == len(tile.buffer) else None
    match step:
        case Gemm():
            _gemm(tile, step, data, done)
        case Trsm():
            # These kernels are short and wait on each other, so each would otherwise wait for a
            # whole product of another task. They are also what the next tile is waiting for.
            if not (tile.staging.streamed or any(isinstance(each, Gemm) for each in later)):
                tile.queue.hurry()
            tile.substitute(step, next(data).open())
        case Potrf():
            tile.factor(step.first_row, step.name)
        case Getrf():
            _lu.getrf(tile, rows.start)
        case Laswp():
            _lu.laswp(tile, next(data))
        case Scatter():
            source = step.a if isinstance(step.a, range) else next(data)
            _lu.scatter(tile, source, next(data), done)
        case Transpose():
            tile.copy_from(next(data).open())
        case Mirror():
            tile.mirror(step.lower, step.mirroring)
        case RequireNonzero():
            found = [next(data) for _ in step.found]
            for block in step.blocks:
                found += zeros_in(tile.queue, block.spans[0].start, next(data))
            if zeros := [row for row in found if row is not None]:
                raise singular(min(zeros))
    tile.queue.flops += flops_of(step, tile.buffer.shape) * (
        4 if tile.buffer.dtype.kind == "c" else 1
    )
    if output and tile.is_settled:
        first = min((each.start for each in writers), default=0)
        output.send_all_but(range(first, max((each.stop for each in writers), default=0)))


def _gemm(tile: Accumulator, step: Gemm, data: Iterator[Any], done: Any) -> None:
    lefts = next(data)
    rights = None if isinstance(step.b, range) else next(data)
    top = step.b.start if isinstance(step.b, range) else 0
    for at, lazy_left in enumerate(lefts):
        left = lazy_left.open()
        own = slice(top, top := top + left.shape[-1])
        right = rights[at].open() if rights else BlockView.of(tile.buffer[own])
        last = at == len(lefts) - 1 and step.rows.start == 0
        tile.multiply(step, left, right, done if last else None)
