"""The kernel that applies functions to each entry of a tile, and may then reduce that tile."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from itertools import product
from math import prod
from typing import Any

import numpy as np

from graphmgpu.backends import _host
from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.backends._expression import Expression, Term
from graphmgpu.program._dtypes import Scalar
from graphmgpu.program._steps import Form, Shape
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.device._recording import note_other_task
from graphmgpu.runtime.tasks._copies import host_tile
from graphmgpu.runtime.tasks._output import Output
from graphmgpu.runtime.tasks._staging import Stager, as_one_array
from graphmgpu.runtime.tasks._vectors import in_form, joined
from graphmgpu.runtime.tasks._views import BlockView, LazyView

#: A band is also cut to this width if an argument is transposed.
_TRANSPOSED_WIDTH = 256


def elementwise(form: Form, expression: Expression, *arguments: LazyView | Scalar) -> Tile:
    if form.on_device and expression.runs_on_device:
        with device(needs_cuda=True).queue() as queue:
            values = [
                as_one_array(queue, x.open()) if isinstance(x, LazyView) else x for x in arguments
            ]
            result = queue.empty(form.shape, form.dtype)
            with queue.computing() as compute:
                compute.evaluate(expression, result, values, queue.empty)  # type: ignore[attr-defined]
            return result
    start, target = time.monotonic(), None if expression.reduced else _in_memory(form)
    result = host_tile(form.shape, form.dtype) if target is None else target
    values = [joined(x) if isinstance(x, LazyView) else x for x in arguments]
    evaluate_on_host(expression, result, values)
    note_other_task(start)
    return in_form(form, result) if target is None else form.out


def streamed(
    form: Form, expression: Expression, height: int, *arguments: LazyView | Scalar
) -> Tile:
    """A matrix in host memory, from operands that pass through the GPU in bands of rows."""
    values: list[Any] = [x.open() if isinstance(x, LazyView) else x for x in arguments]
    with device(needs_cuda=True).queue() as queue:
        output = Output(queue, result := queue.empty(form.shape, form.dtype), form)
        stagers = {
            at: Stager(queue, min(height, x.shape[0]) * x.shape[1], x.dtype)
            for at, x in enumerate(values)
            if isinstance(x, BlockView)
        }
        for top in range(0, len(result), height):
            rows, own = slice(top, top + height), [*values]
            with ExitStack() as stack:
                for at, stager in stagers.items():
                    band = own[at].cut(0, rows) if own[at].shape[0] > 1 else own[at]
                    own[at] = stack.enter_context(stager.load(band))
                with queue.computing() as compute:
                    compute.evaluate(expression, result[rows], own, queue.empty)  # type: ignore[attr-defined]
            output.send_above(top + height)
        return output.close()


def _in_memory(form: Form) -> HostArray | None:
    """The tile's place in the caller's array, if it has one that NumPy's functions can fill."""
    place = form.out[...] if form.out else None
    return place if type(place) is np.ndarray and not _host.is_in_file(place) else None


def evaluate_on_host(expression: Expression, result: HostArray, values: Sequence[Any]) -> None:
    """A large tile is cut into slabs for several threads."""
    last, reduced = expression.terms[-1], expression.reduced
    shape = result.shape if reduced is None else reduced
    folded = () if reduced is None else getattr(last.on_device, "axes", range(len(shape)))
    is_plain = not last.has_table and all(getattr(x, "ndim", 0) <= len(shape) for x in values)
    if not (is_plain and (slabs := _host.slabs_of(shape, folded))):
        _evaluate_slab(expression, result, values)
        return
    context = copy_context()
    whole = result.reshape(-1, *(1 if at in folded else n for at, n in enumerate(shape)))

    def evaluate(slab: tuple[slice, ...]) -> None:
        extents = tuple(len(range(n)[span]) for n, span in zip(shape, slab, strict=True))
        own = expression._replace(reduced=reduced and extents)
        target = whole[:, *slab] if reduced else whole[0][slab]
        context.copy().run(_evaluate_slab, own, target, [_part(x, slab) for x in values])

    _host.in_threads(evaluate, slabs)


def _evaluate_slab(expression: Expression, result: HostArray, values: Sequence[Any]) -> None:
    terms, entries, reduced, finish = expression
    shape = result.shape if reduced is None else reduced
    tiles = {
        k: result if reduced is None else host_tile(shape, terms[k].dtype) for k in expression.kept
    }
    if tiles:
        numbers, dtypes = expression.buffers()
        memory = [host_tile((min(entries, prod(shape)),), dtype) for dtype in dtypes]
        buffers = {k: memory[number] for k, number in numbers.items()}
        arrays = (x for x in values if getattr(x, "shape", ()) and x.shape[-1] > 1)
        transposes = any(x.strides[-1] > x.itemsize for x in arrays)
        for band in _bands(shape, entries, _TRANSPOSED_WIDTH if transposes else entries):
            parts = {k: tile[band] for k, tile in tiles.items()}
            mapped = terms if reduced is None else terms[:-1]
            _fill(mapped, [_part(x, band) for x in values], parts, buffers)
    if reduced is not None:
        inputs = (tiles[~at] if at < 0 else values[at] for at in terms[-1].inputs)
        with np.errstate(**dict(terms[-1].errors)):
            part = terms[-1].on_host(*inputs)
            if finish:
                fields = part if part.ndim > len(reduced) else [part]
                part = finish.on_host(*(fields[~k] if k < 0 else values[k] for k in finish.inputs))
            result[...] = part.reshape(result.shape)


def _fill(
    terms: Sequence[Term],
    values: Sequence[Any],
    parts: dict[int, HostArray],
    buffers: dict[int, HostArray],
) -> None:
    """Compute one band. Each term has either its part of a whole tile, or a buffer."""
    known, like = dict(enumerate(values)), next(iter(parts.values()))
    for k, term in enumerate(terms):
        inputs = [known[at] for at in term.inputs]
        own = parts[k] if k in parts else buffers[k][: like.size].reshape(like.shape)
        with np.errstate(**dict(term.errors)):
            if isinstance(term.on_host, np.ufunc):
                term.on_host(*inputs, out=own, casting="unsafe")
            else:
                own[...] = term.on_host(*inputs)
        known[~k] = own


def _bands(shape: Shape, entries: int, width: int) -> Iterable[tuple[Any, ...]]:
    """Indices that cut a tile into pieces of at most so many entries, and at most so wide."""
    if prod(shape) <= entries:
        return [(...,)]
    sides = [min(shape[-1], width, entries)]
    for n in shape[-2::-1]:
        sides.insert(0, min(n, entries // prod(sides)))
    pairs = zip(shape, sides, strict=True)
    return product(*([slice(at, at + side) for at in range(0, n, side)] for n, side in pairs))


def _part(x: Any, band: tuple[Any, ...]) -> Any:
    """A number has no parts, and neither has an array along an axis that is broadcast."""
    if band == (...,) or not getattr(x, "shape", ()):
        return x
    return x[tuple(span if n > 1 else slice(None) for span, n in zip(band, x.shape, strict=True))]
