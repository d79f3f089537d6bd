"""Restarted GMRES (Saad and Schultz, 1986), preconditioned on the left as SciPy's is.

Modified Gram-Schmidt would go over a new vector w once for each vector of the basis U. Its
coefficients c also solve tril(U^H U) c = U^H w (Swirydowicz et al., 2021), which takes one loop for
all dot products and one for the update. The next basis vector is (w - U c) / |w|. It is not
normalized, since that would take another loop.

For column j, `Orthogonalize` fills two rows of the *Gram-Schmidt table*:

    table[j, 0] = u_0^H u_j, ..., u_j^H u_j, and |u_(j+1)|^2
    table[j, 1] = c_0, ..., c_j, and 1 / |w|

The host reads that table now and then, and does all the work on the Hessenberg matrix.
"""

from functools import cache
from math import ceil, hypot, inf, isfinite, log, sqrt
from typing import Any

import numpy as np

from graphmgpu.iterative._goal import A, Goal, M, Outcome, Request, b, q, r, rr, unit, unit_of_m
from graphmgpu.iterative._loops import (
    Loop,
    Orthogonalize,
    basis_vector,
    dot,
    fused,
    one_norm,
    vector,
)
from graphmgpu.iterative._spaces import Small, Vectors

_FIRST = vector(basis_vector(0))
_SIZE_OF_MB = fused(q.set(b / unit), _FIRST.set(M @ q), rr.set(one_norm(_FIRST)))
_SCALE = _FIRST.set(_FIRST / unit_of_m)
_NORM_OF_MB = fused(_SCALE, rr.set(dot(_FIRST, _FIRST)))
_START = fused(_FIRST.set(r)), fused(_FIRST.set(M @ r), _SCALE)
_FIRST_BATCH = 4
#: After so many cycles in a row that gain nothing, the method has stagnated.
_PATIENCE = 10


def table_shape(restart: int) -> tuple[int, int, int]:
    return restart, 2, restart + 1


@cache
def _step(column: int, preconditioned: bool) -> list[Loop | Orthogonalize]:
    u, w = (vector(basis_vector(at)) for at in (column, column + 1))
    products = (q.set(A @ u), w.set(M @ q)) if preconditioned else (w.set(A @ u),)
    return [*fused(*products), Orthogonalize(column)]


class _Cycle:
    """The least squares problem of one cycle, min |beta e_1 - H y|."""

    def __init__(self, space: Vectors, restart: int) -> None:
        dtype, self._epsilon = np.result_type(space.dtype, float), np.finfo(space.dtype).eps
        self._h, self._norms = np.zeros((restart + 1, restart), dtype), np.zeros(restart + 1)
        #: A vector with z^T H = 0. The least residual is beta / |z|.
        self._z, self._z_norm = np.ones(restart + 1, dtype), 1.0
        self.columns, self.residual, self.is_over = 0, inf, False

    @property
    def beta(self) -> float:
        return float(self._norms[0])

    @np.errstate(all="ignore")
    def add(self, table: Small, end: int, aim: float) -> list[float]:
        """Takes the columns before `end`, or until the cycle is over. Returns their residuals."""
        z, h, residuals = self._z, self._h, []
        for j, is_finite in enumerate(self._fill(table, self.columns, end), self.columns):
            self.columns += bool(is_finite)
            if is_finite and h[j + 1, j]:
                z[j + 1] = -z[: j + 1].dot(h[: j + 1, j]) / h[j + 1, j]
                self._z_norm = hypot(self._z_norm, abs(z[j + 1]))
                self.residual = self.beta / self._z_norm
            elif is_finite:
                self.residual = 0.0
            residuals.append(self.residual)
            if self.residual <= aim or not is_finite:
                self.is_over = True
                break
        return residuals

    def _fill(self, table: Small, first: int, end: int) -> Any:
        """Sets those columns of H at once, as the device waits meanwhile, and says whether each is
        finite. Below a column whose next vector is lost in rounding errors, H has a zero.
        """
        j, norms = np.arange(first, end), self._norms
        norms[0], norms[j + 1] = sqrt(abs(table[0, 0, 0])), np.sqrt(abs(table[j, 0, j + 1]))
        columns = np.tril(table[first:end, 1, :end] * (norms[:end] / norms[j, None]), first)
        below = norms[j + 1] / (norms[j] * abs(table[j, 1, j + 1]))
        self._h[:end, first:end] = columns.T
        self._h[j + 1, j] = np.where(norms[j + 1] > self._epsilon, below, 0)
        return np.isfinite(columns).all(axis=1)

    def weights(self) -> Small:
        """Of the basis vectors. A last column that adds nothing to the others is left out."""
        count = self.columns
        q, r = np.linalg.qr(self._h[: count + 1, :count])
        if count and abs(r[-1, -1]) <= self._epsilon * abs(r[:, -1]).max():
            count -= 1
        y = np.linalg.solve(r[:count, :count], self.beta * q[0, :count].conj())
        return np.asarray(y / self._norms[:count])


