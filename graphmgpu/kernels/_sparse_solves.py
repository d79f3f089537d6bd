"""The tasks that analyse a part of a sparse triangle, and solve with it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.backends._sparse._base import Factor, Pattern, Rows, Triangle
from graphmgpu.backends._sparse._kernels import analyse
from graphmgpu.kernels._sparse_rows import opened
from graphmgpu.program._steps import Form
from graphmgpu.program.sparse._parts import analysis_bytes
from graphmgpu.runtime.device._device import Device
from graphmgpu.runtime.device._process import device, gpu_lock
from graphmgpu.runtime.host._sources import held_still
from graphmgpu.runtime.tasks._output import Output
from graphmgpu.runtime.tasks._views import BlockView, LazyView, Source


@dataclass(frozen=True, eq=False)
class Indices:
    """A part's pattern in host memory. It labels the analysis on a device's cache, so a copy that
    dask moves to another worker is simply analysed there.
    """

    starts: Source
    columns: Source
    entries: int
    lower: bool
    unit: bool


@dataclass(frozen=True, eq=False)
class Values:
    """A part's values in host memory. They label its factor on a device's cache."""

    indices: Indices
    values: Source


def analysed(indices: Indices, values: Source) -> Values:
    """Values whose analysis has been made on this worker."""
    label, own = Values(indices, values), device()
    if len(indices.starts[...]) > 1:
        with own.cache.lock:
            cached_factor(label, own)
    return label


def cached_factor(label: Values, own: Device) -> Factor:
    indices, cuda = label.indices, own.backend.asynchronous

    @contextmanager
    def building(first: bool) -> Iterator[tuple[Callable[..., Any], Triangle, Allocator]]:
        with (
            held_still(indices.starts, indices.columns, label.values) as arrays,
            own.queue() as queue,
        ):
            triangle = Triangle(Rows(*arrays), indices.lower, indices.unit)
            own.make_room(analysis_bytes(triangle.n, indices.entries, arrays[2].itemsize, first))
            with queue.computing() as compute:
                yield compute.call, triangle, queue.empty

    def new_pattern() -> Pattern:
        with building(first=True) as (call, triangle, empty):
            pattern: Pattern = call(analyse, cuda, triangle, empty)
            return pattern

    def new_factor() -> Factor:
        pattern = own.cache.get(indices, new_pattern)
        with building(first=False) as (call, triangle, empty):
            factor: Factor = call(pattern.factor, triangle, empty)
            return factor

    factor = own.cache.get(label, new_factor)
    own.cache.touch(indices)  # the factor holds its pattern, so it is the one to drop first
    return factor


def solve_part(
    form: Form,
    flops: int,
    label: Values,
    conjugate: bool,
    own_rows: slice,
    *blocks: LazyView | Tile,
) -> Tile:
    """`blocks` stack up to the right-hand side: the part's own rows of b, and beside them the
    entries of x that it reads from other parts.
    """
    b = BlockView.stacked([*map(opened, blocks)])
    own = device(form.on_device)
    with ExitStack() as stack:
        with own.cache.lock:
            factor = cached_factor(label, own) if prod(b.shape) else None
            queue = stack.enter_context(own.queue(gpu_lock()))
        x = queue.empty(b.shape, form.dtype)
        if factor:
            queue.keep(factor)
            queue.fill(x, b)
            with queue.computing() as compute:
                compute.call(factor.solve, x, x, conjugate, queue.empty)
            del factor
            queue.flops += flops
        return Output(queue, x[own_rows], form).close()
