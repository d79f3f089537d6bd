"""Eigenvalues and eigenvectors of one Hermitian matrix."""

from functools import partial
from typing import Any

import numpy as np

from graphmgpu.algorithms import _two_stage
from graphmgpu.algorithms._copies import ResultType
from graphmgpu.algorithms._copies import part as part_of
from graphmgpu.backends._base import HostArray
from graphmgpu.drivers._basics import cholesky, completed, has_room, on_one_device, solve_triangular
from graphmgpu.drivers._blocks import constant, identity, side_by_side
from graphmgpu.drivers._matrix import Matrix, copied, job, options, run, run_all, values_of, wait
from graphmgpu.drivers._norms import frobenius_norm, unit_scales
from graphmgpu.drivers._qdwh import KEPT_MATRICES
from graphmgpu.drivers._signs import signed_eigenvectors
from graphmgpu.drivers._splitting import Part, Subset, overlap, split
from graphmgpu.kernels import _eigen
from graphmgpu.kernels._eigen import Problem
from graphmgpu.program._machine import stored_bytes
from graphmgpu.program._steps import Effort
from graphmgpu.program.tiling._two_stage import Blocking
from graphmgpu.runtime.dask._progress import stage

#: cuSOLVER's syevd takes a workspace of about four matrices. A fifth serves a second try.
_WORKSPACE = 4.1
#: From this order on, a GPU takes less time with our two-stage solver than with cuSOLVER's.
TWO_STAGES_FROM = 5000
_SHARE_FOR_VALUES = 0.85  # of that order, if no vectors are wanted


def eigh(a: Matrix, b: Matrix | None = None, *, problem: Problem, wanted: Subset) -> list[Matrix]:
    """The wanted eigenvalues in ascending order, with their vectors if the problem has those."""
    if not fits_one_device(n := a.shape[0]):
        job().reserve((KEPT_MATRICES + bool(b)) * n * n * options().dtype.itemsize)
    if b is None or not n:
        return _standard(a, problem, wanted)
    factor = cholesky(b, lower=problem.lower, name="b")
    if wanted.is_by_value or not fits_one_device(n):  # it is read before and after
        (factor,) = wait(factor)
    factor = factor if problem.lower else factor.H  # B = L L^H
    a = completed(a, "hermitian", lower=problem.lower)
    if problem.kind == 1:
        half = solve_triangular(factor, a, lower=True)
        c = solve_triangular(factor, half, lower=True, trans="C", side="right")
    else:
        c = factor.H @ (a @ factor)
    w, *vectors = _standard(c, problem, wanted)
    if not vectors:
        return [w]
    back = partial(solve_triangular, factor, lower=True, trans="C")
    return [w, signed_eigenvectors(factor @ vectors[0] if problem.kind == 3 else back(vectors[0]))]


def fits_one_device(n: int) -> bool:
    return n <= 1 or _takes_two_stages(n) or has_room((n, n))


def _takes_two_stages(n: int, vectors: bool = True) -> bool:
    least = TWO_STAGES_FROM * (1 if vectors else _SHARE_FOR_VALUES)
    return options().machine.cuda and n >= least and _has_room_for_two_stages(n, n)


def _has_room_for_two_stages(n: int, columns: int) -> bool:
    """For the operand, a copy of that, and so many eigenvectors."""
    dtype = options().dtype
    size = (2 * n + columns) * n * dtype.itemsize + Blocking.of(n, dtype).scratch(n, columns, dtype)
    return size <= stored_bytes(options().machine.budget)


def _in_two_stages(a: Matrix, problem: Problem, chosen: range, owner: int | None) -> list[Matrix]:
    n = a.shape[0]
    if problem.vectors and not _has_room_for_two_stages(n, len(chosen)):  # all are made in place
        w, v = _in_two_stages(a, problem, range(n), owner)
        rows = run("part", options(dtype=w.dtype), part_of, w.as_columns(), chosen, range(1), (0,))
        return [rows, copied(v, chosen)]
    how: dict[str, Any] = {"lower": problem.lower, "vectors": problem.vectors, "owner": owner}
    how |= {"chosen": chosen, "blocking": Blocking.of(n, options().dtype)}
    return run_all("decompose", options(), _two_stage.eigh, a, **how)


def flops_of(n: int, vectors: bool) -> int:
    """In real arithmetic, for a tridiagonal form, divide and conquer, and the way back."""
    return (14 if vectors else 4) * n**3 // 3


