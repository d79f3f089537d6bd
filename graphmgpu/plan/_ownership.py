"""Static 2-D block-cyclic ownership."""

from dataclasses import dataclass
from math import ceil, prod


@dataclass(frozen=True)
class Ownership:
    """Workers arranged in a `rows` by `columns` grid, which repeats over an array's tiles.

    The grid depends only on the numbers of tiles and workers. Any operation can therefore work
    out where another left its result, without asking the scheduler.
    """

    rows: int
    columns: int
    counts: tuple[int, ...]  # tiles along each axis; the last two axes are the matrix

    @classmethod
    def of(cls, counts: tuple[int, ...], workers: int) -> "Ownership":
        """The grid that loads its busiest worker least, and of those the one that moves least."""

        def cost(rows: int) -> tuple[int, int]:
            down, across = ceil(counts[-2] / rows), ceil(counts[-1] / (workers // rows))
            return down * across, down + across

        rows = min((rows for rows in range(1, workers + 1) if workers % rows == 0), key=cost)
        return cls(rows, workers // rows, counts)

    def owner(self, *index: int) -> int:
        """The rank of the worker that owns a tile."""
        *stack, i, j = index
        rank = i % self.rows * self.columns + j % self.columns
        if not stack:
            return rank
        # Each matrix of a stack starts on the worker after those that the last one used.
        matrix = sum(at * prod(self.counts[axis + 1 : -2]) for axis, at in enumerate(stack))
        used = min(self.rows, self.counts[-2]) * min(self.columns, self.counts[-1])
        return (rank + matrix * used) % (self.rows * self.columns)
