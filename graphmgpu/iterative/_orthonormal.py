"""Extends an orthonormal basis by a block of any rank and any scale.

This is block Gram-Schmidt, with each block made orthonormal from the eigenvectors of its Gram
matrix (SVQB; Stathopoulos and Wu, 2002). It is repeated until a round changes little, which
usually takes two.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from math import sqrt

import numpy as np

from graphmgpu.iterative._spaces import Block, Blocks, Small

_MOST_ROUNDS = 12
_DRAWS = 4099  # before those of one seed reach those of the next


class Orthonormalizer:
    def __init__(self, space: Blocks, seed: int) -> None:
        self._space, self._info = space, np.finfo(space.dtype)
        self._seeds: Iterator[int] = count(seed * _DRAWS)
        self._wide = np.result_type(space.dtype, float)

    def random(self, basis: Sequence[Block], rows: int, columns: int) -> Block:
        """Orthonormal columns that are orthogonal to the basis."""
        return self.extend(basis, self._space.random(rows, columns, next(self._seeds)))[0]

    def extend(self, basis: Sequence[Block], w: Block) -> tuple[Block | None, Small]:
        """Q and C with W = [basis, Q] C. Q has W's width, or what is left of the whole space."""
        (rows, width), known = w.shape, sum(block.shape[1] for block in basis)
        if known + width > rows:
            rest = [self.random(basis, rows, rows - known)] if known < rows else []
            return next(iter(rest), None), self._gram([*basis, *rest], w)
        w, gram, factor = self._in_range(basis, w)
        c, r = np.zeros((known, width), self._wide), np.eye(width, dtype=self._wide) / factor
        for _ in range(_MOST_ROUNDS):
            along, norms = gram[:known], np.sqrt(gram[known:].diagonal().real)
            scales = 1 / np.where(norms > 0, norms, 1)
            across = (gram[known:] - along.conj().T @ along) * scales * scales[:, None]
            values, vectors = np.linalg.eigh(across)
            is_lost = values < (least := 16 * float(self._info.eps))
            roots = np.sqrt(np.maximum(values, least))
            turn = scales[:, None] * vectors / roots
            c, r = c + along @ r, (roots[:, None] * vectors.conj().T * norms) @ r
            blocks, weights = [*basis, w], [-along @ turn, turn]
            if is_lost.any():  # noise no larger than the rounding errors gives those a direction
                blocks.append(self._space.random(rows, width, next(self._seeds)))
                weights.append(np.diag(is_lost * sqrt(least / rows) / 16))
            w = self._space.combine(blocks, np.vstack(weights))
            if values[0] > 0.5:
                return w, np.vstack([c, r])
            gram = self._gram([*basis, w], w)
        raise np.linalg.LinAlgError("the iteration cannot keep its vectors orthogonal")

    def _in_range(self, basis: Sequence[Block], w: Block) -> tuple[Block, Small, float]:
        """W times a factor with which its squares neither overflow nor underflow."""
        factor, step = 1.0, 2.0 ** (self._info.maxexp * 3 // 8)
        for attempt in range(3):
            gram = self._space.gram([*basis, w], w).astype(self._wide)
            largest = gram[-w.shape[1] :].diagonal().real.max()
            if step**-1 < largest < step or attempt == 2:
                break
            change = step if largest < 1 else 1 / step
            if np.isfinite(largest) and largest > self._info.smallest_normal:
                change = 2.0 ** -round(np.log2(largest) / 2)
            w, factor = self._space.combine([w], change * np.eye(w.shape[1])), factor * change
        return w, _finite(gram), factor

    def _gram(self, blocks: Sequence[Block], w: Block) -> Small:
        return _finite(self._space.gram(blocks, w).astype(self._wide))


def _finite(gram: Small) -> Small:
    if not np.isfinite(gram).all():
        raise np.linalg.LinAlgError(
            "the matrix has an infinity or a NaN, or entries so large that their sums overflow"
        )
    return gram
