"""Hermitian eigenproblems that one device holds whole, in NumPy or CuPy."""

from math import inf
from typing import Any, NamedTuple

import numpy as np

from graphmgpu.backends._base import Stream, Tile
from graphmgpu.backends._batched import Batched, Outcome
from graphmgpu.backends._reductions import any_of
from graphmgpu.kernels import _signs
from graphmgpu.kernels._decompositions import require_finite
from graphmgpu.kernels._structures import keep_band, whole


class Problem(NamedTuple):
    lower: bool = True  # the triangle that is read
    vectors: bool = True
    #: With a second matrix, LAPACK's type: 1 is A x = w B x, 2 is A B x = w x, 3 is B A x = w x.
    kind: int = 1


def eigh(problem: Problem, chosen: range, stream: Stream, a: Tile) -> Any:
    """The chosen eigenvalues of one matrix, with their vectors if the problem has those."""
    if not a.size:
        return (a.real.diagonal(), a) if problem.vectors else a.real.diagonal()
    stream.mirror(a.T if problem.lower else a, "hermitian")
    values = _of_whole(problem, stream.batched, a[None]).values
    part = slice(chosen.start, chosen.stop)
    return (values[0][0, part], values[1][0, :, part]) if problem.vectors else values[0, part]


def of_stack(problem: Problem, batched: Batched, a: Tile, b: Tile | None = None) -> Outcome:
    """It overwrites the matrices."""
    a[...] = whole(a, "hermitian", problem.lower)
    return _of_whole(problem, batched, a, b)


def _of_whole(problem: Problem, batched: Batched, a: Tile, b: Tile | None = None) -> Outcome:
    require_finite(a)
    if b is not None:
        require_finite(b := whole(b, "hermitian", problem.lower), "b")
        factor, indefinite = batched.potrf(b, True)
        if any_of(indefinite != 0):
            return Outcome(
                (a.real[..., 0], a) if problem.vectors else a.real[..., 0], None, indefinite
            )
        keep_band(-inf, 0, factor)
        a[...] = whole(_standard_form(problem.kind, batched, a, factor), "hermitian", True)
        require_finite(a)
    w, v = batched.eigh(a, problem.vectors)
    if not problem.vectors:
        return Outcome(w)
    if b is not None:
        v = factor @ v if problem.kind == 3 else batched.trsm(factor, v, True, "C")
    epsilon = float(np.finfo(v.dtype).eps)
    _signs.turn_vectors(epsilon, 0, v, _signs.leaders(epsilon, 0, None, v.swapaxes(1, 2)))
    return Outcome((w, v))


def _standard_form(kind: int, batched: Batched, a: Tile, factor: Tile) -> Tile:
    """With B = L L^H, it is inv(L) A inv(L^H) for the first kind and L^H A L for the others."""
    if kind != 1:
        return factor.conj().swapaxes(1, 2) @ a @ factor
    half = batched.trsm(factor, a, True, "N")
    return batched.trsm(factor, half.conj().swapaxes(1, 2), True, "N")


def lanczos_step(
    step: int, _: Stream, image: Tile, v: Tile, before: Tile, tridiagonal: Tile
) -> tuple[Tile, Tile]:
    """From A v, the next vector of Lanczos's recurrence. Column `step` of `tridiagonal` gets the
    new entry of its diagonal, and the one beside that.
    """
    image -= tridiagonal[1, step - 1] * before
    alpha = (v.conj() * image).sum().real
    image -= alpha * v
    beta = np.linalg.norm(image)
    tridiagonal[0, step], tridiagonal[1, step] = alpha, beta
    return image / (beta + float(np.finfo(image.dtype).tiny) ** 0.5), tridiagonal
