"""The methods of `Array` that write it to an array or a file. They take dask's parameters.

dask's own send the target to the workers, which write to their copies of it. They also overwrite a
target while tasks still read it.
"""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from posixpath import dirname
from typing import Any, cast

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.graph_manipulation import wait_on

from graphmgpu.api import _checks as check
from graphmgpu.api._arrays import asarray
from graphmgpu.api._data import to_numpy
from graphmgpu.files import _storing, _zarr
from graphmgpu.files._homes import library_of, reads
from graphmgpu.files._replacing import check_place, replacing
from graphmgpu.graph._array import Array
from graphmgpu.graph._mixing import on_host
from graphmgpu.runtime.host._encoded import h5py_module, in_hdf5
from graphmgpu.runtime.host._targets import Spans, Target, as_index
from graphmgpu.runtime.host._watched import await_writable

_OWN_SOURCE = (
    "the array is computed from its target, which a lazy store would overwrite too early; "
    "leave out compute=False"
)


def store(
    x: Array,
    target: Any,
    lock: Any = True,
    regions: Any = None,
    compute: bool = True,
    return_stored: bool = False,
    load_stored: bool | None = None,
    **settings: Any,
) -> Any:
    """`settings` are those of dask's `compute`, such as `scheduler`."""
    x = check.array_of_any_dtype(x, "x")
    target = target.compute() if isinstance(target, Delayed) else target
    if not hasattr(target, "__setitem__") or isinstance(target, list | dict):
        raise TypeError(
            f"the target must be an array, such as NumPy's, zarr's or h5py's; got "
            f"{type(target).__name__}. To write a file, use graphmgpu.save"
        )
    (region,) = regions if isinstance(regions, list) else (regions,)
    spans = _storing.spans_of(target, region, tuple(map(int, x.shape)))
    if compute:
        _store_now(x, target, spans, lock, **settings)
        return _part(target, spans) if return_stored else None
    if reads(x, target):
        raise ValueError(_OWN_SOURCE)
    tiles, place = _storing.target_for(on_host(x), target, spans, lock, alone=False)
    stored = da.store(
        tiles,
        cast(Any, place),
        lock=False,
        compute=False,
        return_stored=return_stored,
        load_stored=load_stored,
    )
    if return_stored:
        return stored
    done = dask.delayed(_nothing)(stored.to_delayed(optimize_graph=False).ravel().tolist())
    return _Pending(done, partial(_store_now, x.copy(), target, spans, lock))


def for_dasks_store(x: Array, target: Any) -> da.Array:
    """What `dask.array.store` is to write. If `x` reads the target, each tile waits for all."""
    return cast(da.Array, wait_on(x)) if reads(x, target) else x


def _store_now(x: da.Array, target: Any, spans: Spans, lock: Any, **settings: Any) -> None:
    with dask.config.set(settings):
        if type(target) not in (np.ndarray, np.memmap):
            _storing.write(*_storing.target_for(x, target, spans, lock, alone=True))
            return
        if not np.can_cast(x.dtype, target.dtype, "same_kind"):
            x = on_host(x).astype(target.dtype)  # as an assignment does
        await_writable(target)  # or its view would stay read-only
        to_numpy(x, out=target[(*map(as_index, spans), ...)])


def _part(target: Any, spans: Spans) -> Any:
    index = tuple(map(as_index, spans))
    if library_of(target) == "zarr":
        return asarray(target)[index]
    return asarray(np.ma.getdata(target[index]))  # netCDF4 gives masked arrays


def _nothing(_: object) -> None:
    return None


class _Pending(Delayed):
    """A store. Its `compute` method can write targets that its tasks cannot reach from workers."""

    __slots__ = ("_now",)

    def __init__(self, tasks: Delayed, now: Callable[..., None]) -> None:
        super().__init__(tasks.key, tasks.dask)
        self._now = now

    def __reduce__(self) -> tuple[Any, ...]:
        return Delayed, (self.key, self.dask)

    def compute(self, **settings: Any) -> None:
        self._now(**settings)


