"""The way of every function, method, operator and index of NumPy's that reaches an `Array`.

Nothing is handed to dask by its name. What is not listed here, as whatever a later NumPy adds,
goes to the client. So does a call with a keyword that our function does not take. The manual's
page is generated from this table, and the tests compare each row with NumPy.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from graphmgpu.api._contractions import tensordot
from graphmgpu.arrays import (
    _creation,
    _entrywise,
    _items,
    _joining,
    _lanes,
    _linalg,
    _moments,
    _norms,
    _products,
    _reductions,
    _scans,
    _searching,
    _statistics,
    _ufuncs,
    _views,
)
from graphmgpu.arrays._stand_ins import describing
from graphmgpu.arrays._tiles import Function


class Way(NamedTuple):
    """How the functions of one group are computed."""

    title: str
    description: str
    #: By name, our function; or None if NumPy's runs on the client; or why the name is refused.
    functions: Mapping[str, Function | str | None]
    #: A "new" result shares nothing with the arguments. A function that makes its "own" may give a
    #: view or change an argument. "numpy" leaves the client's results as NumPy's arrays.
    result: Literal["new", "own", "numpy"] = "new"


def _each(make: Callable[[Any], Function | None], names: str) -> dict[str, Function | None]:
    """`make` is given NumPy's function of each name, if this version has one."""

    def numpys(name: str) -> Any:
        module, _, last = name.rpartition(".")
        return getattr(getattr(np, module) if module else np, last, None)

    return {name: make(numpys(name)) for name in names.split()}


def _on_client(names: str) -> dict[str, None]:
    return dict.fromkeys(names.split())


def _also_methods(functions: dict[str, Any], names: str) -> dict[str, Any]:
    return functions | {f"ndarray.{name}": functions[name] for name in names.split()}


def _in_place(function: Function) -> Function:
    return lambda a, *others, **options: _items.setitem(a, ..., function(a, *others, **options))


