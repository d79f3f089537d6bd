"""Where to cut an array into tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil, prod, sqrt
from operator import sub
from typing import NamedTuple

from graphmgpu.program._estimates import best_side
from graphmgpu.program._limits import Size, require_size
from graphmgpu.program._machine import Machine, running_bytes
from graphmgpu.program._operand import Chunks, Operand
from graphmgpu.program._ownership import even_count

#: Tile boundaries along one axis, from 0 to its extent. An empty axis has one empty tile.
Edges = tuple[int, ...]

_ALIGNMENT = 128  # cuBLAS is fastest on multiples of its own blocks
_SMALLEST_SIDE = 16
_GPU_SIDE = 8192  # a product of two such tiles takes about 20 ms
_CPU_SIDE = 2048
_MOST_TILES = 2**14  # per worker; the graph for more would take longer than the job


class Staging(NamedTuple):
    """The buffers through which a task copies operands that kernels cannot read where they lie."""

    depth: int = 0  # the thickness of a panel
    reach: int = 0  # the most rows in a panel of the left operand
    left_buffers: int = 2
    right_buffers: int = 2
    streamed: bool = False  # the tiles were chosen for operands that all come this way
    lu_panel: int = 0  # the columns that LU copies and factors at once
    engine_bytes: int = 0  # the most that a product engine may take for its workspace
    workspace: int = 0  # what it takes for the program's largest product, and so for all


class Tiling(NamedTuple):
    """Where an operation cuts its result, and the inner dimension of its products."""

    edges: tuple[Edges, ...]  # of any stack axes, the rows and the columns
    inner: Edges = (0, 0)
    staging: Staging = Staging()
    owned_by_columns: bool = False  # one worker makes all tiles of a column
    size: Size = Size()  # of the graph, if that is more than a task for each tile

    def task_bytes(self, itemsize: int) -> int:
        """The most that one task allocates: its tile, and its staging buffers."""
        return task_bytes([*map(widest, self.edges)], self.staging, itemsize)


def task_bytes(shape: Sequence[int], staging: Staging, itemsize: int) -> int:
    *stack, rows, columns = shape
    depth, reach, left, right, _, lu_panel, *_ = staging
    entries = rows * columns + depth * (left * min(reach, rows) + right * columns)
    if lu_panel:  # a column-major copy, getrf's workspace, the rows being swapped, their numbers
        entries += 2 * panel_pitch(rows) * panel_pitch(lu_panel) + 2 * depth * thin(depth)
        return entries * itemsize + 24 * rows
    return prod(stack) * entries * itemsize


def panel_pitch(rows: int) -> int:
    """The leading dimension of LU's column-major copy. cuSOLVER is faster if that is aligned."""
    return rows if rows < 4096 else ceil(rows / 16) * 16


def thin(width: int) -> int:
    """How many columns of a block column are copied aside at once."""
    return min(width, 1024, max(32, ceil(width / 4)))


def is_coarse(machine: Machine, *operands: Operand) -> bool:
    """Whether an operation should keep to pieces on the device that are longer than ordinary tiles.
    A lone worker does if no operand is cut finer. Among several, cutting a piece would move it.
    """

    def coarse(x: Operand) -> bool:
        axes = zip(x.chunks[-2:], x.shape[-2:], strict=True)
        return x.on_device and any(max(chunks or (n,)) > _GPU_SIDE for chunks, n in axes)

    def uncut(x: Operand) -> bool:
        at_hand = x.on_device or prod(x.shape) <= _GPU_SIDE**2 // 16  # or quickly copied
        return at_hand and all(len(chunks or ()) <= 1 for chunks in x.chunks)

    if not any(max(x.shape[-2:], default=0) > _GPU_SIDE and coarse(x) for x in operands):
        return False
    return machine.workers > 1 or all(coarse(x) or uncut(x) for x in operands)


def usual_side(machine: Machine) -> int:
    return _GPU_SIDE if machine.cuda else _CPU_SIDE


def sizes(edges: Edges) -> Chunks:
    return tuple(map(sub, edges[1:], edges))


def edges_of(chunks: Chunks) -> Edges:
    return tuple(accumulate(chunks, initial=0))


def counts(*axes: Edges) -> tuple[int, ...]:
    return tuple([len(edges) - 1 for edges in axes])


def widest(edges: Edges) -> int:
    return max(sizes(edges))


