"""Whether a lazy array reads the array that it is to be written to."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

from graphmgpu.graph._layers import plan_of
from graphmgpu.runtime.dask._graphs import DataNode, listed_tasks
from graphmgpu.runtime.host._encoded import Encoded, Unpacked
from graphmgpu.runtime.host._files import ZarrFolder
from graphmgpu.runtime.host._sources import place_behind, place_of_source


def library_of(array: object) -> str:
    return type(array).__module__.partition(".")[0]


def home_of(array: Any) -> Path | None:
    """The file or directory in which an array lies, if it is known to have one."""
    if isinstance(array, Unpacked):
        return home_of(array.stored)
    if isinstance(array, Path | ZarrFolder):
        return array if isinstance(array, Path) else array.home
    if isinstance(array, Encoded):
        return Path(array.path)
    if place := place_behind(array) if isinstance(array, np.ndarray) else place_of_source(array):
        return Path(place.path)
    match library_of(array):
        case "h5py":
            return Path(array.file.filename)
        case "netCDF4":
            return Path(array.group().filepath())
        case "zarr" if hasattr(array.store, "root"):
            return Path(array.store.root, array.path)
        case "zarr" if "file" in getattr(getattr(array.store, "fs", None), "protocol", ()):
            return Path(array.store.path, array.path)
    return None


def reads(x: da.Array, target: Any) -> bool:
    """`target` is an array, a zarr group or a path, and a directory stands for all that it holds.
    What a user's own task opens is not seen.
    """
    own, sources = _identity(target), (*plan_of(x).sources, *_wrapped(x))
    homes = {*filter(None, map(home_of, sources))}
    folders = {folder for home in homes for folder in home.resolve().parents}
    found = map(_identity, (*sources, *folders))
    return any(f"{each}/".startswith(f"{own}/") for each in found)


def _wrapped(x: da.Array) -> Iterator[Any]:
    """The arrays that `dask.array.from_array` slices lazily. It copies those of NumPy."""
    inlined = (
        each for layer in x.dask.layers.values() for each, _ in getattr(layer, "indices", ())
    )
    for each in (*listed_tasks(x.dask), *inlined):
        array = each.value if isinstance(each, DataNode) else each
        if hasattr(array, "shape") and not isinstance(array, np.ndarray):
            yield array


def _identity(array: Any) -> str:
    """The same for all links to one file. For remote zarr arrays it is their address."""
    if home := home_of(array):
        with suppress(OSError):
            status = os.stat(home)
            return f"{status.st_dev}:{status.st_ino}"
    return str(array.store_path).rstrip("/") if library_of(array) == "zarr" else str(id(array))
