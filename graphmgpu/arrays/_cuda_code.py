"""The CUDA code of each function of entries that a GPU computes as NumPy does.

Most of it is the code of CuPy's ufuncs. The tests compare all with NumPy, on zeros, infinities and
NaN too. Any other function is computed by NumPy, on the host of the worker that has the tile.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from graphmgpu.backends._expression import Code
from graphmgpu.program._dtypes import DType, is_supported

_Function = TypeVar("_Function", bound=Callable[..., Any])

_FOR_ALL_NUMBERS = """absolute add arccos arccosh arcsin arcsinh arctan arctanh conjugate cos cosh
equal exp fmax fmin isfinite isinf isnan log log10 maximum minimum multiply negative not_equal
positive rint sin sinh sqrt square subtract tan tanh"""
_FOR_REALS = """arctan2 bitwise_and bitwise_count bitwise_or bitwise_xor cbrt ceil copysign deg2rad
degrees divide exp2 expm1 fabs float_power floor frexp gcd greater greater_equal heaviside hypot
invert ldexp left_shift less less_equal log1p log2 logaddexp logaddexp2 logical_and logical_not
logical_or logical_xor modf power rad2deg radians right_shift sign signbit trunc"""
_SPECIAL = "erf erfc erfinv expit gammaln logit ndtr"  # SciPy's

#: The kinds of dtype for which each is right.
_KINDS = {
    **dict.fromkeys(_FOR_ALL_NUMBERS.split(), "biufc"),
    **dict.fromkeys(_FOR_REALS.split(), "biuf"),
    **dict.fromkeys(("floor_divide", "remainder"), "biu"),
    **dict.fromkeys(("fmod", "reciprocal", *_SPECIAL.split()), "f"),
}

# CuPy rounds the quotient first, so that 1 // 0.1 would be 10.
_REMAINDER = """
using T = out0_type;
T r = fmod(in0, in1), q = (in0 - r) / in1;
if (r == 0) r = copysign(T(0), in1);
else if ((in1 < 0) != (r < 0)) { r += in1; q -= 1; }
"""
_QUOTIENT = """
if (in1 == 0) out0 = in0 / in1;
else if (q == 0) out0 = copysign(T(0), in0 / in1);
else out0 = q - floor(q) > T(0.5) ? floor(q) + 1 : floor(q);
"""
# Smith's method. CuPy gives NaN for a divisor that is zero or infinite.
_COMPLEX_QUOTIENT = """
auto a = in0.real(), b = in0.imag(), c = in1.real(), d = in1.imag();
if (c == 0 && d == 0) {
  out0 = out0_type(a / fabs(c), b / fabs(c));
} else if (fabs(c) >= fabs(d)) {
  auto r = d / c, s = 1 / (c + d * r);
  out0 = out0_type((a + b * r) * s, (b - a * r) * s);
} else {
  auto r = c / d, s = 1 / (d + c * r);
  out0 = out0_type((a * r + b) * s, (b * r - a) * s);
}
"""
#: By the ufunc's name, the dtypes for which our own code takes the place of CuPy's.
_OURS = {
    "remainder": ("fd", _REMAINDER + "out0 = r;"),
    "floor_divide": ("fd", _REMAINDER + _QUOTIENT),
    "divide": ("FD", _COMPLEX_QUOTIENT),
    "power": ("fd", "out0 = in1 == 2 ? in0 * in0 : pow(in0, in1)"),  # pow is slower than memory
}

#: The code of the functions that are not ufuncs, and the kinds of dtype for which it is right.
_STATEMENTS: dict[Callable[..., Any], tuple[str, str]] = {
    np.where: ("out0 = in0 ? convert<out0_type>(in1) : convert<out0_type>(in2)", "biufc"),
    np.real: ("out0 = in0.real()", "c"),
    np.imag: ("out0 = in0.imag()", "c"),
    np.fix: ("trunc", "f"),
    np.iscomplex: ("out0 = convert<complex<double>>(in0).imag() != 0", "biufc"),
    np.isreal: ("out0 = convert<complex<double>>(in0).imag() == 0", "biufc"),
    np.isneginf: ("out0 = isinf(double(in0)) && in0 < 0", "bif"),
    np.isposinf: ("out0 = isinf(double(in0)) && in0 > 0", "bif"),
    np.clip: (
        """auto x = convert<out0_type>(in0), low = convert<out0_type>(in1);
        auto high = convert<out0_type>(in2), raised = x >= low || x != x ? x : low;
        out0 = raised <= high || raised != raised ? raised : high""",
        "biuf",
    ),
}


def in_cuda(statements: str, kinds: str = "biufc") -> Callable[[_Function], _Function]:
    """Gives one of our own functions its code, as in `Code.text`."""

    def register(function: _Function) -> _Function:
        _STATEMENTS[function] = statements, kinds
        return function

    return register


def code_of(function: Callable[..., Any], inputs: Sequence[Any], dtype: DType) -> Code | None:
    """`dtype` is that of the result, which a Python number among the inputs takes too."""
    if isinstance(function, np.ufunc):
        return code_of_ufunc(function, inputs)
    statements, kinds = _STATEMENTS.get(function, ("", ""))
    dtypes = tuple(getattr(x, "dtype", dtype).newbyteorder("=") for x in inputs)
    return Code(statements, dtypes) if _are_of(kinds, dtypes) else None


def code_of_ufunc(ufunc: np.ufunc, inputs: Sequence[Any], output: int = 0) -> Code | None:
    name, dtypes = ufunc.__name__, loop_of(ufunc, inputs)[: ufunc.nin]
    pairs = zip(inputs, dtypes, strict=True)
    limits = ((x, np.iinfo(own)) for x, own in pairs if type(x) is int and own.kind in "iu")
    if not all(own.min <= x <= own.max for x, own in limits):
        return None  # NumPy compares with Python integers beyond the range of the array's dtype
    if name in _OURS and dtypes[0].char in _OURS[name][0]:
        return Code(_OURS[name][1], dtypes, result=dtypes[0])
    return Code(name, dtypes, output) if _are_of(_KINDS.get(name, ""), dtypes) else None


def _are_of(kinds: str, dtypes: Sequence[DType]) -> bool:
    return all(dtype.kind in kinds and is_supported(dtype) for dtype in dtypes)


def loop_of(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any = None) -> tuple[DType, ...]:
    """The dtypes of the inputs and outputs in which NumPy computes."""
    given = (
        type(x) if type(x) in (int, float, complex) else np.dtype(getattr(x, "dtype", type(x)))
        for x in inputs
    )
    wanted = None if dtype is None else np.dtype(dtype)
    signature = (*[None] * ufunc.nin, *[wanted] * ufunc.nout)
    return ufunc.resolve_dtypes(
        (*given, *[None] * ufunc.nout), signature=signature, casting="unsafe"
    )
