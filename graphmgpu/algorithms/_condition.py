"""The operations of the condition estimate that `kernels._condition` explains."""

from functools import partial

from graphmgpu.kernels._condition import PROBES, extremes, verdict
from graphmgpu.kernels._copies import side_by_side
from graphmgpu.kernels._vectors import summarized
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Effort
from graphmgpu.program.tiling._dense import for_distribution
from graphmgpu.program.tiling._edges import Tiling, edges_of, regular


def with_probes(p: Program, b: Operand, probes: Operand) -> None:
    """B with the probes as its last columns."""
    b, rows = b.as_columns(), for_distribution(p.options, b.as_columns()).edges[0]
    B, P = p.input("b", b, rows, (0, b.shape[1])), p.input("probes", probes, rows, (0, PROBES))
    R = p.result(Tiling((rows, (0, b.shape[1] + PROBES))))
    for i in R.rows:
        blocks = B[i, B.columns[0]], P[i, P.columns[0]]
        p.call(R[i, R.columns[0]], side_by_side, *blocks, effort=Effort())


def without_probes(p: Program, x: Operand, vector: bool, on_device: bool) -> None:
    rows, columns = (edges_of(chunks or ()) for chunks in x.chunks)
    rows = regular(rows[-1], p.options.tile) if p.options.tile else rows
    width = columns[-1] - PROBES
    tiling = Tiling((rows, (*(edge for edge in columns if edge < width), width)))
    X = p.input("x", x, rows, columns)
    R = p.result(tiling, (0,) if vector else (0, 1), on_device=on_device)
    for i in R.rows:
        for j in R.columns:
            p.tile(R[i, j]).start(X[i, j])


def judge(p: Program, process: str, solutions: Operand, products: Operand) -> None:
    """Warn a process if A is ill-conditioned. The last columns of the operands are inv(A) and A
    times the probes.
    """
    blocks = []
    for name, x in ("solutions", solutions), ("products", products):
        n, width = x.shape
        blocks.append(p.input(name, x, (0, n), (0, width))[range(n), range(width - PROBES, width)])
    result = p.result(Tiling(()), on_device=False)[()]
    warn = partial(verdict, process, solutions.dtype)
    p.call(result, summarized, warn, extremes, solutions.on_device, *blocks)
