"""The diagonal of a matrix, as one of its blocks holds it in NumPy or CuPy."""

from graphmgpu.backends._base import Tile


def add_to_diagonal(top: int, left: int, block: Tile, values: Tile) -> None:
    """For the row-major block of a matrix that begins in row `top` and column `left`. The values
    are for the matrix's whole diagonal, and one stands for all.
    """
    (height, width), first = block.shape, max(top, left)
    if (count := min(top + height, left + width) - first) > 0:
        diagonal = block.reshape(-1)[(first - top) * width + first - left :: width + 1][:count]
        diagonal += values if values.size == 1 else values[first : first + count]
