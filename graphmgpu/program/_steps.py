"""The steps and calls of a tile program, with what each step reads and how much arithmetic it is.

A step writes `rows` of the tile C that it belongs to. They count from that tile's first row.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from math import prod
from typing import Any, Literal, NamedTuple

from graphmgpu.program._dtypes import DType, Scalar
from graphmgpu.program._matrix import Block
from graphmgpu.program._operand import Operand

Shape = tuple[int, ...]
#: How `Mirror` fills the other triangle.
Mirroring = Literal["zero", "symmetric", "hermitian"]


class Value(NamedTuple):
    """The result of a call that is not a tile, such as the pivots of a block column."""

    purpose: str
    at: tuple[int, ...] = ()


class Panel(NamedTuple):
    """One side of a product: some tiles of a block, along the axis over which the product sums."""

    block: Block
    on_the_left: bool
    tiles: Sequence[int]


Read = Block | Panel | Value


class Start(NamedTuple):
    """C[rows] = scale * a, the tile's initial value. Without one, a tile starts from zero."""

    rows: range
    a: Block
    scale: Scalar


class Gemm(NamedTuple):
    """C[rows] += alpha * a @ b, as one product for each of `tiles` along the inner dimension."""

    rows: range
    alpha: Scalar
    a: Block
    b: Block | range  # a range stands for those rows of C
    tiles: Sequence[int]
    depth: int  # the entries of the inner dimension in those tiles
    upper: bool = False  # only the upper triangle of C is needed
    #: An entry's error may be measured against the norms of its row of a and its column of b,
    #: and not only against that entry of |a| |b|.
    normwise: bool = False


class Trsm(NamedTuple):
    """C[rows] = inv(a) @ C[rows], for a triangular a."""

    rows: range
    a: Block
    lower: bool
    unit: bool
    normwise: bool = False  # of its products, as in `Gemm`


class Potrf(NamedTuple):
    """C = U with U^H U = C. An error counts its row from `first_row`, and has the `name`."""

    rows: range
    first_row: int
    name: str


class Getrf(NamedTuple):
    """LU of all `rows` but the last, which gets the pivots. They count from 1 at the first row."""

    rows: range


class Laswp(NamedTuple):
    """Swap rows of C as the pivots of a block column say. They have been read to the host, or are
    the last row of a factor that has only one block column.
    """

    rows: range
    pivots: Value | Block


class Scatter(NamedTuple):
    """C[places] = a. A range stands for those columns of the identity."""

    rows: range
    a: Block | range
    places: Value


class Transpose(NamedTuple):
    """C = a, where a is a transposed block. The device transposes much faster than the host."""

    rows: range
    a: Block


class Mirror(NamedTuple):
    """Fill one triangle of C from the other, which is the lower if `lower`."""

    rows: range
    lower: bool
    mirroring: Mirroring


class RequireNonzero(NamedTuple):
    """Fail with the first row in which one of these blocks has a zero on its diagonal, or in which
    another task has `found` one.
    """

    blocks: tuple[Block, ...]
    found: tuple[Value, ...]
    rows: range = range(0)


Step = Gemm | Trsm | Potrf | Getrf | Laswp | Scatter | Transpose | Mirror | RequireNonzero


def reads_of(step: Step) -> Sequence[Read]:
    """What a task is given for a step, in this order."""
    if isinstance(step, Gemm):
        left = Panel(step.a, True, step.tiles)
        return (left, Panel(step.b, False, step.tiles)) if isinstance(step.b, Block) else (left,)
    fields = (*step.found, *step.blocks) if isinstance(step, RequireNonzero) else step
    return [x for x in fields if type(x) is Block or type(x) is Value]


def flops_of(step: Step, shape: Shape) -> int:
    """In real arithmetic, for a tile of this shape."""
    rows, columns = len(step.rows), shape[-1]
    if isinstance(step, Gemm):
        return (2 - step.upper) * prod(shape[:-2]) * rows * columns * step.depth
    if isinstance(step, Getrf):
        short, long = sorted((rows - 1, columns))
        return long * short**2 - short**3 // 3
    return rows**2 * columns if isinstance(step, Trsm) else rows**3 // 3 * isinstance(step, Potrf)


class Form(NamedTuple):
    """The array that a task returns."""

    shape: Shape
    dtype: DType
    on_device: bool
    transposed: bool = False  # it is the transpose of what the task has computed
    out: Any = None  # its place in the caller's host array, if it is to be written there


class Effort(NamedTuple):
    """What a call asks of its device."""

    flops: int = 0
    touched: int = 0  # bytes of device memory that its kernels read and write
    scratch: int = 0  # bytes that it needs beside its result
    upload: int = 0  # bytes that it uploads beside the blocks that it reads
    tail: float = 1  # the part of its download that follows its last kernel
    caveat: str | None = None  # what a prediction should say of this estimate
    workspace: int = 0  # bytes for its emulated products


class Whole(NamedTuple):
    """An argument of a call: all of a host array, read in place."""

    operand: Operand


class Kept(NamedTuple):
    """An argument of a call: a result of an earlier program, which the workers still have."""

    result: object


class Builtin(Enum):
    """The kernels that a program or a pass adds by itself."""

    ZEROS = 0  # a tile of zeros that takes no memory
    FIRST_ZERO = 1  # the first row in which some blocks have a zero on their diagonal


#: A function of the package `kernels`.
Kernel = Callable[..., Any] | Builtin


class Call(NamedTuple):
    """A task that is not made of steps.

    Its kernel is given the form of its result, if that has one, and then the arguments. Blocks and
    values among them are replaced by their data.
    """

    results: tuple[Block | Value, ...]
    owner: int
    kernel: Kernel
    arguments: tuple[Any, ...]
    forms: tuple[Form, ...] = ()  # of each result; a value may have none
    effort: Effort | None = None  # None if it queues no work on the device
    priority: float | None = None


#: The priority of a call that takes no time, and that others wait for.
URGENT = -1.0
