"""The workers of this host, for a scheduler that runs elsewhere."""

import asyncio
import logging
import os
import socket
import uuid
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any, Self

from distributed import Nanny
from distributed.comm import get_address_host
from distributed.core import Status
from distributed.utils import get_ip

from graphmgpu.cluster import _workers
from graphmgpu.cluster._joining import reach
from graphmgpu.cluster._roster import WorkerSpec
from graphmgpu.cluster._scheduler import UNSEEN_HTTP, require_port
from graphmgpu.cluster._scratch import scratch_folder
from graphmgpu.cluster._settings import ConfigError, Settings
from graphmgpu.cluster._tls import security
from graphmgpu.cluster._values import EVERY_INTERFACE
from graphmgpu.program._machine import GPU_LANES
from graphmgpu.runtime.dask._clusters import ready_to_close
from graphmgpu.runtime.dask._nvml import stop_failing_monitor
from graphmgpu.runtime.dask._settings import WorkerSettings
from graphmgpu.runtime.dask._spawning import cpu_environment

#: The topic on which a host says that all its workers have joined.
HOST_READY = "graphmgpu-host"
_LOOK_EVERY = 5  # seconds


class Host:
    """It is awaited, watched and closed like one dask worker."""

    def __init__(self, settings: Settings) -> None:
        stop_failing_monitor()
        self.specs = _workers.specs_here(settings)
        self._settings = settings
        self._security = security(settings)
        self._nannies: list[Nanny] = []
        self._stack = ExitStack()

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    async def _start(self) -> Self:
        settings, address = self._settings, self._settings.scheduler_address
        await reach(settings, self._security, settings.worker_timeout)
        host = settings.host
        if host in (None, EVERY_INTERFACE):
            host = get_ip(get_address_host(address))  # the address that faces the scheduler
        require_port(host, None)
        options: dict[str, Any] = {
            "host": host,
            "security": self._security,
            "local_directory": scratch_folder(),
            "dashboard": False,
            "dashboard_address": UNSEEN_HTTP,
            "silence_logs": logging.WARNING,
        }
        # Hosts may share a name, and one host may join twice.
        prefix = f"{socket.gethostname().partition('.')[0]}-{uuid.uuid4().hex[:4]}"
        worker_settings = _workers.settings_of(self.specs, settings, self._stack)
        with _workers.spawning(self.specs):
            for number, (spec, own) in enumerate(zip(self.specs, worker_settings, strict=True)):
                self._nannies.append(self._nanny(spec, own, name=f"{prefix}-{number}", **options))
            await asyncio.gather(*self._nannies)
        self._nannies[0].log_event(HOST_READY, prefix)
        return self

    def _nanny(self, spec: WorkerSpec, worker_settings: WorkerSettings, **options: Any) -> Nanny:
        address = self._settings.scheduler_address
        options["memory_limit"] = spec.host_limit
        if spec.gpu is None:
            options["env"] = cpu_environment()
            return Nanny(address, nthreads=1, plugins=[worker_settings], **options)
        from dask_cuda import CUDAWorker

        # dask-cuda makes one worker for each device that this variable has.
        with _workers.variables_restored("CUDA_VISIBLE_DEVICES"):
            os.environ["CUDA_VISIBLE_DEVICES"] = str(_workers.device_ids([spec])[0])
            options |= _workers.cuda_options(self._settings)
            nanny: Nanny = CUDAWorker(address, nthreads=GPU_LANES, **options).nannies[0]
        changed = nanny.worker_kwargs, nanny.env
        _workers.tailor(spec, self.specs, worker_settings, *changed, self._settings.scheme)
        return nanny

    async def finished(self) -> None:
        """Until the scheduler has retired all workers, or has gone."""
        ended = asyncio.gather(*(nanny.finished() for nanny in self._nannies))
        while not (await asyncio.wait([ended], timeout=_LOOK_EVERY))[0]:
            # A worker that restarts as its scheduler goes would look for it for ever.
            if any(n.process and n.process.status == Status.starting for n in self._nannies):
                try:
                    await reach(self._settings, self._security, self._settings.worker_timeout)
                except ConfigError:
                    return

    async def close(self) -> None:
        with self._stack:
            await asyncio.gather(*(ready_to_close(nanny).close() for nanny in self._nannies))
