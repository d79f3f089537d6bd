"""Argument checks. They run at the call, and each message names the remedy."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar

import dask.array as da
import numpy as np
import scipy.sparse

from graphmgpu.api._foreign import unwrapped
from graphmgpu.backends._base import is_cupy
from graphmgpu.program._dtypes import DType, accumulator_dtype, is_supported
from graphmgpu.runtime.dask._arrays import meta_of
from graphmgpu.runtime.host._watched import note_view

T = TypeVar("T")
Trans = Literal["N", "T", "C", 0, 1, 2]

TRANS: dict[object, Literal["N", "T", "C"]] = {"N": "N", "T": "T", "C": "C", 0: "N", 1: "T", 2: "C"}


def array(value: Any, name: str) -> Any:
    """A dense numeric array with a known shape. Nothing is read or copied, except a list."""
    value = array_of_any_dtype(value, name)
    supported(np.dtype(value.dtype), name)
    return value


def supported(dtype: DType, name: str) -> None:
    if not is_supported(dtype):
        raise TypeError(
            f"{name} has dtype {dtype}, which is not supported; "
            "convert it with astype to float32, float64, complex64 or complex128"
        )


def solve_dtype(*dtypes: DType) -> DType:
    dtype = np.result_type(*dtypes).newbyteorder("=")
    return accumulator_dtype(dtype) if dtype.kind in "fc" else np.dtype(np.float64)


def array_of_any_dtype(value: Any, name: str) -> Any:
    value = unwrapped(value)
    tile = meta_of(value) if isinstance(value, da.Array) else value
    if scipy.sparse.issparse(tile) or hasattr(tile, "nnz"):
        raise TypeError(f"{name} is sparse and must be dense here; convert it with toarray()")
    if isinstance(tile, np.ma.MaskedArray):
        raise _masked(name)
    if isinstance(value, da.Array):
        if np.isnan(value.shape).any():
            raise ValueError(
                f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first"
            )
        return value
    if is_cupy(value) or (
        type(value).__module__.partition(".")[0] in ("zarr", "h5py") and hasattr(value, "dtype")
    ):
        return value
    if type(value) is np.ndarray:
        return note_view(value)
    try:
        return np.asarray(_unmasked(value, name))
    except ValueError as error:
        raise ValueError(f"{name} is not an array; make its rows equally long ({error})") from None


def _masked(name: str) -> TypeError:
    return TypeError(f"{name} is a masked array, whose mask would be lost; use filled() first")


def _unmasked(value: Any, name: str) -> Any:
    """NumPy would drop the masks inside nested lists, and that of an array which is yet to be read,
    such as a variable of netCDF4's. Those are masked arrays even where no value is missing.
    """
    if isinstance(value, list | tuple):
        is_flat = {*map(type, value)} <= {int, float, complex, bool}
        return value if is_flat else [_unmasked(each, name) for each in value]
    if isinstance(value, np.ma.MaskedArray):
        raise _masked(name)
    if isinstance(value, np.generic) or not hasattr(value, "__array__"):
        return value
    if np.ma.is_masked(values := np.asanyarray(value)):
        raise TypeError(
            f"{name} has missing values, whose mask would be lost; use {name}[...].filled() first"
        )
    return values


def matrices(value: Any, name: str) -> Any:
    """A dense matrix, or a stack of them."""
    value = array(value, name)
    if len(value.shape) < 2:
        raise ValueError(f"{name} has shape {value.shape}; pass a matrix, or a stack of them")
    return value


def squares(value: Any, name: str, scalars: bool = False) -> Any:
    """A dense square matrix, or a stack of them. With `scalars`, one number is a matrix too."""
    value = array(value, name)
    if scalars and value.shape in ((), (1,)):
        value = value[...].reshape(1, 1)
    require_square(value, name, stacks=True)
    return value


def require_square(a: Any, name: str, stacks: bool = False) -> None:
    if len(a.shape) < 2 or a.shape[-2] != a.shape[-1] or (len(a.shape) > 2 and not stacks):
        wanted = "a square matrix, or a stack of them" if stacks else "a square matrix"
        raise ValueError(f"{name} has shape {a.shape}; pass {wanted}")


def right_hand_side(value: Any, a: Any) -> Any:
    b = array(value, "b")
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ValueError(
            f"shapes {a.shape} and {b.shape} do not match: "
            f"pass a vector, or one or more matrices, with {a.shape[-1]} rows"
        )
    return b


def stack_shape(*arrays: Any) -> tuple[int, ...]:
    """The leading axes of matrices and stacks, broadcast."""
    try:
        return np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
    except ValueError:
        shapes = " and ".join(str(x.shape) for x in arrays)
        raise ValueError(
            f"the stacks of shapes {shapes} cannot be broadcast; "
            "make each leading axis equal in all, or 1"
        ) from None


def options(side: object, check_finite: object) -> tuple[int | None, bool]:
    return tile(side), flag(check_finite, "check_finite")


def tile(value: object) -> int | None:
    return count(value, "tile", "the side of a tile")


def count(value: object, name: str, meaning: str) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, {meaning}, or None; got {value!r}")
    number = int(value)
    if number < 1:
        raise ValueError(f"{name} must be at least 1, or None to have it chosen; got {number}")
    return number


def shape(value: Any, name: str) -> tuple[int, ...]:
    extents = value if isinstance(value, list | tuple) else (value,)
    if any(isinstance(n, bool) or not isinstance(n, int | np.integer) for n in extents):
        raise TypeError(f"{name} must be an integer or a tuple of integers; got {value!r}")
    if any(n < 0 for n in extents):
        raise ValueError(f"{name} must not have a negative length; got {value!r}")
    return tuple(map(int, extents))


def dtype(value: Any, name: str) -> DType:
    """A dtype that the devices compute in."""
    with suppress(TypeError, ValueError):
        found: DType = np.dtype(value)
        if is_supported(found):
            return found.newbyteorder("=")
    raise TypeError(f"{name} must be a numeric dtype, such as 'float64'; got {value!r}")


def flag(value: object, name: str) -> bool:
    # Truthiness would take lower="U" or lower="False" for True.
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False; got {value!r}")


def choice(value: object, name: str, meanings: Mapping[Any, T]) -> T:
    if isinstance(value, str | int | np.integer) and value in meanings:
        return meanings[value]
    raise ValueError(f"{name} must be one of {', '.join(map(repr, meanings))}; got {value!r}")


def scalar(value: Any, name: str) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, int | float | complex | np.number | np.bool_):
        raise TypeError(f"{name} must be a Python or NumPy number; got {type(value).__name__}")
    return value


def scale(value: Any, name: str, dtype: DType) -> Any:
    """A factor in the dtype of the arithmetic."""
    try:
        return dtype.type(value)
    except OverflowError:
        raise ValueError(
            f"{name}={value} does not fit the result's dtype {dtype}; "
            "convert an operand with astype to a wider one"
        ) from None


def product_dtype(asked: Any, *operands: Any) -> DType:
    usual: DType = np.result_type(*(x.dtype for x in operands)).newbyteorder("=")
    if asked is None:
        return usual
    found = dtype(asked, "dtype")
    if not all(np.can_cast(x.dtype, found, "same_kind") for x in operands):
        raise TypeError(
            f"dtype={found} cannot hold the operands' {usual}; convert them with astype"
        )
    return found


def product_shape(a: Any, b: Any) -> tuple[int, ...]:
    """The shape of a @ b."""
    for name, shape in ("a", a.shape), ("b", b.shape):
        if not shape:
            raise ValueError(f"{name} is a scalar, and a product needs an axis; multiply with *")
    b_inner = b.shape[-2] if len(b.shape) > 1 else b.shape[0]
    if a.shape[-1] != b_inner:
        raise ValueError(
            f"shapes {a.shape} and {b.shape} do not match: a has {a.shape[-1]} columns and b has "
            f"{b_inner} rows; transpose or reshape one of them"
        )
    return (*stack_shape(a, b), *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ()))
