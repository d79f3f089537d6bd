"""Numbers that describe a matrix or a solution."""

from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from graphmgpu.algorithms._batches import batches
from graphmgpu.algorithms._operand import Operand, operand
from graphmgpu.algorithms._product import product
from graphmgpu.algorithms._rearranging import diagonal, scalar
from graphmgpu.algorithms._systems import Chain, upper_of
from graphmgpu.api import _checks as check
from graphmgpu.api._data import to_device, to_numpy
from graphmgpu.api._linalg import dense_or_sparse, matmul
from graphmgpu.api._systems import KEPT, STRUCTURES, Assumption, chain_for
from graphmgpu.backends._base import HostArray, Tile, is_cupy
from graphmgpu.backends._sparse._rows import is_sparse

_DOUBLE = np.dtype(np.float64)


class SlogdetResult(NamedTuple):
    sign: da.Array
    logabsdet: da.Array


def slogdet(a: Any, *, assume_a: Assumption = "gen", tile: int | None = None) -> SlogdetResult:
    """The determinant's sign and the logarithm of its size, as `numpy.linalg.slogdet`.

    Parameters
    ----------
    a : array_like
        One square matrix.
    assume_a : {"gen", "sym", "her", "pos"}
        As in `solve`. All but the first read only the upper triangle.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    sign, logabsdet : dask.array.Array
        Lazy scalars; 0 and ``-inf`` for a singular matrix. ``dask.compute(sign, logabsdet)``
        factors `a` once for both.
    """
    structure = check.choice(assume_a, "assume_a", STRUCTURES)
    chain, (matrix,) = chain_for(tile, KEPT[structure], check.square(a, "a"))
    if structure == "positive":
        factor, pivots = chain.cholesky(matrix, lower=False), []
    else:
        factored = chain.strips(chain.mirrored(matrix, False, structure))
        factor, pivots = upper_of(factored), [chain.pivots(factored)]
    entries, where = chain.step(diagonal, factor, chain.machine), (chain.machine, chain.on_device)
    size, real = partial(_logarithm, 1 if pivots else 2), np.finfo(chain.dtype).dtype
    return SlogdetResult(
        scalar("sign", _sign, chain.dtype, *where, entries, *pivots),
        scalar("logabsdet", size, real, *where, entries),
    )


def _sign(entries: HostArray, pivots: HostArray | None = None) -> Any:
    swaps = 0 if pivots is None else np.count_nonzero(pivots != np.arange(len(pivots)))
    sign = np.prod(np.sign(entries.astype(np.result_type(entries, _DOUBLE))))
    return (-1) ** swaps * np.sign(sign) + 0  # which keeps its size 1, and a zero unsigned


def _logarithm(power: int, entries: HostArray) -> Any:
    return power * np.log(np.abs(entries).astype(_DOUBLE)).sum()


def backward_error(a: Any, x: Any, b: Any) -> da.Array:
    """``norm(a @ x - b) / (norm(a) * norm(x) + norm(b))`` in the infinity norm, as a lazy scalar.

    It is the relative change of `a` and `b` that would make `x` exact, so a stable solve gives a
    small multiple of the dtype's precision. `a` is a dense or sparse matrix, all of which is read.
    `x` and `b` are vectors or matrices.
    """
    a, x, b = dense_or_sparse(a), check.array(x, "x"), check.array(b, "b")
    if len(a.shape) != 2 or len(x.shape) > 2 or check.product_shape(a, x) != b.shape:
        raise ValueError(
            f"shapes {a.shape}, {x.shape} and {b.shape} do not match; "
            "pass a matrix a, and vectors or matrices for which a @ x has the shape of b"
        )
    if is_sparse(a):
        chain, (solution, rhs) = chain_for(None, 0, x, b)
        a = a.get() if is_cupy(getattr(a, "data", None)) else a
        wide = a.astype(check.solve_dtype(a.dtype, chain.dtype))
        ax = matmul(wide, x)
        b = b if isinstance(b, da.Array) else da.from_array(to_numpy(b), ax.chunks, name=False)
        if chain.on_device:
            ax, b = to_device(ax), to_device(b)
        residual = operand(ax - b, chain.site)
        a_sums = operand(np.asarray(abs(wide).sum(axis=1)).ravel(), chain.site)
    else:
        chain, (matrix, solution, rhs) = chain_for(None, 0, a, x, b)
        terms = matrix, solution, rhs, (chain.dtype.type(1), chain.dtype.type(-1))
        residual = chain.step(product, "residual", *terms, chain.dtype, chain.machine, None)
        a_sums = _row_sums(chain, matrix)
    sums = a_sums, *(_row_sums(chain, each) for each in (residual, solution, rhs))
    return scalar("backward-error", _ratio, _DOUBLE, chain.machine, chain.on_device, *sums)


def _row_sums(chain: Chain, x: Operand) -> Operand:
    return chain.step(batches, _sum_of_sizes, x, (), ((), _DOUBLE), chain.machine)


def _sum_of_sizes(rows: Tile) -> Tile:
    sizes = abs(rows if rows.dtype.kind in "fc" else rows.astype(_DOUBLE))
    return sizes.sum(axis=1, dtype=_DOUBLE) if sizes.ndim > 1 else sizes.astype(_DOUBLE)


def _ratio(*sums: HostArray) -> Any:
    a, residual, x, b = (np.longdouble(each.max(initial=0)) for each in sums)
    return residual / (a * x + b) if residual else 0
