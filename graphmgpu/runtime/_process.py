"""The devices of this process, made when the first task needs them."""

from collections.abc import Callable
from functools import cache
from threading import Lock

from graphmgpu.backends._base import DType, Tile
from graphmgpu.backends._cpu import CpuBackend
from graphmgpu.backends._discovery import Gpu, usable_gpu
from graphmgpu.runtime._device import Device

_lock = Lock()
_devices: dict[bool, Device] = {}
_settings: tuple[bool, int | None] | None = None
_spill_one: Callable[[], bool] | None = None


def configure(cuda: bool, budget: int | None, spill_one: Callable[[], bool] | None = None) -> None:
    """Say what this worker computes on, how many bytes it may use there, and how it makes room."""
    global _settings, _spill_one
    with _lock:
        _settings, _spill_one = (cuda, budget), spill_one
        if cuda in _devices and _devices[cuda].budget != budget:
            del _devices[cuda]


def unconfigure() -> None:
    global _settings, _spill_one
    _settings = _spill_one = None


@cache
def own_gpu() -> Gpu | None:
    """The GPU that tasks use when they run in this process without a cluster."""
    return usable_gpu()


def device(needs_cuda: bool = False) -> Device:
    """The device for a task: this worker's own kind, unless the task must make CuPy tiles."""
    own_cuda, budget = _settings or (own_gpu() is not None, None)
    cuda = own_cuda or needs_cuda
    with _lock:
        if cuda not in _devices:
            _devices[cuda] = _new_device(cuda, budget if cuda == own_cuda else None)
        return _devices[cuda]


def _new_device(cuda: bool, budget: int | None) -> Device:
    if not cuda:
        return Device(CpuBackend(), budget)
    from graphmgpu.backends._cuda._backend import CudaBackend

    return Device(CudaBackend(), budget, lambda: _spill_one is not None and _spill_one())


def cupy_meta(ndim: int, dtype: DType) -> Tile:
    from graphmgpu.backends._cuda._backend import meta

    return meta(ndim, dtype)
