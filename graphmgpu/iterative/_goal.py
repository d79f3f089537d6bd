"""What the solvers of linear systems share: the scale, the true residual and the outcome."""

from collections.abc import Callable
from dataclasses import dataclass
from math import frexp, isfinite, log, sqrt
from typing import Any, NamedTuple

import numpy as np

from graphmgpu.iterative._loops import SCALARS, Factor, dot, fused, one_norm, scalar, vector
from graphmgpu.iterative._spaces import Vectors

A, M = Factor("A"), Factor("M")
b, x, r, q = map(vector, "bxrq")
SHARED_SCALARS = 6
#: Residuals are kept in a `unit` near the size of b's entries, so that no square leaves the range.
#: GMRES does the same for preconditioned residuals, with `unit_of_m`.
stop, steps, unit, unit_of_m, bound, rr = map(scalar, range(SHARED_SCALARS))

#: The `info` of an iteration that cannot go on, as in SciPy.
RHO_BREAKDOWN, BREAKDOWN = -10, -11

_SIZES = fused(rr.set(one_norm(b)), bound.set(one_norm(x)))
_NORM_OF_B = fused(r.set(b / unit), rr.set(dot(r, r)))
_RESIDUAL = fused(q.set(A @ x), r.set((b - q) / unit), rr.set(dot(r, r)))
_COPY_B = fused(x.set(b))


@dataclass(frozen=True)
class Request:
    rtol: float
    atol: float
    maxiter: int
    #: x begins as M b.
    from_preconditioned: bool = False
    restart: int = 0  # the length of a cycle of GMRES
    callback: Callable[[Any], object] | None = None
    callback_type: str = "x"


class Outcome(NamedTuple):
    info: int
    steps: int
    residual: float  # relative to b, as is the tolerance
    tolerance: float


class Goal:
    """Its norms are in the `unit`."""

    def __init__(self, space: Vectors, request: Request) -> None:
        self._space, self.unit, self.unit_of_m, self.tolerance = space, 1.0, 1.0, 0.0
        self.reset()
        space.run(_SIZES)
        size, size_of_x = space.read()[[rr.parts[0], bound.parts[0]]].real.tolist()
        if not isfinite(size):
            raise ValueError("b has an infinity or a NaN, or entries so large that they overflow")
        self.unit = self.unit_for(size)
        self.norm_of_b = self.norm_after(_NORM_OF_B)
        self.tolerance = max(request.atol / self.unit, request.rtol * self.norm_of_b)
        if not size:
            space.run(_COPY_B)
        elif request.from_preconditioned:
            space.run(fused(x.set(M @ b)) if space.is_preconditioned else _COPY_B)
        is_b = not size or not (size_of_x or request.from_preconditioned)  # which r holds already
        self._first = self.residual = self.norm_of_b if is_b else self.norm_after(_RESIDUAL)

    @property
    def is_met(self) -> bool:
        return self.residual <= self.tolerance

    def unit_for(self, size: float) -> float:
        """A power of two near the entries of a vector whose 1-norm is `size`."""
        least = float(np.finfo(self._space.dtype).smallest_normal)
        return float(2.0 ** (frexp(max(size / max(1, self._space.size), least))[1] - 1))

    def reset(self, aim: float = 0, taken: int = 0) -> None:
        """Start the loops afresh, with so many steps `taken` and a residual to `aim` for."""
        scalars = np.zeros(SCALARS, np.result_type(self._space.dtype, float))
        scalars[:SHARED_SCALARS] = 0, taken, self.unit, self.unit_of_m, min(aim, 1e150) ** 2, 0
        self._space.write(scalars)

    def norm_after(self, loops: Any) -> float:
        """For loops that leave a squared norm in `rr`."""
        self.reset()
        self._space.run(loops)
        return sqrt(abs(self._space.read()[rr.parts[0]]))

    def measure(self) -> None:
        """Set r to the true residual, from which that of a recurrence drifts away."""
        self.residual = self.norm_after(_RESIDUAL)

    def report(self, residual: float, part_of_steps: float) -> None:
        """The iteration ends at its tolerance or at its last step, whichever comes first."""
        is_between = 0 < self.tolerance < residual < self._first < np.inf
        part = log(self._first / residual, self._first / self.tolerance) if is_between else 0
        self._space.report(max(part, part_of_steps))

    def outcome(self, taken: int, failure: int) -> Outcome:
        info = 0 if self.is_met else failure if isfinite(self.residual) else BREAKDOWN
        scale = self.norm_of_b or 1
        return Outcome(info, taken, self.residual / scale, self.tolerance / scale)
