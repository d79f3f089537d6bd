"""The solvers with short recurrences. Their steps run on the device with no help from the host."""

import time
from functools import cache
from math import inf, isfinite, sqrt

from graphmgpu.iterative._goal import (
    BREAKDOWN,
    RHO_BREAKDOWN,
    SHARED_SCALARS,
    A,
    Goal,
    M,
    Outcome,
    Request,
    bound,
    q,
    r,
    rr,
    steps,
    unit,
    x,
)
from graphmgpu.iterative._loops import SCALARS, Loop, Stop, dot, fused, scalar, vector
from graphmgpu.iterative._spaces import Vectors

p, z, t, shadow = map(vector, ("p", "z", "t", "shadow"))
alpha, beta, omega, rho, new_rho, pq, tr, tt, *_ = map(scalar, range(SHARED_SCALARS, SCALARS))

_CONVERGED = 1
#: Steps are queued in batches of about so many seconds at most, so that they can be interrupted.
_BATCH_SECONDS = 0.1
_SHORT_BATCH = 16
#: After so many fresh starts in a row that gain nothing, rounding errors are taken to be the limit.
_PATIENCE = 5


def cg(space: Vectors, request: Request) -> Outcome:
    """The conjugate gradient method (Hestenes and Stiefel, 1952)."""
    return _iterate(space, request, *_cg_loops(space.is_preconditioned))


@cache
def _cg_loops(preconditioned: bool) -> tuple[list[Loop], list[Loop]]:
    mr, rz = (z, new_rho) if preconditioned else (r, rr)
    precondition = [z.set(M @ r), rz.set(dot(r, z))] if preconditioned else []
    start = fused(rr.set(dot(r, r)), *precondition, rho.set(rz), p.set(mr))
    return start, fused(
        q.set(A @ p),
        pq.set(dot(p, q)),
        Stop(BREAKDOWN, pq),
        alpha.set(rho / pq),
        r.set(r - alpha * q),
        rr.set(dot(r, r)),
        *precondition,
        beta.set(rz / rho),
        rho.set(rz),
        x.set(x + alpha * unit * p),  # here, since this loop reads p anyway
        p.set(beta * p + mr),
        steps.set(steps + 1),
        Stop(_CONVERGED, rr, bound),
    )


def bicgstab(space: Vectors, request: Request) -> Outcome:
    """The stabilized biconjugate gradient method (van der Vorst, 1992)."""
    return _iterate(space, request, *_bicgstab_loops(space.is_preconditioned))


@cache
def _bicgstab_loops(preconditioned: bool) -> tuple[list[Loop], list[Loop]]:
    mp, mr = (z, z) if preconditioned else (p, r)
    start = fused(shadow.set(r), p.set(r), rho.set(dot(r, r)))
    return start, fused(
        *[z.set(M @ p)] * preconditioned,
        q.set(A @ mp),
        pq.set(dot(shadow, q)),
        Stop(BREAKDOWN, pq),
        alpha.set(rho / pq),
        x.set(x + alpha * unit * mp),
        r.set(r - alpha * q),
        rr.set(dot(r, r)),
        Stop(_CONVERGED, rr, bound),
        *[z.set(M @ r)] * preconditioned,
        t.set(A @ mr),
        tr.set(dot(t, r)),
        tt.set(dot(t, t)),
        Stop(BREAKDOWN, tt),
        omega.set(tr / tt),
        Stop(BREAKDOWN, omega),
        x.set(x + omega * unit * mr),
        r.set(r - omega * t),
        rr.set(dot(r, r)),
        new_rho.set(dot(shadow, r)),
        steps.set(steps + 1),
        Stop(_CONVERGED, rr, bound),
        Stop(RHO_BREAKDOWN, new_rho),
        beta.set(new_rho / rho * (alpha / omega)),
        rho.set(new_rho),
        p.set(beta * (p - omega * q) + r),
    )


def _iterate(space: Vectors, request: Request, start: list[Loop], step: list[Loop]) -> Outcome:
    """A recurrence may break down, or end while the true residual is still too large. It then
    starts afresh from that residual, for as long as that gains something.
    """
    goal, taken, reason = Goal(space, request), 0, 0
    aim, best, futile = goal.tolerance, inf, 0
    while not goal.is_met and isfinite(goal.residual) and taken < request.maxiter:
        best, futile = min(best, goal.residual), 0 if goal.residual < 0.9 * best else futile + 1
        if futile >= (1 if reason < 0 else _PATIENCE):
            break
        goal.reset(aim, taken)
        space.run(start)
        reason, taken = _run_steps(space, request, goal, step, taken)
        goal.measure()
        aim = goal.tolerance / 2
    return goal.outcome(taken, reason if reason < 0 else max(1, taken))


def _run_steps(
    space: Vectors, request: Request, goal: Goal, step: list[Loop], taken: int
) -> tuple[int, int]:
    """Returns the reason for which the loops have stopped, and the steps taken by then."""
    reason, batch = 0, 1
    while not reason and taken < request.maxiter:
        began, before = time.monotonic(), taken
        space.run(step * min(batch, request.maxiter - taken))
        scalars = space.read()
        reason, taken = map(int, scalars[:2].real)
        if request.callback and taken > before:
            request.callback(space.solution())
        goal.report(sqrt(abs(scalars[rr.parts[0]])), taken / request.maxiter)
        if space.runs_ahead and not request.callback:
            in_time = int(batch * _BATCH_SECONDS / max(time.monotonic() - began, 1e-6))
            batch = max(1, min(in_time, 4 * batch, max(_SHORT_BATCH, taken // 4)))
    return reason, taken
