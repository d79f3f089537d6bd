"""Moves the entries of a plain dask array to another shape, in tiles of about the same size."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import dask.array as da
import numpy as np

from graphmgpu.arrays._mapping import filled
from graphmgpu.arrays._tiles import (
    Chunking,
    by_tile,
    name_for,
    rechunked,
    require_few,
    shape_of,
    tiles_of,
)
from graphmgpu.backends._base import Tile
from graphmgpu.graph._mixing import is_resident
from graphmgpu.program.tiling._edges import regular, sizes
from graphmgpu.runtime.dask._arrays import meta_of


def transposed(x: da.Array, axes: Sequence[int]) -> da.Array:
    """As dask's `transpose`, which would take far longer to find the meta and the name."""
    if (axes := tuple(axes)) == (own := tuple(range(x.ndim))):
        return x
    how = {"name": name_for("transpose", x.name, axes), "meta": meta_of(x)}
    result: da.Array = da.blockwise(np.transpose, axes, x, own, axes=axes, **how)
    return result


def reshaped(x: da.Array, shape: tuple[int, ...]) -> da.Array:
    """Axes that are merged or split are first cut into runs: tiles whose entries follow each other
    in row-major order. A run stays one, whatever its shape.
    """
    if shape_of(x) == shape:
        return x
    if not x.size:
        return filled(shape, 0, x.dtype, is_resident(x))
    x = tiles_of(x)
    long_axes = [along for along in x.chunks if sum(along) > 1]
    old, new = list[Chunking](), list[Chunking]()
    for chunks, lengths in _groups(long_axes, [n for n in shape if n > 1]):
        most, unchanged = prod(map(max, chunks)), len(chunks) == len(lengths) == 1
        old.append(chunks if unchanged else _runs([*map(sum, chunks)], most))
        new.append(chunks if unchanged else _runs(lengths, most))
    x = rechunked(x, _spread(old, shape_of(x)))
    if (before := _flat(old)) != (after := _flat(new)):
        x = rechunked(by_tile(_reshape, before, x.dtype, x), after)
    return by_tile(_reshape, _spread(new, shape), x.dtype, x)


def _reshape(tile: Tile) -> Tile:
    """`by_tile` gives it the shape of its chunk."""
    return tile


def _groups(
    chunks: list[tuple[int, ...]], shape: list[int]
) -> Iterator[tuple[Chunking, list[int]]]:
    """The fewest old axes and new axes, in turn, that have as many entries as each other."""
    while chunks:
        old, new = [chunks.pop(0)], [shape.pop(0)]
        while excess := prod(map(sum, old)) - prod(new):
            if excess < 0:
                old.append(chunks.pop(0))
            else:
                new.append(shape.pop(0))
        yield tuple(old), new


def _runs(lengths: Sequence[int], most: int) -> Chunking:
    """Chunks of at most so many entries: whole along the last axes, and of 1 along the first."""
    chunks = list[tuple[int, ...]]()
    for length in reversed(lengths):
        chunks.insert(0, sizes(regular(length, max(1, most))))
        most //= length
    require_few(prod(map(len, chunks)))
    return tuple(chunks)


def _flat(groups: Sequence[Chunking]) -> Chunking:
    return tuple(tuple(map(prod, product(*chunks))) for chunks in groups)


def _spread(groups: Sequence[Chunking], shape: tuple[int, ...]) -> Chunking:
    """With the axes of length 1 put back."""
    chunks = (along for group in groups for along in group)
    return tuple(next(chunks) if n > 1 else (1,) for n in shape)
