"""Cholesky's factorization."""

from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program.tiling._dense import for_cholesky

#: The largest part of the factor that is still needed at any time: the row of the current diagonal
#: tile, and the corner above and to the right of it.
LIVE_TRIANGLE = 0.32


def cholesky(p: Program, a: Operand, lower: bool, name: str = "the matrix") -> None:
    """U with A = U^H U, or L with A = L L^H. An error calls A by the `name`.

    Column i of U has the norm sqrt(A[i, i]), so normwise errors are small beside A's diagonal.
    """
    # The transpose of A has A's lower triangle for its upper one, and the transpose of L for U.
    a, shown = (a.T, (1, 0)) if lower else (a, (0, 1))
    tiling, p.live = for_cholesky(p.options, a), LIVE_TRIANGLE
    A = p.input("a", a, *tiling.edges, triangular=True)
    U = p.result(tiling, shown, triangular=True)
    for at, i in enumerate(U.rows):
        above = range(i.start)
        D = p.tile(U[i, i]).start(A[i, i])
        D.herk(-1, U[above, i], normwise=True)
        D.potrf(name)
        for j in U.columns[at + 1 :]:
            T = p.tile(U[i, j]).start(A[i, j])
            T.gemm(-1, U[above, i].H, U[above, j], normwise=True)
            T.trsm(U[i, i].H, lower=True, normwise=True)
            p.zeros(U[j, i])
