"""A few eigenvalues or singular values with their vectors, in one task if that fits a worker."""

import numpy as np

from graphmgpu.algorithms._copies import ResultType, distribute
from graphmgpu.drivers._maps import OnClient, Placement, adjoint, fetched, in_one_task
from graphmgpu.drivers._matrix import Matrix, job, options, run
from graphmgpu.drivers._signs import signed_eigenvectors, signed_singular_vectors
from graphmgpu.drivers._spread import SpreadBlocks
from graphmgpu.graph._operand import private
from graphmgpu.graph._sparse import SparseView
from graphmgpu.iterative._lanczos import Wanted, lanczos
from graphmgpu.kernels._iteration import find_leading
from graphmgpu.kernels._norms import DOUBLE
from graphmgpu.runtime.dask._progress import stage

Given = Matrix | SparseView | OnClient


def leading_svd(a: Given, wanted: Wanted) -> tuple[list[Matrix], float]:
    """U, S and V^H, and the residual that has missed its bound, if any has."""
    is_wide = a.shape[0] < a.shape[1]
    (v, u, s), residual = _leading(_as_tall(a) if is_wide else a, wanted)
    if is_wide:  # those are of the transpose, or of the adjoint
        u, v = (v.conj(), u.conj()) if isinstance(a, Matrix) else (v, u)
    u, vh = signed_singular_vectors(u, v.H)
    return [u, s, vh], residual


def _as_tall(a: Given) -> Given:
    """A dense matrix is not conjugated, as a task would have to copy it for that."""
    return a.T if isinstance(a, Matrix) else adjoint(a)


def leading_eigenpairs(a: Given, wanted: Wanted) -> tuple[list[Matrix], float]:
    """The eigenvalues and their vectors, and the residual as in `leading_svd`."""
    (v, w), residual = _leading(a, wanted)
    return [w, signed_eigenvectors(v)], residual


def _leading(a: Given, wanted: Wanted) -> tuple[list[Matrix], float]:
    """The vectors as `lanczos` gives them, and then the values."""
    shape, real, k = (a.shape[0], a.shape[1]), np.finfo(options().dtype).dtype, wanted.k
    sides = shape[::-1] if wanted.which is None else shape[:1]
    maps = [a] if wanted.which or isinstance(a, Matrix) else [a, adjoint(a)]
    placement = Placement(maps, sum(sides), wanted.columns(shape[1]), needs_client=False)
    label = "eigsh" if wanted.which else "svd"
    with stage(label) as own:
        if placement.is_one_task:
            gives = [ResultType((n, k)) for n in sides]
            gives += ResultType((k,), real, job().on_device), ResultType((1,), DOUBLE, False)
            arguments = wanted, shape, *placement.maps
            *results, missed = in_one_task(label, find_leading, *arguments, gives=gives)
            return results, fetched(missed).item()
        own.report(0)
        found = lanczos(space := SpreadBlocks(placement, own.report, shape), wanted)
        values = private(found.values.astype(real), job().context)
        stored = run("to-device", options(dtype=real), distribute, values)
        return [*map(space.kept, found.vectors), stored], found.residual
