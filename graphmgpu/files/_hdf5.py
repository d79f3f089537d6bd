"""HDF5 files, and the formats that are built on them: netCDF-4, MATLAB's v7.3, AnnData, 10x."""

import os
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from graphmgpu.files import _cells, _conventions, _netcdf4
from graphmgpu.files._choices import Choices, pick
from graphmgpu.files._matlab import NUMBERS, checked_sparse
from graphmgpu.files._numpy import mapped
from graphmgpu.files._problems import BadFile, Note, quoted, require_memory
from graphmgpu.runtime.host._encoded import (
    Hdf5Dataset,
    h5py_module,
    in_hdf5,
    is_being_written,
    is_other_locking,
    matlab_numbers,
    require_read_only,
    version_of,
)
from graphmgpu.runtime.host._files import await_tick


def read(path: Path, choices: Choices, note: Note, netcdf: bool = False) -> Any:
    def array_in(file: Any) -> Any:
        require_read_only(file)
        name = "X" if choices.name is None and _cells.is_anndata(file) else choices.name
        require_read_only(node := _chosen(file, name, note))  # it may be in another file
        return _array(node, choices.unpack, note, netcdf)

    try:
        return in_hdf5(path, array_in)
    except OSError as error:
        if is_being_written(error):
            raise BadFile("it is open for writing; close it first") from None
        raise


def _class_of(node: Any) -> str | None:
    """What MATLAB calls it, if MATLAB wrote it."""
    found = node.attrs.get("MATLAB_class")
    return None if found is None else _conventions.text_of(found)


def _followed(group: Any, name: str) -> Any:
    """None if a link leads nowhere."""
    try:
        return group[name]
    except (KeyError, RuntimeError) as error:  # the second is for a loop of soft links
        if is_other_locking(error) or isinstance(
            group.get(name, getlink=True), h5py_module().HardLink
        ):
            raise
    return None


def _is_array(node: Any) -> bool:
    if node is None:
        return False
    if hasattr(node, "shape"):
        return True
    return "MATLAB_sparse" in node.attrs or _cells.is_sparse(node) or _cells.is_column(node)


