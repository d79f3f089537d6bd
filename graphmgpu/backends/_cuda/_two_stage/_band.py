"""From a dense Hermitian matrix to a band, and its eigenvectors back (Bischof, Lang and Sun, 2000).

The QR factorization of each panel below the band gives a block of reflectors V. Applying them on
both sides is the update A - V W^H - W V^H. Several of those updates are made as one, which is deep
enough to run at a product's full rate (Wang et al., 2025). Until then, each product with A is
corrected for the updates that A lacks.
"""

import cupy
import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._cuda._cusolver import require_zero
from graphmgpu.backends._cuda._two_stage._products import Products, adjoint
from graphmgpu.backends._sparse._embedding import uniform_like
from graphmgpu.program.tiling._two_stage import Blocking, pitch_of


def reduce_to_band(products: Products, a: Tile, blocking: Blocking) -> Tile:
    """The lower triangle of a whole, row-major A becomes the band, with the reflectors below that
    as LAPACK keeps them. It returns their taus.
    """
    n, width, stream = len(a), blocking.width, products.stream
    taus, statuses = cupy.empty(max(0, n - width), a.dtype), []
    # What A lacks is -left @ right. Their columns and rows are V and W in turn, and W^H and V^H.
    left, right = (cupy.empty((2 * blocking.delay, pitch_of(n)), a.dtype) for _ in range(2))
    left, right = left[:, :n].T, right[:, :n]
    noise = _Noise(a[:width])
    for first in range(0, len(taus), blocking.delay):
        depth = 0
        for start in range(first, min(first + blocking.delay, len(taus)), width):
            stop, tau = start + width, taus[start : start + width]
            panel = left[start:, depth : depth + width]
            cupy.conjugate(a[start:stop, start:], out=panel.T)
            products.gemm(-1, left[start:, :depth], right[:depth, start:stop], 1, panel)
            noise.add_to(panel[width:].T)
            statuses.append(stream.geqrf(panel[width:], tau))
            stream.copy(a[start:, start:stop], panel)
            lacking = left[stop:, : depth + 2 * len(tau)], right[: depth + 2 * len(tau), stop:]
            _add_update(products, a[stop:, stop:], *lacking, tau)
            depth += 2 * len(tau)
        # A row of `left` has entries of V and of W, whose norm says little about either.
        rest, factors = a[stop:, stop:], (left[stop:, :depth], right[:depth, stop:])
        products.gemm(-1, *factors, 1, rest, upper=True, normwise=False)
        stream.mirror(rest, "hermitian")
    if statuses:
        require_zero(cupy.concatenate(statuses).min(), "geqrf", a)
    return taus


class _Noise:
    """It is no larger than a rounding error, and guards a panel's QR against two things.

    If the panel's rows are equal, so are those of its rounding errors and of all later reflectors,
    and errors add up in one direction. If its rank is low, columns shrink until squares underflow.
    """

    def __init__(self, like: Tile) -> None:
        epsilon, random = np.finfo(like.dtype).eps, uniform_like(like.real)
        self._least = epsilon**2
        self._factors, self._terms = 1 + epsilon * random, self._least * random

    def add_to(self, columns: Tile) -> None:
        """They come as rows. Zeros stay so if the panel lies within the band, and needs no QR."""
        own = np.s_[:, : columns.shape[1]]
        columns *= self._factors[own] * (abs(columns) > self._least)
        columns += self._terms[own] * (abs(cupy.triu(columns, 1)).max(axis=1).max() > 0)


def _add_update(products: Products, a: Tile, left: Tile, right: Tile, tau: Tile) -> None:
    """Fill in the last V and W of `left` and `right`. V comes as geqrf has left it."""
    count = len(tau)
    depth = len(right) - 2 * count
    v, w = left[:, depth : depth + count], left[:, depth + count :]
    wh, vh = right[depth : depth + count], right[depth + count :]
    _complete(v)
    cupy.conjugate(v.T, out=vh)
    x = products.of(v, products.reflector_factor(v, vh, tau))
    products.gemm(1, a, x, 0, w)
    products.gemm(-1, left[:, :depth], products.of(right[:depth], x), 1, w)
    products.gemm(-0.5, v, products.of(adjoint(x), w), 1, w)
    cupy.conjugate(w.T, out=wh)


def _complete(v: Tile) -> None:
    """Write the ones and zeros that LAPACK leaves out of its reflectors."""
    count = v.shape[1]
    v[:count] = cupy.tril(v[:count], -1) + cupy.eye(count, dtype=v.dtype)


def transform_back(products: Products, a: Tile, taus: Tile, z: Tile, blocking: Blocking) -> None:
    """The band's eigenvectors Z become those of the dense matrix."""
    for first in range(0, len(taus), blocking.group)[::-1]:
        tau, top = taus[first : first + blocking.group], first + blocking.width
        _complete(v := a[top:, first : first + len(tau)].copy())
        t = products.reflector_factor(v, vh := adjoint(v), tau)
        products.gemm(-1, v, products.of(t, products.of(vh, z[top:])), 1, z[top:])
