"""Runs an iterative solver of linear systems, in one task if that fits a worker."""

from collections.abc import Callable, Sequence

from graphmgpu.algorithms._copies import ResultType
from graphmgpu.drivers._maps import Map, Placement, fetched, in_one_task
from graphmgpu.drivers._matrix import Matrix, job
from graphmgpu.drivers._spread import SpreadVectors
from graphmgpu.iterative._goal import Outcome, Request
from graphmgpu.iterative._spaces import Vectors
from graphmgpu.kernels._iteration import solve_system
from graphmgpu.kernels._norms import DOUBLE
from graphmgpu.runtime.dask._progress import stage

Method = Callable[[Vectors, Request], Outcome]
#: The most that a method has beside a basis, and that a preconditioner needs.
_VECTORS, _FOR_PRECONDITIONER = 7, 4


def iterate(
    method: Method, request: Request, maps: Sequence[Map], b: Matrix, x0: Matrix | None
) -> tuple[Matrix, Outcome]:
    """The first map is the matrix. The others are applied in turn, as the preconditioner."""
    columns = _VECTORS + request.restart + _FOR_PRECONDITIONER * (len(maps) > 1)
    placement = Placement(maps, b.shape[0], columns, needs_client=bool(request.callback))
    with stage(method.__name__) as own:
        if not placement.is_one_task:
            own.report(0)
            space = SpreadVectors(placement, own.report, b, x0, request.restart)
            outcome = method(space, request)
            return space.kept(space.vectors["x"]), outcome
        gives = (
            ResultType(b.shape, on_device=job().on_device),
            ResultType((len(Outcome._fields),), DOUBLE, on_device=False),
        )
        arguments = method, request, b, x0, *placement.maps
        x, numbers = in_one_task(method.__name__, solve_system, *arguments, gives=gives)
    info, steps, *residuals = fetched(numbers).tolist()
    return x, Outcome(int(info), int(steps), *residuals)
