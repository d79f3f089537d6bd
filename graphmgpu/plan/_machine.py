"""The workers as the planner sees them, and how a worker's budget is divided."""

from dataclasses import dataclass

from dask.utils import format_bytes

#: Tasks whose work a GPU has queued at once: one drains while the next fills.
GPU_LANES = 2

#: The part of a device's memory that is its budget, unless settings say otherwise.
DEFAULT_SHARE = 0.9

_LARGEST_WORKING_SET = 8 * 2**30


def stored_bytes(budget: int) -> int:
    """The part of a budget that finished tiles may fill; running tasks keep the rest."""
    return budget - min(budget // 2, _LARGEST_WORKING_SET)


@dataclass(frozen=True)
class Machine:
    """A set of workers. The limits are those of the smallest."""

    workers: int
    cuda: bool
    budget: int  # bytes of device memory per worker
    host_limit: int  # bytes of host memory per worker
    lanes: int  # tasks that one worker runs at once

    def panel_bytes(self, on_device: bool) -> int:
        """How many bytes of input tiles one task may hold in its worker's memory."""
        # Besides the running tasks, as many again wait for a lane with their inputs loaded.
        budgeted = stored_bytes(self.budget) // (2 * self.lanes)
        in_host = self.host_limit // (8 * self.lanes)
        if not self.cuda:
            return min(budgeted, in_host)
        return budgeted if on_device else in_host

    def require(self, needed: int) -> None:
        """Refuse a job whose working set is above the budget."""
        if needed > self.budget:
            raise over_budget(needed, self.budget)


def over_budget(needed: int, allowed: int) -> MemoryError:
    return MemoryError(
        f"a worker needs {needed} bytes ({format_bytes(needed)}) and is allowed {allowed} bytes "
        f"({format_bytes(allowed)}); pass a smaller tile= or raise memory.device"
    )
