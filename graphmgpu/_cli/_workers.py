"""What computes a command's job: a cluster, or on a lone GPU the command's own process."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import scipy.sparse
from distributed.system import MEMORY_LIMIT

from graphmgpu.backends._discovery import Gpu, survey
from graphmgpu.cluster._cluster import Cluster
from graphmgpu.cluster._devices import obstacle_here
from graphmgpu.cluster._reading import LoadedSettings
from graphmgpu.runtime.device._process import get_ready

#: Without a cluster nothing can spill, so the operands may fill only this part of each memory.
_MOST_OF_MEMORY = 0.25


@contextmanager
def workers_for(source: LoadedSettings, gpu: Gpu | None) -> Iterator[object]:
    """Gives what the closing line names. `gpu` is that of `own_gpu`."""
    if gpu:
        get_ready()
        yield f"this process on {gpu.name}"
        return
    with Cluster(source) as cluster:  # type: ignore[arg-type]
        if not source.settings.scheduler:  # the command itself reports a task's failure
            cluster.client.run(logging.getLogger("distributed.worker").setLevel, logging.CRITICAL)
        yield cluster


def own_gpu(source: LoadedSettings, operands: Iterable[Any]) -> Gpu | None:
    """The one on which this process computes, if any. A cluster takes seconds to start and to stop,
    and with default settings one GPU gains from it only the room to spill.
    """
    if source.settings.model_fields_set:
        return None
    size = sum(
        (x.nnz if scipy.sparse.issparse(x) else prod(x.shape)) * x.dtype.itemsize for x in operands
    )
    match survey():
        case [Gpu() as gpu] if size <= _MOST_OF_MEMORY * min(MEMORY_LIMIT, gpu.free or 0):
            return None if obstacle_here() else gpu
    return None
