"""Prepares the arguments of dask's own functions, so that those give what NumPy's would."""

from typing import Any

import dask.array as da
import numpy as np

from graphmgpu.graph._mixing import on_host, together, without_empty_chunks

Call = tuple[tuple[Any, ...], dict[str, Any]]

#: Functions whose arrays are all data, and none an index, so that all must be on one side.
_COMBINING = {
    *(np.where, np.clip, np.isclose, np.allclose, np.average, np.outer, np.vdot, np.select),
    *(np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.block, np.append),
    *(np.dot, np.tensordot, np.einsum, np.cov, np.corrcoef),
}

#: dask's versions of these fail on CuPy tiles, most because they add NumPy arrays of their own.
_ON_HOST = {
    *(np.nonzero, np.flatnonzero, np.argwhere, np.isin, np.union1d, np.insert, np.ediff1d),
    *(np.choose, np.unravel_index, np.histogram2d, np.histogramdd),
    *(np.nanquantile, np.nanpercentile),
}

#: Of equal entries, dask finds the one in the first chunk, and NumPy the one in the first row.
_FINDING = {np.argmax, np.argmin, np.nanargmax, np.nanargmin}


def _in_whole_rows(a: Any, axis: int | None = None, *others: Any, **options: Any) -> Call:
    if axis is None and isinstance(a, da.Array) and a.npartitions > 1 and a.ndim > 1:
        a = da.rechunk(a, ("auto", *[-1] * (a.ndim - 1)), method="tasks")
    return (a, axis, *others), options


def prepared(function: object, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    """The arguments and options for dask's version of a NumPy function."""
    arguments = without_empty_chunks(arguments)
    if function in _FINDING:
        return _in_whole_rows(*arguments, **options)
    names = [name for name in options if name != "out"]  # dask must get that very array
    values = [options[name] for name in names]
    if function in _ON_HOST or (function is np.where and len(arguments) == 1):
        arguments, values = on_host((arguments, values))
    elif function in _COMBINING:
        arguments, values = together((arguments, values))
    return arguments, options | dict(zip(names, values, strict=True))
