"""zarr arrays in a local directory."""

import errno
import json
import re
from base64 import b64decode
from collections.abc import Collection, Iterator
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmgpu.files import _conventions, _groups
from graphmgpu.files._choices import Choices, pick
from graphmgpu.files._problems import BadFile, Note, require_memory
from graphmgpu.runtime.host._files import ALL_CHUNKS, ZarrFolder
from graphmgpu.runtime.host._targets import ZarrTarget

if TYPE_CHECKING:
    import dask.array as da

_LARGEST_CHUNK = 2**25  # bytes
_AXES = "_ARRAY_DIMENSIONS"  # their names, as xarray writes them in format 2
_METADATA = {2: (".zarray", ".zattrs"), 3: ("zarr.json",)}
_GROUP_METADATA = "zarr.json", ".zgroup", ".zattrs", ".zmetadata"


def read(path: Path, choices: Choices, note: Note) -> Any:
    import zarr

    path, name = path.resolve(strict=True), choices.name
    try:
        found = zarr.open(path, mode="r")
    except Exception as error:  # each codec has its own
        raise BadFile(f"it is not a zarr array ({str(error).splitlines()[0][:80]})") from None
    if isinstance(found, zarr.Group):
        # The group's copy of an array's metadata is stale once that array has been replaced.
        found = _chosen(zarr.open_group(path, mode="r", use_consolidated=False), name, note)
    elif name is not None:
        raise BadFile("it is one array, which has no name; leave that out")
    form = {key: part for key, part in found.metadata.to_dict().items() if key != "attributes"}
    if "pickle" in json.dumps(form, default=repr).lower():
        raise BadFile("its chunks are pickles, which are never loaded; save it with another codec")
    require_memory(prod(found.chunks) * found.dtype.itemsize, "one of its chunks")
    stored, attributes = ZarrFolder(found, path), _attributes(found)
    if _AXES in attributes or getattr(found.metadata, "dimension_names", None):  # as xarray's have
        return _conventions.unpacked(stored, attributes, choices.unpack)
    return _conventions.noted(stored, attributes, choices.unpack, note)


def _chosen(group: Any, name: str | None, note: Note) -> Any:
    members = dict(group.members(max_depth=None))
    arrays = {key: node for key, node in members.items() if hasattr(node, "shape")}
    others = set(_conventions.described_by("", group.attrs))
    nested = {key for key in arrays if "/" in key}
    for key, array in arrays.items():
        axes = getattr(array.metadata, "dimension_names", None) or array.attrs.get(_AXES, ())
        others.update(_conventions.described_by(key, array.attrs))
        if list(axes) == [array.basename] or array.dtype.kind not in "biufc":
            others.add(key)
    if len(arrays.keys() - others - nested) == 1:
        others |= nested
    return arrays[pick(name, arrays.keys() - others, arrays.keys() & others, note)]


def _attributes(array: Any) -> dict[str, Any]:
    """xarray keeps `_FillValue` as the fill value in format 2, and a float's in Base64 in 3."""
    attributes = dict(array.attrs)
    if _AXES in attributes and array.metadata.zarr_format == 2:
        attributes.setdefault("_FillValue", array.metadata.fill_value)
    fill = attributes.get("_FillValue")
    parts: list[Any] = fill if isinstance(fill, list) else [fill]
    if all(isinstance(part, str) and part.endswith("=") for part in parts):
        dtype = "<c16" if len(parts) == 2 else "<f8"
        attributes["_FillValue"] = np.frombuffer(b"".join(map(b64decode, parts)), dtype)
    return attributes


def check_replaceable(path: Path, names: Collection[str] = ()) -> None:
    """Raise unless `path` holds one array and no more, or a group whose arrays may all go. `names`
    are those of the new arrays, if they form a group.
    """
    import zarr

    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if isinstance(old := _opened(path), zarr.Array):
        others = _strangers(path, old)
    elif old is not None and (members := _groups.replaceable(old.attrs, names)):
        others = _strangers_in_group(path, members)
    else:
        problem = "it exists and is not a zarr array, so it is not replaced"
        raise FileExistsError(errno.EEXIST, problem, str(path))
    _groups.refuse_loss(path, others, "move that out of it first")


def _opened(path: Path) -> Any:
    """The array or the group, if there is one."""
    import zarr

    try:
        return zarr.open(path, mode="r")
    except Exception:  # each codec has its own
        return None


def _strangers_in_group(path: Path, members: Collection[str]) -> Iterator[str]:
    import zarr

    for entry in path.iterdir():
        if entry.name in members and isinstance(array := _opened(entry), zarr.Array):
            yield from (f"{entry.name}/{name}" for name in _strangers(entry, array))
        elif entry.name not in _GROUP_METADATA:
            yield entry.name


def _strangers(path: Path, array: Any) -> Iterator[str]:
    """What the directory of an array holds besides its metadata and its chunks."""
    sizes = array.shards or array.chunks
    for entry in path.rglob("*"):
        name = entry.relative_to(path).as_posix()
        if entry.is_dir():
            own = bool(re.fullmatch(r"(c|\d+)(/\d+)*", name)) and not entry.is_symlink()
        else:
            index = tuple(map(int, re.findall(r"\d+", name))) if array.shape else ()
            own = name in _METADATA[array.metadata.zarr_format] or (
                len(index) == array.ndim
                and name == array.metadata.encode_chunk_key(index)
                and all(
                    at * size < n for at, size, n in zip(index, sizes, array.shape, strict=True)
                )
            )
        if not own:
            yield name


def create_group(path: Path, names: Collection[str]) -> None:
    import zarr

    zarr.create_group(path, attributes=_groups.record_of(names))


def create(path: Path, x: "da.Array") -> "tuple[da.Array, ZarrTarget]":
    """An empty array, and `x` in tiles that share none of its chunks."""
    import zarr
    from zarr.codecs import ZstdCodec

    sides = [max(1, *sizes) for sizes in x.chunks]
    if any(set(sizes[:-1]) - {side} for sizes, side in zip(x.chunks, sides, strict=True)):
        x = x.rechunk(tuple(sides))
    while prod(sides) * x.dtype.itemsize > _LARGEST_CHUNK:
        # Along an axis with several tiles, a chunk must divide them.
        free = [at for at, n in enumerate(sides) if n > 1 and (n % 2 == 0 or x.numblocks[at] == 1)]
        if not free:
            break
        axis = max(free, key=sides.__getitem__)
        sides[axis] = -(-sides[axis] // 2)
    layout: dict[str, Any] = {"shape": [*map(int, x.shape)], "chunks": [*map(int, sides)]}
    array = zarr.create_array(
        path,
        **layout,
        dtype=x.dtype,
        attributes={ALL_CHUNKS: layout},
        compressors=ZstdCodec(checksum=True),
        # Other programs show a lost chunk as this value, and delete a chunk that they fill with it.
        fill_value=np.nan if x.dtype.kind in "fc" else 0,
        config={"write_empty_chunks": True},
    )
    return x, ZarrTarget(array)
