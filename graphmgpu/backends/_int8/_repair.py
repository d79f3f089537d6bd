"""Repair: the rows and columns of a block's result that fail the guard are computed natively."""

from collections import Counter
from math import inf, prod
from typing import NamedTuple

import numpy as np

from graphmgpu.backends._base import HostArray, Stream, Tile
from graphmgpu.backends._engine import Product
from graphmgpu.program._dtypes import INDEX, DType
from graphmgpu.program._emulation import EMULATED, Prices

#: What a line of the result, which is a row or a column, needs if no number of moduli serves it.
#: The CUDA kernels repeat these numbers.
NO_PROOF, OUT_OF_RANGE, NOT_FINITE = 61, 62, 63
REASONS = {
    NO_PROOF: "the error bound could not be proven",
    OUT_OF_RANGE: "values were too near to overflow or underflow",
    NOT_FINITE: "an operand has NaN or infinity",
}

#: Gathering and scattering make a repaired line take so many times as long as a native one.
_REPAIR_SLOWNESS = 1.1
_ALIGNMENT = 256
_NO_LINES = np.zeros(0, np.uint8)


class Verdict(NamedTuple):
    """How a block product is to be made."""

    moduli: int  # how many, or 0 if the whole block runs natively
    cost: float  # its time, in units of one modulus's
    #: The moduli that each row and each column needs. Those that need more than `moduli` are
    #: repaired. These may be empty if there are none.
    rows: HostArray = _NO_LINES
    columns: HostArray = _NO_LINES
    reason: int = NO_PROOF  # against the whole block

    @property
    def repairs(self) -> bool:
        return bool((self.rows > self.moduli).any() or (self.columns > self.moduli).any())

    def flops(self, total: int) -> Counter[str]:
        """The block's flops, under `EMULATED` or the reason against it."""
        if not self.moduli:
            return Counter({REASONS[self.reason]: total})
        flops = Counter({EMULATED: total})
        for needs in self.rows, self.columns:
            each = flops[EMULATED] / max(1, len(needs))
            for need, lines in Counter(needs[needs > self.moduli].tolist()).items():
                flops[REASONS.get(need, REASONS[NO_PROOF])] += (part := int(each * lines))
                flops[EMULATED] -= part
        return flops


def refusal(reason: int) -> Verdict:
    return Verdict(0, inf, reason=reason)


def cheapest(rows: HostArray, columns: HostArray, counts: range, prices: Prices) -> Verdict:
    """Weighs more moduli against more repair."""
    # For each count, the share of the rows and of the columns that need more.
    tallies = [np.bincount(needs, minlength=NOT_FINITE + 1) for needs in (rows, columns)]
    failing = np.array([1 - each.cumsum()[counts] / each.sum() for each in tallies])
    repairs = (_REPAIR_SLOWNESS * prices.native * failing + prices.repair * (failing > 0)).sum(
        axis=0
    )
    costs = np.array(counts) + repairs
    if not len(counts) or costs.min() > prices.native:
        return refusal(NO_PROOF + int(np.add(*tallies)[NO_PROOF:].argmax()))  # the commonest
    return Verdict(counts[costs.argmin()], float(costs.min()), rows, columns)


def repair(stream: Stream, product: Product, verdict: Verdict, memory: Tile) -> None:
    """Emulation has left the failed lines of the result as they were. `memory` is spare bytes."""
    alpha, a, b, beta, c, *_ = product
    rows, columns = (np.flatnonzero(x > verdict.moduli) for x in (verdict.rows, verdict.columns))
    sides = (rows, a.array, b.array, c, rows[:0]), (columns, b.array.T, a.array.T, c.T, rows)
    for lines, left, right, result, finished in sides:
        widths = len(right), result.shape[1], len(finished)
        room = len(memory) - 8 * _ALIGNMENT - INDEX.itemsize * len(finished)
        step = room // (INDEX.itemsize + sum(widths) * c.itemsize)
        for start in range(0, len(lines), step):
            some, spare = lines[start : start + step], _Spare(stream, memory)
            at, crossings = spare.holding(some), spare.holding(finished)
            gathered, sums, kept = (spare.empty((len(some), n), c.dtype) for n in widths)
            stream.move_rows(gathered, None, left, at)
            stream.move_rows(sums, None, result, at)
            if len(finished):  # where a column crosses a repaired row, the entry is final
                stream.move_rows(kept.T, None, sums.T, crossings)
            stream.gemm(alpha, gathered, right, beta, sums)
            if len(finished):
                stream.move_rows(sums.T, crossings, kept.T, None)
            stream.move_rows(result, at, sums, None)


class _Spare:
    """Cuts arrays from bytes on the device."""

    def __init__(self, stream: Stream, memory: Tile) -> None:
        self._stream, self._rest = stream, memory

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tile:
        size = prod(shape) * dtype.itemsize
        taken, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        return taken.view(dtype).reshape(shape)

    def holding(self, indices: HostArray) -> Tile:
        if not len(indices):
            return None
        self._stream.copy(array := self.empty(indices.shape, INDEX), indices.astype(INDEX))
        return array
