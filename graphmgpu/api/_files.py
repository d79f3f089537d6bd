"""Matrices from and to files."""

import warnings
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, Literal

import dask.array as da
import numpy as np
import scipy.sparse

from graphmgpu.api import _checks as check
from graphmgpu.api._arrays import asarray
from graphmgpu.backends._base import is_cupy
from graphmgpu.backends._sparse._rows import is_sparse
from graphmgpu.files._choices import Choices, Columns
from graphmgpu.files._homes import library_of
from graphmgpu.files._loading import AnyPath, read
from graphmgpu.files._problems import TooLarge, require_memory
from graphmgpu.files._saving import saving
from graphmgpu.files._text import THOUSANDS
from graphmgpu.graph._loaded import MOST_BYTES, lazy
from graphmgpu.graph._operand import InPlace, private
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.dask._progress import stage
from graphmgpu.runtime.host._files import is_within_reach
from graphmgpu.runtime.host._sources import HostSource


def load(
    path: AnyPath,
    *,
    name: str | None = None,
    decimal: Literal[".", ","] | None = None,
    thousands: Literal[",", ".", " ", "'"] | None = None,
    header: bool | int | None = None,
    index: bool | int | None = None,
    columns: Iterable[int | str] | None = None,
    squeeze: bool = True,
    unpack: bool | None = None,
) -> Any:
    """The array in a file, whose extension names its format.

    The workers read ``.npy``, ``.zarr``, netCDF (``.nc``), PLINK (``.bed``), ``.parquet``, and the
    dense arrays of HDF5 (``.h5``), AnnData (``.h5ad``) and MATLAB's v7.3 as they compute, so those
    may be larger than memory. Sparse matrices, other ``.mat`` files, ``.npz`` and text are read
    now. Text is ``.mtx``, ``.csv``, ``.tsv`` or ``.txt``, and may have ``.gz`` or ``.bz2`` after
    that. Nothing is unpickled. A note on standard error says what is skipped, and what could be
    read in another way.

    Parameters
    ----------
    path : str or Path
    name : str, optional
        The array to take from a file that holds several, such as ``"run1/A"``. Without it, the
        error lists them, but an AnnData file gives ``X``.
    decimal : {".", ","}, optional
        The decimal mark of a text file that leaves it in doubt.
    thousands : {",", ".", " ", "'"}, optional
        The mark between groups of digits in a text file, as in ``1,200``.
    header, index : bool or int, optional
        Whether a table's first row, or its first column, holds labels, if those look like numbers.
        An integer says how many do; titles count among the rows.
    columns : list of str or int, optional
        The columns to take from a table, in this order. A string is a name in the header. A number
        counts all of the file's columns from 0, or from the end if it is negative. The other
        columns may hold anything.
    squeeze : bool
        Give a table with one row or one column as a vector, as `numpy.loadtxt` does.
    unpack : bool, optional
        Whether to apply ``scale_factor``, ``_FillValue`` and the other attributes of the CF
        conventions. By default they apply, with a note unless netCDF or xarray wrote the file.

    Returns
    -------
    dask.array.Array or scipy.sparse.csr_array
        The second for sparse matrices in Matrix Market, ``.npz``, ``.mat``, AnnData and 10x files.

    Raises
    ------
    ValueError
        If the file is broken or ambiguous. It names the file, the line and the cause. For a size
        above this host's memory it is also a `MemoryError`.
    OSError
        If the file cannot be opened.
    ImportError
        If the format needs an extra that is not installed. It names the extra.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("prices.csv").write_text("1,5;2,25\\n3;4,75\\n")
    >>> np.asarray(gm.load("prices.csv"))
    array([[1.5 , 2.25],
           [3.  , 4.75]])
    >>> _ = Path("towns.csv").write_text("area,rain,town\\n12.5,800,Ash\\n40.0,650,Elm\\n")
    >>> np.asarray(gm.load("towns.csv", columns=["rain", "area"]))
    array([[800. ,  12.5],
           [650. ,  40. ]])
    >>> np.savez("system.npz", a=np.eye(2), b=[1.0, 2.0])
    >>> np.asarray(gm.load("system.npz", name="b"))
    array([1., 2.])
    """
    if decimal is not None:
        check.choice(decimal, "decimal", {".": ".", ",": ","})
    if thousands is not None:
        check.choice(thousands, "thousands", THOUSANDS)
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a str or None; got {name!r}")
    labels = _labels(header, "header"), _labels(index, "index")
    unpack = None if unpack is None else check.flag(unpack, "unpack")
    choices = Choices(name, decimal, thousands, *labels, unpack, _columns(columns))
    squeeze = check.flag(squeeze, "squeeze")
    with stage("reading"):
        array, is_table, _ = read(path, choices)
    if not (is_table and squeeze and array.shape.count(1) == 1):
        return for_cluster(array, path)
    if isinstance(array, np.ndarray):
        return for_cluster(array.reshape(-1), path)
    return for_cluster(array, path).flatten()


