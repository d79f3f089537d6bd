"""Start the scheduler and the workers of one host. Over TCP they listen on loopback alone."""

import multiprocessing
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import LocalCluster

from graphmgpu.cluster._roster import Seat
from graphmgpu.cluster._settings import DEFAULT_DASHBOARD, Settings
from graphmgpu.plan._machine import GPU_LANES, stored_bytes

_BLAS_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def launch(seats: Sequence[Seat], settings: Settings) -> LocalCluster:
    """Workers are named by their positions in `seats`."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        # This is a worker importing the user's script. Going on would hang it, and its parent.
        raise SystemExit('create gm.Cluster under `if __name__ == "__main__":` in your script')
    dashboard = settings.dashboard
    options = {
        "n_workers": len(seats),
        "memory_limit": seats[0].host_limit,
        "host": "127.0.0.1",
        # With no address, the scheduler would serve HTTP on every interface.
        "dashboard_address": dashboard or "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": dashboard is not None},
    }
    with _environment_restored(), warnings.catch_warnings():
        if dashboard == DEFAULT_DASHBOARD:
            warnings.filterwarnings("ignore", "Port .* is already in use")
        if seats[0].gpu is not None:
            return _launch_on_gpus(seats, options | _transport(settings))
        # One task at a time on each worker, whose BLAS then uses that worker's share of the cores.
        threads = max(1, CPU_COUNT // len(seats))
        prefix = "distributed.nanny.pre-spawn-environ"
        environment = dask.config.get(prefix) | dict.fromkeys(_BLAS_THREADS, threads)
        with dask.config.set({prefix: environment}):
            return LocalCluster(threads_per_worker=1, processes=True, **options)


def _transport(settings: Settings) -> dict[str, Any]:
    if settings.protocol == "tcp":
        return {}
    # With no transport named, UCX uses all that it finds.
    return {"protocol": "ucx"} | ({} if settings.peer_access else {"enable_nvlink": False})


@contextmanager
def _environment_restored() -> Iterator[None]:
    """A nanny passes variables to its worker by setting them here, where they would limit the
    BLAS of every process that the user starts later.
    """
    names = list(dask.config.get("distributed.nanny.pre-spawn-environ"))
    before = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)


def _launch_on_gpus(seats: Sequence[Seat], options: dict[str, Any]) -> LocalCluster:
    from dask_cuda import LocalCUDACluster

    from graphmgpu.runtime._spill import Store

    devices = list(dict.fromkeys(seat.gpu.id for seat in seats if seat.gpu))

    class SharingCUDACluster(LocalCUDACluster):  # type: ignore[misc]
        """dask-cuda names each worker after its device, which allows only one on each."""

        def new_worker_spec(self) -> dict[int, Any]:
            name = next(name for name in count() if name not in self.worker_spec)
            seat = seats[name % len(seats)]
            assert seat.gpu is not None
            # Ask for the spec that dask-cuda would make if this were the only free device.
            view = SimpleNamespace(**vars(self))
            view.worker_spec = set(devices) - {seat.gpu.id}
            limits = {
                "device_memory_limit": stored_bytes(seat.budget),
                "memory_limit": seat.host_limit,
            }
            view.data = lambda _device: (Store, limits)
            spec = LocalCUDACluster.new_worker_spec(view)[seat.gpu.id]
            # By default CUDA has 8 queues, and streams that share one wait for each other.
            queues = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "32")
            spec["options"]["env"]["CUDA_DEVICE_MAX_CONNECTIONS"] = queues
            return {name: spec}

    cluster: LocalCluster = SharingCUDACluster(
        CUDA_VISIBLE_DEVICES=devices, threads_per_worker=GPU_LANES, **options
    )
    return cluster
