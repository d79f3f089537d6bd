"""The lazy matrices with which drivers compute, and the job that a driver runs in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partialmethod
from math import prod
from typing import Any, Concatenate, ParamSpec

import numpy as np
from dask.utils import format_bytes

from graphmgpu.algorithms._batches import batches
from graphmgpu.algorithms._copies import distribute, download, part, scalar
from graphmgpu.algorithms._elementwise import elementwise
from graphmgpu.algorithms._gemm import gemm, syrk
from graphmgpu.algorithms._pause import pause
from graphmgpu.backends._base import HostArray
from graphmgpu.backends._expression import Code, Term
from graphmgpu.graph._array import as_array
from graphmgpu.graph._operand import operand
from graphmgpu.graph._result import finished
from graphmgpu.plan._lifetimes import between, peak_bytes
from graphmgpu.plan._recording import record, scope, within
from graphmgpu.program._dtypes import BOOL, DType
from graphmgpu.program._limits import Size, require_size
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Options, Program
from graphmgpu.program.tiling._dense import for_distribution
from graphmgpu.program.tiling._edges import sizes
from graphmgpu.runtime.dask._context import Context
from graphmgpu.runtime.dask._progress import stage
from graphmgpu.runtime.device._device import retiring_in_this_thread
from graphmgpu.runtime.tasks._verdicts import require_finite

P = ParamSpec("P")


class Matrix(Operand):
    """A lazy matrix, vector or scalar. Its operators record operations, and views move no data."""

    @classmethod
    def of(cls, x: Operand) -> "Matrix":
        return cls(*(getattr(x, name) for name in x.__dataclass_fields__))

    @property
    def H(self) -> "Matrix":
        return self.T.conj()

    def leading_square(self) -> "Matrix":
        """A view. What it leaves out must lie in the last row or column of tiles."""
        return replace(self, stored_shape=(min(self.shape),) * 2)

    def __matmul__(self, other: "Matrix") -> "Matrix":
        same = self.data is other.data and self.stored_shape == other.stored_shape
        if same and self.ndim == 2 and self.axes == other.axes[::-1]:
            conjugate = self.conjugated != other.conjugated
            return run("matmul", options(), syrk, other, conjugate=conjugate)
        return run("matmul", options(), gemm, self, other)

    def _entrywise(self, ufunc: np.ufunc, other: "Matrix | complex") -> "Matrix":
        lead, dtype = self, options().dtype
        if isinstance(other, Matrix):
            shape = np.broadcast_shapes(self.shape, other.shape)
            outer = Matrix(None, shape, dtype, False, tuple(range(len(shape))))
            lead = next(x for x in (self, other, outer) if x.shape == shape)
        if np.iscomplexobj(other) and dtype.kind != "c":
            raise TypeError(
                f"a job in {dtype} cannot hold a complex result; run it in a complex dtype"
            )
        if None in (chunks := lead.chunks):
            chunks = tuple(map(sizes, for_distribution(options(), lead).edges))
        terms = (Term(ufunc, Code(ufunc.__name__, (dtype, dtype)), dtype, (0, 1), may_stream=True),)
        return run(ufunc.__name__, options(), elementwise, self, other, terms=terms, chunks=chunks)  # type: ignore[arg-type]

    __add__, __sub__ = partialmethod(_entrywise, np.add), partialmethod(_entrywise, np.subtract)
    __mul__ = __rmul__ = partialmethod(_entrywise, np.multiply)


@dataclass
class Job:
    """One call of a driver."""

    context: Context
    #: If they say `on_device`, results stay on the devices from one operation to the next.
    options: Options
    operands: Sequence[Operand]
    #: Whether the caller gets the results on the devices, as it does if any operand is there.
    on_device: bool
    #: The job may yet start again, with the results between its operations in host memory.
    is_trial: bool = False
    #: It is recorded only to be explained, so nothing is computed and no value is known.
    is_imagined: bool = False

    def reserve(self, size: int) -> None:
        """For a driver that waits: it will keep so many bytes of results at a time. If the devices
        lack that room, a cluster's workers spill. With no cluster, even a job whose operands are on
        the GPU starts again in host memory.
        """
        machine = self.options.machine
        cannot_spill = machine.cuda and self.options.on_device and not self.context.clustered
        if (self.is_trial or cannot_spill) and not machine.can_keep(size):
            raise _NoRoom
        if not (self.context.clustered or self.options.on_device) and size > machine.host_limit:
            raise MemoryError(
                f"this job keeps about {format_bytes(size)} at a time, and the host has "
                f"{format_bytes(machine.host_limit)}; use a cluster with more memory"
            )

    def settle(self, results: Sequence[Operand]) -> None:
        """Raise unless the graph and the memory for some results are within the limits."""
        nodes = between(self.operands, results)
        require_size(*Size.of(node.declared.size for node in nodes))
        can_keep = self.options.machine.can_keep
        if self.is_trial and not can_keep(peak_bytes(nodes, only_on_device=True)):
            raise _NoRoom
        self.is_trial = False


class _NoRoom(Exception):
    """The devices cannot keep the results between the operations."""


_job: ContextVar[Job] = ContextVar("job")
job = _job.get


def options(**changes: Any) -> Options:
    """Those of the running job, with some changes for one operation."""
    return replace(job().options, **changes) if changes else job().options


@contextmanager
def running(own: Job) -> Iterator[None]:
    token = _job.set(own)
    try:
        yield
    finally:
        _job.reset(token)


def with_options(**changes: Any) -> AbstractContextManager[None]:
    """Changes those of the running job for a block."""
    return running(replace(job(), options=options(**changes)))


def run_all(
    label: str,
    options: Options,
    algorithm: Callable[Concatenate[Program, P], None],
    /,
    *arguments: P.args,
    **keywords: P.kwargs,
) -> list[Matrix]:
    """Record an operation, and return its lazy results."""
    return record(label, options, algorithm, *arguments, **keywords).results(Matrix)


def run(
    label: str,
    options: Options,
    algorithm: Callable[Concatenate[Program, P], None],
    /,
    *arguments: P.args,
    **keywords: P.kwargs,
) -> Matrix:
    """The same for an operation with one result."""
    return run_all(label, options, algorithm, *arguments, **keywords)[0]


def copied(x: Matrix, columns: range | None = None, *, dtype: DType | None = None) -> Matrix:
    """A matrix or some of its columns, in the usual tiles and by default in the job's dtype."""
    own, (m, n) = options(dtype=dtype or options().dtype), x.as_columns().shape
    spans = range(m), range(n) if columns is None else columns
    return run("part", own, part, x.as_columns(), *spans, (0, 1)[: x.ndim])


