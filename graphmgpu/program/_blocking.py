"""The blocks in which a GPU emulates a product, and the workspace that they take."""

from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple

from graphmgpu.program._dtypes import DType
from graphmgpu.program._emulation import (
    DEPTH_UNIT,
    SIDE_UNIT,
    Speeds,
    most_moduli,
    padded,
    products_per_modulus,
    usual_moduli,
)

#: The longest side of a block, and its greatest depth, at which 32 bits hold each sum of products.
LONGEST = 16384
#: The most levels of Strassen's scheme. A third would need blocks longer than `LONGEST`.
MOST_LEVELS = 2
#: Strassen's scheme halves a block only while no extent falls below this.
SHORTEST_HALF = 3072
#: The bytes that the guard keeps of each row of an operand.
SURVEY_BYTES = 256
#: A workspace starts with the guard's verdict, and with a few numbers for each row and column.
HEADER_BYTES = 1024 + 32 * LONGEST

#: The entries in a band of a real product, whose planes are made and joined before the next.
_BAND = 2**25
#: cuBLAS leaves each entry of a product in 32 bits before it is reduced to a byte.
_SCRATCH = 4
#: A level of Strassen's scheme is used only if it is estimated to gain this much.
_LEAST_GAIN = 1.045


class Extents(NamedTuple):
    """The extents of a block product, and the levels of Strassen's scheme in it."""

    m: int
    n: int
    k: int
    levels: int = 0

    def padded(self) -> "Extents":
        units = SIDE_UNIT, SIDE_UNIT, DEPTH_UNIT
        m, n, k = (padded(x, unit << self.levels) for x, unit in zip(self[:3], units, strict=True))
        return Extents(m, n, k, self.levels)

    def plain(self) -> "Extents":
        return self._replace(levels=0)

    def halved(self) -> "Extents":
        """The depth is kept the longest, as a shallow product spends its time on its result."""
        longest = max(range(3), key=self.__getitem__)
        return Extents(*(-(-x // 2) if at == longest else x for at, x in enumerate(self)))

    def edges(self, largest: "Extents") -> list[tuple[int, ...]]:
        """Of the fewest blocks of nearly one size. Only the last along an axis needs padding."""
        edges = []
        for extent, most in zip(self[:3], largest[:3], strict=True):
            size = -(-extent // -(-extent // most))
            size = min(most, padded(size, SIDE_UNIT << largest.levels))
            edges.append((*range(0, extent, size), extent))
        return edges

    def residue_bytes(self, entries: int, dtype: DType) -> int:
        """Of so many entries of an operand or of the result, with the most moduli."""
        planes = most_moduli(dtype) * products_per_modulus(dtype) * 7**self.levels
        return int((entries >> 2 * self.levels) * planes)

    def panel_bytes(self, rows: int, dtype: DType) -> int:
        """Of an operand's survey, magnitudes and residues."""
        rows, depth = padded(rows, SIDE_UNIT << self.levels), self.padded().k
        magnitudes = rows * depth * magnitude_planes(dtype)
        return rows * SURVEY_BYTES + magnitudes + self.residue_bytes(rows * depth, dtype)

    def band_entries(self, dtype: DType) -> int:
        m, n, _, levels = self.padded()
        usual = (_BAND << levels) // products_per_modulus(dtype)
        return min(m * n, max(usual, (SIDE_UNIT << levels) * max(m, n)))

    def workspace(self, dtype: DType) -> int:
        band = self.band_entries(dtype)
        panels = self.panel_bytes(self.m, dtype) + self.panel_bytes(self.n, dtype)
        return HEADER_BYTES + panels + self.residue_bytes(band, dtype) + _SCRATCH * band


def magnitude_planes(dtype: DType) -> int:
    """Of the absolute values, and of the real and the imaginary part."""
    return 3 if dtype.kind == "c" else 1


def _largest(whole: Extents, levels: int) -> Extents:
    m, n, k = (edges[1] for edges in whole.edges(Extents(LONGEST, LONGEST, LONGEST, levels)))
    return Extents(m, n, k, levels)


def _is_long_enough(block: Extents) -> bool:
    return not block.levels or min(block[:3]) >= SHORTEST_HALF << block.levels


def _fitting(whole: Extents, dtype: DType, room: int) -> list[Extents]:
    """For each number of levels, the largest block whose workspace fits the room."""
    found = []
    for levels in range(MOST_LEVELS + 1):
        block = _largest(whole, levels)
        while block.workspace(dtype) > room and max(block[:3]) > SIDE_UNIT:
            block = block.halved()
        if block.workspace(dtype) > room:
            block = block._replace(k=min(block.k, DEPTH_UNIT))
        if block.workspace(dtype) <= room and _is_long_enough(block):
            found.append(block)
    return found


def seconds_in(
    largest: Extents, whole: Extents, dtype: DType, speeds: Speeds, upper: bool
) -> float:
    """The estimated time of a product that is cut into such blocks. Of a triangle, half the rows
    are multiplied on average, and its operands share their residues unless Strassen's scheme makes
    other sums of each.
    """
    sizes = ([stop - start for start, stop in pairwise(edges)] for edges in whole.edges(largest))
    levels, total = largest.levels, 0.0
    for m, n, k in product(*sizes):
        rows = m // 2 if upper else m
        total += speeds.emulated_seconds(rows, n, k, dtype, usual_moduli(dtype), levels)
        if upper and levels:
            total += speeds.emulated_seconds(0, n, k, dtype, usual_moduli(dtype), levels)
    return total


@lru_cache(1024)
def best_block(
    whole: Extents, dtype: DType, room: int, speeds: Speeds | None, upper: bool
) -> Extents | None:
    """The fastest that fits the room, or with no `speeds` the one with the most levels."""
    blocks = _fitting(whole, dtype, room)
    if speeds is None:
        return blocks[-1] if blocks else None

    def seconds(block: Extents) -> float:
        return seconds_in(block, whole, dtype, speeds, upper) * _LEAST_GAIN**block.levels

    def pays(block: Extents) -> bool:
        return speeds.emulation_pays(*block[:3], dtype)

    return min(filter(pays, blocks), key=seconds, default=None)


def rounded_workspace(size: int, room: int) -> int:
    """Workspaces of few sizes find each other's memory in the pool."""
    return min(room // SIDE_UNIT * SIDE_UNIT, 1 << (size - 1).bit_length())


def workspace_for(whole: Extents, dtype: DType, room: int) -> int:
    """The bytes that serve this product and every smaller one."""
    blocks = (_largest(whole, levels) for levels in range(MOST_LEVELS + 1))
    return rounded_workspace(max(x.workspace(dtype) for x in blocks if _is_long_enough(x)), room)