def to_zarr(
    x: Array,
    url: Any,
    component: str | None = None,
    storage_options: dict[str, Any] | None = None,
    region: Any = None,
    compute: bool = True,
    return_stored: bool = False,
    mode: str = "a",
    **options: Any,
) -> Any:
    """`options` are those of `zarr.create_array`."""
    import zarr

    x = check.array_of_any_dtype(x, "x")
    write = partial(store, compute=compute, return_stored=return_stored)
    if isinstance(url, zarr.Array):
        return write(x, url, regions=region)
    if region is not None:
        raise ValueError("region needs an array that exists; pass zarr.open_array(url) as url")
    if mode == "r":
        raise ValueError("mode='r' cannot write; leave it out")
    if component is not None and "name" in options:
        raise ValueError("component and name mean the same; pass one of them")
    name = (options.pop("name", component) or "").strip("/")
    overwrite = options.pop("overwrite", False) or mode == "w"
    chunks = tuple(int(max(1, *sizes)) for sizes in x.chunks)
    options = {"shape": tuple(map(int, x.shape)), "dtype": x.dtype, "chunks": chunks} | options

    if root := _directory(url):
        url, old, storage_options = root, root / name, None
        if overwrite:
            _zarr.check_replaceable(old)
        if compute and (overwrite or not old.exists()):
            _replace_zarr(x, root, name, options)
            return asarray(zarr.open_array(old, mode="r")) if return_stored else None
    if overwrite and _reads_zarr(x, url, name, storage_options):
        if not compute:
            raise ValueError(_OWN_SOURCE)
        with _storing.computed(x, None) as values:  # this store cannot swap two arrays
            x = asarray(values)
    options |= {"name": name, "overwrite": overwrite, "storage_options": storage_options}
    return write(x, zarr.create_array(url, **options))


def check_dasks_overwriting(
    x: da.Array, url: Any, name: str, storage_options: dict[str, Any] | None
) -> None:
    if _reads_zarr(x, url, name.strip("/"), storage_options):
        raise ValueError(
            f"the array is computed from {url}, which dask's to_zarr would delete first; "
            "call graphmgpu.asarray(x).to_zarr with the same options, which computes it first"
        )


def _reads_zarr(x: da.Array, url: Any, name: str, storage_options: dict[str, Any] | None) -> bool:
    import zarr

    if root := _directory(url):
        return (root / name).exists() and reads(x, root / name)
    with suppress(FileNotFoundError):
        return reads(x, zarr.open(url, path=name, mode="r", storage_options=storage_options))
    return False


def _directory(url: Any) -> Path | None:
    """The path of a zarr store, if it is a directory of this host."""
    if isinstance(url, str) and ("://" in (url := url.removeprefix("file://")) or "::" in url):
        return None
    path = url if isinstance(url, str | os.PathLike) else getattr(url, "root", None)
    return None if path is None or getattr(url, "read_only", False) else Path(path)


def _replace_zarr(x: Array, root: Path, name: str, options: dict[str, Any]) -> None:
    import zarr

    if name:
        form = options.get("zarr_format")
        group = zarr.open_group(root, path=dirname(name), mode="a", zarr_format=form)
        options = options | {"zarr_format": group.metadata.zarr_format}
    (path := (root / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
    check_place(path)
    with replacing(path, _zarr.check_replaceable) as new:
        store(x, zarr.create_array(new, **options))


def to_hdf5(x: Array, filename: Any, datapath: str, chunks: Any = True, **options: Any) -> None:
    """`options` are those of h5py's `create_dataset`. The file is opened for writing only once `x`
    has been computed, as `x` may read it.
    """
    x, h5py = check.array_of_any_dtype(x, "x"), h5py_module()
    if chunks is True:
        chunks = tuple(int(max(sizes)) for sizes in x.chunks) if x.ndim and x.size else None
    options |= {"shape": tuple(map(int, x.shape)), "dtype": x.dtype, "chunks": chunks}

    def check_old(file: Any) -> None:
        if datapath in file:
            file.require_dataset(datapath, **options)

    with h5py.File(io.BytesIO(), "w") as trial:  # bad options are refused before any time is spent
        trial.create_dataset(datapath, **options)
    path = Path(os.fsdecode(filename)) if isinstance(filename, str | bytes | os.PathLike) else None
    if path:
        check_place(path)
        if path.exists() and path.stat().st_size:
            in_hdf5(path, check_old)
    with _storing.computed(x, path) as values, h5py.File(filename, "a") as file:
        is_new, dataset = datapath not in file, file.require_dataset(datapath, **options)
        try:
            _storing.copy_tiles(values, x, Target(dataset, tuple(map(range, dataset.shape))))
        except BaseException:
            if is_new:
                del file[datapath]
            raise
