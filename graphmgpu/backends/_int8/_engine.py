"""The emulated product in NumPy. It is far slower than BLAS, and serves to test the mathematics."""

from collections import Counter
from collections.abc import Callable, Hashable
from itertools import product as combinations
from typing import Any, NamedTuple

import numpy as np

from graphmgpu.backends._base import HostArray, Stream
from graphmgpu.backends._engine import Engine, Product, ProductOperand
from graphmgpu.backends._int8._block import BlockProduct
from graphmgpu.backends._int8._guard import Survey, parts_of, surveyed, verdict_on
from graphmgpu.backends._int8._repair import Verdict
from graphmgpu.backends._int8._residues import (
    Moduli,
    joined,
    moduli_for,
    part_factors,
    reduced,
    residues_of,
    root_of_minus_one,
)
from graphmgpu.backends._int8._strassen import scheme_of
from graphmgpu.program._blocking import MOST_LEVELS
from graphmgpu.program._dtypes import DType
from graphmgpu.program._emulation import Prices

#: The largest block product. It bounds the temporaries, and keeps each sum of products of residues
#: within 32 bits.
_SIDE, _DEPTH = 512, 8192
#: Strassen's scheme halves a block only while no extent falls below this.
_SHORTEST_HALF = 128
_REPAIR_BYTES = 2**22


class _Panel(NamedTuple):
    """Some rows of A, or some columns of B as rows. The worker keeps what is derived from it,
    unless it is balanced, which depends on the other operand.
    """

    operand: ProductOperand
    values: HostArray
    scales: HostArray | None

    def _derived(self, kind: Hashable, make: Callable[[], Any]) -> Any:
        return self.operand.derived(kind, make) if self.scales is None else make()

    def survey(self) -> Survey:
        rows: Survey = self._derived("survey", lambda: surveyed(self.values, self.scales))
        return rows

    def residues(self, survey: Survey, moduli: Moduli) -> HostArray:
        """By modulus, then by real or imaginary part."""

        def make() -> HostArray:
            parts = parts_of(self.values, self.scales)
            parts[:, survey.unusable > 0] = 0
            return residues_of(np.rint(np.ldexp(parts, survey.shift(moduli)[:, None])), moduli)

        return np.asarray(self._derived(moduli, make))


class NumpyInt8Engine(Engine):
    """Ozaki's second scheme: each block product that the guard allows is a few integer products."""

    @np.errstate(under="ignore")
    def multiply(self, stream: Stream, product: Product) -> Counter[str]:
        c, depth, flops = product.c, product.a.array.shape[-1], Counter[str]()
        if c.ndim != 2 or c.dtype.kind not in "fc" or not depth:
            return super().multiply(stream, product)
        starts = range(0, len(c), _SIDE), range(0, c.shape[1], _SIDE), range(0, depth, _DEPTH)
        for i, j, k in combinations(*starts):
            if not (product.upper and j < i):
                part = product.part(slice(i, i + _SIDE), slice(j, j + _SIDE), slice(k, k + _DEPTH))
                flops += NumpyBlockProduct(stream, part, part.is_normwise).run()
        return flops

    def pays(self, stream: Stream, m: int, n: int, k: int, dtype: DType, upper: bool) -> bool:
        return True


class NumpyBlockProduct(BlockProduct):
    def _guard(self, scales: HostArray | None) -> Verdict:
        _, a, b, _, c, *_ = self._product
        inverses = None if scales is None else 1 / scales
        self._panels = _Panel(a, a.array, scales), _Panel(b, b.array.T, inverses)
        self._surveys = self._panels[0].survey(), self._panels[1].survey()
        return verdict_on(*self._surveys, c.dtype, self._normwise, Prices())

    def _emulate(self, verdict: Verdict) -> None:
        alpha, a, _, beta, c, *_ = self._product
        moduli, shortest = moduli_for(c.dtype)[: verdict.moduli], min(*c.shape, a.array.shape[1])
        levels = sum(shortest >= _SHORTEST_HALF << at for at in range(1, MOST_LEVELS + 1))
        left, right = map(_Panel.residues, self._panels, self._surveys, [moduli] * 2)
        planes = [_product_modulo(*each, levels) for each in zip(moduli, left, right, strict=True)]
        shifts = np.add.outer(*(survey.shift(moduli) for survey in self._surveys))
        parts = np.ldexp(joined(planes, moduli), -shifts)
        values = np.asarray(parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1], c.dtype)
        self._stream.combine(values, alpha)
        self._stream.combine(updated := c.copy(), beta, values)
        np.copyto(c, updated, where=np.maximum.outer(verdict.rows, verdict.columns) <= len(moduli))

    def _spare_memory(self) -> HostArray:
        return np.empty(_REPAIR_BYTES, np.uint8)


def _product_modulo(modulus: int, a: HostArray, b: HostArray, levels: int) -> HostArray:
    """The residues of a @ b.T. Each is a stack of a real part and any imaginary part. Products of
    residues are exact in float64, and faster than in integers.
    """
    if len(a) == 1:
        return _strassen(modulus, a[0], b[0], levels)[None]
    root, (for_real, for_imaginary) = float(root_of_minus_one(modulus)), part_factors(modulus)
    plus, minus = (
        _strassen(modulus, a[0] + r * a[1], b[0] + r * b[1], levels).astype(float)
        for r in (root, -root)
    )
    return reduced(np.stack([for_real * (plus + minus), for_imaginary * (plus - minus)]), modulus)


def _strassen(modulus: int, a: HostArray, b: HostArray, levels: int) -> HostArray:
    """a @ b.T modulo a modulus. A matrix's parts take its rows and its columns in turn."""
    scheme, cuts = scheme_of(levels), 2**levels

    def sums(table: HostArray, x: HostArray) -> HostArray:
        whole = np.zeros([n + -n % cuts for n in x.shape])
        whole[: len(x), : x.shape[1]] = x
        parts = whole.reshape(-1, cuts, whole.shape[1] // cuts, cuts)
        return reduced(np.tensordot(table, parts, ([1, 2], [1, 3])), modulus).astype(float)

    products = sums(scheme.left, a) @ sums(scheme.right, b).swapaxes(1, 2)
    whole = np.tensordot(products, scheme.result, (0, 0)).swapaxes(1, 2)
    return reduced(whole.reshape(cuts * len(whole), -1)[: len(a), : len(b)], modulus)
