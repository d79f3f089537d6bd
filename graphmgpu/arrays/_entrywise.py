"""NumPy's functions of each entry that are not ufuncs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphmgpu.arrays._client import brought
from graphmgpu.arrays._items import small
from graphmgpu.arrays._mapping import NUMBERS, mapped, stand_in, taken
from graphmgpu.arrays._searching import nonzero
from graphmgpu.arrays._tiles import NotLazy, lazy
from graphmgpu.backends._base import Tile
from graphmgpu.backends._expression import Code
from graphmgpu.graph._array import Array
from graphmgpu.program._dtypes import BOOL, DType

_UNSET: Any = object()
_EXACT_DECIMALS = 22  # the highest power of ten that a double holds exactly
#: CUDA code that applies a function called `each` to a real number, or to both parts of a complex.
_OF_PARTS = {"f": "out0 = each(in0)", "c": "out0 = out0_type(each(in0.real()), each(in0.imag()))"}
_REPLACED = """auto each = [&](auto x) {
  return isnan(x) ? in1 : !isinf(x) ? x : x > 0 ? in2 : in3;
};"""
_IS_CLOSE = """out0 = (abs(in0 - in1) <= in3 + in2 * abs(in1) && isfinite(in1)) || in0 == in1
  || (in4 && isnan(in0) && isnan(in1))"""


def of_one_array(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, /: mapped(function, x)


def where(condition: Any, x: Any = _UNSET, y: Any = _UNSET, /) -> Any:
    if x is _UNSET and y is _UNSET:
        return nonzero(condition)
    if x is _UNSET or y is _UNSET:
        raise ValueError("either both or neither of x and y should be given")
    x, y = taken(x), taken(y)
    sample = np.where(np.ones(0, bool), stand_in(x), stand_in(y))
    x, y = (
        np.where(True, v, np.zeros((), sample.dtype))[()] if isinstance(v, NUMBERS) else v
        for v in (x, y)
    )
    return mapped(np.where, lazy(condition).astype(bool), x, y, dtype=sample.dtype)


def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    x, low, high = lazy(a), min if a_min is None else a_min, max if a_max is None else a_max
    if (
        x.dtype.kind in "iu"
    ):  # as in NumPy, a Python integer beyond the dtype's range bounds nothing
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    if low is None or high is None:
        return +x if low is high else np.minimum(x, high) if low is None else np.maximum(x, low)
    bounds = taken(low), taken(high)
    dtype = np.clip(*map(stand_in, (x, *bounds))).dtype
    bounds = tuple(dtype.type(v) if isinstance(v, NUMBERS) else v for v in bounds)
    return mapped(np.clip, x, *bounds, dtype=dtype)


def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    x, decimals = lazy(a), decimals.__index__()
    return mapped(partial(np.round, decimals=decimals), x, code=_rounding(x.dtype, decimals))


def _rounding(dtype: DType, decimals: int) -> Code | None:
    """NumPy scales by a power of ten, rounds, and scales back, all in the array's own dtype."""
    if dtype.kind not in "fc" or abs(decimals) > _EXACT_DECIMALS:
        return None
    there, back = "*/" if decimals >= 0 else "/*"
    rounded = f"""auto each = [](auto x) {{
      using T = decltype(x);
      return T(T(rint(T(x {there} T(1e{abs(decimals)})))) {back} T(1e{abs(decimals)}));
    }};"""
    return Code(rounded + _OF_PARTS[dtype.kind], (dtype,))


def angle(z: Any, deg: bool = False) -> Any:
    z = lazy(z)
    radians = np.arctan2(z.imag, z.real) if z.dtype.kind == "c" else np.arctan2(0, z)
    return radians * (180 / np.pi) if deg else radians


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    inputs = [*map(taken, (a, b, rtol, atol))]
    code = None
    if all(isinstance(x, int | float) for x in inputs[2:]) and _are_alike_floats(*inputs[:2]):
        own = inputs[0].dtype
        tolerances = (np.result_type(np.finfo(own).dtype, x) for x in inputs[2:])
        code = Code(_IS_CLOSE, (own, own, *tolerances, BOOL))
    return mapped(np.isclose, *inputs, bool(equal_nan), code=code)


def _are_alike_floats(a: Any, b: Any) -> bool:
    return (
        not any(isinstance(x, NUMBERS) for x in (a, b))
        and a.dtype == b.dtype
        and a.dtype.char in "fdFD"
    )


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.isclose(a, b, rtol, atol, equal_nan).all()


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    a, b = lazy(a1), lazy(a2)
    if a.shape != b.shape:
        return False
    return bool(((a == b) | (np.isnan(a) & np.isnan(b)) if equal_nan else a == b).all())


def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    given = lazy(x)
    if not all(each is None or isinstance(each, NUMBERS) for each in (nan, posinf, neginf)):
        raise NotLazy
    result: Array = given.copy("K") if copy else given
    if result.dtype.kind in "fc":
        limits = np.finfo(result.dtype)
        values = (
            nan,
            limits.max if posinf is None else posinf,
            limits.min if neginf is None else neginf,
        )
        code = Code(_REPLACED + _OF_PARTS[result.dtype.kind], (result.dtype, *[limits.dtype] * 3))
        result[...] = mapped(_replaced, result, *map(limits.dtype.type, values), code=code)
    return result if result.ndim else result[()]


def _replaced(x: Tile, nan: Any, posinf: Any, neginf: Any) -> Tile:
    return np.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions, choices = [*map(lazy, condlist)], [*map(taken, (*choicelist, default))]
    sample = np.select(
        [*map(stand_in, conditions)], [*map(stand_in, choices[:-1])], stand_in(choices[-1])
    )
    result, *others = (
        np.asarray(x).astype(sample.dtype)
        if isinstance(x, NUMBERS)
        else lazy(x).astype(sample.dtype)
        for x in choices[::-1]
    )
    for condition, choice in zip(conditions[::-1], others, strict=True):
        result = np.where(condition, choice, result)
    return result


def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    return mapped(partial(_chosen, mode), a, *choices)


def _chosen(mode: Any, a: Tile, *choices: Any) -> Tile:
    return np.choose(a, choices, mode=mode)


# Each of these looks every entry up in a table, which is sent with the tasks.


def _table(values: Any, name: str) -> Any:
    return None if values is None else np.array(brought(values, name))


def _looked_up(function: Any, x: Any) -> Any:
    return mapped(function, lazy(x), has_table=True)


def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Any:
    table = _table(test_elements, "numpy.isin")
    return _looked_up(partial(np.isin, test_elements=table, invert=invert), element)


def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    table = _table(a, "numpy.searchsorted")
    table = table if sorter is None else table[small(sorter)]
    return _looked_up(partial(np.searchsorted, table, side=side), v)


def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    table = _table(bins, "numpy.digitize")
    return _looked_up(partial(np.digitize, bins=table, right=right), x)


def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    tables = (_table(each, "numpy.interp") for each in (xp, fp, left, right, period))
    options = dict(zip(("xp", "fp", "left", "right", "period"), tables, strict=True))
    return _looked_up(partial(np.interp, **options), x)