def _in_tiles(x: Matrix) -> Matrix:
    """Only tiles can be kept or handed to the caller, so a view or a host array is copied."""
    is_whole = x.stored_chunks is not None and tuple(map(sum, x.stored_chunks)) == x.shape
    is_plain = is_whole and x.axes == tuple(range(x.ndim)) and not x.conjugated
    return x if is_plain else copied(x, dtype=x.dtype)


def wait(*matrices: Matrix, in_this_thread: bool = False) -> list[Matrix]:
    """Compute results and keep them, so that a long loop holds only those of its last round.
    Inside `with stage("reducing to a band"):` the progress bar has that label.
    """
    job().settle(matrices := tuple(map(_in_tiles, matrices)))
    if job().is_imagined:
        _imagine_waiting(*matrices)
        return [*matrices]
    kept = finished([*map(as_array, matrices)], in_this_thread, idle=False)
    return [Matrix.of(operand(x, job().context)) for x in kept]


def values_of(x: Matrix, *, usually: Any) -> HostArray:
    """The entries of a small result, on the client. An imagined job takes the usual ones."""
    if job().is_imagined:
        _imagine_waiting(_in_tiles(x))
        return np.broadcast_to(np.asarray(usually, x.dtype), x.shape)
    return np.asarray(as_array(_in_tiles(x)))


def _imagine_waiting(*matrices: Matrix) -> None:
    """No later operation of the job starts before these results exist."""
    scope.set(scope.get()._replace(checks=(run("pause", options(dtype=BOOL), pause, *matrices),)))


def drive(
    driver: Callable[..., Matrix | Sequence[Matrix]],
    operands: Sequence[Operand],
    context: Context,
    given: Options,
    finite: bool = False,
    imagined: bool = False,
) -> list[Matrix]:
    """The results of a driver, on the devices only if an operand is. If `finite`, every operation
    waits for a check that the operands have no infinity or NaN.
    """
    on_device = given.on_device or any(x.on_device for x in operands)

    def recorded(resident: bool) -> list[Matrix]:
        is_trial = resident and not on_device
        own_options = replace(given, on_device=resident)
        own = Job(context, own_options, operands, on_device, is_trial, imagined)
        with running(own), stage(""), retiring_in_this_thread():
            taken = [*map(Matrix.of, operands)]
            if on_device and not resident:
                taken = [_on_host(_distributed(x)) if x.on_device else x for x in taken]
            with within(checks=_finite_checks(operands) if finite else ()):
                results = driver(*taken)
                results = [*map(_in_tiles, [results] if isinstance(results, Matrix) else results)]
            own.settle(results)
            if on_device and not resident:
                return [x if x.on_device else _distributed(x) for x in results]
            return results if on_device else [*map(_on_host, results)]

    with suppress(_NoRoom):
        return recorded(resident=on_device or given.machine.cuda)
    return recorded(resident=False)


def _on_host(x: Matrix) -> Matrix:
    """For the result of an operation, and not for a view."""
    return run("download", options(dtype=x.dtype), download, x) if x.on_device else x


def _distributed(x: Matrix) -> Matrix:
    return run("to-device", options(dtype=x.dtype), distribute, x)


def _finite_checks(operands: Sequence[Operand]) -> tuple[Matrix, ...]:
    flags = options(dtype=BOOL)
    inexact = (x for x in operands if prod(x.shape) and x.dtype.kind in "fc")
    rows = (run("finite-rows", flags, batches, require_finite, x, (), ()) for x in inexact)
    return tuple(run("finite", flags, scalar, np.all, x, on_device=False) for x in rows)
