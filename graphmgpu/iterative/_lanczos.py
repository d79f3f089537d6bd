"""A few eigenvalues or singular values, by the block Lanczos method with thick restarts.

For a Hermitian matrix, the method builds an orthonormal basis V with A V = V T + F R, where only
the last block of R is not zero (Zhou and Saad, 2008). For singular values it builds two, with
A V = U T and A^H U = V T^H + F R (Baglama and Reichel, 2006), so it never squares the matrix.
Either way the small matrix T gives the approximations, and R their residuals. When the bases are
full, they are cut down to the best approximations, and go on from F.

A block has more than k columns, so a value is found as often as it occurs.
"""

from dataclasses import dataclass
from math import ceil, log, sqrt
from typing import NamedTuple

import numpy as np

from graphmgpu.iterative._orthonormal import Orthonormalizer
from graphmgpu.iterative._spaces import Block, Blocks, Small

#: The blocks of a full basis, and those that are left of it after a restart.
_DEPTH, _KEPT = 10, 2
#: A random start may have small residuals only because it has all but missed an outlying value.
_FEWEST_STEPS = 3
#: Residuals of so many rounding units of the matrix's norm always count as converged.
_ROUNDING = 4
_SVD_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Wanted:
    k: int
    which: str | None  # of the eigenvalues, or None for the largest singular values
    tol: float | None
    maxiter: int  # how often the bases may be filled
    seed: int

    def width(self, order: int) -> int:
        """Of a block. Its extra columns hasten the last values, and cuBLAS likes an even count."""
        return min(order, 2 * ceil((self.k + max(2, self.k / 8)) / 2))

    def room(self, order: int) -> int:
        """The columns of a full basis. It is the whole space, if that is hardly more."""
        width = self.width(order)
        return _DEPTH * width if (_DEPTH + 2) * width < order else order

    def columns(self, order: int) -> int:
        """The most that exist at a time on each side, with those of a restart."""
        return self.room(order) + (_KEPT + 4) * self.width(order)


class Found(NamedTuple):
    values: Small
    vectors: list[Block]  # the eigenvectors, or V and U
    residual: float  # the largest of those that miss their bounds, or 0; relative to the norm


class _Ritz(NamedTuple):
    """The approximations, the best first."""

    values: Small
    weights: list[Small]  # for each basis, the combinations that are their vectors


class _Checks:
    """Says when to solve the small problem, which may take longer than a step."""

    def __init__(self, step_cost: float) -> None:
        self._step_cost, self._steps, self._due = step_cost, 0, float(_FEWEST_STEPS)
        self._last_step, self._left, self._most_left = 0, 0.0, 0.0

    def is_due_after_step(self, order: int) -> bool:
        """It is if it costs little, or else once the products have taken as long as it does, and
        three quarters of the steps that are thought to be left.
        """
        self._steps += 1
        share = order**3 / ((self._steps - self._last_step) * self._step_cost)
        return self._steps >= _FEWEST_STEPS and share <= (1 if self._steps >= self._due else 0.1)

    def part_done(self, excess: float) -> float:
        """Takes the outcome of a check: the largest ratio of a residual to its bound."""
        left, steps = log(excess), self._steps - self._last_step
        if left < self._left:
            self._due = self._steps + int(0.75 * steps * left / (self._left - left))
        self._last_step, self._left, self._most_left = self._steps, left, max(self._most_left, left)
        return 1 - left / self._most_left


