"""What all job commands do once their files are read: compute, write, and sum up."""

import logging
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import click
import dask
import numpy as np
import scipy.sparse

from graphmgpu._cli._job import PICTURES, CommandJob, Files
from graphmgpu.api._files import for_cluster
from graphmgpu.api._reports import profile
from graphmgpu.files._saving import in_memory, saving, write_table
from graphmgpu.report._table import duration, flop_rate
from graphmgpu.runtime.dask._progress import stage


def compute(
    files: Files,
    output: str | None,
    starting: AbstractContextManager[object],
    build: Callable[[Any, Any], CommandJob],
    a: Any,
    b: Any,
) -> None:
    """`starting` gives the workers."""
    with ExitStack() as stack:
        stack.enter_context(_one_line_on_failure())
        if files.arithmetic:
            stack.enter_context(dask.config.set({"graphmgpu.arithmetic": files.arithmetic}))
        workers = stack.enter_context(starting)
        a, b = for_cluster(a, files.a), for_cluster(b, files.b) if files.b else None
        start = time.perf_counter()
        with ExitStack() as written:
            with ExitStack() as recording:
                seen = recording.enter_context(profile()) if files.profile else None
                job = build(a, b)
                solution = _write(job.result, output, written)
            paused = time.perf_counter()
            with stage("checking"):
                if not files.allow_nonfinite:
                    _require_finite(solution(), [(files.a, a), (files.b, b)])
                accuracy = f"; {job.accuracy(solution())}" if job.accuracy else ""
            start += time.perf_counter() - paused
        if not output and (values := solution()).size:
            write_table(sys.stdout, values, ",")
            sys.stdout.flush()
        seconds, where = time.perf_counter() - start, str(workers)
    if seen and files.profile:
        (seen.plot if files.profile.lower().endswith(PICTURES) else seen.save)(files.profile)
    result = next(iter(job.result.values())) if isinstance(job.result, Mapping) else job.result
    shape = "x".join(map(str, result.shape)) or "1"
    kind = " from a sparse matrix" if scipy.sparse.issparse(a) else ""
    click.echo(
        f"{shape} {result.dtype}{kind} in {duration(seconds)}, "
        f"{flop_rate(job.flops, seconds)}, by {where}{accuracy}",
        err=True,
    )


def _write(x: Any, output: str | None, stack: ExitStack) -> Callable[[], Any]:
    """The output replaces the old file when `stack` is closed. The caller prints any other."""
    if output:
        return stack.enter_context(saving(output, x))
    if x.ndim > 2:
        raise ValueError(f"the result has shape {x.shape}, which CSV cannot hold; add -o FILE.npy")
    values = in_memory(x, "the result, with no -o FILE.npy,")
    return lambda: values


def _require_finite(result: Any, operands: Sequence[tuple[str | None, Any]]) -> None:
    """An operand may have NaN where the job does not read it, so only the result decides."""
    if all(map(_is_finite, result.values() if isinstance(result, Mapping) else [result])):
        return
    culprit = next((name for name, x in operands if name and not _is_finite(x)), None)
    cause = f"and so has {culprit}" if culprit else "since its numbers overflow"
    raise np.linalg.LinAlgError(
        f"the result has NaN or infinity, {cause}; to write it all the same, add --allow-nonfinite"
    )


def _is_finite(x: Any) -> bool:
    return bool(np.isfinite(x.data if scipy.sparse.issparse(x) else x).all())


@contextmanager
def _one_line_on_failure() -> Iterator[None]:
    """Unless somebody is watching, warnings wait for success. SIGTERM cleans up as Ctrl-C does."""
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # about what an interrupt leaves undone
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        held = (
            None
            if sys.stderr.isatty()
            else stack.enter_context(warnings.catch_warnings(record=True))
        )
        yield
    for warning in held or ():
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
