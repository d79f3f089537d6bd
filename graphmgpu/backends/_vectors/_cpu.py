"""The kernels of iterative solvers in NumPy. Their breakdowns give NaNs, and no warnings."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy

from graphmgpu.backends._base import HostArray
from graphmgpu.backends._sparse._base import SlicedRows
from graphmgpu.iterative._loops import Loop, Set, Stop, Term

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "dot": np.vdot,
    "one_norm": lambda v: abs(v).sum(dtype=float),
}


def _value(term: Term, vectors: Mapping[str, HostArray], scalars: HostArray) -> Any:
    if term.kind == "vector":
        return vectors[term.parts[0]]
    if term.kind in ("scalar", "number"):
        return scalars[term.parts[0]] if term.kind == "scalar" else term.parts[0]
    values = [_value(part, vectors, scalars) for part in term.parts]
    if dtypes := [x.dtype for x in values if isinstance(x, np.ndarray)]:
        values = [np.asarray(x, dtypes[0]) for x in values]
    return _OPERATIONS[term.kind](*values)


@np.errstate(all="ignore")
def end_loop(ending: Sequence[Set | Stop], scalars: HostArray) -> None:
    for each in ending:
        if isinstance(each, Set):
            scalars[each.target.parts[0]] = _value(each.value, {}, scalars)
        elif not abs(_value(each.value, {}, scalars)) > abs(_value(each.bound, {}, scalars)):
            scalars[0] = each.reason
            return


@np.errstate(all="ignore")
def _run(loop: Loop, vectors: Mapping[str, HostArray], scalars: HostArray, matrix: Any) -> None:
    if scalars[0]:
        return
    if loop.product and matrix is not None:
        vectors[loop.product.target][...] = matrix @ vectors[loop.product.source]
    for target, value in loop.updates:
        vectors[target.parts[0]][...] = _value(value, vectors, scalars)
    for target, value in loop.sums:
        scalars[target.parts[0]] = _value(value, vectors, scalars)
    end_loop(loop.ending, scalars)


class CpuVectorKernels:
    def launcher(
        self, loop: Loop, vectors: Mapping[str, HostArray], scalars: HostArray, a: SlicedRows | None
    ) -> Callable[[], None]:
        shape = a and (len(a.rows.starts) - 1, a.width)
        return partial(
            _run, loop, vectors, scalars, a and scipy.sparse.csr_array(a.rows[::-1], shape)
        )

    @np.errstate(all="ignore")
    def project(self, basis: HostArray, sums: HostArray) -> None:
        for row, vector in zip(sums, basis[-2:], strict=True):
            row[: len(basis)] = (basis @ vector.conj()).conj()

    @np.errstate(all="ignore")
    def substitute(self, table: HostArray, column: int) -> None:
        own, gram = table[column, 1], table[: column + 1, 0, : column + 1].conj()
        trsv = scipy.linalg.get_blas_funcs("trsv", dtype=table.dtype)
        own[: column + 1] = trsv(gram, own[: column + 1], lower=True)
        own[column + 1] = own[column + 1].real ** -0.5 if own[column + 1] else 0

    @np.errstate(all="ignore")
    def subtract(
        self, basis: HostArray, weights: HostArray, w: HostArray, square: HostArray
    ) -> None:
        weights = weights.astype(w.dtype)
        w -= weights[:-1] @ basis
        w *= weights[-1]
        square[...] = np.vdot(w, w)
