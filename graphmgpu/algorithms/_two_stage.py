"""The eigenpairs of a Hermitian matrix that one GPU holds, by our own two-stage solver."""

import numpy as np

from graphmgpu.kernels import _two_stage
from graphmgpu.program._blocking import Extents
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Program
from graphmgpu.program._steps import Effort
from graphmgpu.program.passes._memory import planned_workspace, spare_bytes
from graphmgpu.program.tiling._edges import Tiling
from graphmgpu.program.tiling._two_stage import Blocking


def eigh(
    p: Program,
    a: Operand,
    *,
    lower: bool,
    vectors: bool,
    chosen: range,
    blocking: Blocking,
    owner: int | None = None,
) -> None:
    """The `chosen` ones of the ascending eigenvalues, and perhaps their vectors."""
    n, dtype, machine = a.shape[0], p.options.dtype, p.options.machine
    A, columns, size = p.input("a", a).whole, len(chosen) * vectors, n * n * dtype.itemsize
    results = [p.result(Tiling(((0, len(chosen)),)), dtype=np.finfo(dtype).dtype).whole]
    results += [p.result(Tiling(((0, n), (0, columns)))).whole] if vectors else []

    scratch = size + blocking.scratch(n, columns, dtype)
    held = a.held_bytes * a.on_device + n * columns * dtype.itemsize
    products = [Extents(n, n, 2 * blocking.delay), Extents(2 * blocking.group, columns, n)]
    products += [Extents(blocking.merged, blocking.merged, n // 2)] * vectors
    workspace = planned_workspace(p, spare_bytes(machine, scratch, held), *products)
    touched = n // blocking.width * size // 3  # each panel's product reads the rest of the matrix
    effort = Effort(blocking.flops(n, columns, dtype), touched, scratch, workspace=workspace)
    request = _two_stage.Request(lower, chosen, blocking, effort, machine.arithmetic)
    p.call(results, _two_stage.eigh, request, A, effort=effort, owner=owner)
