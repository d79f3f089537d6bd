"""Where a graph that is built now will run: the current cluster, or this process."""

import os
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import dask
from dask.system import CPU_COUNT
from distributed import Client, utils
from distributed.client import _current_client
from distributed.system import MEMORY_LIMIT

from graphmgpu.backends import _notices
from graphmgpu.backends._discovery import usable_gpu
from graphmgpu.program._dtypes import ARITHMETICS, Arithmetic, DType
from graphmgpu.program._machine import DEFAULT_SHARE, GPU_LANES, Machine
from graphmgpu.runtime.dask import _serialization, _warnings
from graphmgpu.runtime.dask._checkpoints import Checkpoints
from graphmgpu.runtime.dask._collector import QuickIntake, collector_paused
from graphmgpu.runtime.dask._history import ShortHistory
from graphmgpu.runtime.dask._losses import Losses, inherited, last_loss
from graphmgpu.runtime.dask._pauses import ShortPauses
from graphmgpu.runtime.dask._placement import WORKERS_CHANGED, Leases, Placement, rank_map
from graphmgpu.runtime.dask._replicas import Replicas
from graphmgpu.runtime.dask._threads import pass_on_callers_gpu
from graphmgpu.runtime.dask._worker import Report, WorkerSetup, machine_of, report
from graphmgpu.runtime.device import _speed
from graphmgpu.runtime.device._process import (
    computes_on_gpu,
    gpu_ordinal,
    is_gpu_worker,
    memory_left_by_others,
    own_machine,
    usable_gpus,
)
from graphmgpu.runtime.device._recording import running_worker
from graphmgpu.runtime.host._sources import by_reference
from graphmgpu.runtime.transfer import _probe


@dataclass(frozen=True)
class Context:
    machine: Machine
    clustered: bool  # tasks run in other processes
    shares_memory: bool  # they can map this process's shared memory and files
    #: By rank, if they differ. The machine has those for double precision and its own arithmetic.
    speeds: Mapping[_speed.Mode, tuple[float, ...]] = field(default_factory=dict, compare=False)
    #: They may map this process's device memory too, except on GPUs where that has failed.
    shares_devices: bool = False
    unreachable_gpus: set[int] = field(default_factory=set, compare=False)

    def machine_for(self, dtype: DType) -> Machine:
        """For an operation that is called now. How much the cards differ depends on the precision
        and on the arithmetic.
        """
        machine = self.machine
        chosen = dask.config.get("graphmgpu.arithmetic", None) or machine.arithmetic
        if chosen not in ARITHMETICS:
            raise ValueError(
                "dask's setting graphmgpu.arithmetic must be auto, native, emulated or normwise; "
                f"got {chosen!r}"
            )
        precision = _speed.PRECISIONS[dtype.char not in "efF"]
        # Whole numbers are not multiplied as floats are, whichever arithmetic is chosen.
        speeds = self.speeds.get(
            (precision, chosen if dtype.kind in "fc" else "native"), machine.speeds
        )
        if (speeds, chosen) == (machine.speeds, machine.arithmetic):
            return machine
        return replace(machine, speeds=speeds, arithmetic=chosen)


@dataclass
class _Survey:
    """What is known of one cluster. Asking takes a round trip, so the answer is kept until the
    scheduler says that the workers have changed.
    """

    patience: float | None  # for a first worker; None on the user's own cluster
    arithmetic: Arithmetic | None  # this client's choice, which overrides that of the workers
    context: Context | None = None
    changes: int = 0

    def forget(self, _event: object) -> None:
        self.context = None
        self.changes += 1


_FOREIGN_TIMEOUT = 60.0  # seconds
_surveys: WeakKeyDictionary[Client, _Survey] = WeakKeyDictionary()


def current_client() -> Client | None:
    """The client that `compute()` would use. In a task, only one that the task has chosen."""
    scheduler = dask.config.get("scheduler", None)
    owner = getattr(scheduler, "__self__", scheduler)
    if isinstance(owner, Client):
        return owner
    if running_worker():
        with suppress(ValueError):
            chosen: Client = Client.current(allow_global=False)
            return chosen
        return None
    if scheduler in (None, "distributed", "dask.distributed"):
        with suppress(ValueError):
            default: Client = Client.current()
            return default
    return None


