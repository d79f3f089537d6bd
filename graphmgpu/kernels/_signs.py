"""The signs of decompositions. R has no negative entry on its diagonal, and in each row of Vh, the
entry of largest size is real and positive.

Entries of Vh that are equal but for rounding errors count as equal, and the first of them is taken.
Otherwise those errors, which depend on the tiles, would choose the sign.

The *leaders* of some rows of Vh are three columns: that entry, its place, and the largest size.
"""

import numpy as np

from graphmgpu.backends._base import Stream, Tile

FIELDS = 3
#: By up to so many epsilons, the entry that is taken grows to the size of the largest.
_MOST_GROWTH = 8


def _first_of_largest(sizes: Tile, epsilon: float) -> tuple[Tile, Tile]:
    """Along the last axis: its place, and the largest size."""
    largest = sizes.max(axis=-1, keepdims=True)
    return (sizes >= largest * (1 - epsilon ** (2 / 3))).argmax(axis=-1)[..., None], largest


def leaders(epsilon: float, first_column: int, _: object, vh: Tile) -> Tile:
    place, largest = _first_of_largest(abs(vh), epsilon)
    fields = np.take_along_axis(vh, place, -1), place + first_column, largest
    dtype = np.result_type(vh.dtype, float)
    return np.concatenate([x.astype(dtype, copy=False) for x in fields], axis=-1)


def overall_leaders(epsilon: float, _: Stream, of_tiles: Tile) -> Tile:
    """From those of a row of tiles, side by side."""
    each = of_tiles.reshape(len(of_tiles), -1, FIELDS)
    tile, largest = _first_of_largest(each[..., 2].real, epsilon)
    found = each[np.arange(len(each), like=each), tile[:, 0]]
    found[:, 2:] = largest
    return found


def _phases(found: Tile) -> Tile:
    return found[..., :1] / abs(found[..., :1])


def turn_rows(epsilon: float, first_column: int, vh: Tile, found: Tile) -> None:
    """In place, for some columns of Vh and the leaders of their rows."""
    vh *= _phases(found).conj()
    size = np.minimum(found[..., 2:].real, abs(found[..., :1]) * (1 + _MOST_GROWTH * epsilon))
    columns = np.arange(first_column, first_column + vh.shape[-1], like=vh)
    np.copyto(vh, size, where=columns == found[..., 1:2].real)


def turn_columns(_: float, __: int, u: Tile, found: Tile) -> None:
    """The same for U, so that U S Vh stays as it is."""
    u *= _phases(found).swapaxes(-1, -2)


def turn_vectors(epsilon: float, first_row: int, v: Tile, found: Tile) -> None:
    """As `turn_rows`, for eigenvectors, which are columns."""
    turn_rows(epsilon, first_row, v.swapaxes(-1, -2), found)
