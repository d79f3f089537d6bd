"""One emulated block product, from its panels to its result. Calls use the current stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cupy
import numpy as np

from graphmgpu.backends._base import Tile, leading_dimension
from graphmgpu.backends._cuda._int8 import _kernels
from graphmgpu.backends._cuda._int8._planes import Multiplier, Planes
from graphmgpu.backends._int8 import _guard
from graphmgpu.backends._int8._residues import MODULI
from graphmgpu.program._dtypes import DType, Scalar
from graphmgpu.program._emulation import DEPTH_UNIT, SIDE_UNIT, padded, products_per_modulus

# These repeat constants of the .cu files.
_SURVEY_BYTES = 32 + 8 * len(MODULI)  # for each row
_CONVERTED_ROWS, _CHECKED_ROWS, _SPAN = 16, 32, 1024
_REFUSALS = {-1: _guard.NO_PROOF, -2: _guard.NOT_FINITE, -3: _guard.OUT_OF_RANGE}

#: The entries in a band of a product, whose planes are made and joined before those of the next.
_BAND = 2**25
_HEADER = 1024  # a workspace starts with the moduli that the guard needs so far, and its verdict


def most_moduli(dtype: DType) -> int:
    return len(MODULI) if dtype.char in "dD" else 12


def _planes(dtype: DType) -> int:
    return most_moduli(dtype) * products_per_modulus(dtype)


def _magnitude_planes(dtype: DType) -> int:
    """Of the absolute values, and of the real and the imaginary part."""
    return 3 if dtype.kind == "c" else 1


def _panel_bytes(rows: int, depth: int, dtype: DType) -> int:
    per_row = (
        padded(depth, DEPTH_UNIT) * (_magnitude_planes(dtype) + _planes(dtype)) + _SURVEY_BYTES
    )
    return padded(rows, SIDE_UNIT) * per_row


def _band_entries(m: int, n: int, dtype: DType) -> int:
    m, n = padded(m, SIDE_UNIT), padded(n, SIDE_UNIT)
    usual = _BAND // 4 if dtype.kind == "c" else _BAND  # a power of two keeps the panels aligned
    return min(m * n, max(usual, SIDE_UNIT * max(m, n)))


def workspace_needed(m: int, n: int, k: int, dtype: DType, multiplier: Multiplier) -> int:
    band = _band_entries(m, n, dtype) * (_planes(dtype) + multiplier.scratch)
    return _HEADER + _panel_bytes(m, k, dtype) + _panel_bytes(n, k, dtype) + band


@dataclass
class Converted:
    """What has been derived from some rows of A, or from some columns of B as rows: their survey,
    the planes of their magnitudes, and the planes of their residues, in that order.
    """

    label: object  # the same object for the same values, and another for any others
    address: int
    rows: int  # this and the depth include the padding
    depth: int
    sampled: int  # the depth of its magnitudes
    magnitude_planes: int
    moduli: int = 0  # for which its residues have been made

    def magnitudes(self, rows: range) -> Planes:
        start, stride = self.address + self.rows * _SURVEY_BYTES, self.rows * self.sampled
        return Planes(start + rows.start * self.sampled, len(rows), self.sampled, stride)

    def residues(self, rows: range) -> Planes:
        stride = self.rows * self.depth
        start = self.address + self.rows * _SURVEY_BYTES + self.magnitude_planes * stride
        return Planes(start + rows.start * self.depth, len(rows), self.depth, stride)


class Labelled(NamedTuple):
    values: Tile  # by rows
    label: object


class Workspace:
    """The memory of emulated products. The two panels of the last stay in it, one at each end,
    for the next product that has either.
    """

    def __init__(self, memory: Tile) -> None:
        self.memory, self.address = memory, int(memory.data.ptr)
        self.panels: list[Converted | None] = [None, None]
        memory[:_HEADER].fill(0)
        #: A kernel writes the guard's verdict here. A copy could wait behind a long download.
        self.pinned = cupy.cuda.alloc_pinned_memory(4)


class BlockProduct:
    """c = alpha * a @ b.T + beta * c. Making it queues the guard, and then the conversion."""

    def __init__(
        self,
        workspace: Workspace,
        multiplier: Multiplier,
        operands: tuple[Labelled, Labelled],
        c: Tile,
        upper: bool,
        normwise: bool,
        spacing: int,
    ) -> None:
        """The guard's product of magnitudes takes one part in `spacing` of the inner dimension."""
        self._workspace, self._multiplier, self._spacing = workspace, multiplier, spacing
        self._normwise, self._depth = normwise, operands[0].values.shape[1]
        kept, workspace.panels = workspace.panels, [None, None]
        a, b = (operand.values for operand in operands)
        symmetric = (a.data.ptr, a.shape, a.strides) == (b.data.ptr, b.shape, b.strides)
        left = self._panel(operands[0], kept[0], workspace.address + _HEADER)
        self._results = left.address + _panel_bytes(len(a), self._depth, c.dtype)
        end = (
            workspace.address + workspace.memory.nbytes - _panel_bytes(len(b), self._depth, c.dtype)
        )
        right = left if symmetric else self._panel(operands[1], kept[1], end)
        self._converted = [(left, a)] if symmetric else [(left, a), (right, b)]
        # The kernels run along the rows of c, so a column-major one is made as its transpose.
        self._upper, self._transposed = upper, not leading_dimension(c.shape, c.strides, c.itemsize)
        self._a, self._b, self._c = (right, left, c.T) if self._transposed else (left, right, c)
        self._surveys = self._a.address, self._a.rows, self._b.address, self._b.rows

    def _panel(self, operand: Labelled, kept: Converted | None, address: int) -> Converted:
        if kept and kept.label is operand.label:
            return kept
        x = operand.values
        rows, depth = padded(len(x), SIDE_UNIT), padded(self._depth, DEPTH_UNIT)
        sampled = padded(depth // self._spacing, DEPTH_UNIT)
        panel = Converted(operand.label, address, rows, depth, sampled, _magnitude_planes(x.dtype))
        arguments = *_described(x), address, int(self._normwise)
        _kernels.converter("survey", x.dtype)((rows // _CONVERTED_ROWS,), (512,), arguments)
        if not self._normwise:
            self._convert("magnitudes", panel, x, panel.magnitudes(range(rows)), self._spacing)
        return panel

    def _convert(self, kernel: str, panel: Converted, x: Tile, to: Planes, *more: int) -> None:
        grid = to.depth // DEPTH_UNIT, to.rows // _CONVERTED_ROWS
        arguments = *_described(x), panel.address, to.address, int(self._multiplier.tiled), *more
        along_rows = x.strides[1] == x.itemsize
        _kernels.converter(kernel, x.dtype)(grid if along_rows else grid[::-1], (128,), arguments)

    def _bands(
        self, of: Callable[[Converted, range], Planes]
    ) -> Iterator[tuple[int, int, Planes, Planes]]:
        """The first row and column of each, and the planes whose product it is."""
        m, n = self._a.rows, self._b.rows
        height = _band_entries(m, n, self._c.dtype) // n // SIDE_UNIT * SIDE_UNIT
        if self._upper:  # thick bands would waste much of the other triangle
            height = min(height, padded(min(m, n) // 16, SIDE_UNIT))
        for top in range(0, m, height):
            rows, columns = range(top, min(m, top + height)), range(n)
            if self._upper:
                columns = columns[: rows.stop] if self._transposed else columns[top:]
            yield top, columns.start, of(self._a, rows), of(self._b, columns)

    def _multiply_magnitudes(self, a: Planes, b: Planes) -> None:
        """Each plane of `a` by the same of `b`, and then each complex part by the other."""
        count = self._a.magnitude_planes
        self._multiplier.multiply(a, b, count, 0, self._results)
        if count > 1:
            parts = a._replace(address=a.address + a.stride)
            swapped = b._replace(address=b.address + 2 * b.stride, stride=-b.stride)
            self._multiplier.multiply(parts, swapped, 2, 0, self._results + count * a.rows * b.rows)

    def moduli_needed(self, most: int) -> int:
        """The guard's verdict, or a `Refusal`. The kernels that make the residues read it on the
        device, so they run while this thread waits for it and queues the products.
        """
        info, needed = np.finfo(self._c.dtype), self._workspace.address
        pinned = self._workspace.pinned
        tolerances = (_guard.tolerance(k, self._c.dtype) for k in (self._depth, 2 * self._depth))
        limits = self._depth, *tolerances, most
        by_parts = self._c.dtype.kind == "c" and not self._normwise
        prove = _kernels.guard("prove<2>" if by_parts else "prove<1>")
        for top, left, a, b in self._bands(Converted.magnitudes):
            if not self._normwise:
                self._multiply_magnitudes(a, b)
            sums = 0 if self._normwise else self._results
            grid = -(-b.rows // _SPAN), a.rows // _CHECKED_ROWS
            arguments = *self._surveys, top, left, b.rows, sums, *limits, needed
            prove(grid, (256,), arguments)
        exponents, verdict = (int(info.minexp), int(info.maxexp)), needed + 4
        places = needed, verdict, pinned.ptr
        _kernels.guard("decide")((1,), (256,), (*self._surveys, *exponents, most, *places))
        decided = cupy.cuda.get_current_stream().record()
        for panel, x in self._converted:
            self._convert(
                "residues", panel, x, panel.residues(range(panel.rows)), verdict, panel.moduli
            )
        decided.synchronize()
        count = int(np.frombuffer(pinned, np.int32, 1)[0])
        for side, (panel, _) in enumerate(self._converted):
            panel.moduli = count if count > 0 else panel.moduli
            self._workspace.panels[side] = panel
        if count < 0:
            raise _guard.Refusal(_REFUSALS[count])
        return count

    def finish(self, count: int, alpha: Scalar, beta: Scalar) -> None:
        c, kinds = self._c, products_per_modulus(self._c.dtype)
        scales = np.array([alpha, beta], c.dtype).astype(complex).view(float).tolist()
        for top, left, a, b in self._bands(Converted.residues):
            self._multiplier.multiply(a, b, count, kinds, self._results)
            height, width = min(a.rows, len(c) - top), min(b.rows, c.shape[1] - left)
            planes = self._results, a.rows * b.rows, b.rows, count
            target = top, left, c.data.ptr, c.strides[0] // c.itemsize, width
            arguments = *planes, *self._surveys, *target, *scales
            _kernels.joiner(c.dtype, count)((-(-width // _SPAN), height), (256,), arguments)


def _described(x: Tile) -> tuple[int, ...]:
    return x.data.ptr, *(stride // x.itemsize for stride in x.strides), *x.shape