def _leave_parents_clients() -> None:
    """Their threads do not survive a fork, so a child would wait for them for ever. It must not
    close them either, as it shares their sockets with its parent.
    """
    # This has lost its thread too, and a cluster that the child starts would wait for it.
    utils._offload_executor = ThreadPoolExecutor(1, "Dask-Offload")
    if not (clients := [each for each in Client._instances if each.status != "closed"]):
        return
    for client in clients:
        client.status = "closed"
    inherited.update(clients)
    _current_client.set(None)
    scheduler = dask.config.get("scheduler", None)
    if getattr(scheduler, "__self__", scheduler) in (*clients, "distributed", "dask.distributed"):
        dask.config.config["scheduler"] = None  # `set` takes a lock that a lost thread may hold


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_parents_clients)


def context_of(client: Client | None) -> Context:
    if client is None:
        worker = running_worker()
        if machine := own_machine() or (worker and machine_of(worker)):
            return Context(replace(machine, streams_spilled=False), False, shares_memory=True)
        return _without_cluster()
    unknown = replace(_local_context(), clustered=True, shares_memory=False)
    if client.asynchronous:
        return unknown  # nothing can be awaited here; the results are right, only not placed
    if client not in _surveys:
        prepare(client, None)
    survey = _surveys[client]
    context, changes = survey.context, survey.changes
    if context is None:
        context = _ask_in_time(client, survey.patience) or unknown
        if survey.arithmetic:
            machine = replace(context.machine, arithmetic=survey.arithmetic)
            context = replace(context, machine=machine)
        if changes == survey.changes:
            survey.context = context
    return context


class Member(NamedTuple):
    name: str
    host: str
    model: str
    gpu: str | None  # its UUID
    budget: int


def members(client: Client | None, caller: str) -> dict[str, Member]:
    """The workers by address, in the order of their ranks; or this process."""
    if client is not None and client.asynchronous:
        raise RuntimeError(f"{caller} waits for the workers; call it with a synchronous client")
    budget = context_of(client).machine.budget
    if client is None:
        gpu, host = usable_gpu() if computes_on_gpu() else None, socket.gethostname()
        model = gpu.name if gpu else _speed.processor()
        return {"": Member("this process", host, model, gpu.uuid if gpu else None, budget)}
    probe = _probe.Probe()
    reports = client.run(report, probe.challenge(), on_error="ignore")
    ranks = [address for address in client.run_on_scheduler(rank_map) if address in reports]
    ordered = {address: reports[address] for address in (*ranks, *reports)}
    return {
        at: Member(r.name, r.host, r.model, r.gpu, r.machine.budget) for at, r in ordered.items()
    }


def prepare(client: Client, patience: float | None, arithmetic: Arithmetic | None = None) -> None:
    """Install the plugins, unless another client of this cluster already has."""
    survey = _Survey(patience, arithmetic)
    client.subscribe_topic(WORKERS_CHANGED, survey.forget)
    client.subscribe_topic(_notices.TOPIC, lambda event: _notices.warn_once(*event[1]))
    client.subscribe_topic(_warnings.TOPIC, lambda event: _warnings.receive(*event[1]))
    for plugin in (
        Placement(),
        Leases(),
        Replicas(),
        QuickIntake(),
        ShortPauses(),
        Losses(patience),
        ShortHistory(),
        Checkpoints(),
        WorkerSetup(),
    ):
        client.register_plugin(plugin)
    _serialization.install()
    probe = _probe.Probe()
    if client.run_on_scheduler(_probe.passes, *probe.challenge()):
        _send_by_reference(client)
    _surveys[client] = survey


def _send_by_reference(client: Client) -> None:
    """Graphs that this client sends name shared memory, where other pickles copy it."""
    send, owner = type(client)._graph_to_futures, ref(client)

    def sending(*arguments: Any, **options: Any) -> Any:
        token = by_reference.set(True)
        try:
            with collector_paused():
                return send(owner(), *arguments, **options)  # type: ignore[arg-type]
        finally:
            by_reference.reset(token)

    vars(client)["_graph_to_futures"] = sending


def worker_timeout(client: Client) -> float:
    """The seconds for which a worker that does not answer is waited for."""
    survey = _surveys.get(client)
    return (survey and survey.patience) or _FOREIGN_TIMEOUT


