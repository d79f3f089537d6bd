"""Launchers of the kernels in the .cu files beside this one. They use the current stream."""

from functools import cache
from importlib.resources import files
from math import ceil, prod
from typing import Any, Literal, get_args

import cupy
import numpy as np

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.program._dtypes import DType, Scalar
from graphmgpu.program._steps import Mirroring

# These repeat constants of substitute.cu, exact_gemm.cu, mirror.cu, small_solve.cu,
# scale_columns.cu and scan.cu.
SUBSTITUTE_ORDER = 256
_SUBSTITUTE_COLUMNS = 32
_SUBSTITUTE_THREADS = 256
_EXACT_SIDE = 16
_MIRROR_SIDE, _MIRROR_ROWS = 32, 8
SMALL_ORDER = 32
_SCALING_THREADS = 256
_SCAN_RUN = 32
Part = Literal["whole", "upper", "lower", "diagonal"]

#: A large GPU runs half of these at a time.
_ENOUGH_THREADS = 2**19


def attributes() -> dict[str, int]:
    """The current device's. CuPy asks the driver for all of them each time, which is slow."""
    return _attributes_of(cupy.cuda.runtime.getDevice())


@cache
def _attributes_of(device: int) -> dict[str, int]:
    return dict(cupy.cuda.Device(device).attributes)


def c_type(dtype: DType) -> str:
    if dtype.kind in "iu":
        width = {1: "char", 2: "short", 4: "int", 8: "long long"}[dtype.itemsize]
        return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {width}"
    real = {"?": "bool", "e": "float16", "f": "float", "d": "double"}[dtype.char.lower()]
    return f"complex<{real}>" if dtype.kind == "c" else real


@cache
def _kernel(name: str, dtype: DType, from_int8: bool = False, file: str = "") -> Any:
    if dtype.kind == "i":  # wrapping arithmetic is the same with and without a sign
        dtype = np.dtype(f"u{dtype.itemsize}")
    instance = f"{name}<{c_type(dtype)}{', signed char' * from_int8}>"
    source = files(__package__).joinpath(f"{file or name}.cu").read_text(encoding="utf-8")
    module = cupy.RawModule(code=source, options=("--std=c++17",), name_expressions=[instance])
    return module.get_function(instance)


