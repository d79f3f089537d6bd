"""Block columns: tiles that have all rows. LU needs them, as a pivot may be in any row."""

from graphmgpu.program._estimates import lu_seconds, lu_widths
from graphmgpu.program._limits import Size, require_size
from graphmgpu.program._machine import running_bytes
from graphmgpu.program._operand import Chunks, Operand
from graphmgpu.program._program import Options
from graphmgpu.program.tiling._edges import (
    Edges,
    Staging,
    Tiling,
    even,
    follow,
    regular,
    thin,
    usual_side,
    widest,
)
from graphmgpu.program.tiling._streaming import LEFT_BUFFERS

_MOST_COLUMNS = 256  # the graph grows with their square
_USEFUL_ENTRIES = 2**22


def _room(options: Options) -> int:
    machine, room = options.machine, running_bytes(options.machine.budget)
    if machine.has_many_gpus and options.on_device:  # narrow columns would be too many tasks
        return max(room, machine.budget // 3)
    return room + room // 4 * (machine.cuda and not options.on_device)


def given(height: int, columns: Edges, inner: Edges | None = None) -> Tiling:
    """`inner` cuts the factor that these block columns are updated with, if that is another."""
    width = max(1, widest(inner or columns))
    reach = max(1, min(height, max(width // 2, 256)))
    staging = Staging(width, reach, LEFT_BUFFERS, 0, lu_panel=thin(width))
    return Tiling(((0, height), columns), inner or columns, staging)


def beside(options: Options, height: int, extent: int, factor: Edges) -> Tiling:
    """Right-hand sides, as wide as a factor's block columns unless that makes tiny tiles."""
    room = _room(options) // (8 * options.machine.lanes * options.dtype.itemsize)
    width = max(1, widest(factor), options.tile or min(_USEFUL_ENTRIES, room) // max(1, height))
    return given(height, even(extent, width), factor)


def _fits(options: Options, tiling: Tiling) -> bool:
    at_once = min(options.machine.lanes, len(tiling.edges[1]) - 1)
    return at_once * tiling.task_bytes(options.dtype.itemsize) <= _room(options)


def chosen(options: Options, height: int, extent: int, chunks: Chunks | None = None) -> Tiling:
    """Many GPUs take the width that is estimated to be fastest, and keep to the `chunks`."""
    machine = options.machine
    if options.tile:
        return given(height, regular(extent, options.tile))
    width = usual_side(machine) // (2 if machine.cuda else 4)
    largest = machine.host_limit // (16 if machine.cuda else 32)

    def fits(width: int) -> bool:
        pair = given(height, (0, width, 2 * width))
        return _fits(options, pair) and height * width * options.dtype.itemsize <= largest

    if machine.has_many_gpus and (fitting := [*filter(fits, lu_widths(extent))]):
        cuts = (follow(chunks or (extent,), n // 2, n, not options.on_device) for n in fitting)
        return given(height, min(cuts, key=lambda edges: lu_seconds(height, edges)))
    least = width // 4 if machine.workers > 1 else width
    while width > least and extent < 3 * machine.workers * width:
        width //= 2
    while width // 2 >= max(1, extent / _MOST_COLUMNS) and not fits(min(width, extent)):
        width //= 2
    return given(height, even(extent, width))


def _with_ample_room(options: Options, m: int, n: int) -> Tiling | None:
    """Wide block columns make updates that are large enough to emulate well, and few tasks.

    A lone GPU takes the whole matrix as one, so that no panel waits for the scheduler. Two GPUs
    take those of the usual tiles. More would wait too long for each one's factorization.
    """
    machine, side = options.machine, usual_side(options.machine)
    room = machine.workers * min(machine.budget // 8, machine.host_limit // 4)
    ample = (m + 1) * n * options.dtype.itemsize <= room
    if not (machine.cuda and options.on_device and ample) or options.tile:
        return None
    if machine.workers == 1:
        tiling = given(m + 1, (0, n))
        staging = tiling.staging._replace(reach=1, lu_panel=widest(even(n, side // 2)))
    elif machine.workers == 2 and n > 3 * side:
        tiling = given(m + 1, even(n, side))
        staging = tiling.staging._replace(lu_panel=widest(even(tiling.staging.depth, side // 2)))
    else:
        return None
    return tiling._replace(staging=staging)


def for_lu(options: Options, a: Operand) -> Tiling:
    """Each block column has one more row, for its pivots."""
    machine, (m, n) = options.machine, a.shape
    tiling = chosen(options, m + 1, n, a.chunks[1])
    one_call = len(tiling.inner) == 2
    if 0 < m < n:  # the columns without a pivot are cut apart from the others
        first, rest = (chosen(options, m + 1, extent).inner for extent in (m, n - m))
        tiling = given(m + 1, (*first, *(m + edge for edge in rest[1:])))
    require_size(*(size := Size((len(tiling.inner) - 1) ** 2 // 2)))
    tiling = tiling._replace(size=size)
    # On a lone GPU, a matrix of moderate size is factored fastest by one call.
    alone = machine.cuda and machine.workers == 1 and options.on_device and not options.tile
    one_call = one_call or (alone and max(m, n) <= 2 * usual_side(machine))
    whole = _in_one_panel(options, given(m + 1, (0, n))) if one_call else None
    wide = _with_ample_room(options, m, n) if m >= n and len(tiling.inner) > 2 else None
    return whole or wide or _in_one_panel(options, tiling) or tiling


def _in_one_panel(options: Options, tiling: Tiling) -> Tiling | None:
    """If a whole block column can be copied, the host need not wait for the pivots of its parts."""
    reach = 1 if len(tiling.inner) == 2 else tiling.staging.reach  # a lone one has no updates
    staging = tiling.staging._replace(lu_panel=tiling.staging.depth, reach=reach)
    return copied if _fits(options, copied := tiling._replace(staging=staging)) else None