def _one_or_all(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


_PRODUCTS = {
    "matmul": _products.matmul,
    "dot": _products.dot,
    "vdot": _products.vdot,
    "inner": _products.inner,
    "tensordot": tensordot,
    "matvec": _products.matvec,
    "vecmat": _products.vecmat,
    "cov": _statistics.cov,
    "corrcoef": _statistics.corrcoef,
    "linalg.matmul": _products.matmul,
    "linalg.tensordot": tensordot,
    "linalg.multi_dot": _products.multi_dot,
    "linalg.matrix_power": _linalg.matrix_power,
    "linalg.solve": _linalg.solve,
    "linalg.cholesky": _linalg.cholesky,
    "linalg.inv": _linalg.inv,
    "linalg.det": _linalg.det,
    "linalg.slogdet": _linalg.slogdet,
    "linalg.lstsq": _linalg.lstsq,
    "linalg.qr": _linalg.qr,
    "linalg.svd": _linalg.svd,
    "linalg.svdvals": _linalg.svdvals,
    "linalg.eigh": _linalg.eigh,
    "linalg.eigvalsh": _linalg.eigvalsh,
    "linalg.pinv": _linalg.pinv,
    "linalg.cond": _linalg.cond,
    "linalg.matrix_rank": _linalg.matrix_rank,
}

_ENTRYWISE = {
    "ufunc.__call__": _ufuncs.call,
    "ufunc.outer": _ufuncs.outer,
    **_each(_entrywise.of_one_array, "fix i0 iscomplex isneginf isposinf isreal sinc"),
    "allclose": _entrywise.allclose,
    "angle": _entrywise.angle,
    "around": _entrywise.round,
    "round": _entrywise.round,
    "choose": _entrywise.choose,
    "clip": _entrywise.clip,
    "isclose": _entrywise.isclose,
    "select": _entrywise.select,
    "where": _entrywise.where,
    "outer": _products.outer,
    "linalg.outer": _products.outer_of_vectors,
    "kron": _products.kron,
    "tril": _creation.triangle(upper=False),
    "triu": _creation.triangle(upper=True),
    "diagflat": _creation.diagflat,
    "eye": _creation.eye,
}

_LOOKING_UP = {
    "digitize": _entrywise.digitize,
    "interp": _entrywise.interp,
    "isin": _entrywise.isin,
    "searchsorted": _entrywise.searchsorted,
}

_REDUCTIONS = {
    "ufunc.reduce": _ufuncs.reduce,
    "ufunc.accumulate": _ufuncs.accumulate,
    **_each(
        lambda f: getattr(_reductions, f.__name__), "all any count_nonzero max min prod ptp sum"
    ),
    **_each(lambda f: getattr(_reductions, f.__name__), "nanmax nanmin nanprod nansum"),
    "amax": _reductions.max,
    "amin": _reductions.min,
    "mean": _moments.averaging(skipping_nan=False),
    "nanmean": _moments.averaging(skipping_nan=True),
    "var": _moments.spreading(root=False, skipping_nan=False),
    "nanvar": _moments.spreading(root=False, skipping_nan=True),
    "std": _moments.spreading(root=True, skipping_nan=False),
    "nanstd": _moments.spreading(root=True, skipping_nan=True),
    "argmax": _searching.first_extreme(np.max),
    "argmin": _searching.first_extreme(np.min),
    "nanargmax": _searching.first_extreme(np.max, skipping_nan=True),
    "nanargmin": _searching.first_extreme(np.min, skipping_nan=True),
    "cumsum": _scans.running(np.add),
    "cumprod": _scans.running(np.multiply),
    "nancumsum": _scans.running(np.add, skipping_nan=True),
    "nancumprod": _scans.running(np.multiply, skipping_nan=True),
    "average": _statistics.average,
    "trace": _products.trace,
    "vecdot": _products.vecdot,
    "linalg.trace": lambda x, /, *, offset=0, dtype=None: _products.trace(x, offset, -2, -1, dtype),
    "linalg.vecdot": _products.vecdot,
    "linalg.norm": _norms.norm,
    "linalg.matrix_norm": _norms.matrix_norm,
    "linalg.vector_norm": _norms.vector_norm,
}

_LANES: dict[str, Any] = {
    **_each(_lanes.sorting, "sort argsort"),
    **_each(_lanes.partitioning, "partition argpartition"),
    **_each(_lanes.median, "median nanmedian"),
    **_each(_lanes.quantile, "quantile percentile nanquantile nanpercentile"),
    "gradient": _lanes.gradient,
    **_each(_lanes.fft, "fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft"),
    **_each(partial(_lanes.fftn, usual_axes=(-2, -1)), "fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2"),
    **_each(_lanes.fftn, "fft.fftn fft.ifftn fft.rfftn fft.irfftn"),
}

_JOINING = {
    "concatenate": _joining.concatenate,
    "stack": _joining.stack,
    "hstack": _joining.stacking(np.atleast_1d, 1),
    "vstack": _joining.stacking(np.atleast_2d, 0),
    "dstack": _joining.stacking(np.atleast_3d, 2),
    "column_stack": _joining.stacking(_joining.as_columns, 1),
    "block": _joining.block,
    "append": _joining.append,
    "insert": _joining.insert,
    "delete": _joining.delete,
    "repeat": _joining.repeat,
    "tile": _joining.tile,
    "roll": _joining.roll,
    "pad": _joining.pad,
    "diff": _joining.diff,
    "ediff1d": _joining.ediff1d,
    "fft.fftshift": _joining.shifting(1),
    "fft.ifftshift": _joining.shifting(-1),
    "take": _items.take,
    "take_along_axis": _items.take_along_axis,
}

_COUNTING = {
    "nonzero": _searching.nonzero,
    "flatnonzero": _searching.flatnonzero,
    "argwhere": _searching.argwhere,
    "compress": _items.compress,
    "ndarray.compress": lambda a, condition, axis=None, out=None: _items.compress(
        condition, a, axis
    ),
    "extract": _items.extract,
    "bincount": _statistics.bincount,
    "histogram": _statistics.histogram,
    "array_equal": _entrywise.array_equal,
}

_VIEWS = {
    "ndarray.__getitem__": _items.getitem,
    "transpose": _views.transpose,
    "ndarray.transpose": lambda a, *axes: _views.transpose(a, _one_or_all(axes) if axes else None),
    "reshape": _views.reshape,
    "ndarray.reshape": lambda a, *shape, order="C", copy=None: _views.reshape(
        a, _one_or_all(shape), order, copy=copy
    ),
    "ravel": _views.ravel,
    **_each(_views.rearranged, "swapaxes moveaxis rollaxis squeeze expand_dims"),
    **_each(lambda _: _views.matrix_transpose, "matrix_transpose linalg.matrix_transpose"),
    **_each(_views.rearranged, "flip fliplr flipud rot90"),
    **_each(_views.rearranged, "split array_split hsplit vsplit dsplit"),
    **_each(_views.for_each, "atleast_1d atleast_2d atleast_3d"),
    "unstack": _views.unstack,
    "real": _views.real,
    "imag": _views.imag,
    "ndarray.conj": _views.conjugate,
    "ndarray.conjugate": _views.conjugate,
    "ndarray.view": _views.view,
    "diagonal": _views.diagonal,
    "linalg.diagonal": lambda x, /, *, offset=0: _views.diagonal(x, offset, -2, -1),
    "diag": _creation.diag,
    "einsum": _products.einsum,
    "broadcast_to": _views.broadcast_to,
    "broadcast_arrays": _views.broadcast_arrays,
    "lib.stride_tricks.sliding_window_view": _views.sliding_window_view,
}

_COPIES: dict[str, Any] = {
    "copy": _creation.copy,
    "ndarray.copy": _creation.copy_method,
    "ndarray.flatten": _views.flatten,
    "ndarray.astype": _views.astype,
    "astype": lambda x, dtype, /, *, copy=True: _views.astype(x, dtype, copy=copy),
    "nan_to_num": _entrywise.nan_to_num,
    "meshgrid": _creation.meshgrid,
    "full_like": _creation.full_like,
    "zeros_like": _creation.like(0),
    "empty_like": _creation.like(0),
    "ones_like": _creation.like(1),
    "full": _creation.full,
    "zeros": _creation.constant(0),
    "empty": _creation.constant(0),
    "ones": _creation.constant(1),
    "asarray": _creation.asarray,
    "asanyarray": _creation.asarray,
}

_CHANGES = {
    "ndarray.__setitem__": _items.setitem,
    "ndarray.fill": _items.fill,
    "ndarray.sort": _in_place(_LANES["sort"]),
    "ndarray.partition": _in_place(_LANES["partition"]),
    "copyto": _items.copyto,
    "fill_diagonal": _items.fill_diagonal,
    "put": _items.put,
    "put_along_axis": _items.put_along_axis,
    "putmask": _items.putmask,
}

_DESCRIBING = """can_cast common_type diag_indices_from einsum_path iscomplexobj isrealobj ndim
result_type shape size tril_indices_from triu_indices_from"""

_CLIENT_THEN_LAZY = """ufunc.at ufunc.reduceat apply_along_axis apply_over_axes arange array
fromfunction histogram2d histogramdd identity linspace piecewise ravel_multi_index tri union1d
unique unravel_index"""

_CLIENT = """array2string array_equiv array_repr array_str ascontiguousarray asfortranarray
busday_count busday_offset convolve correlate cross cumulative_prod cumulative_sum
datetime_as_string frombuffer fromfile fromiter fromstring genfromtxt geomspace histogram_bin_edges
intersect1d is_busday ix_ lexsort loadtxt logspace min_scalar_type packbits place poly polyadd
polyder polydiv polyfit polyint polymul polysub polyval real_if_close require resize roots save
savetxt savez savez_compressed setdiff1d setxor1d sort_complex trapezoid trim_zeros unique_all
unique_counts unique_inverse unique_values unpackbits unwrap vander linalg.cross linalg.eig
linalg.eigvals linalg.tensorinv linalg.tensorsolve char.* strings.* lib.recfunctions.* lib.scimath.*
polynomial.polynomial.* ndarray.byteswap ndarray.dump ndarray.dumps ndarray.tobytes ndarray.tofile
ndarray.tolist"""

_NO_MEMORY = "A graphmgpu array has no memory of its own. Use `np.asarray(x)`, which is a copy."
_REFUSED = {
    **{
        f"ndarray.{name}": _NO_MEMORY
        for name in "base ctypes data flags getfield setfield setflags strides".split()  # noqa: SIM905
    },
    "ndarray.resize": "The shape cannot change in place. Write `x = np.resize(x, shape)`.",
    **dict.fromkeys(
        ["ndarray.device", "ndarray.to_device"],
        "Its tiles may lie on many devices. Move them with `gm.to_device` or `gm.to_numpy`.",
    ),
}

TABLE = (
    Way(
        "Products and solvers",
        "These run graphmgpu's operations, with NumPy's conventions. So does the operator `@`.",
        _also_methods(_PRODUCTS, "dot"),
    ),
    Way(
        "Functions of each entry",
        "These take one task for each tile, on the worker that has the tile. `ufunc.__call__` "
        "stands for every ufunc, such as `np.exp`, and for the operators, such as `+` and `<`.",
        _also_methods(_ENTRYWISE, "choose clip round"),
    ),
    Way(
        "Lookups",
        "These are functions of each entry too. The table in which they look it up goes with the "
        "tasks, so a lazy table is first brought to the client.",
        _also_methods(_LOOKING_UP, "searchsorted"),
    ),
    Way(
        "Reductions and running sums",
        "Each tile is reduced where it is, and dask combines the results.",
        _also_methods(
            _REDUCTIONS, "all any argmax argmin cumprod cumsum max mean min prod std sum trace var"
        ),
    ),
    Way(
        "Functions of whole rows",
        "The array is cut anew, so that each tile has all entries along the axes. If those do not "
        "fit a worker, the array goes to the client.",
        _also_methods(_LANES, "argpartition argsort"),
    ),
    Way(
        "Joining and picking",
        "These move entries between tiles. Lazy positions and counts are computed at the call.",
        _also_methods(_JOINING, "repeat take"),
    ),
    Way(
        "Results whose shape depends on values",
        "These compute their mask, or the ends of their range, at the call. The result is lazy.",
        _also_methods(_COUNTING, "nonzero"),
    ),
    Way(
        "Views",
        "These give a view wherever NumPy does, and so do `.T`, `.mT`, `.real` and `.imag`.",
        _also_methods(_VIEWS, "diagonal ravel squeeze swapaxes"),
        "own",
    ),
    Way(
        "Copies and new arrays",
        "A copy shares its tiles, but no later change. The functions that take no array reach a "
        "`gm.Array` through `like=`.",
        _COPIES,
        "own",
    ),
    Way(
        "Changes in place",
        "These change the array and its views. So do `+=` and the other such operators, `out=`, "
        "and assignments to `.flat`, `.real` and `.imag`.",
        _also_methods(_CHANGES, "put"),
        "own",
    ),
    Way(
        "Shapes and dtypes",
        "These read no entry. Whether two views of one array share memory is refused.",
        _each(describing, _DESCRIBING) | _each(_views.sharing, "shares_memory may_share_memory"),
        "own",
    ),
    Way(
        "On the client, with a lazy result",
        "NumPy computes these on the client, with a warning. Their arrays come back as `gm.Array`.",
        _on_client(_CLIENT_THEN_LAZY),
    ),
    Way(
        "On the client",
        "NumPy computes these on the client, with a warning, and they return NumPy's arrays. So "
        "does any function that is not on this page. A view, as from `trim_zeros`, is a "
        "`gm.Array`. Those that make an array, such as `require`, come here only through `like=`.",
        _on_client(_CLIENT),
        "numpy",
    ),
    Way("Refused", "These raise an error.", _REFUSED),
)

WAYS = {name: way for way in TABLE for name in way.functions}
UNLISTED = WAYS["linalg.eig"]

#: NumPy's results of these are not always in row-major order, even if the arguments are.
OTHER_LAYOUTS = {*_LANES, *_COUNTING, *["average", "block", "delete", "insert", "take_along_axis"]}
#: And a matrix from one of these always is.
ROW_MAJOR = {"dot", "matmul", "ndarray.dot", "linalg.cholesky", "linalg.inv", "linalg.solve"}
#: Their results with no axes are arrays in NumPy, where those of other functions are numbers.
NO_NUMBERS = {
    *_JOINING,
    *["cov", "i0", "isin", "linalg.tensordot", "select", "tensordot", "where"],
} - {"take"}
#: Where these have nothing to do, NumPy returns their argument itself.
RETURN_ITSELF = {"linalg.matrix_power"}
