"""The schedule of T X = B. Every side, triangle and transpose arrives here as this one sweep."""

from dataclasses import dataclass, replace

from graphmgpu.plan._machine import Machine
from graphmgpu.plan._ownership import Ownership
from graphmgpu.plan._runs import (
    Panel,
    Plan,
    Run,
    chain,
    owners,
    panel_length,
    share,
    split,
    working_bytes,
)
from graphmgpu.plan._tiling import Layout, Tiler, counts, widest

#: The triangle stays, and the right-hand side travels, once its order is this many widths.
_NARROW = 8
_FEW_COLUMNS = 4  # of tiles, per worker


@dataclass(frozen=True)
class SolvePlan(Plan):
    sweep: range  # the block rows of the triangle, in the order in which they are solved
    whole: bool  # a single task takes every block row, and the result is one tile
    #: Who searches which diagonal tiles for zeros. If empty, the sweep's first tasks do.
    scans: tuple[Panel, ...]


def plan_solve(
    t: Layout,
    b: Layout,
    transposed: bool,
    lower: bool,
    itemsize: int,
    machine: Machine,
    tile: int | None,
) -> SolvePlan:
    """Plan X[i, j] = T[i, i] \\ (B[i, j] - sum of T[i, k] X[k, j] over the rows k solved before).

    With `transposed`, the result is stored and owned as the transpose of X.
    """
    n, width = b.shape
    x = replace(b, held_itemsize=itemsize, on_device=t.on_device or b.on_device)
    workers = machine.workers
    narrow = _NARROW * width <= n
    tiler = Tiler.choose(
        machine, tile, itemsize, (n, n if narrow else width), t.coarse and b.coarse
    )
    rows = tiler.edges(n, n, t.chunks[0])
    columns = tiler.edges(width, n, b.chunks[1])
    height, breadth = counts(rows, columns)
    sweep = range(height) if lower else range(height)[::-1]
    length = panel_length(t, x, (rows, columns), rows, machine)
    depth = tiler.staging_depth(rows)
    t_owner = owners(rows, rows, t.transposed, workers)
    x_owner = owners(rows, columns, transposed, workers)

    # A narrow block row is far shorter than a trip to the scheduler, so one worker makes none.
    fits = height * (height + 1) // 2 <= length and n * width <= tiler.side**2
    if narrow and workers == 1 and breadth == 1 and fits and not tiler.fixed:
        run = Run((0, 0), 0, 0, sweep, (), True, True)
        needed = itemsize * (n * width + 2 * depth * (widest(rows) + width))
        return SolvePlan(((0, n), columns), rows, depth, (run,), needed, sweep, True, ())

    scans = (
        () if workers == 1 and height <= length else share(sweep, lambda i: t_owner(i, i), length)
    )
    if breadth < workers and not narrow:
        # Too few columns to keep everyone busy: short panels let later rows start early.
        length = min(length, max(2, Ownership.of((height, breadth), workers).rows))

    # Look-ahead fills a worker's waits. A lone worker has none, and many columns fill them anyway.
    look_ahead = workers > 1 and (narrow or breadth <= _FEW_COLUMNS * workers)

    def runs_of(position: int, j: int) -> list[Run]:
        i = sweep[position]
        owner = t_owner(i, i) if narrow else x_owner(i, j)
        # Look-ahead: only the step with the row solved last is on the critical path. The others
        # get tasks of their own, which run while that row is still being solved elsewhere.
        early = max(0, position - 1) if look_ahead else position
        panels = []
        for steps in sweep[:early], sweep[early:position]:
            if narrow:
                panels += share(steps, lambda k: t_owner(i, k), length)
            else:
                panels += split(owner, steps, length)
        return chain((i, j), owner, panels, merge=bool(panels) and panels[-1].owner == owner)

    # The next block row comes first. Columns go in groups, so that finished ones can be let go.
    group = workers * machine.lanes
    runs = tuple(
        run
        for first in range(0, breadth, group)
        for position in range(height)
        for j in range(breadth)[first : first + group]
        for run in runs_of(position, j)
    )
    needed = working_bytes((rows, columns), depth, itemsize, len(runs), machine)
    return SolvePlan((rows, columns), rows, depth, runs, needed, sweep, False, tuple(scans))