def _labels(value: object, name: str) -> int | None:
    if value is None:
        return None
    if not isinstance(value, int | np.integer | np.bool_) or int(value) < 0:
        raise TypeError(f"{name} must be True, False or a count; got {value!r}")
    return int(value)


def _columns(value: Any) -> Columns:
    if value is None:
        return None
    items = [*value] if np.iterable(value) and not isinstance(value, str | bytes) else [value]
    kinds_fit = all(isinstance(x, str | int | np.integer) and type(x) is not bool for x in items)
    if not kinds_fit or isinstance(value, set | frozenset):
        raise TypeError(f"columns must be a list of names or numbers; got {value!r}")
    if not items:
        raise ValueError("columns is empty; name at least one, or leave it out")
    return tuple(str(x) if isinstance(x, str) else int(x) for x in items)


def for_cluster(array: Any, path: AnyPath) -> Any:
    """What has been read, as `load` gives it."""
    if scipy.sparse.issparse(array):
        return array
    size, client = prod(array.shape) * array.dtype.itemsize, current_client()
    if size > MOST_BYTES:
        raise TooLarge(f"{path}: shape {array.shape} is over the limit of {MOST_BYTES} bytes")
    if client is None or client.asynchronous:
        return lazy(array)
    if isinstance(array, np.ndarray):
        data = private(array, context_of(client)).data  # not in the graph, if there is another way
        shared = isinstance(data, InPlace) and isinstance(source := data.source, HostSource)
        return lazy(source if shared else array)  # type: ignore[arg-type]
    if not (context_of(client).shares_memory or is_within_reach(array, client)):
        require_memory(size, f"{path}: the workers cannot see this file, and sending it")
        message = f"the workers cannot see {path}, so it is sent through the scheduler"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        array = np.array(array[...])
    return lazy(array)


def save(path: AnyPath, x: Any) -> None:
    """Compute `x` into a file, in the format that its extension names.

    That may be ``.npy``, ``.zarr``, ``.h5``, ``.npz``, or any text that `load` reads.

    The old file stays whole until the new one is, so `x` may be computed from it. The workers write
    ``.npy``, ``.zarr``, ``.h5`` and the arrays of a dict tile by tile. The rest passes through this
    process's memory, and text reads back exactly.

    Parameters
    ----------
    path : str or Path
    x : array_like, sparse matrix, or dict of them
        Any operand that `matmul` takes. Only a lone matrix in ``.mtx`` or ``.npz`` stays sparse.
        The arrays of a dict are computed together, so the work that they share is done once. They
        go into one ``.zarr``, ``.h5`` or ``.npz`` file, and each key is a `name` for `load`.

    Raises
    ------
    ValueError, TypeError
        For an unknown extension, or an array or a name that the format cannot hold.
    FileExistsError
        If replacing an HDF5 or ``.npz`` file or a directory would delete what another program put
        there.
    OSError
        If the file cannot be written, as on a full disk.

    Examples
    --------
    >>> gm.save("product.npy", gm.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0]))
    >>> np.load("product.npy")
    array([3., 7.])
    >>> lu, piv = gm.lu_factor([[1.0, 2.0], [4.0, 4.0]])
    >>> gm.save("factors.zarr", {"lu": lu, "piv": piv})
    >>> np.asarray(gm.load("factors.zarr", name="lu"))
    array([[4.  , 4.  ],
           [0.25, 1.  ]])
    """
    if isinstance(x, Mapping) and not is_sparse(x):  # SciPy's dok_array is a dict
        if not x:
            raise ValueError("x is an empty dict; pass at least one array")
        x = {name: _saveable(value, f"x[{name!r}]") for name, value in x.items()}
    else:
        x = _saveable(x, "x")
    with stage("saving"), saving(path, x):
        pass


def _saveable(x: Any, name: str) -> Any:
    """A dask, NumPy or SciPy array."""
    if isinstance(x, tuple) and len({each.shape for each in x if isinstance(each, da.Array)}) > 1:
        raise ValueError(f"{name} is a tuple of arrays; name each, as in {{'lu': lu, 'piv': piv}}")
    if is_sparse(x):
        x = scipy.sparse.csr_array(x if scipy.sparse.issparse(x) else x.get())
        check.supported(x.dtype, name)
        return x
    if is_cupy(x := check.array(x, name)):
        return x.get()
    if library_of(x) == "zarr":
        return asarray(x) if hasattr(x.store, "root") else da.from_zarr(x)
    return x if isinstance(x, da.Array | np.ndarray) else np.asarray(x[...])
