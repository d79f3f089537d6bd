"""The engine that emulates float products on a GPU. It cuts them into blocks that fit its room."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise, starmap
from itertools import product as combinations
from threading import Lock
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from graphmgpu.backends._base import Stream, Tile
from graphmgpu.backends._cuda._int8 import _speeds
from graphmgpu.backends._cuda._int8._block import (
    BlockProduct,
    Labelled,
    Workspace,
    most_moduli,
    workspace_needed,
)
from graphmgpu.backends._engine import Engine, Product, ProductOperand, Room
from graphmgpu.backends._int8._guard import Refusal
from graphmgpu.backends._substitution import solve_by_halves
from graphmgpu.program._dtypes import Arithmetic, DType, Scalar
from graphmgpu.program._emulation import (
    EMULATED,
    NO_ROOM,
    SHORTEST,
    SIDE_UNIT,
    SLOWER,
    guard_spacing,
    padded,
)
from graphmgpu.program.tiling._edges import even, regular

_LONGEST_SIDE, _DEEPEST = 16384, 16384
#: Below this, a product is too short on any GPU to repay compiling the kernels and measuring.
_FEWEST_FLOPS = 2**34


class Extents(NamedTuple):
    m: int
    n: int
    k: int

    @classmethod
    def of(cls, product: Product) -> "Extents":
        return cls(len(product.c), product.c.shape[1], len(product.b.array))

    def halved(self) -> "Extents":
        """The depth is kept the longest, as a shallow product spends its time on its result."""
        longest = max(range(3), key=self.__getitem__)
        return Extents(*(-(-x // 2) if at == longest else x for at, x in enumerate(self)))


class SharedWorkspace:
    """The one workspace of a device. It lives only while tasks that use it are running, so an idle
    worker holds none.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._current: Callable[[], Workspace | None] = lambda: None
        self._last_use: Any = None

    @contextmanager
    def taken(self, stream: Stream, size: int, room: Room) -> Iterator[Workspace]:
        """For work on this stream, which follows that of any other in it."""
        with self._lock:
            if self._last_use:
                stream.follow(self._last_use)
            workspace = self._current()
            if workspace is None or workspace.memory.nbytes < size:
                # Workspaces of few sizes find each other's blocks in the pool.
                size = min(room.size // SIDE_UNIT * SIDE_UNIT, 1 << (size - 1).bit_length())
                try:
                    workspace = stream.call(Workspace, room.empty((size,), np.dtype(np.uint8)))
                except MemoryError:
                    raise Refusal(NO_ROOM) from None
                self._current = ref(workspace)
            room.keep(workspace)
            try:
                yield workspace
            finally:
                self._last_use = stream.record()


class _Label:
    """Stands for a panel's values in the worker's cache, which forgets it when they are gone."""

    nbytes = 0


def _blocks(product: Product, largest: Extents) -> Iterator[Product]:
    """Row by row, back and forth, so that each has a panel of the one before it."""
    edges = [*map(even, Extents.of(product), largest)]
    if product.upper:  # the blocks on the diagonal must start on it
        edges[:2] = (regular(extent, min(largest.m, largest.n)) for extent in product.c.shape)
    rows, columns, inner = ([*starmap(slice, pairwise(each))] for each in edges)
    # Even an operand for which the worker keeps nothing stays as it is during one product.
    a, b = (x._replace(derived=cache(x.derived)) for x in (product.a, product.b))
    for k, (at, i) in combinations(inner, enumerate(rows)):
        for j in columns[:: -1 if at % 2 else 1]:
            if not (product.upper and j.start < i.start):
                yield product._replace(a=a, b=b).part(i, j, k)


class CudaInt8Engine(Engine):
    def __init__(self, shared: SharedWorkspace, room: Room, arithmetic: Arithmetic) -> None:
        self._shared, self._room = shared, room
        self._always, self._normwise = arithmetic == "emulated", arithmetic == "normwise"

    def multiply(self, stream: Any, product: Product) -> Counter[str]:
        a, c, flops = product.a.array, product.c, Counter[str]()
        if c.ndim != 2 or a.dtype != c.dtype or not (a.size and c.size):
            return super().multiply(stream, product)
        try:
            largest, size = self._largest_block(stream, product)
            with self._shared.taken(stream, size, self._room) as workspace:
                for block in _blocks(product, largest):
                    flops[stream.call(self._block, stream, workspace, block)] += block.flops
        except Refusal as refusal:  # of all blocks, before any has begun
            super().multiply(stream, product)
            flops[str(refusal)] = product.flops
        return flops

    def solve(self, stream: Stream, a: Tile, x: Tile, lower: bool, unit: bool) -> Counter[str]:
        order, flops = len(a), Counter[str]()
        while (half := padded(order // 2, SIDE_UNIT)) < order > SIDE_UNIT and self._pays(
            stream, Extents(order - half, x.shape[1], half), x.dtype
        ):
            order = half

        def update(alpha: Scalar, left: Tile, right: Tile, beta: Scalar, c: Tile) -> None:
            product = Product(alpha, ProductOperand(left), ProductOperand(right), beta, c)
            flops.update(self.multiply(stream, product))

        solve_by_halves(update, partial(stream.trsm, lower=lower, unit=unit), order, a, x, lower)
        return flops

    def _pays(self, stream: Any, extents: Extents, dtype: DType, upper: bool = False) -> bool:
        m, n, k = extents
        if self._always or min(extents) < SHORTEST or 2 * m * n * k < _FEWEST_FLOPS:
            return self._always
        speeds = _speeds.speeds_of(stream, dtype, self._room)
        return speeds is not None and speeds.emulation_pays(m, n, k, dtype, upper)

    def _largest_block(self, stream: Any, product: Product) -> tuple[Extents, int]:
        """The largest that there is room for, and the bytes of its workspace."""
        whole, dtype = Extents.of(product), product.c.dtype
        if not self._pays(stream, whole, dtype, product.upper):
            raise Refusal(SLOWER)
        longest = _LONGEST_SIDE, _LONGEST_SIDE, _DEEPEST
        block = Extents(*(even(*pair)[1] for pair in zip(whole, longest, strict=True)))
        while (size := workspace_needed(*block, dtype, stream.multiplier)) > self._room.size:
            if max(block) <= SIDE_UNIT or not self._pays(stream, block.halved(), dtype):
                raise Refusal(NO_ROOM)
            block = block.halved()
        return block, size

    def _block(self, stream: Any, workspace: Workspace, product: Product) -> str:
        """Returns `EMULATED`, or the reason against it."""
        (alpha, a, b, beta, c, upper, _), normwise = product, self._normwise or product.is_normwise
        spacing = 1 if self._always else guard_spacing(len(b.array))
        kind = c.dtype, normwise, spacing
        operands = (
            Labelled(a.array, a.derived(kind, _Label)),
            Labelled(b.array.T, b.derived(kind, _Label)),
        )
        block = BlockProduct(workspace, stream.multiplier, operands, c, upper, normwise, spacing)
        try:
            most = self._most_moduli(stream, Extents.of(product), c.dtype)
            count = block.moduli_needed(most)
        except Refusal as refusal:
            super().multiply(stream, product)
            return str(refusal)
        block.finish(count, alpha, beta)
        return EMULATED

    def _most_moduli(self, stream: Any, extents: Extents, dtype: DType) -> int:
        speeds = None if self._always else _speeds.speeds_of(stream, dtype, self._room)
        most = most_moduli(dtype)
        return speeds.most_moduli(*extents, dtype, most) if speeds else most