def lanczos(space: Blocks, wanted: Wanted) -> Found:
    """A matrix whose singular values are wanted must not be wider than it is tall."""
    order, k, is_svd = space.shape[1], wanted.k, wanted.which is None
    width, maker = wanted.width(order), Orthonormalizer(space, wanted.seed)
    room, bases = wanted.room(order), [list[Block]() for _ in range(1 + is_svd)]
    following, t = maker.random([], order, width), np.zeros((0, 0))
    cycles, norm, checks = 1, 0.0, _Checks(space.product_cost * width * len(bases))
    ahead: Block | None = None  # A times the following block
    while True:
        bases[0] = space.appended(bases[0], following, room)
        if ahead is None:
            ahead = space.product(following, adjoint=False)
        following, column = maker.extend(bases[-1], ahead)
        coupling, ahead = column, None
        if is_svd:
            bases[1] = space.appended(bases[1], following, room)
            following, coupling = maker.extend(bases[0], space.product(following, adjoint=True))
        t = _extended(t, column)
        is_full = len(t) == room < order
        if not (checks.is_due_after_step(len(t)) or is_full or following is None):
            continue
        if space.runs_ahead and following is not None:  # while the host solves the small problem
            ahead = space.product(following, adjoint=False)
        ritz = _ritz(t, wanted.which)
        norm = max(norm, abs(ritz.values).max())
        last = ritz.weights[-1][-column.shape[1] :, :k]
        residuals = np.linalg.norm(coupling[len(t) :] @ last / (norm or 1), axis=0)
        bounds = _bounds(abs(ritz.values[:k]) / (norm or 1), wanted, np.finfo(space.dtype).eps)
        excess = (residuals / bounds).max()
        if excess <= 1 or (is_full and cycles == wanted.maxiter):
            break
        space.report(max(checks.part_done(excess), (cycles - 1) / wanted.maxiter))
        if is_full:
            for basis, weights in zip(bases, ritz.weights, strict=True):
                basis[:] = [space.combine(basis, weights[:, : _KEPT * width])]
                basis[:] = space.appended([], basis[0], room)
            t, cycles = np.diag(ritz.values[: _KEPT * width]), cycles + 1

    best = np.arange(k) if is_svd else ritz.values[:k].argsort(kind="stable")
    pairs = zip(bases, ritz.weights, strict=True)
    values, vectors = ritz.values[best], [space.combine(x, y[:, best]) for x, y in pairs]
    if not is_svd:  # the estimates hold only if the matrix is Hermitian
        slack = 64 * np.finfo(space.dtype).eps * sqrt(len(t) * cycles)
        residuals, bounds = _residuals(space, values, vectors[0], norm), bounds[best] + slack
    return Found(values, vectors, residuals[residuals > bounds].max(initial=0))


def _extended(t: Small, column: Small) -> Small:
    """T with one more block column. Nothing reads what lies below its diagonal blocks."""
    size = len(t) + column.shape[1]
    larger = np.zeros((size, size), column.dtype)
    larger[: len(t), : len(t)], larger[:, len(t) :] = t, column[:size]
    return larger


def _ritz(t: Small, which: str | None) -> _Ritz:
    if which is None:
        u, s, vh = np.linalg.svd(t)
        return _Ritz(s, [vh.conj().T, u])
    values, vectors = np.linalg.eigh(t, "U")
    order = {"LM": -abs(values), "LA": -values, "SA": values}[which].argsort(kind="stable")
    return _Ritz(values[order], [vectors[:, order]])


def _bounds(sizes: Small, wanted: Wanted, epsilon: float) -> Small:
    """On the residuals of values of these sizes. Both are relative to the norm of the matrix.

    By Wedin's theorem, the default for singular values keeps the sine of the subspace's error below
    0.03 if a gap of 10% follows the last of them, however small that one is.
    """
    if wanted.which:
        bounds = (wanted.tol or 0) * sizes
    elif wanted.tol is None:
        bounds = np.minimum(_SVD_TOLERANCE, 2e-3 / sqrt(wanted.k) * sizes)
    else:
        bounds = np.full_like(sizes, wanted.tol)
    return np.asarray(np.maximum(bounds, _ROUNDING * epsilon))


def _residuals(space: Blocks, values: Small, vectors: Block, norm: float) -> Small:
    """The true norms of A v - value v, relative to the norm of the matrix."""
    weights = np.vstack([np.eye(len(values)), -np.diag(values)]) / (norm or 1)
    r = space.combine([space.product(vectors, adjoint=False), vectors], weights)
    return np.asarray(np.sqrt(abs(space.gram([r], r).diagonal())))
