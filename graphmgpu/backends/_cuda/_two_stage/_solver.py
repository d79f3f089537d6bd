"""The two-stage Hermitian eigensolver (Bischof, Lang and Sun, 2000).

A reduction straight to tridiagonal form reads the matrix for each column. Going by way of a band
reads it only for each panel. The price is that the eigenvectors are transformed back twice.
"""

import cupy
import numpy as np

from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.backends._cuda._two_stage import _band, _bulges
from graphmgpu.backends._cuda._two_stage._products import Products
from graphmgpu.backends._cuda._two_stage._tridiagonal import DivideAndConquer
from graphmgpu.program.tiling._two_stage import Blocking


def eigh(
    products: Products, a: Tile, chosen: range, vectors: Tile | None, blocking: Blocking
) -> HostArray:
    """The chosen ones of the ascending eigenvalues. Any `vectors` get their eigenvectors.
    A is whole and row-major, and its largest entry is near 1. It is overwritten.
    """
    taus = _band.reduce_to_band(products, a, blocking)
    tridiagonal = _bulges.reduce_to_tridiagonal(a, blocking)
    values = _eigenpairs(
        DivideAndConquer(products, *tridiagonal, blocking), chosen, vectors, blocking
    )
    if vectors is not None:
        _bulges.transform_back(products, a, vectors, blocking)
        _band.transform_back(products, a, taus, vectors, blocking)
    return values


def _eigenpairs(
    tridiagonal: DivideAndConquer, chosen: range, vectors: Tile | None, blocking: Blocking
) -> HostArray:
    """All of the real eigenvectors are made, and in place of the chosen ones if they fit there."""
    z = vectors
    if vectors is not None and (vectors.dtype.kind == "c" or len(chosen) < len(vectors)):
        z = cupy.empty((len(vectors),) * 2, np.finfo(vectors.dtype).dtype)
    values = tridiagonal.solve(z)
    order = np.argsort(values, kind="stable")[chosen.start : chosen.stop]
    if vectors is not None and z is not None:
        columns = cupy.asarray(order)
        for top in range(0, len(z), blocking.group):
            vectors[top : top + blocking.group] = z[top : top + blocking.group, columns]
    return values[order]
