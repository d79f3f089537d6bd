"""Chains of ufuncs and reductions on the device, beside the same line on CuPy's arrays."""

from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

import graphmgpu as gm
from benchmarks import on_worker, timing
from benchmarks.small import alternating

_LINES: dict[str, Callable[[Any], Any]] = {
    "exp(-x * x) * 2 + 1": lambda x: np.exp(-x * x) * 2 + 1,
    "(x - x.mean(0)) / x.std(0)": lambda x: (x - x.mean(0)) / x.std(0),
    "norm(x)": np.linalg.norm,
    "x + x.T": lambda x: x + x.T,
    "abs(x).max(1)": lambda x: abs(x).max(1),
    "nanmean(x, 0)": lambda x: np.nanmean(x, 0),
}
_CASES = (20000, "float64"), (13331, "float32")


def _cell(line: Callable[[Any], Any], a: Any, x: gm.Array, repeats: int) -> str:
    calls = (lambda: line(a), lambda: line(x).persist())
    until_idle = (lambda call=call: (call(), on_worker.synchronize()) for call in calls)
    peer, ours = alternating(until_idle, repeats, 0)
    got, expected = calls[1]().compute(), calls[0]()
    error = float(abs(cupy.asarray(got) - expected).max() / abs(expected).max())
    timing.require(error, "a chain", 1000 * np.finfo(a.dtype).eps)
    return f"{1000 * peer:.1f} ms | {1000 * ours:.1f} ms; {peer / ours:.2f}×"  # noqa: RUF001


def report(shrink: int, repeats: int) -> Iterator[str]:
    columns = []
    for n, dtype in _CASES:
        a = cupy.random.default_rng(0).standard_normal((n // shrink,) * 2, dtype)
        x = gm.wait(gm.to_device(a))
        columns.append([_cell(line, a, x, repeats) for line in _LINES.values()])
        del a, x
        on_worker.trim()
    yield timing.heading(repeats)
    heads = (f"CuPy, {dtype}, n = {n // shrink} | graphmgpu" for n, dtype in _CASES)
    yield f"| with no cluster | {' | '.join(heads)} |"
    yield "|---" * (1 + 2 * len(_CASES)) + "|"
    for label, *cells in zip(_LINES, *columns, strict=True):
        yield f"| `{label}` | {' | '.join(cells)} |"
