"""The devices of this process, made when the first task needs them."""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from threading import Lock
from typing import NamedTuple

from dask.utils import format_bytes

from graphmgpu.backends import _driver
from graphmgpu.backends._base import HostArray
from graphmgpu.backends._cpu import CpuBackend
from graphmgpu.backends._discovery import Gpu, too_old, usable_gpu, visible_gpus
from graphmgpu.program._machine import Machine
from graphmgpu.runtime.device._device import Device
from graphmgpu.runtime.device._gpu_lock import GpuLock


class ProcessRole(NamedTuple):
    """The settings of the worker that runs in this process."""

    cuda: bool
    budget: int | None = None  # bytes of its device that it may use
    spill_one: Callable[[], bool] | None = None
    gpu_lock: GpuLock | None = None  # if other workers have the same GPU
    machine: Machine | None = None  # of this worker alone
    peer_access: bool = True


_lock = Lock()
_devices: dict[int, Device] = {}  # 0 is the CPU, and a GPU is at its ordinal plus 1
_role: ProcessRole | None = None


def configure(role: ProcessRole | None) -> None:
    global _role
    with _lock:
        _role = role
        if role and role.cuda in _devices and _devices[role.cuda].budget != role.budget:
            del _devices[role.cuda]
    if is_gpu_worker():
        gpu_ordinal()


def own_machine() -> Machine | None:
    """If this process is a worker, what its own plans are made for."""
    return _role.machine if _role else None


def gpu_lock() -> GpuLock | None:
    return _role.gpu_lock if _role else None


def _spill_one() -> bool:
    return bool(_role and _role.spill_one and _role.spill_one())


@cache
def usable_gpus() -> list[Gpu]:
    """Those on which this process could compute, in no particular order."""
    return visible_gpus() if find_spec("cupy") else []


def gpu_ordinal() -> int:
    """CUDA's number for the GPU on which this thread computes, which is its current one.

    A GPU worker has only its first. If the user's code has chosen another, that is undone.
    """
    if len(usable_gpus()) < 2:
        return 0
    if is_gpu_worker():
        _driver.select(0)
    return _driver.current_ordinal()


def memory_left_by_others() -> int:
    """Of this thread's GPU. It is never under an eighth, as other programs may soon let go."""
    gpu, cupy = usable_gpu(), sys.modules.get("cupy")
    assert gpu is not None
    # Asking the pool would start CUDA, if nothing has yet.
    own = int(cupy.get_default_memory_pool().total_bytes()) if cupy and _driver.uuids() else 0
    return max((gpu.free or 0) + own, gpu.memory // 8)


def is_gpu_worker() -> bool:
    return bool(_role and _role.cuda)


def reads_peers() -> bool:
    """Whether this is a worker that may map the device memory of other processes."""
    return bool(_role and _role.cuda and _role.peer_access)


def computes_on_gpu() -> bool:
    return _role.cuda if _role else bool(usable_gpus())


def device(needs_cuda: bool = False) -> Device:
    """The device for a task: this worker's own kind, unless the task must make CuPy tiles."""
    own_cuda, budget = computes_on_gpu(), _role.budget if _role else None
    cuda = own_cuda or needs_cuda
    key = gpu_ordinal() + 1 if cuda else 0
    with _lock:
        if key not in _devices:
            _devices[key] = _new_device(cuda, budget if cuda == own_cuda else None)
        return _devices[key]


def start_cuda() -> None:
    """Make the context of this thread's GPU in the background. Unlike `get_ready` it imports
    nothing, so it can run beside any import.
    """
    _preparer(os.getpid()).submit(_driver.make_context, gpu_ordinal())


def get_ready(array: HostArray | None = None) -> None:
    """Start this thread's GPU in the background, and pin an array that it will read. That takes as
    long as the copies of large operands, which the caller makes meanwhile. An error is dropped, as
    the first task meets it again.
    """

    def prepare(ordinal: int) -> None:
        _driver.start()
        _driver.select(ordinal)
        backend = device().backend
        if array is not None:
            backend.pin(array)

    _preparer(os.getpid()).submit(prepare, gpu_ordinal())


@cache
def _preparer(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "graphmgpu-prepare")


def device_fault() -> str | None:
    """Why this process can compute no more, if it has begun to."""
    own = _devices.get(is_gpu_worker())
    return own.backend.fault() if own else None


def _new_device(cuda: bool, budget: int | None) -> Device:
    if not cuda:
        return Device(CpuBackend(), budget)
    if (gpu := usable_gpu()) and (refusal := too_old(gpu)):
        raise RuntimeError(f"{refusal}, or set CUDA_VISIBLE_DEVICES= to do without it")
    from graphmgpu.backends._cuda._backend import CudaBackend

    with _naming_the_gpu():
        return Device(CudaBackend(), budget, _spill_one, partial(_driver.select, gpu_ordinal()))


def require_context() -> None:
    """Raise unless CUDA works in this process."""
    with _naming_the_gpu():
        from graphmgpu.backends._cuda._memory import free_bytes

        free_bytes()


def gpu_failure(cause: object) -> str:
    """CUDA's own errors say neither which GPU they are about, nor what to do."""
    gpu = usable_gpu()
    free = f", with {format_bytes(gpu.free)} free," if gpu and gpu.free is not None else ""
    return (
        f"{gpu or 'the GPU'} of {socket.gethostname()}{free} cannot be used: {cause}; see in "
        "nvidia-smi whether other programs hold it, or its compute mode allows only one process"
    )


@contextmanager
def _naming_the_gpu() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # as all of CUDA's are in CuPy
        raise RuntimeError(gpu_failure(error)) from error
