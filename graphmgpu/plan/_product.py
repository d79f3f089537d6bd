"""The schedule of C = A B."""

from itertools import product

import numpy as np

from graphmgpu.plan._machine import Machine
from graphmgpu.plan._ownership import Ownership
from graphmgpu.plan._runs import (
    Plan,
    Run,
    chain,
    owners,
    panel_length,
    share,
    split,
    working_bytes,
)
from graphmgpu.plan._tiling import Layout, Tiler, counts, widest

#: An operand stays where it is, and partial sums travel, once it is this much larger than C.
_DOMINANT = 4


def plan_product(a: Layout, b: Layout, itemsize: int, machine: Machine, tile: int | None) -> Plan:
    """Plan a product of two stacks with equally many axes; `itemsize` is the accumulator's.

    The largest of the three matrices stays. Usually that is C: the owner of C[i, j] takes every
    step A[i, k] B[k, j]. In a tall product, or one with a narrow side, each step goes to the
    owner of the large operand's tile, which splits the inner dimension over the workers.
    """
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n = a.shape[-2:], b.shape[-1]
    a_stays = not stack and m >= n and k >= _DOMINANT * n
    b_stays = not stack and m < n and k >= _DOMINANT * m

    staying = k if b_stays else m, k if a_stays else n
    tiler = Tiler.choose(machine, tile, itemsize, staying, a.coarse and b.coarse)
    rows = tiler.edges(m, max(n, k), a.chunks[-2])
    columns = tiler.edges(n, max(m, k), b.chunks[-1])
    inner_chunks = (b.chunks[-2], a.chunks[-1]) if b_stays else (a.chunks[-1], b.chunks[-2])
    inner = tiler.edges(k, max(m, n), *inner_chunks)
    _, middle, longest = sorted(map(widest, (rows, columns, inner)))
    edges = (*tiler.stack_edges(stack, middle * longest, a, b), rows, columns)

    c_owner = Ownership.of(counts(*edges), machine.workers).owner
    a_owner = owners(rows, inner, a.transposed, machine.workers)
    b_owner = owners(inner, columns, b.transposed, machine.workers)
    steps = range(len(inner) - 1 if k else 0)
    length = panel_length(a, b, edges, inner, machine)

    def runs_of(index: tuple[int, ...]) -> list[Run]:
        *_, i, j = index
        owner = c_owner(*index)
        if a_stays:
            panels = share(steps, lambda step: a_owner(i, step), length)
        elif b_stays:
            panels = share(steps, lambda step: b_owner(step, j), length)
        else:
            panels = split(owner, steps, length)
        # Were other workers' sums added in the owner's last panel, it would wait for them.
        return chain(index, owner, panels, merge={panel.owner for panel in panels} == {owner})

    runs = tuple(run for index in product(*map(range, counts(*edges))) for run in runs_of(index))
    depth = tiler.staging_depth(inner)
    return Plan(
        edges, inner, depth, runs, working_bytes(edges, depth, itemsize, len(runs), machine)
    )
