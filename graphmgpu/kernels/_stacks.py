"""The task that factors or solves with many small matrices at once."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.backends._batched import Outcome
from graphmgpu.program._dtypes import DType
from graphmgpu.program._steps import Form
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.tasks._output import closed
from graphmgpu.runtime.tasks._verdicts import indefinite, require_finite, singular, warn_if_singular
from graphmgpu.runtime.tasks._views import LazyView


class StackTask(NamedTuple):
    dtype: DType  # of the arithmetic
    finite: bool  # whether to refuse infinities and NaNs
    process: str  # the caller's
    name: str | None = None  # in errors, of the argument that may be singular or indefinite


def stacked(
    forms: Form | tuple[Form, ...],
    function: Callable[..., Outcome],
    task: StackTask,
    spans: Sequence[range],
    *blocks: LazyView,
) -> Any:
    """`spans` say which matrices of the whole stack these are."""
    stack, forms = tuple(map(len, spans)), (forms,) if isinstance(forms, Form) else forms
    with device(forms[0].on_device).queue() as queue, np.errstate(all="ignore"):
        results, operands = [queue.empty(form.shape, form.dtype) for form in forms], []
        if not results[0].size:
            return closed(queue, results, forms)
        for view in (block.open() for block in blocks):
            shape = *stack, *view.shape[-2:]
            queue.fill(own := queue.empty(shape, task.dtype), view.broadcast_to(shape))
            operands.append(own.reshape(prod(stack), *shape[-2:]))
        with queue.computing() as compute:
            for operand in operands if task.finite else ():
                compute.call(require_finite, operand)
            values, *findings = compute.call(partial(function, compute.batched), *operands)
            for result, own in zip(results, values if results[1:] else [values], strict=True):
                compute.copy(result.reshape(own.shape), own)
        queue.keep(values)
        _report(task, spans, *(None if x is None else queue.read_back(x) for x in findings))
        return closed(queue, results, forms)


def _report(task: StackTask, spans: Sequence[range], *findings: HostArray | None) -> None:
    def name(position: np.integer) -> str:
        if not spans:
            return task.name or "the matrix"
        index = np.unravel_index(position, [*map(len, spans)])
        place = [span[at] for span, at in zip(spans, index, strict=True)]
        return f"matrix {place} of {task.name or 'the stack'}"

    *failures, rcond = findings
    for rows, error in zip(failures, (singular, indefinite), strict=True):
        if rows is not None and rows.any():
            first = np.flatnonzero(rows)[0]
            raise error(rows[first] - 1, name(first))
    if rcond is not None:
        worst = rcond.argmin()
        warn_if_singular(task.process, rcond[worst], task.dtype, name(worst))
