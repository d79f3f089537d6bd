"""Takes a caller's array as an operand, with the value that it has at the call."""

from math import prod
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from xxhash import xxh3_128_hexdigest

from graphmgpu.backends import _host
from graphmgpu.backends._base import HostArray, Tile, is_cupy
from graphmgpu.graph._layers import unwrapped
from graphmgpu.graph._mixing import is_resident
from graphmgpu.plan._data import Chunked, Embedded, InPlace
from graphmgpu.plan._nodes import Foreign, Operation
from graphmgpu.program._dtypes import DType
from graphmgpu.program._operand import Operand
from graphmgpu.runtime.dask._arrays import array_behind
from graphmgpu.runtime.dask._context import Context
from graphmgpu.runtime.dask._graphs import is_computed, origin_of
from graphmgpu.runtime.dask._losses import require_open
from graphmgpu.runtime.dask._progress import stage
from graphmgpu.runtime.device._process import get_ready
from graphmgpu.runtime.host import _snapshots
from graphmgpu.runtime.host._checksums import Checksums
from graphmgpu.runtime.host._files import Stored, ZarrFolder
from graphmgpu.runtime.host._shared import SHARE_FROM_BYTES
from graphmgpu.runtime.host._sources import HostSource
from graphmgpu.runtime.host._watched import watched
from graphmgpu.runtime.tasks._copies import to_host
from graphmgpu.runtime.tasks._views import Source
from graphmgpu.runtime.transfer._device_snapshots import device_snapshots

#: Smaller dask arrays of NumPy chunks are sent through the scheduler, as dask does with all.
_SENT_BELOW_BYTES = 2**24
#: With no cluster, the GPU is started while an operand of this size is copied.
_PREPARED_FROM_BYTES = 2**28
#: The name of the operation that makes all tiles of a generated operand.
FROM_FUNCTION = "from-function"


class Loaded(NamedTuple):
    """The origin of an array from `load`. Our tasks read it directly where they can."""

    array: Stored | HostSource | HostArray


def operand(array: Any, context: Context, conjugates: bool = False) -> Operand:
    """Wrap a checked array as it is now. It is copied, unless a change would be noticed.

    `conjugates` says that only steps will read it, so that dask's `conj` can be left to them.
    """
    shape, dtype = tuple(map(int, array.shape)), np.dtype(array.dtype).newbyteorder("=")
    if not isinstance(array, da.Array):
        return _uncut(_capture(array, dtype, context), shape, dtype, is_cupy(array))
    data, transposed, conjugated = unwrapped(array, conjugates)
    require_open(data.node.clients)
    chunks = tuple(tuple(map(int, sizes)) for sizes in array.chunks)
    shape, chunks = (shape[::-1], chunks[::-1]) if transposed else (shape, chunks)
    stored, lazy = None, True
    if isinstance(data.node, Foreign):
        origin = origin_of(graph := data.node.graph, data.name)
        stored = origin.array if isinstance(origin, Loaded) and array.ndim and array.size else None
        lazy = not is_computed(graph, data.name)
        if stored is None and array.nbytes >= _SENT_BELOW_BYTES and context.clustered:
            whole = array_behind(graph, data.name, chunks) if context.shares_memory else None
            stored = whole if whole is not None and whole.dtype == dtype else None
    if made := made_where_read(data):
        x = made
    elif isinstance(stored, np.ndarray):
        x = private(stored, context)
    elif stored is not None and context.shares_memory:
        x = _uncut(InPlace(stored), shape, dtype, False)
    else:
        axes = tuple(range(len(shape)))
        x = Operand(data, shape, dtype, is_resident(array), axes, chunks, lazy=lazy)
    x = x.T if transposed else x
    return x.conj() if conjugated else x


def made_where_read(data: Chunked) -> Operand | None:
    """If an array is only the tiles of a generated operand, that operand."""
    node = data.node
    is_one = isinstance(node, Operation) and node.label == FROM_FUNCTION and not node.annotations
    return node.arguments[0] if is_one else None


def _uncut(
    data: InPlace | Embedded, shape: tuple[int, ...], dtype: DType, on_device: bool
) -> Operand:
    held = isinstance(data, Embedded) and data.name is not None
    return Operand(data, shape, dtype, on_device, tuple(range(len(shape))), held=held)


def private(array: HostArray, context: Context) -> Operand:
    """Wrap an array of our own, which needs no snapshot."""
    if context.clustered and context.shares_memory:
        return operand(array, context)
    return _uncut(_embedded(array, context), array.shape, array.dtype, False)


def _capture(array: Any, dtype: DType, context: Context) -> InPlace | Embedded:
    if is_cupy(array):
        if not context.clustered and (copy := _snapshots.on_device(array)) is not None:
            return Embedded(copy)
        if context.shares_devices and (
            lent := device_snapshots.of(array, context.unreachable_gpus)
        ):
            return InPlace(lent, lent.mapped)
        array = _downloaded(array)  # in the graph, it would give the scheduler a CUDA context
    if context.shares_memory and array.shape and (source := _where_it_lies(array)) is not None:
        return InPlace(source)
    large = prod(array.shape) * dtype.itemsize >= SHARE_FROM_BYTES
    if large and context.clustered and context.shares_memory:
        with stage("copying an operand"):
            if shared := _snapshots.in_shared_memory(array, dtype):
                return InPlace(HostSource(shared), shared.mapped)
    if large and not context.clustered and context.machine.cuda:
        return Embedded(_for_own_gpu(array, dtype))
    return _embedded(_snapshots.in_process(array, dtype, np.empty), context)


def _for_own_gpu(array: Any, dtype: DType) -> HostArray:
    if is_long := prod(array.shape) * dtype.itemsize >= _PREPARED_FROM_BYTES:
        get_ready()
    snapshot = _snapshots.in_process(array, dtype, _host.pinnable_empty)
    if is_long:
        get_ready(snapshot)
    return snapshot


def _downloaded(array: Tile) -> HostArray:
    """A large one goes to pinned memory that is reused, as fresh pages are slower than the bus."""
    if array.nbytes < _host.POOLED_FROM_BYTES:
        return np.asarray(array.get(order="A"))
    return np.asarray(to_host(array.T).T if array.flags.f_contiguous else to_host(array))


def _embedded(array: HostArray, context: Context) -> Embedded:
    if not (context.clustered and array.ndim and array.size):
        return Embedded(array)
    digest = xxh3_128_hexdigest(repr((array.shape, array.dtype, Checksums.of(array))).encode())
    return Embedded(array, f"operand-{digest}")


def _where_it_lies(array: Any) -> Source | None:
    """A host array, memory map or local zarr array, in a form that this host's workers can read."""
    if isinstance(array, np.ndarray):
        return watched(array)
    if type(getattr(array, "store", None)).__name__ != "LocalStore":
        return None
    return ZarrFolder.reopened(array)
