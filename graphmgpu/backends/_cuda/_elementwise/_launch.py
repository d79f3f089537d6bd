"""Lays a tile out over the threads of kernels.cu, and launches them on the current stream."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import cupy
import numpy as np

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.backends._cuda._elementwise._source import OPTIONS, Chain, Link, source_of
from graphmgpu.backends._expression import FEWEST_ENTRIES, Expression, Fold, Term
from graphmgpu.program._dtypes import DType
from graphmgpu.program._steps import Shape

# These repeat constants of kernels.cu and entries.cuh.
_THREADS, _UNROLL, _NUMBER_BYTES = 256, 4, 16
#: So many threads of a block read neighbouring entries, if the tile is wide enough.
_WIDTH = 32
#: A reduction is split among about so many blocks, which fill a large GPU a few times.
_ENOUGH_BLOCKS = 4096


class _Array(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType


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

    def launcher(self, chain: Chain, name: str) -> Callable[..., None]:
        """A function of the kernel's other arguments."""
        kernel, own = _kernel(chain, name), _by_value(np.array(self, np.int64).tobytes())
        blocks, threads = (
            (self.blocks_of_a_split * self.splits,),
            (self.lanes, _THREADS // self.lanes),
        )
        threads = threads if self.lanes_along_x else threads[::-1]
        return lambda arguments, *more: kernel(blocks, threads, (arguments, own, *more))


class _Prepared(NamedTuple):
    """All of a launch but the numbers and the addresses."""

    numbers: dict[int, DType]
    arrays: list[tuple[int, int]]  # each one's place among the values, and its offset in that
    axes: list[_Axis]
    launchers: list[Callable[..., None]]
    partial: Shape | None = None  # of the states that a first pass leaves to a second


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
    terms, _, reduced, finish = expression
    layouts = (
        (x.shape, x.strides, x.dtype) if isinstance(x, cupy.ndarray) else None for x in values
    )
    links, shape = (*map(_link, terms),), result.shape if reduced is None else reduced
    own = _prepared(links, finish and _link(finish), shape, result.dtype, *layouts)
    with np.errstate(all="ignore"):
        numbers = [np.asarray(values[at]).astype(dtype) for at, dtype in own.numbers.items()]
    addresses = [values[at].data.ptr + offset for at, offset in own.arrays]
    arguments = [_packed(numbers, own.axes, [*addresses, result.data.ptr])]
    if reduced is not None:
        arguments.append(empty(own.partial, terms[-1].dtype) if own.partial else np.uintp(0))
    for launch in own.launchers:
        launch(*arguments)


@lru_cache(1024)
def _prepared(
    links: tuple[Link, ...], finish: Link | None, shape: Shape, result: DType, *layouts: Any
) -> _Prepared:
    """Each of `layouts` has the fields of an `_Array`, or is None for a number."""
    *others, last = links
    fold = last.code if isinstance(last.code, Fold) else None
    arrays = {at: _Array(*x) for at, x in enumerate(layouts) if x}
    places, count = [(at, 0) for at in arrays], len(layouts)
    if fold and fold.merges_parts:  # their fields come stacked, and are read as separate arrays
        (fields, *extents), (step, *strides), dtype = arrays[0]
        last = last._replace(inputs=(0, *range(count, count := count + fields - 1)))
        arrays = dict.fromkeys(last.inputs, _Array((*extents,), (*strides,), dtype))
        places = [(0, at * step) for at in range(fields)]
    kept, looped, along_x = _layout(shape, fold and fold.axes, [*arrays.values()], result.itemsize)
    dtypes = tuple(arrays[at].dtype if at in arrays else None for at in range(count))
    chain = Chain((*others, last), finish, dtypes, result, (len(kept), len(looped)))
    common = chain.numbers(), places, kept + looped

    grid = _Grid(prod(x.extent for x in kept), prod(x.extent for x in looped), 1, along_x)
    if fold is None:
        return _Prepared(
            *common, [grid._replace(splits=grid.groups).launcher(chain, "map_entries")]
        )
    wanted = -(-_ENOUGH_BLOCKS // grid.blocks_of_a_split)
    splits = max(1, min(wanted, grid.groups, grid.looped // FEWEST_ENTRIES))
    first = grid._replace(splits=splits).launcher(chain, "fold_entries")
    if splits == 1:
        return _Prepared(*common, [first])
    second = _Grid(grid.kept, splits, 1, False).launcher(chain, "fold_splits")
    numbers = fold.fields + 1  # in a state; the moments also hold their origin
    return _Prepared(*common, [first, second], (splits, grid.kept, numbers))


def _link(term: Term) -> Link:
    assert term.on_device
    return Link(term.on_device, term.dtype, term.inputs)


def _layout(
    shape: Shape, reduced: tuple[int, ...] | None, arrays: Sequence[_Array], itemsize: int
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


def _packed(numbers: Sequence[Any], axes: Sequence[_Axis], addresses: Sequence[int]) -> Any:
    """The `Arguments` of entries.cuh."""
    words = [axis.extent for axis in axes]
    for at, address in enumerate(addresses):
        words += address, *(axis.strides[at] for axis in axes)
    words += [0] * (len(words) % 2)
    slots = b"".join(x.tobytes().ljust(_NUMBER_BYTES) for x in numbers)
    return _by_value(slots.ljust(_NUMBER_BYTES) + np.array(words, np.int64).tobytes())
