"""What all job commands do: read, compute, write, and sum up."""

import logging
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import click
import dask
import dask.array as da
import scipy.sparse

from graphmgpu._cli._workers import workers_for
from graphmgpu.api._files import for_cluster
from graphmgpu.api._reports import profile
from graphmgpu.cluster._reading import read as read_settings
from graphmgpu.files._choices import Choices, Columns
from graphmgpu.files._loading import Contents, read, split_name
from graphmgpu.files._problems import listed
from graphmgpu.files._replacing import check_place
from graphmgpu.files._saving import check_target, in_memory, saving, write_table
from graphmgpu.report._table import duration, flop_rate
from graphmgpu.runtime.dask._progress import stage

_PICTURES = ".png", ".svg", ".pdf"


@dataclass(frozen=True)
class Files:
    """The arguments that every job takes."""

    a: str
    b: str | None
    output: str | None
    config: str | None
    arithmetic: str | None
    profile: str | None
    decimal: str | None
    thousands: str | None
    header: bool | None
    header_rows: int | None
    index: bool | None
    index_columns: int | None
    unpack: bool | None
    columns: Columns
    b_columns: Columns

    def read(self, argument: str, columns: Columns, commas_likely: bool = False) -> Contents:
        """The argument is FILE or FILE:NAME."""
        path, name = split_name(argument)
        labels = self.header_rows or self.header, self.index_columns or self.index
        choices = Choices(name, self.decimal, self.thousands, *labels, self.unpack, columns)
        with stage("reading"):
            return read(path, choices, commas_likely)


class CommandJob(NamedTuple):
    #: Of a dict, the closing line describes the first array.
    result: da.Array | Mapping[str, da.Array]
    flops: int
    #: Given the result as it was written, a phrase for the closing line.
    accuracy: Callable[[Any], str] | None = None


def run(
    files: Files,
    build: Callable[[Any, Any], CommandJob],
    square: bool,
    dense: bool | Callable[[Any], bool] = False,
    same_rows: bool = False,
    names: Sequence[str] = (),
) -> None:
    """`square` and `dense` are about A. B has a row for each column of A, unless `same_rows`.
    `names` are those of the results, if the job has several.
    """
    # All that can be refused without workers is refused before they start.
    source, output = read_settings(files.config), None if files.output == "-" else files.output
    if output:
        check_target(output, names)
    elif names:
        raise ValueError(f"the results {listed(names)} need a file; add -o FILE.zarr")
    if files.profile:
        _check_profile(Path(files.profile), files)
    a, _, commas = files.read(files.a, files.columns)
    b = files.read(files.b, files.b_columns, commas).array if files.b is not None else None
    turn_a, turn_b = _orientation(a.shape, None if b is None else b.shape, files, square, same_rows)
    if dense(a) if callable(dense) else dense:
        a = in_memory(a, f"{files.a}: the dense matrix")
    b = in_memory(b, f"{files.b}: the dense matrix")

    with ExitStack() as stack:
        stack.enter_context(_one_line_on_failure())
        if files.arithmetic:
            stack.enter_context(dask.config.set({"graphmgpu.arithmetic": files.arithmetic}))
        workers = stack.enter_context(workers_for(source, [a] if b is None else [a, b]))
        a, b = for_cluster(a, files.a), for_cluster(b, files.b) if files.b else None
        start = time.perf_counter()
        with ExitStack() as written:
            with ExitStack() as recording:
                seen = recording.enter_context(profile()) if files.profile else None
                job = build(a.T if turn_a else a, b.T if turn_b and b is not None else b)
                solution = _write(job.result, output, written)
            paused = time.perf_counter()
            with stage("checking"):
                accuracy = f"; {job.accuracy(solution())}" if job.accuracy else ""
            start += time.perf_counter() - paused
        seconds, where = time.perf_counter() - start, str(workers)
    if seen and files.profile:
        (seen.plot if files.profile.lower().endswith(_PICTURES) else seen.save)(files.profile)
    result = next(iter(job.result.values())) if isinstance(job.result, Mapping) else job.result
    shape = "x".join(map(str, result.shape)) or "1"
    kind = " from a sparse matrix" if scipy.sparse.issparse(a) else ""
    click.echo(
        f"{shape} {result.dtype}{kind} in {duration(seconds)}, "
        f"{flop_rate(job.flops, seconds)}, by {where}{accuracy}",
        err=True,
    )


def _check_profile(path: Path, files: Files) -> None:
    if path.suffix.lower() not in (".json", *_PICTURES):
        raise ValueError(
            f"{path}: --profile writes .json, {', '.join(_PICTURES)}; use one of those"
        )
    if path.suffix.lower() in _PICTURES and not find_spec("matplotlib"):
        raise ValueError(f"{path}: a picture needs matplotlib; install graphmgpu's extra plot")
    if files.config and path.resolve() == Path(files.config).resolve():
        raise ValueError(f"{path}: --profile would replace the settings; name another file")
    check_place(path)


def _orientation(
    a: tuple[int, ...], b: tuple[int, ...] | None, files: Files, square: bool, same_rows: bool
) -> tuple[bool, bool]:
    """Whether to transpose each. A lone row or column is turned if it does not fit as it is."""
    for name, shape in (files.a, a), (files.b, a if b is None else b):
        if not shape or ((square or same_rows) and len(shape) > 2):
            raise ValueError(f"{name} has shape {shape}; give a vector or a matrix")
    if square and (len(a) != 2 or a[0] != a[1]):
        raise ValueError(f"{files.a} has shape {a}; give a square matrix")
    if not b:
        return False, False
    inner = b[-2] if len(b) > 1 else b[0]
    rows, turned = (a[0], (1, inner)) if same_rows else (a[-1], (inner, 1))
    if rows == inner:
        return False, False
    if b == (1, rows):
        return False, True
    if a == turned:
        return True, False
    raise ValueError(
        f"the shapes do not match: {files.a} is {a} and {files.b} is {b}, "
        f"which should have {rows} rows"
    )


def _write(x: Any, output: str | None, stack: ExitStack) -> Callable[[], Any]:
    """The output replaces the old file when `stack` is closed."""
    if output:
        return stack.enter_context(saving(output, x))
    if x.ndim > 2:
        raise ValueError(f"the result has shape {x.shape}, which CSV cannot hold; add -o FILE.npy")
    values = in_memory(x, "the result, with no -o FILE.npy,")
    if values.size:
        write_table(sys.stdout, values, ",")
        sys.stdout.flush()
    return lambda: values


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
