"""The tiles of products, triangular solves, Cholesky and plain copies."""

from dataclasses import replace
from math import prod

import numpy as np

from graphmgpu.program._dtypes import working_itemsize
from graphmgpu.program._limits import require_size
from graphmgpu.program._machine import running_bytes
from graphmgpu.program._operand import Operand
from graphmgpu.program._ownership import period_of
from graphmgpu.program._program import Options
from graphmgpu.program.tiling._edges import (
    Edges,
    Tiler,
    Tiling,
    counts,
    even,
    follow,
    is_coarse,
    sizes,
    widest,
)
from graphmgpu.program.tiling._streaming import outgrows, streamed_product, streamed_solve

#: An operand stays where it is, and partial sums travel, once it is this much larger than the
#: result.
DOMINANT = 4
#: Rows count as at least so wide, since a random sketch takes that much memory for each.
_LEAST_WIDTH = 64
#: The bus takes a little longer for so much than the host takes to arrange a task of a pass.
_LONG_BAND_BYTES = 2**30


def for_product(options: Options, a: Operand, b: Operand, symmetric: bool = False) -> Tiling:
    """`a` and `b` are stacks with equally many axes. A `symmetric` result gets square tiles."""
    machine, itemsize = options.machine, working_itemsize(options.dtype)
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.ndim > 2 else ()
    (m, k), n = a.shape[-2:], b.shape[-1]
    a_stays = not stack and m >= n and k >= DOMINANT * n
    b_stays = not stack and m < n and k >= DOMINANT * m

    staying = k if b_stays else m, k if a_stays else n
    tiler = Tiler.choose(machine, options.tile, itemsize, staying, is_coarse(machine, a, b))
    rows = tiler.edges(m, max(n, k), a.chunks[-2])
    columns = tiler.edges(n, max(m, k), b.chunks[-1])
    inner_chunks = (b.chunks[-2], a.chunks[-1]) if b_stays else (a.chunks[-1], b.chunks[-2])
    # Chunks that are computed as they are read are not joined, so that few exist at a time.
    passing = (a_stays and a.lazy) or (b_stays and b.lazy)
    inner = (replace(tiler, least=0) if passing else tiler).edges(k, max(m, n), *inner_chunks)
    _, middle, longest = sorted(map(widest, (rows, columns, inner)))
    edges = (*tiler.stack_edges(stack, middle * longest, a, b), rows, columns)
    tiling = tiler.tiling(edges, inner, rows, prod(counts(*edges, inner)))

    resident = sum(x.held_bytes for x in (a, b) if x.on_device) + m * n * itemsize
    from_host = not options.on_device or outgrows(machine, resident)
    chosen_already = stack or a_stays or b_stays or tiler.fixed
    if from_host and k and min(m, n) > tiler.side and not chosen_already:
        streamed = streamed_product(options, (m, n), inner, itemsize, tiler.side)
        usable = streamed and (not symmetric or streamed.edges[0] == streamed.edges[1])
        if streamed and usable and _fits_one_task(options, streamed, a, b):
            return streamed
    return tiling


