"""From a band to a real tridiagonal matrix by chasing bulges, and its eigenvectors back.

chase_bulges.cu makes a reflector for each step of each sweep. Those of g sweeps that start within g
rows of each other form a *diamond*, which acts on 2 g rows. Within a group of g sweeps, the
diamonds can be applied from the top down (Haidar, Ltaief and Dongarra, 2011).

Here each diamond becomes a dense matrix. Whatever g is, applying that takes twice the arithmetic of
its reflectors. So g is large, and the work is in a few products that an engine can speed up.
"""

from math import ceil

import cupy
import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._cuda._two_stage import _kernels
from graphmgpu.backends._cuda._two_stage._products import Products, adjoint
from graphmgpu.program.tiling._two_stage import Blocking


def reduce_to_tridiagonal(a: Tile, blocking: Blocking) -> tuple[Tile, Tile]:
    """The diagonal, and the entries beside it, for the band in A's lower triangle. To the right of
    the diagonal, each row of A gets the reflectors of one sweep, with a tau in place of each 1.
    """
    n, width = len(a), blocking.width
    band = cupy.zeros((n, 2 * width), a.dtype)
    for below in range(min(width + 1, n)):
        band[: n - below, below] = a.diagonal(-below)
    _kernels.chase_bulges(band, a, blocks=ceil(n / (2 * width)))  # sweeps are two steps apart
    return band[:, 0].real, band[:-1, 1].real


def transform_back(products: Products, a: Tile, z: Tile, blocking: Blocking) -> None:
    """The tridiagonal matrix's eigenvectors Z become those of the band."""
    n, group, diamonds = len(a), blocking.group, _Diamonds(products, blocking)
    for first in range(0, n - 1, group)[::-1]:
        for top in range(first + 1, n, group):
            rows = z[top : top + 2 * group]
            dense = diamonds.dense(a[first : first + group, top : top + 2 * group])
            rows[...] = products.of(dense[: len(rows), : len(rows)], rows)


class _Diamonds:
    """Makes a large diamond from the smallest ones, in which each sweep has one reflector."""

    def __init__(self, products: Products, blocking: Blocking) -> None:
        self._products, self._width, self._group = products, blocking.width, blocking.group
        # In Morton's order, each four in a row make up a diamond of twice their size.
        bits = np.arange((self._group // self._width).bit_length() - 1)
        numbers = np.arange(4 ** len(bits))[:, None]
        sweeps, steps = (((numbers >> 2 * bits + at & 1) << bits).sum(axis=1) for at in (1, 0))
        self._rows = cupy.asarray(sweeps[:, None])
        self._columns = cupy.asarray((sweeps + steps)[:, None] + np.arange(2))
        self._places = cupy.arange(2 * self._width) - cupy.arange(self._width)[:, None]
        self._is_stored = (self._places > 0) & (self._places < self._width)

    def dense(self, stored: Tile) -> Tile:
        """From the part of A that has its reflectors, which A's edges may have cut short."""
        diamonds = self._smallest(stored)
        while len(diamonds) > 1:
            diamonds = self._doubled(diamonds)
        return diamonds[0]

    def _smallest(self, stored: Tile) -> Tile:
        products, width, count = self._products, self._width, self._group // self._width
        padded = cupy.zeros((self._group, 2 * self._group), stored.dtype)
        padded[: len(stored), : stored.shape[1]] = stored
        tiles = padded.reshape(count, width, 2 * count, width).swapaxes(1, 2)
        rows = tiles[self._rows, self._columns].swapaxes(1, 2).reshape(-1, width, 2 * width)
        v = (rows * self._is_stored + (self._places == 0)).swapaxes(1, 2)
        t = products.reflector_factor(v, vh := adjoint(v), rows.diagonal(0, 1, 2))
        dense = cupy.empty((len(v), 2 * width, 2 * width), v.dtype)
        dense[...] = cupy.eye(2 * width, dtype=v.dtype)
        return products.gemm(-1, products.of(v, t), vh, 1, dense)

    def _doubled(self, diamonds: Tile) -> Tile:
        """Of four diamonds of 2 g rows, the first and the last to be applied act on the middle of
        4 g rows. Between them, one acts on the upper half and one on the lower.
        """
        upper, last, first, lower = (diamonds[at::4] for at in range(4))
        g, gemm = diamonds.shape[1] // 2, self._products.gemm
        whole = cupy.zeros((len(first), 4 * g, 4 * g), diamonds.dtype)
        top, middle, bottom = whole[:, : 2 * g], whole[:, g : 3 * g], whole[:, 2 * g :]
        top[..., :g], bottom[..., 3 * g :] = upper[..., :g], lower[..., g:]
        gemm(1, upper[..., g:], first[:, :g], 0, top[..., g : 3 * g])
        gemm(1, lower[..., :g], first[:, g:], 0, bottom[..., g : 3 * g])
        middle[...] = self._products.of(last, middle)
        return whole
