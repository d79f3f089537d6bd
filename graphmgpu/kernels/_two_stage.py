"""The kernel that hands one Hermitian matrix to a GPU's two-stage eigensolver."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._engine import Engine
from graphmgpu.kernels import _signs
from graphmgpu.kernels._decompositions import require_finite
from graphmgpu.program._dtypes import Arithmetic
from graphmgpu.program._steps import Effort, Form
from graphmgpu.program.tiling._two_stage import Blocking, pitch_of
from graphmgpu.runtime.device._device import Device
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


def eigh(forms: Form | tuple[Form, ...], request: Request, block: LazyView) -> Any:
    """The chosen eigenvalues. With a second form, their vectors too."""
    forms, view = (forms,) if isinstance(forms, Form) else forms, block.open()
    n, dtype = view.shape[0], np.result_type(view.dtype, *(form.dtype for form in forms))
    with (own := device(needs_cuda=True)).queue() as queue:
        results = [queue.empty(form.shape, form.dtype) for form in forms]
        queue.fill(a := queue.empty((n, pitch_of(n)), dtype)[:, :n], view)
        scratch = request.blocking.scratch(n, len(request.chosen) * len(forms[1:]), dtype)
        workspace = _room_for_engine(own, scratch, request.effort.workspace)
        room = queue.room(workspace, workspace)
        engine = queue.backend.engine_for(request.arithmetic, dtype, room)
        with queue.computing() as compute:
            compute.call(_solve, queue, compute, engine, request, a, *results)
        queue.flops += request.effort.flops
        return closed(queue, results, forms)


def _room_for_engine(own: Device, scratch: int, workspace: int) -> int:
    """Makes room for the solver's scratch, and for as much of the engine's workspace as can be.
    Nothing spills for the solver later, so the engine must take no more.
    """
    for size in workspace, workspace // 2, workspace // 4:
        with suppress(MemoryError):
            own.make_room(scratch + size)
            return size
    own.make_room(scratch)
    return 0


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
        columns, epsilon = v[:, at : at + step], float(info.eps)
        stream.copy(rows := a[: columns.shape[1]], columns.T)  # where each vector is contiguous
        _signs.turn_rows(epsilon, 0, rows, _signs.leaders(epsilon, 0, None, rows))
        stream.copy(columns, rows.T)
