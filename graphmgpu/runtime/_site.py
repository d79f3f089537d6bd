"""Where a graph that is built now will run: the current cluster, or this process."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from weakref import WeakKeyDictionary

import dask
from dask.system import CPU_COUNT
from distributed import Client, get_client
from distributed.system import MEMORY_LIMIT

from graphmgpu.plan._machine import DEFAULT_SHARE, GPU_LANES, Machine
from graphmgpu.runtime import _serialization, _shared
from graphmgpu.runtime._placement import WORKERS_CHANGED, Leases, Placement
from graphmgpu.runtime._process import own_gpu
from graphmgpu.runtime._worker import WorkerSetup, report


@dataclass(frozen=True)
class Site:
    machine: Machine
    clustered: bool  # tasks run in other processes
    shares_memory: bool  # they can map this process's shared memory and files


@dataclass
class _Survey:
    """What is known of one cluster. Asking takes a round trip, so the answer is kept until the
    scheduler says that the workers have changed.
    """

    site: Site | None = None
    changes: int = 0

    def forget(self, _event: object) -> None:
        self.site = None
        self.changes += 1


_surveys: WeakKeyDictionary[Client, _Survey] = WeakKeyDictionary()


def current_client() -> Client | None:
    """The client that `compute()` would use."""
    scheduler = dask.config.get("scheduler", None)
    owner = getattr(scheduler, "__self__", scheduler)
    if isinstance(owner, Client):
        return owner
    if scheduler in (None, "distributed", "dask.distributed"):
        with suppress(ValueError):
            return get_client()
    return None


def site_of(client: Client | None) -> Site:
    if client is None:
        return _local_site()
    unknown = replace(_local_site(), clustered=True, shares_memory=False)
    if client.asynchronous:
        return unknown  # nothing can be awaited here; the results are right, only not placed
    if client not in _surveys:
        prepare(client, WorkerSetup())
    survey = _surveys[client]
    site, changes = survey.site, survey.changes
    if site is None:
        site = _ask(client) or unknown
        if changes == survey.changes:
            survey.site = site
    return site


def prepare(client: Client, setup: WorkerSetup) -> None:
    """Install the plugins, unless another client of this cluster already has."""
    survey = _Survey()
    client.subscribe_topic(WORKERS_CHANGED, survey.forget)
    for plugin in Placement(), Leases(), setup:
        client.register_plugin(plugin)
    _serialization.install()
    _surveys[client] = survey


def _ask(client: Client) -> Site | None:
    probe = _shared.Probe()
    reports = client.run(report, probe.challenge(), on_error="ignore").values()
    if not reports:
        return None
    workers = [each.machine for each in reports]
    machine = Machine(
        workers=len(workers),
        cuda=all(worker.cuda for worker in workers),
        budget=min(worker.budget for worker in workers),
        host_limit=min(worker.host_limit for worker in workers),
        lanes=max(worker.lanes for worker in workers),
    )
    shared = all(each.shares_memory for each in reports)
    return Site(
        machine, True, shared and client.run_on_scheduler(_shared.passes, *probe.challenge())
    )


@cache
def _local_site() -> Site:
    gpu = own_gpu()
    memory, lanes = (gpu.memory, GPU_LANES) if gpu else (MEMORY_LIMIT, CPU_COUNT)
    machine = Machine(1, gpu is not None, int(DEFAULT_SHARE * memory), MEMORY_LIMIT, lanes)
    return Site(machine, clustered=False, shares_memory=True)
