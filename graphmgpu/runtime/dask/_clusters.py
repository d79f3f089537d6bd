"""Changes to dask's and dask-cuda's clusters."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any

from distributed import LocalCluster, Nanny, SpecCluster
from distributed.core import Status
from distributed.deploy.cluster import Cluster

_DYING_SECONDS = 60
_ENDED_EARLY = "Nanny failed to start worker process"  # dask's words


def patient(kind: type[LocalCluster]) -> type[LocalCluster]:
    """dask gives up on a worker whose restart takes 15 s, as one on a busy GPU may.

    This cluster is also made as soon as its workers' processes exist, so that the caller can go on
    while they start. `await_workers` waits for them.
    """

    class PatientCluster(kind):  # type: ignore[misc, valid-type]
        starting: asyncio.Future[None] | None = None

        async def _correct_state_internal(self) -> None:
            correcting = asyncio.ensure_future(super()._correct_state_internal())
            if self.starting or not self.worker_spec:
                return await correcting  # type: ignore[no-any-return]
            self.starting = correcting
            while not correcting.done() and self._spawned() < len(self.worker_spec):
                await asyncio.wait([correcting], timeout=0.002)

        def _spawned(self) -> int:
            return sum(bool(getattr(each, "pid", None)) for each in self._created)

        def _update_worker_status(self, op: str, message: Any) -> None:
            Cluster._update_worker_status(self, op, message)

        async def _end_start(self) -> None:
            """dask would wait for workers that are starting, however long they take."""
            while self.starting and not self.starting.done():
                for nanny in [*self._created]:
                    if nanny.pid and (worker := nanny.process).status == Status.starting:
                        ready_to_close(nanny)
                        worker.status = Status.failed  # if it joined now, it would be restarted
                        await worker.process.kill()
                await asyncio.wait([self.starting], timeout=0.01)
            if self.starting:
                self.starting.exception()  # or asyncio would log it

        async def _close(self) -> None:
            await self._end_start()
            for nanny in self.workers.values():
                ready_to_close(nanny)
            await super()._close()

    return PatientCluster


def await_workers(cluster: Any) -> None:
    """For a `patient` cluster. It raises if a worker has failed to start."""
    try:
        # An interrupt cancels what is awaited, and dask cannot close after a cancelled start.
        cluster.sync(asyncio.shield, cluster.starting)
    except RuntimeError as error:
        if str(error.__cause__) != _ENDED_EARLY:
            raise
        raise RuntimeError(
            "a worker's process ended as it started, and may have printed why; each worker imports "
            'your script, so most likely gm.Cluster is not under `if __name__ == "__main__":`'
        ) from None


def ready_to_close(nanny: Nanny) -> Nanny:
    """dask would wait for a restart that may never end. And it gives a killed process as little
    as a second to go, which is too short for one with a CUDA context.
    """
    vars(nanny)["kill"] = partial(_end_worker, nanny)
    return nanny


async def _end_worker(nanny: Nanny, timeout: float = 5, reason: str = "nanny-kill") -> None:
    if (worker := nanny.process) is None or worker.process is None:
        return
    if worker.status == Status.starting:
        await worker.process.kill()
    else:
        with suppress(TimeoutError):
            await worker.kill(timeout, reason=reason)
    await asyncio.wait_for(worker.stopped.wait(), _DYING_SECONDS)


async def scale_now(cluster: SpecCluster, count: int) -> None:
    """`scale` would start workers in the background, where a failure is only logged."""
    for _ in range(count):
        cluster.worker_spec.update(cluster.new_worker_spec())
    await cluster._correct_state()


def cuda_cluster(
    devices: Sequence[int | str], tailor: Callable[[int, dict[str, Any]], None]
) -> type[LocalCluster]:
    """A cluster with a worker for each entry of `devices`, in which a GPU may come twice.

    `tailor` is given a worker's position and dask-cuda's options for it, which it may change.
    """
    from dask_cuda import LocalCUDACluster

    class SharingCUDACluster(LocalCUDACluster):  # type: ignore[misc]
        """dask-cuda names each worker after its device, which allows only one on each."""

        def new_worker_spec(self) -> dict[int, Any]:
            name = next(name for name in count() if name not in self.worker_spec)
            device = devices[name % len(devices)]
            # Ask what dask-cuda would make if this were the only free device.
            view = SimpleNamespace(**vars(self))
            view.worker_spec = set(devices) - {device}
            spec = LocalCUDACluster.new_worker_spec(view)[device]
            tailor(name % len(devices), spec["options"])
            return {name: spec}

    return SharingCUDACluster