def _members(group: Any, prefix: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """The arrays at any depth, with the groups before them. Links may form a loop. A link to a
    file that cannot be opened gives None.
    """
    seen.add(group.id)
    yield prefix, group
    for key in group:
        if key in ("#refs#", "#subsystem#"):  # MATLAB's own
            continue
        if _is_array(node := _followed(group, key)):
            yield prefix + key.removeprefix("_nc4_non_coord_"), node
        elif node is None and hasattr(group.get(key, getlink=True), "filename"):
            yield prefix + key, None
        elif hasattr(node, "items") and node.id not in seen:
            if "OCTAVE_NEW_FORMAT" in node.attrs:
                raise BadFile("it is in Octave's own layout of HDF5; write it with save -v7")
            yield from _members(node, f"{prefix}{key}/", seen)


def _chosen(file: Any, name: str | None, note: Note) -> Any:
    nodes: dict[str, Any] = {}
    others: set[str] = set()
    for key, node in _members(file, "", set()):
        if node is None:
            nodes[key] = node
            continue
        others.update(_conventions.described_by(key, node.attrs))
        if not key or key.endswith("/") or _netcdf4.is_only_a_dimension(node):
            continue
        key = key.replace("/", ".") if _class_of(node) else key
        nodes[key] = node
        if not _holds_numbers(node) or getattr(node, "is_scale", False):
            others.add(key)
    if name and (path := name.strip("/")) not in nodes:  # a group is listed under one of its names
        with suppress(KeyError, RuntimeError):
            if _is_array(node := file[name]) and not _netcdf4.is_only_a_dimension(node):
                nodes[path] = node
    others.update(key for key, node in nodes.items() if node is None)
    if counts := {key for key, node in nodes.items() if _cells.is_10x(node)}:
        others = nodes.keys() - counts  # as the estimates that CellBender adds
    key = pick(name, nodes.keys() - others, nodes.keys() & others, note)
    if (node := nodes[key]) is None:
        link = file.get(key, getlink=True)
        place = f"{link.filename}:{link.path}"
        raise BadFile(f"{quoted(key)} is a link to {place!r}, which is missing or being written")
    if not _holds_numbers(node):
        held = _cells.text_in(node) if _cells.is_column(node) else _class_of(node)
        held = held or ("nothing" if node.shape is None else node.dtype)
        raise BadFile(f"{quoted(key)} holds {held}, not numbers")
    return node


def _holds_numbers(node: Any) -> bool:
    if (matlab := _class_of(node)) is not None:
        return matlab in NUMBERS
    if _cells.is_column(node):
        return _cells.text_in(node) is None
    if not hasattr(node, "shape"):
        return True  # a sparse matrix
    return node.shape is not None and node.dtype.kind in "biufc"


def _array(node: Any, unpack: bool | None, note: Note, netcdf: bool) -> Any:
    if "MATLAB_sparse" in node.attrs:
        return _sparse(node)
    if _cells.is_column(node):
        return _cells.column(node)
    if not hasattr(node, "shape"):
        return _cells.sparse(node, note)
    if (matlab := _class_of(node)) is None:
        packing = {key: node.attrs[key] for key in _conventions.PACKING if key in node.attrs}
        if not (netcdf or _netcdf4.is_variable(node)):
            return _conventions.noted(_stored(node, node.dtype, node.shape), packing, unpack, note)
        shape, fill = _netcdf4.shape_of(node), _conventions.fill_of(node.dtype, packing)
        stored, gaps = _stored(node, node.dtype, shape, fill=fill), _netcdf4.has_gaps(node, shape)
        return _conventions.unpacked(stored, packing, unpack, netcdf=True, gaps=gaps)
    if node.attrs.get("MATLAB_empty"):  # its entries are its shape
        return np.zeros(0, NUMBERS[matlab]).reshape(tuple(map(int, node[...].ravel())))
    dtype = matlab_numbers(np.empty(0, node.dtype)).dtype
    dtype = np.dtype(bool) if matlab == "logical" else dtype
    return _stored(node, dtype, node.shape[::-1], transposed=True)


def _stored(
    dataset: Any, dtype: Any, shape: tuple[int, ...], transposed: bool = False, fill: Any = 0
) -> Any:
    h5py, way = h5py_module(), -1 if transposed else 1
    if dataset.is_virtual or dataset.external:  # a part that is missing would read as zeros
        raise BadFile("its entries lie in other files; load those, or copy it into one")
    path = Path(os.path.realpath(dataset.file.filename))
    await_tick((status := path.stat()).st_mtime_ns)
    plain = dataset.id.get_type() == h5py.h5t.py_create(dtype) and dataset.chunks is None
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() == dataset.nbytes else None
    if 0 in shape or (plain and offset is not None):  # faster than HDF5, which takes a lock
        return mapped(path, status, offset or 0, shape, dtype, transposed)
    settings = dataset.id.get_create_plist()
    for number, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            raise BadFile(f"it is compressed by HDF5's filter {number}; install hdf5plugin")
    require_memory(prod(dataset.chunks or ()) * dtype.itemsize, "one of its chunks")
    chunks = dataset.chunks and dataset.chunks[::way]
    native = np.dtype(dtype.str).newbyteorder("=")
    # Its `name` is the way that led here, which in the file behind a link may mean another array.
    name = dataset.file[dataset.ref].name
    return Hdf5Dataset(str(path), version_of(status), shape, native, chunks, name, transposed, fill)


def _sparse(group: Any) -> Any:
    """Compressed columns. A matrix of zeros has only their starts."""
    require_memory(2 * sum(part.nbytes for part in group.values()), "its entries")
    height, values = int(group.attrs["MATLAB_sparse"]), group.get("data", np.empty(0))[...].ravel()
    # HDF5 narrows the indices as it reads, and clips those that are too large, so they stay wrong.
    index = "i4" if max(height, len(values), group["jc"].size) < 2**31 - 1 else "i8"
    starts = group["jc"].astype(index)[...].ravel()
    rows = group["ir"].astype(index)[...].ravel() if "ir" in group else np.empty(0, index)
    parts = matlab_numbers(values), rows, starts
    return checked_sparse(parts, (height, len(starts) - 1), _class_of(group) == "logical")
