"""Inverses and products of triangular matrices, which skip the tiles that are zero."""

from itertools import product

import numpy as np

from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Policy, Program
from graphmgpu.program._steps import URGENT, Value
from graphmgpu.program.tiling._dense import for_product
from graphmgpu.program.tiling._triangles import for_inverse


def trtri(p: Program, t: Operand, lower: bool, unit: bool, checked: bool) -> None:
    """X with T X = I, in a third of the work of a solve. If `checked`, a singular T raises."""
    tiling = for_inverse(p.options, t)
    T = p.input("a", t, *tiling.edges, triangular=True)
    X = p.result(tiling, triangular=True, policy=Policy(divisor=T if checked else None))
    unmoved = p.call(Value("unmoved"), np.arange, max(map(len, X.rows)), priority=URGENT)
    for i in X.rows[:: 1 if lower else -1]:
        for j in X.columns:
            if i == j:
                C = p.tile(X[i, j])
                C.scatter(range(len(j)), unmoved)
            elif k := range(j.start, i.start) if lower else range(i.stop, j.stop):
                C = p.tile(X[i, j])
                C.gemm(-1, T[i, k], X[k, j])
            else:
                p.zeros(X[i, j])
                continue
            C.trsm(T[i, i], lower, unit)


def trmm(p: Program, t: Operand, b: Operand, lower: bool) -> None:
    """T B, where T has zeros in its other triangle."""
    tiling, n = for_product(p.options, t, b), t.shape[0]
    T = p.input("a", t, tiling.edges[0], tiling.inner, triangular=True)
    B, R = p.input("b", b, tiling.inner, tiling.edges[1]), p.result(tiling)
    for i, j in product(R.rows, R.columns):
        k = T.covering(range(i.stop) if lower else range(i.start, n), axis=1)
        p.tile(R[i, j]).gemm(1, T[i, k], B[k, j])