def regular(extent: int, size: int) -> Edges:
    require_size(extent // size)
    return (0, *range(size, extent, size), extent)


def even(extent: int, most: int) -> Edges:
    """The fewest tiles of at most `most`, of nearly one size."""
    if extent <= most:
        return (0, extent)
    size = ceil(extent / ceil(extent / most))
    return regular(extent, min(most, ceil(size / _ALIGNMENT) * _ALIGNMENT))


def follow(chunks: Chunks, least: int, most: int, equal: bool = True) -> Edges:
    """Tiles that keep to existing chunks: oversized ones are split, and tiny ones are joined."""
    edges, size, join = [0], chunks[0], max(chunks) < least
    if equal and len(chunks) > 1 and set(chunks[:-1]) == {size} and 0 < chunks[-1] <= size:
        # Equal chunks give equal tiles, which is what zarr needs to store them.
        return regular(sum(chunks), size * max(1, most // size) if join else _part(size, most))
    for start, stop in pairwise(accumulate(filter(None, chunks), initial=0)):
        if join and len(edges) > 1 and stop - edges[-2] <= most:
            edges[-1] = stop
        else:
            edges += [start + edge for edge in even(stop - start, most)[1:]]
    return tuple(edges) if len(edges) > 1 else (0, 0)


def _part(size: int, most: int) -> int:
    """The length of a chunk's parts. It divides the chunk if that takes few more of them."""
    fewest = ceil(size / most)
    parts = next((n for n in range(fewest, 2 * fewest + 1) if size % n == 0), None)
    return size // parts if parts else even(size, most)[1]


@dataclass(frozen=True)
class Tiler:
    """Cuts the axes of one operation."""

    side: int
    fixed: bool  # the caller chose the side, so every cut is a multiple of it
    least: int  # chunks below this make tasks too short to be worth their overhead
    workers: int
    longest: int = 0  # on many GPUs, chunks up to this length stay whole

    @classmethod
    def choose(
        cls, machine: Machine, tile: int | None, itemsize: int, shape: tuple[int, int], coarse: bool
    ) -> "Tiler":
        """A tiler for an operation whose work is shared out by a matrix of this shape.

        `coarse` says that no tile will have to be copied. A lone GPU then takes larger ones, since
        each task adds to the time that dask needs before the first can start. Many GPUs weigh that
        time against their waits for each other.
        """
        if tile is not None:
            return cls(tile, True, tile, machine.workers)
        # A CPU worker's budget also has to hold the interpreter and dask's own buffers.
        side, tiles_in_budget = usual_side(machine), 24 if machine.cuda else 48
        least = side // 4
        if coarse and machine.cuda and (machine.workers == 1 or machine.has_many_gpus):
            side *= 2
        # A running task has its tile, and as much again for staging.
        running = running_bytes(machine.budget) // (2 * machine.lanes)
        room = min(machine.budget // tiles_in_budget, running)
        smallest = max(_SMALLEST_SIDE, sqrt(prod(shape) / (_MOST_TILES * machine.workers)))
        while side >= 2 * smallest and side * side * itemsize > room:
            side //= 2
        if machine.workers == 1:
            return cls(side, False, min(side, _GPU_SIDE) // 2, 1)
        if (longest := side * machine.has_many_gpus) > least:
            best = best_side(machine, max(shape), side, itemsize)
            side = max(least, min(best, max(_GPU_SIDE, min(shape))))  # thin tiles are long anyway
        # Shares that follow speed need finer pieces than equal ones.
        fewest = machine.workers * (4 if machine.speeds else 2)
        while side > least and prod(ceil(n / side) for n in shape) < fewest:
            side = max(least, ceil(side / 2))
        return cls(side, False, min(least, side // 2), machine.workers, min(longest, 2 * side))

    def edges(self, extent: int, across: int, *chunkings: Chunks | None) -> Edges:
        """Cut a matrix axis, keeping to the first of `chunkings` that exists.

        `across` is the largest extent that the axis is paired with. Where that is thin, tiles
        grow longer to keep their area, as long as each worker still gets one.
        """
        if self.fixed:
            return regular(extent, self.side)
        by_area = self.side**2 // max(1, min(across, self.side))
        most = max(self.side, min(by_area, ceil(extent / self.workers)))
        least, longest = self.least * most // self.side, max(most, self.longest)
        if self.longest and not any(chunkings):  # a few more tiles give all workers equally many
            count = even_count(ceil(extent / most), ceil(across / self.side), self.workers)
            longest = min(max(extent // count + _ALIGNMENT, _GPU_SIDE // 4), longest)
        return _cut(extent, least, longest, chunkings)

    def stack_edges(self, shape: Sequence[int], area: int, *operands: Operand) -> tuple[Edges, ...]:
        """Cut the leading axes of a stack whose matrices are in tiles of `area` entries."""
        room = min(self.side**2 // max(1, area), ceil(prod(shape) / self.workers))
        result: list[Edges] = []
        for axis in reversed(range(len(shape))):
            chunkings = [x.chunks[axis] for x in operands if x.shape[axis] == shape[axis]]
            result.insert(0, _cut(shape[axis], 1, max(1, room), chunkings))
            room //= max(1, widest(result[0]))
        return tuple(result)

    def tiling(
        self, edges: tuple[Edges, ...], inner: Edges, reach: Edges, products: int = 0
    ) -> Tiling:
        """Its staging buffers hold a quarter of a tile, for operands that BLAS cannot read."""
        depth = max(1, min(widest(inner), max(widest(inner), self.side) // 4))
        require_size(*(size := Size(prod(counts(*edges)), products)))
        return Tiling(edges, inner, Staging(depth, widest(reach)), size=size)


def _cut(extent: int, least: int, most: int, chunkings: Sequence[Chunks | None]) -> Edges:
    chunks = next(filter(None, chunkings), None)
    return follow(chunks, least, most) if chunks else even(extent, most)
