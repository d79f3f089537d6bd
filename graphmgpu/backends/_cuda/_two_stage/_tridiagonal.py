"""The eigenpairs of a real tridiagonal matrix, by Cuppen's divide and conquer.

A cut makes the matrix two blocks and an update of rank one. In the blocks' eigenvectors, it is then
D + z z^T with a diagonal D. secular.cu finds the eigenpairs of that, and a product takes them to
those of the whole. The host keeps the eigenvalues, in doubles and in no order.

A merge needs only the last row of one block's eigenvectors and the first of the other's. So for the
eigenvalues alone, the first and last rows are all that is kept.
"""

import cupy
import numpy as np

from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.backends._cuda._two_stage._kernels import RankOneUpdate
from graphmgpu.backends._cuda._two_stage._products import Products
from graphmgpu.program.tiling._two_stage import Blocking


class DivideAndConquer:
    def __init__(
        self, products: Products, diagonal: Tile, beside: Tile, blocking: Blocking
    ) -> None:
        self._products, self._blocking = products, blocking
        self._values, self._beside = (x.get().astype(float) for x in (diagonal, beside))
        self._norm = max(abs(self._values).max(), abs(self._beside).max(initial=0))
        self._tolerance = float(np.finfo(diagonal.dtype).eps) * self._norm

    def solve(self, vectors: Tile | None) -> HostArray:
        """The eigenvalues, for the columns of the real square matrix that gets their vectors."""
        n, leaf = len(self._values), self._blocking.leaf
        self._has_vectors = vectors is not None
        self._vectors = cupy.empty((2, n)) if vectors is None else vectors
        cuts = np.arange(leaf, n, leaf)
        self._values[cuts - 1] -= abs(self._beside[cuts - 1])
        self._values[cuts] -= abs(self._beside[cuts - 1])
        self._solve_leaves(0, n // leaf, leaf)
        self._solve_leaves(n - n % leaf, 1, n % leaf)
        self._conquer(0, n)
        return np.asarray(self._values)

    def _block(self, start: int, stop: int) -> Tile:
        """The rows that are kept of a block's eigenvectors."""
        return self._vectors[slice(start, stop) if self._has_vectors else slice(2), start:stop]

    def _solve_leaves(self, start: int, count: int, order: int) -> None:
        if not count * order:
            return
        places, at = start + np.arange(count * order).reshape(count, order), cupy.arange(order)
        leaves = cupy.zeros((count, order, order))
        leaves[:, at, at] = cupy.asarray(self._values[places])
        beside = cupy.asarray(self._beside[places[:, :-1]])
        leaves[:, at[1:], at[:-1]] = leaves[:, at[:-1], at[1:]] = beside
        values, vectors = self._products.stream.batched.eigh(leaves, True)
        self._values[places] = values.get()
        rows = vectors if self._has_vectors else vectors[:, cupy.asarray([0, order - 1])]
        for first, own in zip(places[:, 0].tolist(), rows, strict=True):
            self._block(first, first + order)[...] = own

    def _conquer(self, start: int, stop: int) -> None:
        leaves = -(-(stop - start) // self._blocking.leaf)
        if leaves > 1:
            cut = start + -(-leaves // 2) * self._blocking.leaf
            self._conquer(start, cut)
            self._conquer(cut, stop)
            self._merge(start, cut, stop)

    def _merge(self, start: int, cut: int, stop: int) -> None:
        """The new eigenpairs come first, and after them those that the update leaves alone."""
        coupling, values, first = self._beside[cut - 1], self._values[start:stop], cut - start
        ends = self._block(start, cut)[-1], self._block(cut, stop)[0]
        z = cupy.concatenate(ends).get().astype(float)
        z[first:] *= np.copysign(1, coupling)
        kept, deflated = _deflate(values, abs(coupling * z), self._tolerance)
        update = RankOneUpdate(values[kept], z[kept] * abs(coupling) ** 0.5, self._norm)
        whole, split = self._block(start, stop), first if self._has_vectors else 1
        for rows, own in (whole[:split], range(first)), (whole[split:], range(first, len(z))):
            self._update(rows, own, update, kept, deflated)
        values[...] = np.concatenate([update.eigenvalues(), values[deflated]])

    def _update(
        self, rows: Tile, own: range, update: RankOneUpdate, kept: HostArray, deflated: HostArray
    ) -> None:
        """For the rows of one block, whose old eigenvectors lie in its `own` columns."""
        poles, places = (
            np.flatnonzero((own.start <= x) & (x < own.stop)) for x in (kept, deflated)
        )
        indices = poles, kept[poles], deflated[places], len(kept) + places
        poles, changed, unchanged, places = map(cupy.asarray, indices)
        side = self._blocking.merged
        for top in range(0, len(rows), side):
            band = rows[top : top + side]
            old, as_before = band[:, changed], band[:, unchanged]
            band[:, len(kept) :] = 0
            band[:, places] = as_before
            for left in range(0, len(kept), side):
                roots = range(left, min(left + side, len(kept)))
                new = update.eigenvectors(poles, roots, band.dtype)
                self._products.gemm(1, old, new, 0, band[:, left : roots.stop])
                del new
            del old, as_before


def _deflate(
    values: HostArray, effects: HostArray, tolerance: float
) -> tuple[HostArray, HostArray]:
    """The eigenpairs that an update changes, by ascending value, and the others. Leaving those out
    changes the matrix by the norm of their `effects`.
    """
    order = np.argsort(effects, kind="stable")
    count = np.count_nonzero(np.cumsum(effects[order] ** 2) <= tolerance**2)
    kept = order[count:]
    return kept[np.argsort(values[kept], kind="stable")], np.sort(order[:count])
