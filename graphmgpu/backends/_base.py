"""What the runtime asks of a kind of device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from graphmgpu.backends._batched import Batched
from graphmgpu.backends._engine import Engine, Room
from graphmgpu.program._dtypes import Arithmetic, DType, Scalar, accumulator_dtype
from graphmgpu.program._emulation import Speeds
from graphmgpu.program._steps import Mirroring

#: A NumPy or CuPy array. CuPy cannot be named, as most processes never import it.
Tile: TypeAlias = Any
HostArray: TypeAlias = np.ndarray[Any, DType]
Role: TypeAlias = Literal["copy", "compute", "urgent", "peer"]
Allocator: TypeAlias = Callable[[tuple[int, ...], DType], Tile]


def is_cupy(array: object) -> bool:
    """Whether this is a CuPy array, without importing CuPy."""
    kind: type = type(array)
    return _is_cupys(kind)


@lru_cache
def _is_cupys(kind: type) -> bool:
    return any(cls.__module__.partition(".")[0] == "cupy" for cls in kind.__mro__)


def leading_dimension(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> int | None:
    """The entries from one row of a stack's matrices to the next, if BLAS can take them as
    row-major.
    """
    (rows, columns), (row_stride, column_stride) = shape[-2:], strides[-2:]
    if columns > 1 and column_stride != itemsize:
        return None
    if rows <= 1:
        return max(1, columns)
    pitch, rest = divmod(row_stride, itemsize)
    return pitch if not rest and max(1, columns) <= pitch < 2**31 else None


def column_pitch(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int | None:
    """The same from one column to the next, if BLAS can take them as column-major."""
    return leading_dimension(shape[:-3:-1], strides[:-3:-1], itemsize)


def blas_can_read(array: Tile) -> bool:
    shape, strides, itemsize = array.shape, array.strides, array.itemsize
    return min(strides[:-2], default=0) >= 0 and bool(
        leading_dimension(shape, strides, itemsize) or column_pitch(shape, strides, itemsize)
    )


class Loan(NamedTuple):
    """A file whose process frees none of the blocks that it has exported, while it is there."""

    process: int
    descriptor: int
    inode: int

    @property
    def path(self) -> str:
        return f"/proc/{self.process}/fd/{self.descriptor}"


class Exported(NamedTuple):
    """Where another process finds a dense tile in device memory."""

    handle: bytes
    offset: int
    loan: Loan | None = None  # without one, the block may stay mapped for only this copy


class Event(Protocol):
    """A point in a stream."""

    def wait(self) -> None:
        """Block the calling thread until the stream has got here."""

    def seconds_since(self, earlier: Any) -> float:
        """The time between two events that have both happened."""


class Panels(Protocol):
    """Factors the narrow panels of one matrix's LU, where they lie. Use it inside `Stream.call`."""

    width: int  # the most columns of a panel
    pivots: Tile  # counted from 1

    def factor(self, start: int, stop: int) -> None:
        """Factor these columns from row `start` on, and swap whole rows of the matrix."""