def _ask_in_time(client: Client, patience: float | None) -> Context | None:
    """A plan needs the workers' devices and budgets, so it waits while all of them restart."""
    deadline = time.monotonic() + (patience or 0)
    while (context := _ask(client)) is None and patience:
        if time.monotonic() > deadline:
            remedy = client.run_on_scheduler(last_loss) or "; 'graphmgpu cluster worker' adds some"
            raise RuntimeError(
                f"the cluster has had no worker for {patience:g} s (worker_timeout){remedy}"
            )
        time.sleep(0.1)
    return context


def _ask(client: Client) -> Context | None:
    probe = _probe.Probe()
    reports = client.run(report, probe.challenge(), on_error="ignore")
    ranks = [address for address in client.run_on_scheduler(rank_map) if address in reports]
    if not ranks:
        return None
    if misplaced := [each.misplaced for each in reports.values() if each.misplaced]:
        raise RuntimeError(misplaced[0])
    workers = [each.machine for each in reports.values()]
    speeds = _speeds(client, ranks, reports)
    arithmetic = max((worker.arithmetic for worker in workers), key=ARITHMETICS.index)
    names = [reports[address].host for address in ranks]
    hosts = list(dict.fromkeys(names))
    machine = Machine(
        workers=len(ranks),
        cuda=all(worker.cuda for worker in workers),
        budget=min(worker.budget for worker in workers),
        host_limit=min(worker.host_limit for worker in workers),
        lanes=max(worker.lanes for worker in workers),
        budgets=tuple(reports[address].machine.budget for address in ranks),
        speeds=speeds.get((_speed.PRECISIONS[1], arithmetic), ()),
        streams_spilled=all(worker.streams_spilled for worker in workers),
        hosts=tuple(map(hosts.index, names)) if len(hosts) > 1 else (),
        arithmetic=arithmetic,
    )
    shared = all(each.shares_memory for each in reports.values())
    shared = shared and client.run_on_scheduler(_probe.passes, *probe.challenge())
    # A worker that is a client cannot map its own memory, and has a budget to keep.
    peers = all(each.reads_peers for each in reports.values()) and not is_gpu_worker()
    return Context(machine, True, shared, speeds, shared and peers)


def _speeds(
    client: Client, ranks: Sequence[str], reports: dict[str, Report]
) -> dict[_speed.Mode, tuple[float, ...]]:
    """One worker is timed on each GPU and each kind of CPU."""
    kinds = [reports[address].gpu or reports[address].model for address in ranks]
    timed = dict(zip(kinds, ranks, strict=True))
    if len(timed) == 1:
        return {}
    gpus = [address for address in timed.values() if reports[address].gpu]
    # CPU workers may share cores, so they are timed one at a time.
    groups = [gpus, *([address] for address in timed.values() if address not in gpus)]
    unlike = len({reports[address].model for address in ranks}) > 1
    rates: dict[str, dict[_speed.Mode, float]] = {}
    for group in filter(None, groups):
        rates |= client.run(_speed.measure, unlike, workers=group, on_error="ignore")
    if len(rates) < len(timed):
        return {}
    sharers = [kinds.count(kind) if timed[kind] in gpus else 1 for kind in kinds]
    shares = [(rates[timed[kind]], count) for kind, count in zip(kinds, sharers, strict=True)]
    return {mode: _speed.relative([own[mode] / n for own, n in shares]) for mode in shares[0][0]}


@cache
def _local_context() -> Context:
    gpu = max(usable_gpus(), key=lambda each: each.memory, default=None)
    memory, lanes = (gpu.memory, GPU_LANES) if gpu else (MEMORY_LIMIT, CPU_COUNT)
    machine = Machine(1, gpu is not None, int(DEFAULT_SHARE * memory), MEMORY_LIMIT, lanes)
    return Context(machine, clustered=False, shares_memory=True)


def _without_cluster() -> Context:
    return _on_current_gpu(gpu_ordinal()) if usable_gpus() else _local_context()


@cache
def _on_current_gpu(ordinal: int) -> Context:
    if ordinal:
        pass_on_callers_gpu()
    context = _local_context()
    budget = int(DEFAULT_SHARE * memory_left_by_others())
    return replace(context, machine=replace(context.machine, budget=budget))
