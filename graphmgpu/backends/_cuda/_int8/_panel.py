"""An operand of an emulated block product, in a workspace. Calls use the current stream."""

from dataclasses import dataclass, field
from typing import NamedTuple

import cupy

from graphmgpu.backends._base import Tile
from graphmgpu.backends._cuda._int8 import _kernels
from graphmgpu.backends._cuda._int8._planes import OCCUPIED_BYTES, Planes
from graphmgpu.program._blocking import HEADER_BYTES, LONGEST, SURVEY_BYTES
from graphmgpu.program._emulation import DEPTH_UNIT, SIDE_UNIT, padded

_CONVERTED_ROWS = 16  # as in convert.cu

#: Where a workspace's header has the needs that the guard is finding, the needs of a repaired
#: block, and the scales of both operands of a balanced one. It starts with the guard's decision.
NEEDS, REPAIRED, SCALES = 1024, 1024 + 8 * LONGEST, 1024 + 16 * LONGEST
#: The guard tells the host four integers, and then a byte for each row and column.
FINDINGS_BYTES = 16 + 2 * LONGEST


class Source(NamedTuple):
    """Some rows of A, or some columns of B as rows."""

    values: Tile
    scales: int = 0  # the address of those of its columns, if it is balanced

    @property
    def arguments(self) -> tuple[int, ...]:
        x = self.values
        return x.data.ptr, *(stride // x.itemsize for stride in x.strides), *x.shape, self.scales


@dataclass
class Panel:
    """What has been derived from a source: its survey, the planes of its magnitudes, and the planes
    of its residues, in that order. Equal panels hold the same.
    """

    label: object  # the same object for the same values, and another for any others
    tiled: bool  # as its multiplier wants it
    address: int
    rows: int  # this and the depth include the padding
    depth: int
    spacing: int  # the guard's product takes one part in so many of the inner dimension
    magnitude_planes: int
    levels: int
    side: int  # 1 if it has the sums of Strassen's right operand
    moduli: int = field(default=0, compare=False)  # for which its residues have been made

    def survey(self, source: Source, normwise: bool) -> None:
        arguments = *source.arguments, self.address, int(normwise)
        kernel = _kernels.converter("survey", source.values.dtype)
        kernel((self.rows // _CONVERTED_ROWS,), (512,), arguments)
        if not normwise:
            self._convert("magnitudes", source, self.magnitudes(range(self.rows)), 1, self.spacing)

    def convert(self, source: Source, count: int, decided: int) -> None:
        """For `count` moduli, or if that is 0 for as many as the device has at that address."""
        arguments = self.levels, self.side, count, decided, self.moduli
        to = self.residues(range(self.rows))
        self._convert("residues", source, to, 7**self.levels, *arguments)

    def _convert(self, kernel: str, source: Source, to: Planes, sums: int, *more: int) -> None:
        x, grid = source.values, (to.depth // DEPTH_UNIT, to.rows // _CONVERTED_ROWS)
        arguments = *source.arguments, self.address, to.address, int(self.tiled), *more
        grid = grid if x.strides[1] == x.itemsize else grid[::-1]
        _kernels.converter(kernel, x.dtype)((sums, *grid), (128,), arguments)

    def magnitudes(self, rows: range) -> Planes:
        start = self.address + self.rows * SURVEY_BYTES
        depth = padded(self.depth // self.spacing, DEPTH_UNIT)
        return Planes(start + rows.start * depth, len(rows), depth, self.rows * depth)

    def residues(self, rows: range) -> Planes:
        start = self.address + self.rows * (SURVEY_BYTES + self.magnitude_planes * self.depth)
        top, height, depth, whole = (
            x >> self.levels for x in (rows.start, len(rows), self.depth, self.rows)
        )
        occupied = self.address + top // SIDE_UNIT * OCCUPIED_BYTES
        return Planes(start + top * depth, height, depth, whole * depth, occupied)


class Workspace:
    """The memory of emulated products. The two panels of the last stay in it, one at each end,
    for the next product that has either.
    """

    def __init__(self, memory: Tile) -> None:
        self.memory, self.address = memory, int(memory.data.ptr)
        self.panels: list[Panel] = []
        memory[:HEADER_BYTES].fill(0)
        #: A kernel writes the guard's findings here. A copy could wait behind a long download.
        self.pinned = cupy.cuda.alloc_pinned_memory(FINDINGS_BYTES)
