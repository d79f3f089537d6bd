"""What the runtime asks of a device's sparse kernels."""

from typing import NamedTuple, Protocol

from graphmgpu.backends._base import Allocator, Tile


class Rows(NamedTuple):
    """A CSR matrix with checked, sorted and distinct columns, on the host or on a device."""

    starts: Tile
    columns: Tile
    values: Tile


class Triangle(NamedTuple):
    """One triangle alone. Each row stores a diagonal that is not zero, or with `unit` none does."""

    rows: Rows
    lower: bool
    unit: bool

    @property
    def n(self) -> int:
        return len(self.rows.starts) - 1


class Factor(Protocol):
    """A triangle's values, ready for solves. It never changes, and threads may share it."""

    #: Without those of its pattern.
    nbytes: int

    def solve(self, b: Tile, x: Tile, conjugate: bool, empty: Allocator) -> None:
        """b and x are dense and row-major, of one shape and dtype, and may be the same array. That
        dtype holds the factor's. `empty` supplies scratch.
        """


class Pattern(Protocol):
    """What is learnt from a triangle's indices alone."""

    nbytes: int

    def factor(self, triangle: Triangle, empty: Allocator | None) -> Factor:
        """For a triangle of this pattern. `empty` is as it was for the analysis."""


class Slices(NamedTuple):
    """How a GPU shares out the rows of a matrix among warps, for its product with a vector."""

    tops: Tile  # the first row of each slice, and last the number of rows
    firsts: Tile  # the same for its entries
    offsets: Tile  # for each row, where it begins in its slice
    pieces: Tile  # of long rows: the first entry, the number of entries, and the place of the sum


class SlicedRows(NamedTuple):
    """A matrix on a device, ready for products. A CPU needs no slices."""

    rows: Rows
    width: int
    slices: Slices | None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.rows, *(self.slices or ())))
