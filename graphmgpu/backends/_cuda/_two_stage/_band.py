"""From a dense Hermitian matrix to a band, and its eigenvectors back (Bischof, Lang and Sun, 2000).

The QR factorization of each panel below the band gives Q^H = I - X V^H. Applying that on both
sides is the update A - X W^H - W X^H. Several of those updates are made as one, which is deep
enough to run at a product's full rate (Wang et al., 2025). Until then, each product with A is
corrected for the updates that A lacks.
"""

import cupy

from graphmgpu.backends._base import Tile
from graphmgpu.backends._cuda._two_stage._kernels import PanelQR
from graphmgpu.backends._cuda._two_stage._products import Products, adjoint
from graphmgpu.program.tiling._two_stage import Blocking, pitch_of


def reduce_to_band(products: Products, a: Tile, blocking: Blocking) -> Tile:
    """The lower triangle of a whole, row-major A becomes the band, with the reflectors below that
    as LAPACK keeps them. It returns their taus.
    """
    n, width = len(a), blocking.width
    taus, qr = cupy.empty(max(0, n - width), a.dtype), PanelQR(a.dtype, width)
    # What A lacks is -left @ right. Their columns and rows are X and W in turn, and W^H and X^H.
    counts = 2 * blocking.delay, 2 * blocking.delay, width
    left, right, v = (cupy.empty((count, pitch_of(n)), a.dtype)[:, :n] for count in counts)
    left, v = left.T, v.T
    for first in range(0, len(taus), blocking.delay):
        depth = 0
        for start in range(first, min(first + blocking.delay, len(taus)), width):
            stop = start + width
            panel = left[start:, depth : depth + width]
            cupy.conjugate(a[start:stop, start:], out=panel.T)
            products.gemm(-1, left[start:, :depth], right[:depth, start:stop], 1, panel)
            a[start:stop, start:stop] = panel[:width]
            qr.factor(panel[width:], v[stop:], a[stop:, start:stop], taus[start:stop])
            depth += 2 * width
            rest, factors = a[stop:, stop:], (left[stop:, :depth], right[:depth, stop:])
            _add_update(products, rest, *factors, v[stop:])
        # A row of `left` has entries of X and of W, whose norm says little about either.
        products.gemm(-1, *factors, 1, rest, upper=True, normwise=False)
        products.stream.mirror(rest, "hermitian")
    return taus


def _add_update(products: Products, a: Tile, left: Tile, right: Tile, v: Tile) -> None:
    """Fill in what follows the last X of `left`, and the same rows of `right`."""
    width = v.shape[1]
    depth = len(right) - 2 * width
    x, w = left[:, depth : depth + width], left[:, depth + width :]
    products.gemm(1, a, v, 0, w)
    products.gemm(-1, left[:, :depth], products.of(right[:depth], v), 1, w)
    products.gemm(-0.5, x, products.of(adjoint(v), w), 1, w)
    cupy.conjugate(w.T, out=right[depth : depth + width])
    cupy.conjugate(x.T, out=right[depth + width :])


def transform_back(products: Products, a: Tile, taus: Tile, z: Tile, blocking: Blocking) -> None:
    """The band's eigenvectors Z become those of the dense matrix."""
    for first in range(0, len(taus), blocking.group)[::-1]:
        tau, top = taus[first : first + blocking.group], first + blocking.width
        v = a[top:, first : first + len(tau)].copy()
        v[: len(tau)] = cupy.tril(v[: len(tau)], -1) + cupy.eye(len(tau), dtype=v.dtype)
        t = products.reflector_factor(v, vh := adjoint(v), tau)
        products.gemm(-1, v, products.of(t, products.of(vh, z[top:])), 1, z[top:])
