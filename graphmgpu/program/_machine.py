"""The workers as the passes see them, and how a worker's budget is divided."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from dask.utils import format_bytes

from graphmgpu.program._dtypes import Arithmetic
from graphmgpu.program._ownership import Ownership

#: Tasks whose work a GPU has queued at once: one drains while the next fills.
GPU_LANES = 2

#: The part of a device's memory that is its budget, unless settings say otherwise.
DEFAULT_SHARE = 0.9

#: What cuBLAS's workspaces take at their default size. A small budget gets smaller ones.
FULL_WORKSPACE = 256 * 2**20

_LARGEST_WORKING_SET = 8 * 2**30
FEW_WORKERS = 4


def workspace_bytes(budget: int) -> int:
    """The part of a budget that is left to cuBLAS; the pool has the rest."""
    return min(budget // 16, FULL_WORKSPACE)


def running_bytes(budget: int) -> int:
    """The part of a budget that is kept for the buffers of running tasks."""
    return min(budget // 2, _LARGEST_WORKING_SET)


def stored_bytes(budget: int) -> int:
    """The part of a budget that finished and received tiles may fill."""
    return budget - running_bytes(budget) - workspace_bytes(budget)


@dataclass(frozen=True)
class Machine:
    """A set of workers. The limits are those of the smallest."""

    workers: int
    cuda: bool
    budget: int  # bytes of device memory per worker
    host_limit: int  # bytes of host memory per worker
    lanes: int  # tasks that one worker runs at once
    budgets: tuple[int, ...] = ()  # by rank
    speeds: tuple[float, ...] = ()  # by rank, if they differ
    streams_spilled: bool = False  # tasks read a spilled tile where it is, in host memory
    hosts: tuple[int, ...] = ()  # by rank, if there are several
    arithmetic: Arithmetic = "auto"

    @property
    def is_large(self) -> bool:
        """Whether the workers are so many that the size and the shape of a graph set their pace."""
        return self.workers > FEW_WORKERS

    @property
    def has_many_gpus(self) -> bool:
        """Whether tiles are chosen by estimated cost. For one or two GPUs, they follow timings."""
        return self.cuda and self.workers > 2

    @property
    def has_many_hosts(self) -> bool:
        return len(set(self.hosts)) > 2

    def host_of(self, rank: int) -> int:
        return self.hosts[rank] if self.hosts else 0

    def neighbours(self, rank: int) -> list[int]:
        """All ranks on the same host as this one."""
        return [each for each in range(self.workers) if self.host_of(each) == self.host_of(rank)]

    def seen_by(self, rank: int) -> "Machine":
        """This machine, with one worker's own budget in place of the smallest."""
        return replace(self, budget=self.budgets[rank]) if self.budgets else self

    def ownership(self, counts: tuple[int, ...]) -> Ownership:
        return Ownership.of(counts, self.workers, self.speeds, self.hosts)

    def owners(self, counts: tuple[int, ...]) -> Callable[..., int]:
        """The owner of each tile of an array with any number of axes."""
        padding = (0,) * (2 - len(counts))
        owner = self.ownership((*counts, *(1 for _ in padding))).owner
        return (lambda *tile: owner(*tile, *padding)) if padding else owner

    def panel_bytes(self, on_device: bool) -> int:
        """How many bytes of input tiles one task may hold in its worker's memory."""
        # Besides the running tasks, as many again wait for a lane with their inputs loaded.
        budgeted = stored_bytes(self.budget) // (2 * self.lanes)
        in_host = self.host_limit // (8 * self.lanes)
        if not self.cuda:
            return min(budgeted, in_host)
        return budgeted if on_device else in_host

    def replica_bytes(self, on_device: bool, own_bytes: int, kept_bytes: int = 0) -> int:
        """The bytes of other workers' tiles that one may hold beside `own_bytes` of its own. If
        room is short its own tiles spill, except for the `kept_bytes` that are in constant use.
        """
        most = 2 * self.lanes * self.panel_bytes(on_device)
        least = min(most // 2, max(most // 8, most - kept_bytes))
        return max(least, most - own_bytes) if self.cuda and on_device else most

    def can_keep(self, size: float) -> bool:
        """Whether the GPUs together have room for so many bytes of finished tiles."""
        return self.cuda and size <= self.workers * stored_bytes(self.budget)

    def is_lone_with_room(self, size: float) -> bool:
        """Whether there is one worker, and each of its lanes could keep so many bytes. A CPU worker
        with several threads does not count, since those work on several tiles at once.
        """
        alone = self.workers == 1 and (self.cuda or self.lanes == 1)
        return alone and self.lanes * size <= stored_bytes(self.budget)

    def require(self, working_bytes: int) -> None:
        """Refuse a job whose working set is above the budget."""
        needed = working_bytes + (workspace_bytes(self.budget) if self.cuda else 0)
        if needed > self.budget:
            raise over_budget(needed, self.budget)


def route_sample_bytes(machine: Machine) -> int:
    """The size of the copies with which a route is timed."""
    most = 2**28 if machine.cuda else 2**24
    return min(most, running_bytes(machine.budget) // 4, machine.host_limit // 32) // 4 * 4


def over_budget(needed: int, allowed: int) -> MemoryError:
    return MemoryError(
        f"a worker needs {needed} bytes ({format_bytes(needed)}) and is allowed {allowed} bytes "
        f"({format_bytes(allowed)}); raise memory.device, or lower tile= if you passed it"
    )