def _strided(array: Tile) -> tuple[Any, ...]:
    return array, *(np.int64(stride // array.itemsize) for stride in array.strides)


def substitution(dtype: DType) -> Any:
    return _kernel("substitute", dtype)


def substitute(a: Tile, x: Tile, lower: bool, unit: bool) -> None:
    """x = inv(a) @ x for a real triangle of at most SUBSTITUTE_ORDER rows."""
    if not lower:
        a, x = a[::-1, ::-1], x[::-1]
    n, width = x.shape
    arguments = (*_strided(a), *_strided(x), np.int32(n), np.int32(width), np.int32(unit))
    blocks = ceil(width / _SUBSTITUTE_COLUMNS)
    substitution(x.dtype)((blocks,), (_SUBSTITUTE_THREADS,), arguments)


def small_solve(a: Tile, b: Tile) -> tuple[Tile, Tile, Tile]:
    """For a stack of matrices of at most SMALL_ORDER rows: the solutions, 0 or the first row with
    no pivot, counted from 1, and the reciprocal condition numbers.
    """
    count, n, width = b.shape
    results = cupy.empty(b.shape, a.dtype), cupy.empty(count, np.int32), cupy.empty(count, float)
    arguments = *_strided(a), *_strided(b), *results, np.int32(n), np.int32(width)
    _kernel("small_solve", a.dtype)((count,), (SMALL_ORDER,), arguments)
    return results


def exact_gemm(alpha: Scalar, a: Tile, b: Tile, beta: Scalar, c: Tile) -> None:
    """c = alpha * a @ b + beta * c for three-dimensional stacks of integers or booleans. The
    operands have the dtype of c, or are both int8.
    """
    count, m, n = c.shape
    extents = map(np.int64, (m, n, a.shape[-1]))
    scales = map(c.dtype.type, (alpha, beta))
    arguments = (*_strided(a), *_strided(b), *_strided(c), *extents, *scales)
    blocks = count * ceil(m / _EXACT_SIDE) * ceil(n / _EXACT_SIDE)
    _kernel("exact_gemm", c.dtype, a.dtype != c.dtype)(
        (blocks,), (_EXACT_SIDE, _EXACT_SIDE), arguments
    )


def column_squares(x: Tile) -> Tile:
    rows, columns = x.shape
    parts = min(ceil(rows / 16), ceil(_ENOUGH_THREADS / columns))
    sums = cupy.empty((parts, columns), np.float64)
    arguments = *_strided(x), sums, *map(np.int64, (rows, columns, parts))
    _kernel("column_squares", x.dtype)((ceil(sums.size / 256),), (256,), arguments)
    return sums


def _over_columns(name: str, a: Tile, exponents: Tile, part: Part, last: Any) -> None:
    """A thread takes fewer than 16 entries of a column, unless the whole block shares that."""
    if not a.size:
        return
    count, rows, columns = a.shape
    sharing = min(_SCALING_THREADS, 1 << (rows // 16).bit_length())
    block = sharing, _SCALING_THREADS // sharing
    sizes = np.int64(count), *map(np.int32, (rows, columns, get_args(Part).index(part)))
    arguments = *_strided(a), exponents, *sizes, last
    blocks = ceil(count * columns / block[1])
    _kernel(name, a.dtype, file="scale_columns")((blocks,), block, arguments)


def find_exponents(a: Tile, part: Part, empty: Allocator, has_nan: Tile | None = None) -> Tile:
    exponents = empty((len(a), a.shape[2]), np.dtype(np.int32))
    _over_columns("find_exponents", a, exponents, part, np.uintp(0) if has_nan is None else has_nan)
    return exponents


def scale_columns(a: Tile, exponents: Tile, part: Part, sign: int = 1) -> None:
    _over_columns("scale_columns", a, exponents, part, np.int32(sign))


def mirror(a: Tile, mirroring: Mirroring) -> None:
    arguments = *_strided(a), np.int32(len(a)), np.int32(get_args(Mirroring).index(mirroring))
    blocks = (ceil(len(a) / _MIRROR_SIDE),) * 2
    _kernel("mirror", a.dtype)(blocks, (_MIRROR_SIDE, _MIRROR_ROWS), arguments)


def note_failures(factors: Tile, statuses: Tile) -> None:
    """Mends the statuses that cuSOLVER has given for a stack of Cholesky factors."""
    diagonals = factors.diagonal(0, 1, 2).real
    arguments = *_strided(diagonals), statuses, np.int64(len(factors)), np.int32(factors.shape[1])
    if diagonals.size:
        _kernel("note_failures", diagonals.dtype)((ceil(diagonals.size / 256),), (256,), arguments)


def scan(ufunc: np.ufunc, x: Tile, axis: int) -> Tile:
    """`ufunc.accumulate`, for sums and products. CuPy's own takes ten times as long."""
    x, (length, *others) = cupy.ascontiguousarray(x), x.shape[axis:]
    runs = ceil(length / _SCAN_RUN)
    totals, out = cupy.empty((*x.shape[:axis], runs, *others), x.dtype), cupy.empty_like(x)

    def launch(before: Tile, to: Tile) -> None:
        sizes = map(np.int64, (totals.size, length, prod(others)))
        flags = map(np.bool_, (ufunc is np.multiply, to is totals))
        _kernel("scan", x.dtype)(
            (ceil(totals.size / 256),), (256,), (x, before, to, *sizes, *flags)
        )

    if x.size and runs > 1:
        launch(x, totals)
        launch(scan(ufunc, totals, axis), out)
    elif x.size:
        launch(x, out)
    return out


def row_order(order: Tile, pivots: Tile) -> None:
    arguments = order, *_strided(pivots), np.int32(len(order))
    _kernel("row_order", pivots.dtype)((ceil(len(order) / 64),), (64,), arguments)


def move_rows(target: Tile, to: Tile | None, source: Tile, origin: Tile | None) -> None:
    rows, width = len(source if origin is None else origin), source.shape[1]
    indices = (np.uintp(0) if index is None else index for index in (to, origin))
    arguments = *_strided(target), *_strided(source), *indices, np.int32(width)
    _kernel("move_rows", target.dtype)((rows,), (min(256, 32 * ceil(width / 32)),), arguments)