def _standard(a: Matrix, problem: Problem, wanted: Subset) -> list[Matrix]:
    n, real = a.shape[0], np.finfo(options().dtype).dtype
    if not fits_one_device(n):
        values, vectors = _by_splitting(a, problem, wanted)
    elif not wanted.is_by_value:
        return _on_one_device(a, problem, wanted.numbers)
    else:
        w, *vectors = wait(*_on_one_device(a, problem, wanted.numbers))
        values = values_of(w, usually=0)
    chosen = range(*np.searchsorted(values.astype(float), [wanted.low, wanted.high], "right"))
    w = copied(constant(values[chosen.start : chosen.stop], real), dtype=real)
    if vectors and len(chosen) < len(values):
        vectors = [copied(vectors[0], chosen)]
    return wait(w, *vectors)


def _on_one_device(
    a: Matrix, problem: Problem, chosen: range, owner: int | None = None
) -> list[Matrix]:
    n, dtype = a.shape[0], options().dtype
    if _takes_two_stages(n, problem.vectors):
        return _in_two_stages(a, problem, chosen, owner)
    # The reduction to tridiagonal form reads the rest of the matrix for each column.
    flops = flops_of(n, problem.vectors) * (4 if dtype.kind == "c" else 1)
    size = n * n * dtype.itemsize
    effort = Effort(flops, n * size // 3, int(_WORKSPACE * size) + size)
    w, v = ResultType((len(chosen),), np.finfo(dtype).dtype), ResultType((n, len(chosen)))
    function, gives = partial(_eigen.eigh, problem, chosen), [w, v] if problem.vectors else [w]
    return on_one_device(function, a, gives=gives, effort=effort, owner=owner)


def _by_splitting(a: Matrix, problem: Problem, wanted: Subset) -> tuple[HostArray, list[Matrix]]:
    """At least the wanted eigenvalues, and a list with the matrix of their vectors if it is due."""
    n, real = a.shape[0], np.finfo(options().dtype).dtype
    (a,) = wait(completed(a, "hermitian", lower=problem.lower))
    scale = float(unit_scales(frobenius_norm(a)))
    wanted = wanted._replace(low=wanted.low * scale, high=wanted.high * scale)
    parts = [Part(range(n), wait(a * scale)[0])]
    del a
    parts = split(parts, wanted, vectors=problem.vectors, fits=fits_one_device)
    with stage("solving the parts"):
        values, vectors = _solved(parts, problem, wanted.numbers)
    # Where a split runs through a cluster, rounding errors may leave its two sides out of order.
    with np.errstate(over="ignore"):
        w = (np.sort(np.concatenate([[], *values])) / scale).astype(real)
    if not problem.vectors:
        return w, []
    if not vectors:
        return w, [copied(constant(np.empty((n, 0))))]
    return w, [signed_eigenvectors(side_by_side(*vectors))]


def _solved(
    parts: list[Part], problem: Problem, numbers: range
) -> tuple[list[HostArray], list[Matrix]]:
    """The eigenpairs with these numbers, part by part. Each worker takes one part at a time, and
    parts of like size run side by side.
    """
    values, vectors = dict[int, HostArray](), dict[int, Matrix]()
    workers = options().machine.workers
    parts.sort(key=lambda part: len(part.numbers) if part.block else 0)
    while parts:
        turn = [parts.pop() for _ in range(min(workers, len(parts)))]
        made = [_of_part(part, problem, numbers, rank) for rank, part in enumerate(turn)]
        kept = iter(wait(*(x for each in made for x in each)))
        for part in turn:
            first = part.numbers.start
            values[first] = part.shift + values_of(next(kept), usually=0).real.astype(float)
            if problem.vectors:
                # This product takes all workers, so it must not get ahead of any one's part.
                v = next(kept)
                vectors[first] = wait(part.basis @ v)[0] if part.block and part.basis else v
    return [values[at] for at in sorted(values)], [vectors[at] for at in sorted(vectors)]


def _of_part(part: Part, problem: Problem, numbers: range, owner: int) -> list[Matrix]:
    own = overlap(part.numbers, numbers)
    chosen = range(own.start - part.numbers.start, own.stop - part.numbers.start)
    if part.block:
        return _on_one_device(part.block, problem, chosen, owner)
    zeros = copied(constant(np.zeros(len(chosen))))
    if not problem.vectors:
        return [zeros]
    return [zeros, copied(part.basis or identity(len(part.numbers)), chosen)]
