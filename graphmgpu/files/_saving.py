"""Write an array, or several by name, to a file of any known kind."""

import csv
import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any

import dask.array as da
import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.files import _hdf5_output, _market, _numpy, _zarr
from graphmgpu.files._choices import Choices
from graphmgpu.files._loading import HDF5, SEPARATORS, TEXT, AnyPath, read
from graphmgpu.files._places import LONE_NAME, check_old, check_target
from graphmgpu.files._problems import made_dense, require_memory
from graphmgpu.files._replacing import flushing, replacing
from graphmgpu.files._text import OPENERS
from graphmgpu.graph._collect import collect, write_tiles
from graphmgpu.graph._layers import plan_of
from graphmgpu.graph._loaded import lazy
from graphmgpu.runtime.dask._context import current_client
from graphmgpu.runtime.host._mapped import file_behind
from graphmgpu.runtime.host._targets import Target
from graphmgpu.runtime.tasks._copies import store_tile


@contextmanager
def saving(path: AnyPath, x: Any) -> Iterator[Callable[[], Any]]:
    """`x` is a dask, NumPy or SciPy array, or a dict of them. Inside the block it has been written,
    and can be had without computing it again, while the old file is still in place.
    """
    place, kind = check_target(path, names := [*x] if type(x) is dict else [])
    if kind in TEXT and x.ndim not in (1, 2):
        raise ValueError(f"{path}: text holds a vector or a matrix, not shape {x.shape}; use .npy")
    if kind in SEPARATORS and 0 in x.shape:
        raise ValueError(f"{path}: a table cannot hold the empty shape {x.shape}; use .npy")
    if names:
        x = {name: made_dense(each, path) for name, each in x.items()}
    elif kind not in (".mtx", ".npz"):
        x = made_dense(x, path)
    try:
        with replacing(place, partial(check_old, kind, names)) as new:
            if names:
                _write_group(new, kind, x)
                yield lambda: {name: _read_back(new, name) for name in names}
            else:
                yield _write(new, kind, x, f"{path}: the array")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def in_memory(x: Any, what: str) -> Any:
    if isinstance(x, da.Array):
        require_memory(prod(map(int, x.shape)) * x.dtype.itemsize, what)
        return collect(x, None)
    return x


def _read_back(path: Path, name: str | None = None) -> da.Array:
    return lazy(read(path, Choices(name)).array)


def _in_npy(path: Path, x: Any) -> tuple[Any, HostArray]:
    return x, _numpy.create_npy(path, tuple(map(int, x.shape)), x.dtype.newbyteorder("="))


def _in_zarr(path: Path, x: Any) -> tuple[Any, Target]:
    return _zarr.create(path, x) if isinstance(x, da.Array) else (x, _zarr.create(path, lazy(x))[1])


def _fill(pairs: Iterable[tuple[Any, Target | HostArray]]) -> None:
    """Writes each array to its target. The lazy ones are computed together."""
    pending = []
    for x, target in pairs:
        if isinstance(x, da.Array):
            pending.append((x, target))
        else:
            store_tile(x, target, ())
    if not (current_client() or any(plan_of(x).clients for x, _ in pending)):
        pending = [(x, _as_workers_write(target)) for x, target in pending]
    match pending:
        case [(x, np.ndarray() as target)]:
            collect(x, target)  # whose last operation can write there itself
        case [_, *_]:
            write_tiles(*pending)


def _as_workers_write(target: Target | HostArray) -> Target | HostArray:
    """By system calls. A write to a map marks up to megabytes around it as changed, so the disk
    would get each row again for every tile that has a part of it.
    """
    file = file_behind(target, writable=True) if isinstance(target, np.ndarray) else None
    return file[...] if file else target


def _write_group(path: Path, kind: str, arrays: dict[str, Any]) -> None:
    if kind == ".zarr":
        _zarr.create_group(path, arrays)
        _fill(_in_zarr(path / name, x) for name, x in arrays.items())
    elif kind == ".npz":  # a member of an archive cannot be written out of order
        parts = {name: path.with_name(f"{at}.npy") for at, name in enumerate(arrays)}
        _fill(map(_in_npy, parts.values(), arrays.values()))
        _numpy.pack_npz(path, parts)
    else:
        targets = _hdf5_output.create(path, arrays)
        with flushing(path):
            _fill(zip(arrays.values(), targets, strict=True))


def _write(path: Path, kind: str, x: Any, what: str) -> Callable[[], Any]:
    if kind == ".npy":
        pair = _in_npy(path, x)
        with flushing(path):
            _fill([pair])
        return partial(_read_back, path)
    if kind == ".zarr":
        _fill([_in_zarr(path, x)])
        return partial(_read_back, path)
    if kind in HDF5:
        _write_group(path, kind, {LONE_NAME: x})
        return partial(_read_back, path)
    x = in_memory(x, what)
    opener = OPENERS.get(path.suffix.lower(), open)
    if kind in SEPARATORS:
        with opener(path, "wt", encoding="ascii", newline="") as text:
            write_table(text, x, SEPARATORS[kind])
    else:
        with opener(path, "wb") as file:
            (_market.write if kind == ".mtx" else _numpy.write_npz)(file, x)
    return lambda: x


def write_table(file: IO[str], a: HostArray, separator: str) -> None:
    """Each number is the shortest text that reads back as itself. A vector is a column."""
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    a = a.reshape(len(a), -1) if a.ndim else a.reshape(1, 1)
    step = max(1, 2**16 // a.shape[1])
    for start in range(0, len(a), step):
        rows = a[start : start + step]
        writer.writerows((rows.astype(np.int8) if a.dtype.kind == "b" else rows).tolist())
