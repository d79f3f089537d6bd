"""A sketch of a tall matrix, and the preconditioner that randomized CholeskyQR makes of it.

A sketch S A has few rows, yet keeps the length of every A x within a small factor. So if R is the
sketch's R factor, B = A inv(R) is well conditioned, however badly A is. That would fail where A
lacks full rank, so noise of the size of a rounding error is first added to the sketch. If R shows
that the noise matters, it is added to A too.

S is the same in every call, so there are matrices that it shrinks. The Gram matrices that follow
show that, and are checked before they are used.
"""

import numpy as np

from graphmgpu.backends._base import Stream, Tile
from graphmgpu.backends._reductions import all_of, any_of, norms_along
from graphmgpu.backends._sparse._embedding import ENTRIES_PER_COLUMN, embedding, uniform_like
from graphmgpu.backends._sparse._kernels import multiply
from graphmgpu.kernels._decompositions import identity_like, r_factor, require_finite
from graphmgpu.program._steps import Form
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.tasks._output import Output
from graphmgpu.runtime.tasks._staging import as_one_array, copy_of
from graphmgpu.runtime.tasks._views import BlockView, LazyView

#: The noise in a column is so many times its norm times the dtype's epsilon. It has to outweigh
#: the rounding errors of a triangular solve, which grow with the root of the number of columns.
_LEAST_NOISE, _MOST_NOISE = 2, 5
#: The noise is kept this far above the least normal number.
_HEADROOM = 2**12
#: A needs no noise if the sketch's errors change B by less than this, in the Frobenius norm.
_NEGLIGIBLE = 0.25


def is_nearly_singular(form: Form, least: float, on_device: bool, block: LazyView) -> Tile:
    """Whether a Gram matrix, scaled to a unit diagonal, may have an eigenvalue below `least`."""
    with device(on_device).queue() as queue:
        sums = copy_of(queue, block, block.open().dtype)
        with queue.computing() as compute:
            compute.call(_shift, sums, least)
            status = compute.potrf(sums[:, : len(sums)], queue.empty)
        return np.asarray(queue.read_back(status)[0], form.dtype)


def _shift(sums: Tile, least: float) -> None:
    """If sums of products are not finite or may have underflowed, the diagonal becomes negative.
    That holds for the projections beside the Gram matrix too.
    """
    info, (n, width) = np.finfo(sums.dtype), sums.shape
    diagonal = sums.reshape(-1)[:: width + 1]
    sizes = diagonal.real
    if width > n:
        sizes = np.concatenate([sizes, abs(sums[:, n:]).max(axis=0)])
    usable = all_of((sizes > info.tiny / info.eps**2) & (sizes < info.max * info.eps))
    diagonal[...] = np.where(usable, diagonal.real * (1 - least), -1)
    sums[...] = np.nan_to_num(sums)  # some versions of LAPACK take a NaN for a pivot


def sketched(form: Form, first_row: int, block: LazyView, *earlier: Tile) -> Tile:
    """The sketch of some rows, plus those of others."""
    with device(form.on_device).queue() as queue:
        result, rows = queue.empty(form.shape, form.dtype), copy_of(queue, block, form.dtype)
        addends = [as_one_array(queue, BlockView.of(each)) for each in earlier]
        with queue.computing() as compute:
            s = compute.call(embedding, len(result), first_row, rows)
            compute.call(multiply, queue.backend.asynchronous, s, rows, result)
            for addend in addends:
                compute.combine(result, 1, addend)
        queue.keep(s)
        queue.flops += 2 * ENTRIES_PER_COLUMN * rows.size
        return Output(queue, result, form).close()


def _noise(y: Tile) -> Tile:
    require_finite(y)
    info, largest = np.finfo(y.dtype), abs(y).max(axis=0)
    least = float(info.tiny) * _HEADROOM
    if 0 < float(largest.max()) < least / float(info.eps):
        raise np.linalg.LinAlgError(
            f"all entries of the matrix are too near zero for {y.dtype}; multiply it by a factor"
        )
    largest += largest == 0  # the column of R is set to zero in the end, so any size will do
    relative = min(max(_LEAST_NOISE, y.shape[1] ** 0.5 / 10), _MOST_NOISE) * float(info.eps)
    sizes = relative * largest * norms_along(y / largest, 0).clip(1, None)
    return (uniform_like(y) * (3 / len(y)) ** 0.5 * sizes.clip(least, None)).astype(y.dtype)


def from_sketch(rows: int, stream: Stream, y: Tile) -> tuple[Tile, Tile, Tile]:
    """From the sketch of so many rows: R, the noise for the first of those rows, and R with zeros
    in the columns that only the noise fills.

    Beside rows of small weight, the noise is far more than a rounding error. So it is zero unless B
    needs it.
    """
    is_nonzero = any_of(y != 0, 0)
    y += (noise := _noise(y))
    r, effect = r_factor(stream.batched, y).values, y
    effect[...] = noise
    stream.trsm(r.T, effect.T, True, False)
    # The sketch's rounding errors outgrow its noise by the root of the length of its sums.
    if (ENTRIES_PER_COLUMN * rows / len(y)) ** 0.5 * np.linalg.norm(effect) < _NEGLIGIBLE:
        noise.fill(0)
    return r, noise, r * is_nonzero


def with_short_columns(_: Stream, gram: Tile) -> Tile:
    """The Gram matrix of B, checked. The rounding errors of all later steps grow with the squared
    norms of the columns of A inv(R). Those are about 4, or some tens where a column is all noise.
    """
    _require(gram.diagonal().real.max() <= 4 * len(gram) + 128)
    return gram


def cholesky(stream: Stream, gram: Tile) -> Tile:
    """C with C^H C = B^H B."""
    status = stream.potrf(gram, lambda shape, dtype: np.empty_like(gram, dtype, "C", shape=shape))
    _require(status[0] == 0)
    return gram


def second_cholesky(stream: Stream, gram: Tile) -> Tile:
    """The same, after a check that dividing by it will give orthonormal columns."""
    _require(np.linalg.norm(gram - identity_like(gram)) < 0.99)
    return cholesky(stream, gram)


def _require(holds: Tile) -> None:
    if not holds:
        raise np.linalg.LinAlgError(
            "the random sketch of this matrix is too poor for an accurate result; put its rows in "
            "another order (its columns, if it is wide), or use double precision if it has single"
        )


def product(_: Stream, c: Tile, r: Tile) -> Tile:
    return c @ r
