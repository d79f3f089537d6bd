"""Start a scheduler in this process, and the workers of this host."""

import multiprocessing
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from distributed import LocalCluster

from graphmgpu._imports import import_arrays
from graphmgpu.cluster import _workers
from graphmgpu.cluster._roster import WorkerSpec
from graphmgpu.cluster._scheduler import UNSEEN_HTTP, require_port, scheduler_options, started
from graphmgpu.cluster._scratch import scratch_folder
from graphmgpu.cluster._settings import ConfigError, Settings
from graphmgpu.cluster._tls import security
from graphmgpu.cluster._values import LOOPBACK, is_loopback
from graphmgpu.program._machine import GPU_LANES
from graphmgpu.runtime.dask._clusters import await_workers, cuda_cluster, patient
from graphmgpu.runtime.dask._interrupts import interrupts_held
from graphmgpu.runtime.dask._settings import WorkerSettings
from graphmgpu.runtime.dask._spawning import cpu_environment


def launch(specs: Sequence[WorkerSpec], settings: Settings, stack: ExitStack) -> LocalCluster:
    """Workers are named by their positions in `specs`."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        # This is a worker importing the user's script. Going on would hang it, and its parent.
        raise SystemExit('create gm.Cluster under `if __name__ == "__main__":` in your script')
    if multiprocessing.current_process().daemon:
        raise ConfigError(
            "this process is daemonic, as those of a multiprocessing.Pool are, so Python lets it "
            "start no workers; use concurrent.futures.ProcessPoolExecutor in place of the pool, "
            "join a running cluster with the key scheduler, or compute with no cluster"
        )
    host = settings.host or LOOPBACK
    require_port(host, settings.port)
    worker_settings = _workers.settings_of(specs, settings, stack)
    scratch = {"local_directory": scratch_folder()}
    options: dict[str, Any] = {
        "n_workers": len(specs),
        "memory_limit": specs[0].host_limit,
        "protocol": settings.scheme,
        "host": host,
        "security": security(settings),
        "scheduler_kwargs": scheduler_options(settings, host) | scratch,
        # With none, a worker serves HTTP at its own address.
        "worker_dashboard_address": None if is_loopback(host) else UNSEEN_HTTP,
    }
    if specs[0].gpu is None:
        kind, own = LocalCluster, {"threads_per_worker": 1, "plugins": worker_settings[:1]}
        own["env"] = cpu_environment()
    else:
        kind, own = (
            _on_gpus(specs, worker_settings, settings.scheme),
            {"threads_per_worker": GPU_LANES},
        )
        own |= _workers.cuda_options(settings)
        own["CUDA_VISIBLE_DEVICES"] = [*dict.fromkeys(_workers.device_ids(specs))]
    with interrupts_held(), _workers.spawning(specs):
        cluster = started(patient(kind), **options, **own, **scratch)
        stack.callback(cluster.close)
    import_arrays()  # every call needs them, and they take as long as the workers
    await_workers(cluster)
    return cluster


def _on_gpus(
    specs: Sequence[WorkerSpec], settings: Sequence[WorkerSettings], scheme: str
) -> type[LocalCluster]:
    def tailor(at: int, options: dict[str, Any]) -> None:
        _workers.tailor(specs[at], specs, settings[at], options, options["env"], scheme)

    return cuda_cluster(_workers.device_ids(specs), tailor)
