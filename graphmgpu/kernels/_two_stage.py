"""The kernel that hands one Hermitian matrix to a GPU's two-stage eigensolver."""

from typing import Any, NamedTuple

import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._engine import Engine
from graphmgpu.kernels import _signs
from graphmgpu.kernels._decompositions import require_finite
from graphmgpu.program._dtypes import Arithmetic
from graphmgpu.program._steps import Effort, Form
from graphmgpu.program.tiling._two_stage import Blocking, pitch_of
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.device._queue import Queue
from graphmgpu.runtime.tasks._output import closed
from graphmgpu.runtime.tasks._views import LazyView


class Request(NamedTuple):
    lower: bool  # the triangle that is read
    chosen: range
    blocking: Blocking
    effort: Effort
    arithmetic: Arithmetic
    engine_bytes: int  # as in `Staging`


def eigh(forms: Form | tuple[Form, ...], request: Request, block: LazyView) -> Any:
    """The chosen eigenvalues. With a second form, their vectors too."""
    forms, view = (forms,) if isinstance(forms, Form) else forms, block.open()
    n, dtype = view.shape[0], np.result_type(view.dtype, *(form.dtype for form in forms))
    with (own := device(needs_cuda=True)).queue() as queue:
        results = [queue.empty(form.shape, form.dtype) for form in forms]
        queue.fill(a := queue.empty((n, pitch_of(n)), dtype)[:, :n], view)
        own.make_room(request.blocking.scratch(n, len(request.chosen) * len(forms[1:]), dtype))
        room = queue.room(request.engine_bytes, request.effort.workspace)
        engine = queue.backend.engine_for(request.arithmetic, dtype, room)
        with queue.computing() as compute:
            compute.call(_solve, queue, compute, engine, request, a, *results)
        queue.flops += request.effort.flops
        return closed(queue, results, forms)


def _solve(
    queue: Queue, stream: Any, engine: Engine, request: Request, a: Tile, w: Tile, v: Tile = None
) -> None:
    """It goes through the matrices in bands, as there may be no room for another one."""
    info, step = np.finfo(a.dtype), request.blocking.group
    stream.mirror(a.T if request.lower else a, "hermitian")
    largest = np.concatenate([abs(a[at : at + step]).max(axis=1) for at in range(0, len(a), step)])
    require_finite(largest)
    exponent = int(np.frexp(float(largest.max()))[1].clip(info.minexp, info.maxexp - 3))
    stream.combine(a, 2.0**-exponent)
    values, flops = stream.eigh_in_two_stages(engine, a, request.chosen, v, request.blocking)
    queue.emulation.update(flops)
    with np.errstate(all="ignore"):
        w.set(np.ldexp(values, exponent).astype(w.dtype))
    for at in range(0, 0 if v is None else v.shape[1], step):
        columns = v[:, at : at + step]
        found = _signs.leaders(float(info.eps), 0, None, columns.T)
        _signs.turn_vectors(float(info.eps), 0, columns, found)