def for_solve(options: Options, t: Operand, b: Operand) -> Tiling:
    """`inner` cuts the triangle into bands. A tile of the solution has one band or several."""
    (n, width), machine, itemsize = b.shape, options.machine, options.dtype.itemsize
    narrow = 2 * DOMINANT * width <= n
    shape, coarse = (n, n if narrow else width), is_coarse(machine, t, b)
    tiler = Tiler.choose(machine, options.tile, itemsize, shape, coarse)
    # A column of tiles is a chain, so two workers want narrow ones.
    across = Tiler.choose(machine, options.tile, itemsize, shape, coarse and machine.workers != 2)
    bands, columns = tiler.edges(n, n, t.chunks[0]), across.edges(width, n, b.chunks[1])
    height, breadth = counts(bands, columns)
    tiling = tiler.tiling((bands, columns), bands, bands, height**2 * breadth // 2)
    x = replace(b, dtype=options.dtype, on_device=options.on_device, held=not options.written)

    from_host = not x.on_device or outgrows(machine, t.held_bytes * t.on_device + 2 * x.held_bytes)
    if from_host and n > tiler.side and not (narrow or tiler.fixed):
        streamed = streamed_solve((n, width), itemsize, machine, x.on_device, tiler.side)
        reads_others = x.held and streamed is not None and len(streamed.edges[0]) > 2
        if streamed and _fits_one_task(options, streamed, t, replace(x, held=reads_others)):
            return streamed

    # A narrow band takes far less time than a trip to the scheduler, so a lone worker solves all
    # bands in one task.
    pair = widest(bands) * (widest(bands) * t.held_itemsize + widest(columns) * x.held_itemsize)
    room = machine.panel_bytes(all(each.on_device for each in (t, x) if each.held))
    fits = height * (height + 1) // 2 * pair <= room and n * width <= tiler.side**2
    uncut = narrow and machine.workers == 1 and breadth == 1 and fits and not tiler.fixed
    return tiling._replace(edges=((0, n), columns)) if uncut else tiling


def for_rows(options: Options, a: Operand, rows: range) -> Tiling:
    """Some rows of a matrix of any shape, cut where its chunks are if they are all of its rows."""
    machine, (m, n) = options.machine, (len(rows), a.shape[1])
    coarse = is_coarse(machine, a) and a.dtype == options.dtype
    tiler = Tiler.choose(machine, options.tile, options.dtype.itemsize, (m, n), coarse)
    chunks = a.chunks[0] if m == a.shape[0] else None
    edges = tiler.edges(m, max(n, _LEAST_WIDTH), chunks), tiler.edges(n, m, a.chunks[1])
    require_size(prod(counts(*edges)))
    return Tiling(edges)


def for_pass(options: Options, a: Operand) -> Tiling:
    """For tasks that each read some rows and keep little. A GPU streams a host array in bands."""
    machine, (rows, columns) = options.machine, for_rows(options, a, range(a.shape[0])).edges
    if machine.cuda and not (options.tile or a.chunks[0] or a.on_device):
        enough = _LONG_BAND_BYTES // (max(a.shape[1], _LEAST_WIDTH) * options.dtype.itemsize)
        room = _rows_in_room(options, a, _LEAST_WIDTH)
        shared = a.shape[0] // (4 * machine.lanes * machine.workers)
        rows = even(a.shape[0], max(widest(rows), min(enough, shared, room)))
    return Tiling((rows, columns))


def for_bands(options: Options, a: Operand, beside: int) -> Edges:
    """Bands of a tall matrix's rows. A task has room for two, with so many columns `beside`."""
    return follow(sizes(for_pass(options, a).edges[0]), 0, _rows_in_room(options, a, beside))


def _rows_in_room(options: Options, a: Operand, beside: int = 0) -> int:
    machine, row = options.machine, (a.shape[1] + beside) * options.dtype.itemsize
    return max(1, running_bytes(machine.budget) // (2 * machine.lanes * row))


def _fits_one_task(options: Options, tiling: Tiling, left: Operand, right: Operand) -> bool:
    """Whether a task can hold a tile's whole panels. Tiles that have spilled are read in place."""
    rows, columns = (
        widest(edges) * x.held_itemsize * (not x.on_device)
        for edges, x in zip(tiling.edges, (left, right), strict=True)
    )
    held = (len(tiling.inner) - 1) * widest(tiling.inner) * (rows + columns)
    return held <= options.machine.panel_bytes(False)


def for_cholesky(options: Options, a: Operand) -> Tiling:
    n, machine = a.shape[0], options.machine
    # From the host, a task takes longer to arrange than a small tile takes to compute. Few tiles
    # are needed at once, so each may have twice its usual part of the budget.
    if machine.cuda and not a.on_device:
        machine = replace(machine, budget=2 * machine.budget)
    # Only half of the tiles are work, and few of those are ready at once.
    shape, coarse = (n if machine.has_many_gpus else n // 2,) * 2, is_coarse(machine, a)
    tiler = Tiler.choose(machine, options.tile, options.dtype.itemsize, shape, coarse)
    rows = tiler.edges(n, n, a.chunks[0])
    return tiler.tiling((rows, rows), rows, rows, (len(rows) - 1) ** 3 // 6)


def for_square_copy(options: Options, a: Operand) -> Tiling:
    n, coarse = a.shape[0], options.machine.has_many_gpus and is_coarse(options.machine, a)
    tiler = Tiler.choose(options.machine, options.tile, options.dtype.itemsize, (n, n), coarse)
    rows = tiler.edges(n, n, a.chunks[1])
    return tiler.tiling((rows, rows), rows, rows)


def for_distribution(options: Options, x: Operand) -> Tiling:
    """With no side asked for, these are the tiles that operations like best."""
    *stack, m, n = x.shape
    tiler = Tiler.choose(options.machine, options.tile, x.dtype.itemsize, (m, n), coarse=True)
    own = x.chunks[-1] if x.chunks[-1] == x.chunks[-2] else None  # they stay if they do as well
    fills_grid = own and not len(own) % period_of(tiler.workers)
    own = own if own and fills_grid and tiler.side / 2 < max(own) <= tiler.longest else None
    rows, columns = tiler.edges(m, n, own), tiler.edges(n, m, own)
    edges = (*tiler.stack_edges(stack, widest(rows) * widest(columns), x), rows, columns)
    require_size(prod(counts(*edges)))
    return Tiling(edges)
