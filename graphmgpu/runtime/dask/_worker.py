"""The worker plugin, and what a worker reports about itself."""

import asyncio
import socket
from collections.abc import Collection
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dask.typing import Key
from distributed import Worker, WorkerPlugin
from distributed.system import MEMORY_LIMIT

from graphmgpu.backends import _driver, _notices
from graphmgpu.backends._discovery import Gpu, gpu_at, passed_over
from graphmgpu.backends._host import private_pool
from graphmgpu.program._machine import DEFAULT_SHARE, GPU_LANES, Machine
from graphmgpu.runtime.dask import _serialization
from graphmgpu.runtime.dask._hooks import Hooks
from graphmgpu.runtime.dask._settings import settings_of
from graphmgpu.runtime.dask._urgency import start_tasks_by_priority
from graphmgpu.runtime.device import _process, _speed
from graphmgpu.runtime.device._gpu_lock import GpuLock
from graphmgpu.runtime.host._shared import shared_pool
from graphmgpu.runtime.transfer import _probe

_CONTEXT_SECONDS = 300  # CuPy may first have to be read from a slow shared disk

hooks: WeakKeyDictionary[Worker, Hooks] = WeakKeyDictionary()


class WorkerSetup(WorkerPlugin):
    """Gives a worker its backend, budget and routes. dask-cuda's workers compute on their GPU."""

    name = "graphmgpu-setup"
    idempotent = True

    def setup(self, worker: Worker) -> None:
        cuda, settings = _is_dask_cuda(worker), settings_of(worker)
        spill_one = getattr(worker.data, "spill_one", None)
        gpu_lock = GpuLock(settings.lock) if settings.lock else None
        role = cuda, settings.budget, spill_one, gpu_lock, machine_of(worker), settings.peer_access
        _process.configure(_process.ProcessRole(*role))
        _serialization.install()
        start_tasks_by_priority()
        hooks[worker] = Hooks(worker, cuda, settings)
        if worker.nanny:  # it has a process to itself
            _notices.redirect(partial(_warn_clients, worker))
            shared_pool.limit = _host_limit(worker) // 8
            private_pool.limit = _host_limit(worker) // (4 if cuda else 8)  # pinning anew is slow

    def teardown(self, worker: Worker) -> None:
        if installed := hooks.pop(worker, None):
            installed.remove()
        _notices.redirect(None)
        _process.configure(None)  # the worker may have lived in the client's process


def _warn_clients(worker: Worker, topic: str, message: str) -> None:
    worker.log_event(_notices.TOPIC, (topic, message))


def _is_dask_cuda(worker: Worker) -> bool:
    return any(preload.name == "dask_cuda.initialize" for preload in worker.preloads)


def _host_limit(worker: Worker) -> int:
    return int(worker.memory_manager.memory_limit or MEMORY_LIMIT)


class Report(NamedTuple):
    name: str
    host: str
    model: str
    gpu: str | None  # its UUID
    machine: Machine  # of this worker alone
    shares_memory: bool
    reads_peers: bool
    misplaced: str | None  # the error, if it is on another GPU than it was given


@cache
def _gpus() -> tuple[Gpu, Gpu | None]:
    """The GPU that CUDA has given this worker, and the one that it should have if that differs."""
    _driver.start()
    actual = gpu_at(0)
    assert actual is not None
    return actual, passed_over(actual)


def _misplacement(worker: Worker) -> str | None:
    actual, meant = _gpus()
    if meant is None:
        return None
    return (
        f"worker {worker.name} on {socket.gethostname()} should use {meant}, but CUDA has put it "
        f"on {actual}, as CUDA was initialized before dask set CUDA_VISIBLE_DEVICES; start the "
        "workers with gm.Cluster, or move whatever touches CUDA when your script is imported, such "
        'as torch.cuda.is_available(), under `if __name__ == "__main__":`'
    )


def machine_of(worker: Worker) -> Machine:
    cuda, host_limit = _is_dask_cuda(worker), _host_limit(worker)
    budget = settings_of(worker).budget
    if cuda and budget is None:
        # On the user's own cluster, the point at which dask-cuda spills stands for the budget.
        spill_at = getattr(getattr(worker.data, "device_buffer", None), "n", None)
        budget = int(spill_at or DEFAULT_SHARE * _gpus()[0].memory)
    budget = int(budget or DEFAULT_SHARE * host_limit)
    lanes = GPU_LANES if cuda else worker.state.nthreads
    streams, arithmetic = hasattr(worker.data, "spill_one"), settings_of(worker).arithmetic
    return Machine(
        1, cuda, budget, host_limit, lanes, streams_spilled=streams, arithmetic=arithmetic
    )


def report(challenge: tuple[Any, ...], dask_worker: Worker) -> Report:
    gpu = _gpus()[0] if _is_dask_cuda(dask_worker) else None
    return Report(
        str(dask_worker.name),
        socket.gethostname(),
        gpu.name if gpu else _speed.processor(),
        gpu.uuid if gpu else None,
        machine_of(dask_worker),
        _probe.passes(*challenge),
        _process.reads_peers(),
        _misplacement(dask_worker) if gpu else None,
    )


async def context_failure(dask_worker: Worker) -> str | None:
    """Why this worker cannot use its GPU. dask-cuda only logs that, and starts it all the same."""
    try:
        await asyncio.wait_for(asyncio.to_thread(_process.require_context), _CONTEXT_SECONDS)
    except TimeoutError:
        return _process.gpu_failure(f"CUDA has not answered in {_CONTEXT_SECONDS} s")
    except ImportError as error:
        return f"CuPy cannot be imported ({error}); install graphmgpu's extra cu12 or cu13"
    except RuntimeError as error:
        return str(error)
    return _misplacement(dask_worker)


class MemoryUse(NamedTuple):
    in_use: int  # bytes of the device
    has: list[Key]
    spilled: list[Key]
    capped: bool  # the budget is enforced


def memory_use(keys: Collection[Key], dask_worker: Worker | None = None) -> MemoryUse:
    """What this worker or process holds. Only `keys` are listed in `has` and `spilled`."""
    own, store = _process.device(), dask_worker.data if dask_worker else None
    meant, there = getattr(store, "device_keys", ()), getattr(store, "device", ())
    spilled = [key for key in keys if key in meant and key not in there]
    own.drain()
    has = [key for key in keys if store is not None and key in store]
    return MemoryUse(own.bytes_in_use, has, spilled, own.budget is not None)


def drain() -> None:
    """Wait until this worker's device has done the work of every task that has returned."""
    (own := _process.device()).drain()
    own.backend.await_others()


async def time_route(sender: str, size: int, dask_worker: Worker) -> tuple[str, str, float]:
    """The route from a sender to this worker, the reason for it, and its bytes per second."""
    links = hooks[dask_worker].links
    rate = await links.rate_from(sender, size)  # which may find that a route has failed
    return *await links.route_from(sender), rate
