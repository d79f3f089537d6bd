"""Lays a tile out over the threads of kernels.cu, and launches them on the current stream."""

from collections.abc import Iterable, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import cupy
import numpy as np

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.backends._cuda._elementwise._source import OPTIONS, Chain, Link, source_of
from graphmgpu.backends._expression import FEWEST_ENTRIES, Expression, Fold, Term
from graphmgpu.program._steps import Shape

# These repeat constants of kernels.cu and entries.cuh.
_THREADS, _UNROLL, _NUMBER_BYTES = 256, 4, 16
#: So many threads of a block read neighbouring entries, if the tile is wide enough.
_WIDTH = 32
#: A reduction is split among about so many blocks, which fill a large GPU a few times.
_ENOUGH_BLOCKS = 4096


class _Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # of each array


class _Grid(NamedTuple):
    """As in kernels.cu."""

    kept: int
    looped: int
    splits: int
    lanes_along_x: bool

    @property
    def lanes(self) -> int:
        usual = _WIDTH if self.lanes_along_x else _THREADS // _WIDTH
        wanted = max(usual, _THREADS // _power_of_two(self.kept))
        return min(wanted, _power_of_two(-(-self.looped // _UNROLL)))

    @property
    def groups(self) -> int:
        return -(-self.looped // (self.lanes * _UNROLL))

    @property
    def blocks_of_a_split(self) -> int:
        return -(-self.kept * self.lanes // _THREADS)

    def launch(self, kernel: Any, arguments: Any, *more: Any) -> None:
        block = self.lanes, _THREADS // self.lanes
        own = _by_value(np.array(self, np.int64).tobytes())
        blocks = self.blocks_of_a_split * self.splits
        kernel((blocks,), block if self.lanes_along_x else block[::-1], (arguments, own, *more))


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _by_value(data: bytes) -> Any:
    """CuPy passes a NumPy array of one element as a struct."""
    return np.frombuffer(data, f"V{len(data)}")


@cache
def _kernel(chain: Chain, name: str) -> Any:
    return cupy.RawModule(code=source_of(chain), options=OPTIONS).get_function(name)


def evaluate(expression: Expression, result: Tile, values: Sequence[Any], empty: Allocator) -> None:
    """The result is row-major. The values are numbers, and arrays that broadcast."""
    if not result.size:
        return
    *links, last = map(_link, expression.terms)
    fold = last.code if isinstance(last.code, Fold) else None
    if fold and fold.merges_parts:  # their fields come stacked, and are read as separate arrays
        first, *others = values[0]
        last = last._replace(inputs=(0, *range(len(values), len(values) + len(others))))
        values = [first, *values[1:], *others]
    shape = result.shape if expression.reduced is None else expression.reduced
    arrays = [x for x in values if isinstance(x, cupy.ndarray)]
    kept, looped, lanes_along_x = _layout(shape, fold and fold.axes, arrays, result.itemsize)
    chain = Chain(
        (*links, last),
        expression.finish and _link(expression.finish),
        tuple(x.dtype if isinstance(x, cupy.ndarray) else None for x in values),
        result.dtype,
        (len(kept), len(looped)),
    )
    with np.errstate(all="ignore"):
        numbers = [np.asarray(values[at]).astype(dtype) for at, dtype in chain.numbers().items()]
    arguments = _packed(numbers, kept + looped, [*arrays, result])

    count, length = (prod(axis.extent for axis in axes) for axes in (kept, looped))
    grid = _Grid(count, length, 1, lanes_along_x)
    if fold is None:
        return grid._replace(splits=grid.groups).launch(_kernel(chain, "map_entries"), arguments)
    wanted = -(-_ENOUGH_BLOCKS // grid.blocks_of_a_split)
    splits = max(1, min(wanted, grid.groups, length // FEWEST_ENTRIES))
    states = splits, count, fold.fields + 1  # the moments also hold their origin
    partial = empty(states, last.dtype) if splits > 1 else np.uintp(0)
    grid._replace(splits=splits).launch(_kernel(chain, "fold_entries"), arguments, partial)
    if splits > 1:
        _Grid(count, splits, 1, False).launch(_kernel(chain, "fold_splits"), arguments, partial)


def _link(term: Term) -> Link:
    assert term.on_device
    return Link(term.on_device, term.dtype, term.inputs)


def _layout(
    shape: Shape, reduced: tuple[int, ...] | None, arrays: Sequence[Tile], itemsize: int
) -> tuple[list[_Axis], list[_Axis], bool]:
    """The kept axes, the looped ones, and whether the tile's last axis is looped over. A reduction
    loops over the axes that it reduces, and any other chain over the last one.
    """
    strides = [
        [step * (n > 1) for n, step in zip(x.shape, x.strides, strict=True)] or [0] * len(shape)
        for x in arrays
    ]
    folded = reduced or ()
    lengths = [1 if at in folded else n for at, n in enumerate(shape)]
    strides.append([itemsize * prod(lengths[at + 1 :]) * (n > 1) for at, n in enumerate(lengths)])
    axes = {at: _Axis(n, tuple(x[at] for x in strides)) for at, n in enumerate(shape) if n > 1}
    kept, looped = (_merged(x for at, x in axes.items() if (at in folded) == k) for k in (0, 1))
    if reduced is None:
        kept, looped = kept[:-1], kept[-1:]
    single = [_Axis(1, (0,) * len(strides))]
    return kept or single, looped or single, reduced is None or max(axes, default=0) in reduced


def _merged(axes: Iterable[_Axis]) -> list[_Axis]:
    """Two axes become one where every array steps evenly through both, which saves a division."""
    merged: list[_Axis] = []
    for extent, strides in axes:
        if merged and merged[-1].strides == tuple(extent * step for step in strides):
            extent *= merged.pop().extent
        merged.append(_Axis(extent, strides))
    return merged


def _packed(numbers: Sequence[Any], axes: Sequence[_Axis], arrays: Sequence[Tile]) -> Any:
    """The `Arguments` of entries.cuh."""
    words = [axis.extent for axis in axes]
    for at, array in enumerate(arrays):
        words += array.data.ptr, *(axis.strides[at] for axis in axes)
    words += [0] * (len(words) % 2)
    slots = b"".join(x.tobytes().ljust(_NUMBER_BYTES) for x in numbers)
    return _by_value(slots.ljust(_NUMBER_BYTES) + np.array(words, np.int64).tobytes())
