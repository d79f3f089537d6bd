"""The schedule of P A = L U. A pivot may be in any row, so a task has whole columns."""

from dataclasses import replace
from math import ceil

from graphmgpu.plan._holdings import Holdings
from graphmgpu.plan._machine import Machine, running_bytes
from graphmgpu.plan._runs import Plan, Run, Staging, chain, split
from graphmgpu.plan._tiling import Layout, even, regular, usual_side, widest

#: Of a matrix, what its strips take while they are put in their final order.
LIVE_SHARE = 1.3
_MOST_STRIPS = 256  # the graph grows with their square
_EAGER_STEPS = 2


def panel_width(width: int) -> int:
    """The columns of a strip that go to LAPACK or cuSOLVER at once."""
    return min(width, 1024, max(32, ceil(width / 4)))


def _staging(width: int, height: int) -> Staging:
    return Staging(max(1, width), max(1, min(height, max(width // 2, 256))), True, 0)


def strip_bytes(height: int, width: int, itemsize: int) -> int:
    """A strip, a panel of it by columns, the rows that are being swapped, and staging."""
    staging, panel = _staging(width, height), panel_width(width)
    staged = staging.left_buffers * staging.reach * staging.depth
    return ((height + 1) * width + (height + 2 * width) * panel + staged) * itemsize + 12 * height


def plan_strips(
    shape: tuple[int, int], itemsize: int, machine: Machine, tile: int | None, on_device: bool
) -> Plan:
    """One run for each strip of whole columns."""
    height, extent = shape
    if tile is None:
        width, room = (
            usual_side(machine) // (2 if machine.cuda else 4),
            running_bytes(machine.budget),
        )
        room += room // 4 * (machine.cuda and not on_device)  # finished strips leave the device
        largest = machine.host_limit // (16 if machine.cuda else 32)
        least = width // 4 if machine.workers > 1 else width

        def fits(width: int) -> bool:
            needed = machine.lanes * strip_bytes(height, min(width, extent), itemsize)
            return needed <= room and height * min(width, extent) * itemsize <= largest

        while width > least and extent < 3 * machine.workers * width:
            width //= 2
        while width // 2 >= max(1, extent / _MOST_STRIPS) and not fits(width):
            width //= 2
    columns = even(extent, width) if tile is None else regular(extent, tile)
    owner, width = machine.ownership((1, len(columns) - 1)).owner, widest(columns)
    runs = tuple(Run((0, j), 0, owner(0, j), (), (), True, True) for j in range(len(columns) - 1))
    needed = min(machine.lanes, len(runs)) * strip_bytes(height, width, itemsize)
    return Plan(((0, height), columns), columns, _staging(width, height), runs, needed, ())


def is_roomy(n: int, itemsize: int, machine: Machine, on_device: bool) -> bool:
    """Whether every strip may be begun early, which fills the waits for the first panels."""
    return on_device and machine.can_keep((1 + LIVE_SHARE) * n * n * itemsize)


def plan_elimination(
    a: Layout, itemsize: int, machine: Machine, tile: int | None, on_device: bool
) -> Plan:
    """Strip j takes the swaps and the updates of each strip before it, and is then factored."""
    n, workers = a.shape[0], machine.workers
    strips = plan_strips((n, n), itemsize, machine, tile, on_device)
    factored = replace(a, held_itemsize=itemsize, on_device=on_device)
    nothing = replace(factored, held_itemsize=0)
    holdings = Holdings.of(factored, nothing, strips.edges, strips.inner, itemsize, machine)
    lengths = holdings.panel_lengths()
    if is_roomy(n, itemsize, machine, on_device) and len(strips.runs) <= 16:
        lengths = [min(length, _EAGER_STEPS) for length in lengths]
    elif machine.cuda and not on_device and factored.held_bytes <= machine.host_limit // 2:
        lengths = [len(strips.runs)] * workers  # each partial strip would wait on the device

    def runs_of(strip: Run) -> list[Run]:
        # Look-ahead: only the step with the strip just before is on the critical path. The others
        # run while that strip is being factored, and the last few as each strip arrives.
        j, owner = strip.tile[1], strip.owner
        early = max(0, j - workers)
        panels = [*split(owner, range(early), lengths[owner]), *split(owner, range(early, j), 1)]
        return chain(strip.tile, owner, panels, merge=bool(panels))

    runs = tuple(run for strip in strips.runs for run in runs_of(strip))
    return replace(strips, runs=runs, window_bytes=holdings.window_bytes())
