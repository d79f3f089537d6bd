"""A triangle's rows in level order. The host only launches kernels and reads a few counts."""

from typing import Any

import cupy
import numpy as np

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.backends._cuda._sparse._launch import c_type, module, over, structure
from graphmgpu.backends._sparse._base import Triangle
from graphmgpu.program.sparse._kernels import PatternSize

_PLAIN = "find_levels", "find_gates", "invert", "reorder<int, true>"
_KEYED = [
    f"{name}<{key}>" for name in ("sort_keys", "describe_order") for key in ("int", "long long")
]
_VALUED = [f"reorder<{c_type(np.dtype(code))}, false>" for code in "fdFD"]
#: Host arrays reach the device in this many pieces, so that it never holds two copies of them.
_PIECES = 16
_SMALLEST_PIECE = 2**16
_GATED = 32  # as in common.cuh
_GATE_LAG = 3  # levels


def _kernel(name: str) -> Any:
    return module("levels.cu", *_PLAIN, *_KEYED, *_VALUED).get_function(name)


def _levels_of(triangle: Triangle, source: "_Outline") -> Tile:
    """The level of each row, and one more entry that means nothing."""
    levels, columns = cupy.full(triangle.n + 1, -1, np.int32), cupy.asarray(triangle.rows.columns)
    over(triangle.n, _kernel("find_levels"), source.struct, columns, levels)
    return levels


def rows_by_level(triangle: Triangle) -> tuple[Tile, list[int]]:
    """The rows in the order of their levels, and the edges of the levels in that order."""
    levels = _levels_of(triangle, _Outline(triangle))[:-1]
    sizes = cupy.bincount(levels).get()
    return cupy.argsort(levels).astype(np.int32), [0, *sizes.cumsum().tolist()]


class Levels:
    """`rows` gives the row at each place of the order. `starts` and `columns` are the CSR indices
    of the reordered matrix. `slices` and `shifts` cut it into the shares of single warps, and
    `gates` holds back those that are far ahead.
    """

    def __init__(self, triangle: Triangle, empty: Allocator) -> None:
        self._n = triangle.n
        self.diagonal = not triangle.unit
        source, columns = _Outline(triangle), triangle.rows.columns
        levels = _levels_of(triangle, source)
        count = int(levels[:-1].max()) + 1
        longest = self._order(source, levels, np.int32 if count < 2**28 else np.int64, empty)
        self.gates = empty((-(-self._n // _GATED),), levels.dtype)
        arguments = np.int32(self._n), self.rows, levels, np.int32(_GATE_LAG), self.gates
        over(len(self.gates), _kernel("find_gates"), *arguments)
        del levels, arguments
        self.columns = self._reordered(source, columns, "int, true", empty)
        self.shape = PatternSize(self._n, len(columns), count, len(self.slices) - 1, longest)
        kept = self.rows, self.starts, self.slices, self.shifts, self.gates, self.columns
        self.nbytes = sum(array.nbytes for array in kept)

    def _order(self, source: "_Outline", levels: Tile, key_type: type, empty: Allocator) -> int:
        """Returns the length of the longest row."""

        def keep(array: Tile, dtype: type) -> Tile:
            kept = empty(array.shape, np.dtype(dtype))
            kept[...] = array
            return kept

        n, key = self._n, c_type(np.dtype(key_type))
        keys = cupy.empty(n, key_type)
        over(n, _kernel(f"sort_keys<{key}>"), source.struct, levels, keys)
        self.rows = keep(cupy.argsort(keys), np.int32)

        self.starts, heads = empty((n + 1,), np.dtype(np.int64)), cupy.ones(n + 1, np.uint8)
        self.starts[:1], lengths = 0, self.starts[1:]
        over(n, _kernel(f"describe_order<{key}>"), source.struct, self.rows, keys, lengths, heads)
        longest = lengths.max()
        cupy.cumsum(lengths, out=lengths)
        slices = cupy.flatnonzero(heads)
        self.slices, self.shifts = keep(slices, np.int32), keep(heads[slices], np.uint8)
        return int(longest)

    def values(self, triangle: Triangle, empty: Allocator) -> Tile:
        """The values of a triangle with this pattern, in the order of `columns`."""
        values = triangle.rows.values
        return self._reordered(_Outline(triangle), values, f"{c_type(values.dtype)}, false", empty)

    def _reordered(
        self, source: "_Outline", entries: Tile, instance: str, empty: Allocator
    ) -> Tile:
        places = cupy.empty(self._n, np.int32)
        over(self._n, _kernel("invert"), np.int32(self._n), self.rows, places)
        ordered = empty(entries.shape, entries.dtype)
        pieces = 1 if isinstance(entries, cupy.ndarray) else _PIECES
        step = max(_SMALLEST_PIECE, -(-len(entries) // pieces))
        for first in range(0, len(entries), step):
            piece = cupy.asarray(entries[first : first + step])
            span = np.int64(first), np.int64(len(piece))
            arguments = source.struct, places, self.starts, *span, piece, ordered
            over(len(piece), _kernel(f"reorder<{instance}>"), *arguments)
        return ordered


class _Outline:
    """The shape of a triangle, as the kernels take it."""

    def __init__(self, triangle: Triangle) -> None:
        self._starts = cupy.asarray(triangle.rows.starts, np.int64)
        self.struct = structure([self._starts], [triangle.n, triangle.lower, not triangle.unit])