def gmres(space: Vectors, request: Request) -> Outcome:
    """A cycle sees only the preconditioned residual. Its aim for that is set as SciPy sets it, from
    how far the true residual still has to fall, with a margin that follows earlier misses.
    """
    goal, steps = Goal(space, request), _Steps(space, request)
    if goal.is_met:
        return goal.outcome(0, 0)
    norm_of_mb = goal.norm_of_b
    if space.is_preconditioned:
        goal.unit_of_m = goal.unit_for(goal.norm_after(_SIZE_OF_MB) ** 2)
        norm_of_mb = goal.norm_after(_NORM_OF_MB)
    aim, margin, best, futile = norm_of_mb * min(1, goal.tolerance / goal.norm_of_b), 1.0, inf, 0
    for cycles in range(request.maxiter):
        if goal.is_met or not isfinite(goal.residual) or futile >= _PATIENCE or not steps.left:
            break
        cycle = steps.cycle(goal, aim, cycles / request.maxiter)
        if len(weights := cycle.weights()):
            space.advance(weights * (goal.unit * goal.unit_of_m))
        goal.measure()
        if request.callback and request.callback_type == "x":
            request.callback(space.solution())
        best, futile = min(best, cycle.beta), 0 if cycle.beta < best * (1 - 1e-12) else futile + 1
        has_missed = cycle.residual <= aim
        margin = max(np.finfo(space.dtype).eps, margin / 4) if has_missed else min(1, 1.5 * margin)
        aim = cycle.residual * min(margin, goal.tolerance / (goal.residual or 1))
    return goal.outcome(steps.taken, request.maxiter)


class _Steps:
    """Runs the steps of cycles. It queues about half of those that the latest rate predicts."""

    def __init__(self, space: Vectors, request: Request) -> None:
        self._space, self._restart = space, request.restart
        self._callback = request.callback if request.callback_type != "x" else None
        is_counted = self._callback and request.callback_type == "legacy"
        self.taken, self._most = 0, request.maxiter * (1 if is_counted else request.restart)
        self._batch = _FIRST_BATCH

    @property
    def left(self) -> int:
        return self._most - self.taken

    def cycle(self, goal: Goal, aim: float, part_of_cycles: float) -> _Cycle:
        space, preconditioned = self._space, self._space.is_preconditioned
        cycle, length = _Cycle(space, self._restart), min(self._restart, self.left)
        space.run(_START[preconditioned])
        while cycle.columns < length:
            batch = self._batch if space.runs_ahead else 1
            columns = range(cycle.columns, min(length, cycle.columns + batch))
            space.run([loop for j in columns for loop in _step(j, preconditioned)])
            for residual in cycle.add(space.gram_schmidt_table(), columns.stop, aim):
                self.taken += 1
                if self._callback:
                    self._callback(np.float64(residual * goal.unit_of_m / goal.norm_of_b))
            if cycle.is_over:
                break
            gain, needed = cycle.residual / cycle.beta, self._restart * 2.0
            if 0 < gain < 1 and aim > 0:
                needed = cycle.columns * log(aim / cycle.residual, gain)
            self._batch = max(_FIRST_BATCH, ceil(needed / 2))
            goal.report(gain * goal.residual, part_of_cycles)
        return cycle