class Stream(Protocol):
    """A queue of work. Calls may return before the work is done."""

    #: Held while work is queued, if the stream is shared, so that events enclose that work alone.
    lock: AbstractContextManager[Any]

    @property
    def batched(self) -> Batched:
        """Routines for stacks. Call them inside `call`."""

    def record(self) -> Event: ...

    def follow(self, event: Any) -> None:
        """Make later work on this stream wait for the event."""

    def copy(self, target: Tile, source: Tile) -> bool:
        """Copy any array into device memory, converting its dtype. True if the source is elsewhere
        and is read in place; otherwise it may be changed or dropped once this returns.
        """

    def download(self, source: Tile, target: HostArray) -> None:
        """Copy device memory to the host, converting its dtype, and wait for it."""

    def try_download(self, source: Tile, target: HostArray) -> bool:
        """Queue a download, unless this thread would have to wait for it."""

    def call(self, function: Callable[..., Any], *arguments: Tile) -> Any:
        """Call a function whose kernels are to run on this stream."""

    def combine(self, target: Tile, scale: Scalar, addend: Tile | None = None) -> None:
        """target = scale * target + addend. A scale of 0 ignores what the target held."""

    def conjugate(self, target: Tile) -> None: ...

    def gemm(self, alpha: Scalar, a: Tile, b: Tile, beta: Scalar, c: Tile) -> None:
        """c = alpha * a @ b + beta * c on stacks that BLAS can read. A beta of 0 ignores c."""

    def trsm(self, a: Tile, x: Tile, lower: bool, unit: bool) -> None:
        """x = inv(a) @ x by substitution, reading one triangle of a."""

    def potrf(self, a: Tile, empty: Allocator) -> Tile:
        """a = U with U' U = a, from its upper triangle. The result holds 0, or the row at which
        that failed, counted from 1.
        """

    def getrf(self, a: Tile, empty: Allocator) -> Tile:
        """LU of a column-major matrix, in place. Returns its pivots, counted from 1."""

    def panels_of(self, a: Tile, empty: Allocator) -> Panels | None:
        """None says that the matrix's panels must be copied for `getrf`."""

    def column_squares(self, x: Tile) -> Tile:
        """Rows whose sum is the squared norm of each column, to a rounding unit of a double."""

    def mirror(self, a: Tile, mirroring: Mirroring) -> None:
        """Fill the strict lower triangle of a square matrix from the upper one."""

    def row_order(self, order: Tile, pivots: Tile) -> None:
        """Which row is in each place after getrf's swaps. Its pivots come as floats."""

    def move_rows(self, target: Tile, to: Tile | None, source: Tile, origin: Tile | None) -> None:
        """target[to] = source[origin], for int32 indices. None stands for all rows."""


class Backend(ABC):
    #: How many tasks may have work queued at once.
    lanes: int
    #: Whether work can still be running after the call that queued it has returned.
    asynchronous: bool
    engine = Engine()

    @abstractmethod
    def stream(self, role: Role) -> Stream:
        """A stream for one lane. "urgent" is a compute stream that the device serves first. A
        "peer" stream copies from another process. Nothing waits for it unasked, as it may hang.
        """

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tile:
        """An uninitialized row-major array. Raises MemoryError if the pool cannot supply it."""

    @abstractmethod
    def allocation(self, array: Tile) -> int | None:
        """A number that all views of one buffer share; None if kernels cannot reach the array."""

    def engine_for(self, arithmetic: Arithmetic, dtype: DType, room: Room) -> Engine:
        return self.engine

    def speeds(self, stream: Any, dtype: DType, room: Room) -> Speeds | None:
        """The rates by which it chooses to emulate, or None if it never does with this room."""
        return None

    def host_empty(self, shape: tuple[int, ...], dtype: DType) -> HostArray:
        """The kind of host array that downloads reach the fastest."""
        return np.empty(shape, dtype)

    def operand_dtype(self, dtype: DType) -> DType:
        """The dtype in which `gemm` wants the operands of a product of this dtype."""
        return accumulator_dtype(dtype)

    def limit(self, budget: int) -> None:  # noqa: B027
        """Cap the pool and the libraries' workspace, where finished tiles stay in the pool."""

    def require_room(self, size: int) -> None:  # noqa: B027
        """Raise MemoryError unless a capped pool can still supply so many bytes."""

    def used_bytes(self) -> int | None:
        """The bytes in use of the pool, if finished tiles stay in it."""
        return None

    def named(self, name: str) -> AbstractContextManager[Any]:
        """Marks what this thread queues meanwhile, for the vendor's profiler."""
        return nullcontext()

    def join_caller(self) -> bool:
        """Order new work after the calling thread's. False if the reverse is not guaranteed, so
        that results must be complete before they are handed over.
        """
        return True

    def await_others(self) -> None:  # noqa: B027
        """Wait for the work that plain array code has queued, outside of our streams."""

    def fault(self) -> str | None:
        """The error that every further use of the device by this process will give."""
        return None

    def pin(self, array: HostArray) -> None:  # noqa: B027
        """Do now what the first copy from an array of `host_empty` would do."""

    def uuid(self) -> str | None:
        """What other processes of this host call the device, if it has memory of its own."""
        return None

    def can_read(self, uuid: str) -> bool:
        """Whether the driver lets this device read another."""
        return False

    def export(self, tile: Tile) -> Exported:
        raise NotImplementedError

    def queue_import(self, stream: Any, target: Tile, source: Exported) -> Callable[[], None]:
        """Copy another process's tile. Once that is done, call the result to let go of it."""
        raise NotImplementedError
