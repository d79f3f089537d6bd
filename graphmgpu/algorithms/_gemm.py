"""Matrix products."""

from collections import Counter
from itertools import product

from graphmgpu.program._dtypes import Scalar
from graphmgpu.program._matrix import spans_of
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program.tiling._dense import for_product


def gemm(
    p: Program,
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    alpha: Scalar = 1,
    beta: Scalar = 0,
) -> None:
    """alpha A B + beta C, for vectors, matrices and stacks as in `numpy.matmul`."""
    # A vector is a matrix whose extra axis is hidden from the caller.
    ndim = max(a.ndim, b.ndim, 2)
    hidden = [axis for axis, x in ((ndim - 2, a), (ndim - 1, b)) if x.ndim == 1]
    a, b = a.padded(ndim), b.as_columns().padded(ndim)
    if c:
        c = c.padded(ndim - len(hidden))
        for axis in hidden:
            c = c.with_axis(axis)

    tiling = for_product(p.options, a, b)
    *stack, rows, columns = tiling.edges
    A = p.input("a", a, *stack, rows, tiling.inner)
    B = p.input("b", b, *stack, tiling.inner, columns)
    # As in BLAS, a matrix whose factor is zero is not read, so its NaNs do not spread.
    C = p.input("c", c, *tiling.edges) if c and beta != 0 else None
    k = range(a.shape[-1] if alpha != 0 else 0)

    R = p.result(tiling, [axis for axis in range(ndim) if axis not in hidden])
    for *s, i, j in product(*map(spans_of, tiling.edges)):
        T = p.tile(R[*s, i, j])
        if C:
            T.start(C[*s, i, j], beta)
        T.gemm(alpha, A[*s, i, k], B[*s, k, j])


def syrk(
    p: Program, a: Operand, conjugate: bool, lower: bool = False, b: Operand | None = None
) -> None:
    """A^T A, or A^H A. With `b` it is A^T B or A^H B, which must be as symmetric as those. If A is
    `lower` triangular, its zeros are skipped.

    Of two tiles that mirror each other only one is computed, by the owner that has less work.
    """
    tiling = for_product(p.options, a.T, b or a, symmetric=True)
    tiling = tiling._replace(edges=(edges := tiling.edges[1], edges))
    A, R = p.input("a", a, tiling.inner, edges), p.result(tiling)
    B = p.input("b", b, tiling.inner, edges) if b else A
    work = Counter[int]()
    for at, first in enumerate(R.rows):
        for second in R.columns[at:]:
            k = A.covering(range(second.start if lower else 0, a.shape[0]), axis=0)
            i, j = min((first, second), (second, first), key=lambda x: work[p.usual_owner(R[x])])
            work[p.usual_owner(R[i, j])] += len(i) * len(j) * len(k) * (1 if i == j else 2)
            T = p.tile(R[i, j])
            T.gemm(1, A[k, i].H if conjugate else A[k, i].T, B[k, j], upper=i == j)
            if i == j:
                T.mirror(False, "hermitian" if conjugate else "symmetric")
            else:
                p.tile(R[j, i]).transpose(R[i, j], conjugate)
