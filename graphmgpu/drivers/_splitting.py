"""Spectral divide and conquer, QDWH-eig (Nakatsukasa and Higham, 2013).

The sign of A - s I gives the projectors on the eigenvectors below and above s. In their bases, A
falls into two blocks. Nearly all of the work is in products, Cholesky and triangular solves.
"""

from collections.abc import Callable
from functools import partial
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.drivers._basics import add_diagonal, hermitian_product, on_one_device
from graphmgpu.drivers._blocks import constant, random
from graphmgpu.drivers._matrix import Matrix, copied, options, values_of, wait
from graphmgpu.drivers._norms import frobenius_norm, trace, unit_scales
from graphmgpu.drivers._orthonormal import orthonormalized
from graphmgpu.drivers._qdwh import polar_factor
from graphmgpu.kernels._eigen import lanczos_step
from graphmgpu.program._steps import Effort
from graphmgpu.runtime.dask._progress import stage

_LANCZOS_STEPS = 16
#: Eigenvalues within so many rounding errors of their mean count as equal.
_EQUAL_WITHIN = 4


class Subset(NamedTuple):
    """The eigenvalues that are wanted: those with these numbers, above `low` and up to `high`."""

    numbers: range
    low: float = -inf
    high: float = inf

    @property
    def is_by_value(self) -> bool:
        return (self.low, self.high) != (-inf, inf)


class Part(NamedTuple):
    """Consecutive eigenvalues of a matrix. They are `shift` plus those of `block`."""

    numbers: range
    block: Matrix | None  # None if it is zero
    #: Takes the block's eigenvectors to the matrix's. None is the identity, or is not needed.
    basis: Matrix | None = None
    shift: float = 0


def split(
    waiting: list[Part], wanted: Subset, *, vectors: bool, fits: Callable[[int], bool]
) -> list[Part]:
    """The parts of a matrix that have wanted eigenvalues, in their order. Each block is zero, or
    has an order that `fits`. The matrix is kept and has a norm near 1. It comes as the one part of
    a list, which is emptied, so that each block is dropped once it has been split.
    """
    epsilon, norm, parts = float(np.finfo(options().dtype).eps), 0.0, []
    while waiting:
        part = waiting.pop()
        if part.block is None or fits(n := len(part.numbers)):
            parts.append(part)
            continue
        with stage(f"splitting a spectrum of {n:,}"):
            mean = trace(part.block) / n
            (block,) = wait(add_diagonal(part.block, -mean))
            part = part._replace(block=block, shift=part.shift + mean)
            nodes, weights = _spectral_density(block)
            norm = max(norm, abs(part.shift + nodes).max())
            if abs(nodes).max() <= _EQUAL_WITHIN * epsilon * norm:
                parts.append(part._replace(block=None))
            else:
                point = _point_with(_share_below(part, wanted, nodes, weights), nodes, weights)
                waiting += _halves(part, point, wanted, vectors)[::-1]
    return parts


def _halves(part: Part, point: float, wanted: Subset, vectors: bool) -> list[Part]:
    """Those of the parts below and above a point that have wanted eigenvalues."""
    assert part.block
    n, shift = len(part.numbers), part.shift + point
    (block,) = wait(add_diagonal(part.block, -point))
    sign = polar_factor(block, hermitian=True)
    if not 0 < (count := round((n - trace(sign)) / 2)) < n:
        if point:  # rounding errors have put it outside the spectrum, whose mean is zero
            return _halves(part, 0, wanted, vectors)
        raise np.linalg.LinAlgError("the spectrum of the matrix could not be split")
    sides = (
        (-1, part.numbers[:count], wanted.low < shift),
        (1, part.numbers[count:], shift <= wanted.high),
    )
    needed = [(side, own) for side, own, has in sides if has and overlap(own, wanted.numbers)]
    if not needed:
        return []
    # Both sides start from the same random vectors.
    (signed,) = wait(sign @ random((n, max(len(own) for _, own in needed)), seed=1))
    halves = []
    for side, numbers in needed:
        k, project = len(numbers), partial(_projected, sign, side)
        own_columns = signed if signed.shape[1] == k else copied(signed, range(k))
        q = orthonormalized(project(random((n, k), seed=1), own_columns), project=project)
        basis = [part.basis @ q if part.basis else q] if vectors else []
        own, *basis = wait(hermitian_product(q, block @ q), *basis)
        halves.append(Part(numbers, own, basis[0] if vectors else None, shift))
    return halves


def _projected(sign: Matrix, side: int, x: Matrix, signed: Matrix | None = None) -> Matrix:
    """The part of X that lies on one side. `signed` is the sign times X, if that is known."""
    return x * 0.5 + (signed or sign @ x) * (side / 2)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _spectral_density(a: Matrix) -> tuple[HostArray, HostArray]:
    """Points that stand for the eigenvalues, and the share of those that each stands for. They are
    the Gauss quadrature of a few Lanczos steps from a random vector (Lin, Saad and Yang, 2016).
    """
    n, scale = a.shape[0], float(unit_scales(frobenius_norm(a)))
    start = np.random.default_rng(0).standard_normal((n, 1))
    v = before = constant(start / np.linalg.norm(start))
    t = constant(np.zeros((2, _LANCZOS_STEPS)))
    for step in range(_LANCZOS_STEPS):
        operands, function = ((a @ v) * scale, v, before, t), partial(lanczos_step, step)
        before = v
        v, t = on_one_device(function, *operands, gives=[v.shape, t.shape], effort=Effort())
    diagonal, beside = values_of(t, usually=[[0], [0.5]]).real.astype(float)
    nodes, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside[:-1], -1))
    return nodes / scale, vectors[0] ** 2


def _share_below(part: Part, wanted: Subset, nodes: HostArray, weights: HostArray) -> float:
    """The share of a part's eigenvalues that should lie below the split. It is a half, unless a
    smaller side can have all that are wanted.
    """
    n, own = len(part.numbers), overlap(part.numbers, wanted.numbers)
    shares = np.cumsum(weights) - weights / 2
    first, last = np.interp([wanted.low, wanted.high], part.shift + nodes, shares, 0, 1)
    first = max(first, (own.start - part.numbers.start) / n)
    last = min(last, (own.stop - part.numbers.start) / n)
    margin = 0.05 + 1 / sqrt(n)
    return float(min(max(0.5, first - margin), last + margin))


def _point_with(share: float, nodes: HostArray, weights: HostArray) -> float:
    """A point with about this share of the eigenvalues below it.

    A node may be a multiple eigenvalue, at which the sign would converge slowly. So the point lies
    well inside a gap between two nodes. It is nearer to the heavier one, as eigenvalues that decay
    crowd there.
    """
    gaps, below = np.diff(nodes), np.cumsum(weights)[:-1]
    is_open = gaps > 1e-4 * abs(nodes).max()
    at = np.where(is_open & (below > 0) & (below < 1), abs(below - share), inf).argmin()
    within = (share - below[at] + weights[at] / 2) / (weights[at : at + 2].mean() or 1)
    return float(nodes[at] + gaps[at] * np.clip(within, 0.05, 0.95))
