"""Start a scheduler in this process, and the workers of this host."""

import multiprocessing
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace
from typing import Any

from distributed import LocalCluster
from distributed.deploy.cluster import Cluster

from graphmgpu.cluster import _seating
from graphmgpu.cluster._roster import Seat
from graphmgpu.cluster._scheduler import UNSEEN_HTTP, require_port, scheduler_options, started
from graphmgpu.cluster._settings import Settings
from graphmgpu.cluster._tls import security
from graphmgpu.cluster._values import LOOPBACK, is_loopback
from graphmgpu.plan._machine import GPU_LANES
from graphmgpu.runtime._terms import Terms


def launch(seats: Sequence[Seat], settings: Settings, stack: ExitStack) -> LocalCluster:
    """Workers are named by their positions in `seats`."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        # This is a worker importing the user's script. Going on would hang it, and its parent.
        raise SystemExit('create gm.Cluster under `if __name__ == "__main__":` in your script')
    host = settings.host or LOOPBACK
    require_port(host, settings.port)
    terms = _seating.terms_of(seats, settings, stack)
    options: dict[str, Any] = {
        "n_workers": len(seats),
        "memory_limit": seats[0].host_limit,
        "protocol": settings.scheme,
        "host": host,
        "security": security(settings),
        "scheduler_kwargs": scheduler_options(settings, host),
        # With none, a worker serves HTTP at its own address.
        "worker_dashboard_address": None if is_loopback(host) else UNSEEN_HTTP,
    }
    if seats[0].gpu is None:
        kind, own = LocalCluster, {"threads_per_worker": 1, "plugins": terms[:1]}
    else:
        kind, own = _on_gpus(seats, terms), {"threads_per_worker": GPU_LANES}
        own |= {"CUDA_VISIBLE_DEVICES": _seating.device_ids(seats), **_seating.transport(settings)}
    with _seating.spawning(seats):
        cluster = started(_patient(kind), **options, **own)
    stack.callback(cluster.close)
    return cluster


def _patient(kind: type[LocalCluster]) -> type[LocalCluster]:
    class PatientCluster(kind):  # type: ignore[misc, valid-type]
        def _update_worker_status(self, op: str, message: Any) -> None:
            """dask gives up on a worker whose restart takes 15 s, as one on a busy GPU may."""
            Cluster._update_worker_status(self, op, message)

    return PatientCluster


def _on_gpus(seats: Sequence[Seat], terms: Sequence[Terms]) -> type[LocalCluster]:
    from dask_cuda import LocalCUDACluster

    class SharingCUDACluster(LocalCUDACluster):  # type: ignore[misc]
        """dask-cuda names each worker after its device, which allows only one on each."""

        def new_worker_spec(self) -> dict[int, Any]:
            name = next(name for name in count() if name not in self.worker_spec)
            seat = seats[name % len(seats)]
            assert seat.gpu is not None
            # Ask for the spec that dask-cuda would make if this were the only free device.
            view = SimpleNamespace(**vars(self))
            view.worker_spec = set(_seating.device_ids(seats)) - {seat.gpu.id}
            spec = LocalCUDACluster.new_worker_spec(view)[seat.gpu.id]
            options = spec["options"]
            _seating.tailor(seat, terms[name % len(seats)], options, options["env"])
            return {name: spec}

    return SharingCUDACluster
