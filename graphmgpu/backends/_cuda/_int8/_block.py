"""One emulated block product on a GPU, from its panels to its result."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np

from graphmgpu.backends._base import HostArray, Tile, leading_dimension
from graphmgpu.backends._cuda._int8 import _kernels
from graphmgpu.backends._cuda._int8._panel import NEEDS, REPAIRED, SCALES, Panel, Source, Workspace
from graphmgpu.backends._cuda._int8._planes import Multiplier, Planes
from graphmgpu.backends._engine import Product
from graphmgpu.backends._int8._block import BlockProduct
from graphmgpu.backends._int8._guard import tolerance, within_range
from graphmgpu.backends._int8._repair import Verdict, cheapest
from graphmgpu.program._blocking import HEADER_BYTES, Extents, magnitude_planes
from graphmgpu.program._emulation import (
    SIDE_UNIT,
    Prices,
    most_moduli,
    padded,
    products_per_modulus,
    usual_moduli,
)

_CHECKED_ROWS, _SPAN = 32, 1024  # as in guard.cu and join.cu


class Method(NamedTuple):
    """What the engine has chosen for a block."""

    levels: int  # of Strassen's scheme
    normwise: bool
    spacing: int  # the guard's product takes one part in so many of the inner dimension
    prices: Prices


class _Label:
    """Stands for a panel's values in the worker's cache, which forgets it when they are gone."""

    nbytes = 0


class CudaBlockProduct(BlockProduct):
    """Run it with its stream as the current one."""

    def __init__(self, stream: Any, product: Product, workspace: Workspace, method: Method) -> None:
        super().__init__(stream, product, method.normwise)
        self._workspace, self._method, c = workspace, method, product.c
        self._multiplier: Multiplier = stream.multiplier
        self._extents = Extents(len(c), c.shape[1], len(product.b.array), method.levels)
        # The kernels run along the rows of c, so a column-major one is made as its transpose.
        self._transposed = not leading_dimension(c.shape, c.strides, c.itemsize)
        self._c, self._is_complex = c.T if self._transposed else c, c.dtype.kind == "c"
        left_bytes = self._extents.panel_bytes(len(c), c.dtype)
        self._results = workspace.address + HEADER_BYTES + left_bytes

    def _guard(self, scales: HostArray | None) -> Verdict:
        """Most blocks need about the usual moduli. The kernels that make the residues find that
        number on the device, so they run while this thread waits for it and queues the products.
        """
        workspace, dtype, prices = self._workspace, self._c.dtype, self._method.prices
        self._survey(scales)
        most = min(most_moduli(dtype), int(prices.native))
        ready, needs = min(most, usual_moduli(dtype) + 1), workspace.address + NEEDS
        self._prove(most, needs)
        arguments = *self._surveys, ready, needs, workspace.address, workspace.pinned.ptr
        _kernels.guard("decide", self._is_complex)((1,), (1024,), arguments)
        decided = cupy.cuda.get_current_stream().record()
        for panel, source in self._converted:
            panel.convert(source, 0, workspace.address)
        decided.synchronize()
        least, greatest, lowest, highest = np.frombuffer(workspace.pinned, np.int32, 4).tolist()
        workspace.panels = [panel for panel, _ in self._converted]
        if greatest <= ready:
            verdict = Verdict(greatest, greatest)
            for panel in workspace.panels:
                panel.moduli = greatest
        else:
            self._needs = np.frombuffer(workspace.pinned, np.uint8, self._a.rows + self._b.rows, 16)
            (m, n), order = self._c.shape, -1 if self._transposed else 1
            rows, columns = (self._needs[:m], self._needs[self._a.rows :][:n])[::order]
            verdict = cheapest(rows.copy(), columns.copy(), range(least, most + 1), prices)
        return within_range(verdict, lowest, highest, dtype)

    def _survey(self, scales: HostArray | None) -> None:
        """Lays out both panels, and surveys those that the workspace does not hold yet."""
        workspace, (levels, normwise, spacing, _) = self._workspace, self._method
        (_, a, b, *_), (m, n, k, _), dtype = self._product, self._extents.padded(), self._c.dtype
        kept, workspace.panels = workspace.panels, []
        labels = [x.derived((dtype, normwise), _Label) for x in (a, b)]
        sources = [Source(a.array), Source(b.array.T)]
        if scales is not None:
            at = self._upload(SCALES, np.concatenate([scales, 1 / scales]))
            sources = [Source(a.array, at), Source(b.array.T, at + scales.nbytes)]
            labels = [object(), object()]
        end = workspace.address + workspace.memory.nbytes - self._extents.panel_bytes(n, dtype)
        places = (workspace.address + HEADER_BYTES, m), (end, n)
        symmetric = not levels and sources[0].arguments == sources[1].arguments
        self._converted: list[tuple[Panel, Source]] = []
        for at in range(1 if symmetric else 2):
            side = int(bool(levels) and at != self._transposed)
            layout = *places[at], k, spacing, magnitude_planes(dtype), levels, side
            if (panel := Panel(labels[at], self._multiplier.tiled, *layout)) in kept:
                panel = kept[kept.index(panel)]
            else:
                panel.survey(sources[at], normwise)
            self._converted.append((panel, sources[at]))
        left, right = self._converted[0][0], self._converted[-1][0]
        self._a, self._b = (right, left) if self._transposed else (left, right)
        self._surveys = self._a.address, self._a.rows, self._b.address, self._b.rows

    def _upload(self, offset: int, values: HostArray) -> int:
        """Into the workspace's header. Returns the address."""
        self._stream.copy(self._workspace.memory[offset:][: values.nbytes], values.view(np.uint8))
        return self._workspace.address + offset

    def _bands(
        self, of: Callable[[Panel, range], Planes]
    ) -> Iterator[tuple[int, int, Planes, Planes]]:
        """The first row and column of each, and the planes whose product it is."""
        m, n, unit = self._a.rows, self._b.rows, SIDE_UNIT << self._method.levels
        height = self._extents.band_entries(self._c.dtype) // n // unit * unit
        if upper := self._product.upper:  # thick bands would waste much of the other triangle
            height = min(height, padded(min(m, n) // 16, unit))
        for top in range(0, m, height):
            rows, columns = range(top, min(m, top + height)), range(n)
            if upper:
                columns = columns[: rows.stop] if self._transposed else columns[top:]
            if columns:
                yield top, columns.start, of(self._a, rows), of(self._b, columns)

    def _prove(self, most: int, needs: int) -> None:
        depth, by_parts = self._extents.k, self._is_complex and not self._normwise
        tolerances = [tolerance(k, self._c.dtype) for k in (depth, 2 * depth)]
        prove = _kernels.guard("prove<true>" if by_parts else "prove<false>", self._is_complex)
        for top, left, a, b in self._bands(Panel.magnitudes):
            if not self._normwise:
                self._multiply_magnitudes(a, b)
            sums = 0 if self._normwise else self._results
            arguments = *self._surveys, top, left, b.rows, sums, depth, *tolerances, most, needs
            prove((-(-b.rows // _SPAN), a.rows // _CHECKED_ROWS), (256,), arguments)

    def _multiply_magnitudes(self, a: Planes, b: Planes) -> None:
        """Each plane of `a` by the same of `b`, and then each complex part by the other."""
        count, multiply = self._a.magnitude_planes, self._multiplier.multiply
        multiply(a, b, count, 0, self._results, self._is_complex)
        if self._is_complex:
            parts = a._replace(address=a.address + a.stride)
            swapped = b._replace(address=b.address + 2 * b.stride, stride=-b.stride)
            multiply(parts, swapped, 2, 0, self._results + count * a.rows * b.rows, True)

    def _emulate(self, verdict: Verdict) -> None:
        c, count, levels = self._c, verdict.moduli, self._method.levels
        for panel, source in self._converted:
            if panel.moduli != count:
                panel.convert(source, count, 0)
                panel.moduli = count
        needs = self._upload(REPAIRED, self._needs.copy()) if verdict.repairs else 0
        factors = np.array([self._product.alpha, self._product.beta], c.dtype).astype(complex)
        target = c.data.ptr, c.strides[0] // c.itemsize, *c.shape, *factors.view(float).tolist()
        join, kinds = _kernels.joiner(c.dtype, count), 7**levels * products_per_modulus(c.dtype)
        for top, left, a, b in self._bands(Panel.residues):
            self._multiplier.multiply(a, b, count, kinds, self._results, self._is_complex)
            planes = self._results, a.rows * b.rows, b.rows, levels, 7**levels
            arguments = *planes, *self._surveys, needs, top, left, *target
            join((4**levels, -(-b.rows // _SPAN), a.rows), (256,), arguments)

    def _spare_memory(self) -> Tile:
        self._workspace.panels = []
        return self._workspace.memory[HEADER_BYTES : self._extents.plain().workspace(self._c.dtype)]
