"""The course of an emulated block product, which the engines for NumPy and for a GPU share."""

from abc import ABC, abstractmethod
from collections import Counter
from contextlib import suppress

from graphmgpu.backends._base import HostArray, Stream, Tile
from graphmgpu.backends._engine import Engine, Product
from graphmgpu.backends._int8._balance import balancing
from graphmgpu.backends._int8._repair import Verdict, repair
from graphmgpu.program._emulation import usual_moduli

#: A block is balanced only if it would take more than the time of so many moduli above the usual.
_TOLERATED = 2


class BlockProduct(ABC):
    def __init__(self, stream: Stream, product: Product, normwise: bool) -> None:
        self._stream, self._product, self._normwise = stream, product, normwise

    def run(self) -> Counter[str]:
        """Returns the flops, under `EMULATED` or the reason against it."""
        stream, product = self._stream, self._product
        verdict = self._guard(None)
        # A normwise bound is about the norms of the operands as they are.
        if verdict.cost > usual_moduli(product.c.dtype) + _TOLERATED and not self._normwise:
            verdict = self._balanced(verdict)
        if not verdict.moduli:
            Engine().multiply(stream, product)
            return verdict.flops(product.flops)
        self._emulate(verdict)
        if verdict.repairs:
            repair(stream, product, verdict, self._spare_memory())
        return verdict.flops(product.flops)

    def _balanced(self, plain: Verdict) -> Verdict:
        scales = None
        with suppress(MemoryError):
            scales = balancing(self._stream, self._product)
        if scales is None:
            return plain
        if (balanced := self._guard(scales)).cost < plain.cost:
            return balanced
        return self._guard(None) if plain.moduli else plain

    @abstractmethod
    def _guard(self, scales: HostArray | None) -> Verdict:
        """For A's columns times the scales, and B's rows divided by them."""

    @abstractmethod
    def _emulate(self, verdict: Verdict) -> None:
        """For the operands of the last `_guard`. It leaves the lines that are to be repaired."""

    @abstractmethod
    def _spare_memory(self) -> Tile:
        """Bytes on the device, which hold at least a few rows of A and of the result."""
