"""Operands: where their data is, and which way round an algorithm looks at it."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import MaterializedLayer

from graphmgpu.backends import _host
from graphmgpu.backends._base import DType, HostArray, is_cupy
from graphmgpu.plan._tiling import Chunks, Layout, even
from graphmgpu.runtime._mapped import file_behind
from graphmgpu.runtime._placement import transpose_of
from graphmgpu.runtime._shared import SHARE_FROM_BYTES, SharedArray, try_sharing
from graphmgpu.runtime._site import Site
from graphmgpu.runtime._stored import Stored
from graphmgpu.runtime._window import Axes, Source

_COPY_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class Chunked:
    """The results of other tasks."""

    name: str
    chunks: tuple[Chunks, ...]
    array: da.Array | None = None  # whose graph has those tasks, unless ours does
    written: bool = False  # the results only point to the tiles, in a host array


@dataclass(frozen=True, eq=False)
class InPlace:
    """Data that each worker reads for itself."""

    source: Source


@dataclass(frozen=True, eq=False)
class Embedded:
    """An array whose blocks travel inside the graph."""

    array: Any
    local: bool = False  # the tasks run in this process, so its blocks are mere views


@dataclass(frozen=True, eq=False)
class Operand:
    data: Chunked | InPlace | Embedded
    stored_shape: tuple[int, ...]
    dtype: DType
    on_device: bool
    axes: Axes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else self.stored_shape[axis] for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def T(self) -> "Operand":
        return replace(self, axes=self.axes[::-1])

    def with_axis(self, position: int) -> "Operand":
        return replace(self, axes=(*self.axes[:position], None, *self.axes[position:]))

    def padded(self, ndim: int) -> "Operand":
        """With new leading axes, as in broadcasting."""
        return replace(self, axes=(None,) * (ndim - self.ndim) + self.axes)

    @property
    def held_itemsize(self) -> int:
        """The bytes per entry that a task keeps in its worker's memory."""
        data = self.data
        free = (
            data.written if isinstance(data, Chunked) else isinstance(data, InPlace) or data.local
        )
        return 0 if free else self.dtype.itemsize

    @property
    def layout(self) -> Layout:
        data, (rows, columns) = self.data, self.axes[-2:]
        return Layout(
            self.shape,
            tuple(
                _within(data.chunks[axis], self.stored_shape[axis])
                if isinstance(data, Chunked) and axis is not None
                else None
                for axis in self.axes
            ),
            self.held_itemsize,
            self.on_device,
            transposed=rows is not None and columns is not None and rows > columns,
        )


def _within(chunks: Chunks, extent: int) -> Chunks:
    """An operand may leave out the end of its last chunk."""
    return (*chunks[:-1], extent - sum(chunks[:-1]))


class StoredLayer(MaterializedLayer):
    """The chunks of a loaded array. Our own tasks do without them where they can."""

    array: Stored | HostArray

    def __reduce__(self) -> tuple[Any, ...]:
        return MaterializedLayer, (self.mapping, self.annotations, self.collection_annotations)


def operand(array: Any, site: Site) -> Operand:
    """Wrap a checked array, taking a snapshot of it where it could change and a copy is cheap."""
    shape, axes = tuple(map(int, array.shape)), tuple(range(len(array.shape)))
    dtype = np.dtype(array.dtype).newbyteorder("=")
    if not isinstance(array, da.Array):
        return Operand(_capture(array, dtype, site), shape, dtype, is_cupy(array), axes)
    chunks, on_device = (
        tuple(tuple(map(int, sizes)) for sizes in array.chunks),
        is_cupy(array._meta),
    )
    name = transpose_of(array)
    layer = array.dask.layers.get(name or array.name)
    if isinstance(layer, StoredLayer) and array.ndim and array.size:
        stored = layer.array
        if isinstance(stored, np.ndarray):
            return private(stored.T if name else stored, site)
        if site.shares_memory:
            whole = Operand(InPlace(stored), stored.shape, dtype, False, axes)
            return whole.T if name else whole
    if name:
        return Operand(Chunked(name, chunks[::-1], array), shape[::-1], dtype, on_device, axes).T
    return Operand(Chunked(array.name, chunks, array), shape, dtype, on_device, axes)


def private(array: HostArray, site: Site) -> Operand:
    """Wrap an array of our own, which needs no snapshot."""
    if site.clustered and site.shares_memory:
        return operand(array, site)
    return Operand(Embedded(array), array.shape, array.dtype, False, tuple(range(array.ndim)))


def _capture(array: Any, dtype: DType, site: Site) -> InPlace | Embedded:
    if is_cupy(array):
        if not site.clustered:
            return Embedded(array)  # a copy would double its device memory
        array = array.get(order="A")  # in the graph, it would give the scheduler a CUDA context
    if site.shares_memory and array.shape and (source := _where_it_lies(array)) is not None:
        return InPlace(source)
    in_memory = isinstance(array, np.ndarray)
    shape = tuple(map(int, array.shape))
    fortran = in_memory and array.ndim == 2 and array.flags.f_contiguous
    if prod(shape) * dtype.itemsize >= SHARE_FROM_BYTES:
        if site.clustered and site.shares_memory and (shared := try_sharing(shape, dtype, fortran)):
            _copy(shared.array(), array)
            return InPlace(shared.freeze())
        if not site.clustered and site.machine.cuda:
            pinned = _host.pinnable_empty(shape[::-1] if fortran else shape, dtype)
            return Embedded(_copy(pinned.T if fortran else pinned, array), local=True)
    return Embedded(np.array(array[...], dtype))


def _copy(target: HostArray, array: Any) -> HostArray:
    if isinstance(array, np.ndarray):
        _host.copy(target, np.asarray(array))
    else:  # reading makes a temporary, so read a part at a time
        edges = even(len(target), max(1, _COPY_BYTES * len(target) // target.nbytes))
        for rows in map(slice, edges, edges[1:]):
            target[rows] = array[rows]
    return target


def _where_it_lies(array: Any) -> Source | None:
    """A host array, memory map or local zarr array, in a form that this host's workers can read."""
    if isinstance(array, np.ndarray):
        shared = SharedArray.behind(array)
        return shared.freeze() if shared else file_behind(array)
    if type(getattr(array, "store", None)).__name__ != "LocalStore":
        return None
    import zarr

    # From another working directory, a relative path would read as an array of fill values.
    return zarr.open_array(array.store.root.resolve(), path=array.path, mode="r")
