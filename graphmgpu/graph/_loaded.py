"""A loaded array as a dask array, which our operations see through.

It has a task for each chunk, for dask's functions. Our operations skip those, and read panels from
the file.
"""

import uuid
from itertools import count, product
from math import prod
from typing import Any

import numpy as np
from dask.array.core import normalize_chunks, slices_from_chunks

from graphmgpu.backends._base import HostArray
from graphmgpu.graph._array import Array
from graphmgpu.graph._operand import Loaded
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.dask._graphs import Task, new_graph
from graphmgpu.runtime.dask._placement import Placed, PlacedTask
from graphmgpu.runtime.host._encoded import ParquetColumns
from graphmgpu.runtime.host._files import ArrayFile, Stored, read_block
from graphmgpu.runtime.host._sources import HostSource
from graphmgpu.runtime.host._watched import watched_file
from graphmgpu.runtime.tasks._copies import host_copy

_LARGEST_CHUNK = 2**27  # bytes
#: The size limit of an array in a file. A zarr array can claim any shape without storing chunks.
MOST_BYTES = 2**44


def lazy(array: Stored | HostSource | HostArray) -> Array:
    name, dtype = f"load-{uuid.uuid4().hex}", array.dtype.newbyteorder("=")
    machine = (context := context_of(current_client())).machine
    array = watched_file(array, context.shares_memory) if isinstance(array, ArrayFile) else array
    limit = min(_LARGEST_CHUNK, machine.host_limit // 32, machine.budget // 32)
    # However small the workers, a huge array gets no more chunks than it would on large ones.
    limit = max(limit, prod(array.shape) * dtype.itemsize // (MOST_BYTES // _LARGEST_CHUNK))
    wanted = "auto" if prod(array.shape) else -1
    chunks = normalize_chunks(wanted, array.shape, limit, dtype, getattr(array, "chunks", None))
    keys = product([name], *(range(len(sizes)) for sizes in chunks))
    boxes = dict(zip(keys, slices_from_chunks(chunks), strict=True))
    tasks: dict[Any, Any]
    if isinstance(array, np.ndarray):
        array = array.astype(dtype, copy=False)
        tasks = {key: array[(*box, ...)] for key, box in boxes.items()}
        if array.ndim:  # other results read it too, and the user's function may write to a chunk
            copy = host_copy if array.flags.c_contiguous else np.copy
            tasks = {key: Task(key, copy, chunk) for key, chunk in tasks.items()}
    elif isinstance(array, HostSource):  # the scheduler holds a lease only for placed tasks
        places = (
            Placed(read_block, at % machine.workers, None, (array,), local=True) for at in count()
        )
        tasks = {key: PlacedTask(key, next(places), array, box) for key, box in boxes.items()}
    else:
        tasks = {key: Task(key, read_block, array, box) for key, box in boxes.items()}
    # An operation that read thin panels of a Parquet file would decode a row group for each.
    origin = None if isinstance(array, ParquetColumns) else Loaded(array)
    graph = new_graph(name, tasks, {}, origin)
    return Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
