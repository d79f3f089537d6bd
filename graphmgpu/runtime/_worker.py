"""The worker plugin, and what a worker reports about itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from distributed import Worker, WorkerPlugin
from distributed.system import MEMORY_LIMIT

from graphmgpu.backends._discovery import visible_gpus
from graphmgpu.plan._machine import DEFAULT_SHARE, GPU_LANES, Machine
from graphmgpu.runtime import _process, _serialization, _shared


class WorkerSetup(WorkerPlugin):
    """Gives a worker its backend and budget. dask-cuda's workers compute on their GPU."""

    name = "graphmgpu-setup"
    idempotent = True

    def __init__(self, budgets: Mapping[Any, int] | None = None) -> None:
        self.budgets = budgets or {}  # by worker name; only these are enforced

    def setup(self, worker: Worker) -> None:
        _process.configure(_is_dask_cuda(worker), self.budgets.get(worker.name))
        _serialization.install()

    def teardown(self, worker: Worker) -> None:
        _process.unconfigure()  # the worker may have lived in the client's process


def _is_dask_cuda(worker: Worker) -> bool:
    return any(preload.name == "dask_cuda.initialize" for preload in worker.preloads)


class Report(NamedTuple):
    machine: Machine  # of this worker alone
    shares_memory: bool


def report(challenge: tuple[Any, ...], dask_worker: Worker) -> Report:
    cuda = _is_dask_cuda(dask_worker)
    host_limit = dask_worker.memory_manager.memory_limit or MEMORY_LIMIT
    setup = dask_worker.plugins.get(WorkerSetup.name)
    budget = setup.budgets.get(dask_worker.name) if isinstance(setup, WorkerSetup) else None
    if cuda and budget is None:
        # On the user's own cluster, the point at which dask-cuda spills stands for the budget.
        spill_at = getattr(getattr(dask_worker.data, "device_buffer", None), "n", None)
        budget = int(spill_at or DEFAULT_SHARE * visible_gpus()[0].memory)
    budget = int(budget or DEFAULT_SHARE * host_limit)
    lanes = GPU_LANES if cuda else dask_worker.state.nthreads
    return Report(Machine(1, cuda, budget, host_limit, lanes), _shared.passes(*challenge))


def drain() -> None:
    """Wait until this worker's device has done the work of every task that has returned."""
    _process.device().drain()
