"""When an input arrives, a dask worker starts the tasks that waited for it in an arbitrary order.

It consults their priorities only once its threads are full. A GPU runs tasks as they were queued,
so the critical path would then wait behind two ordinary updates at each of its steps.
"""

from functools import cache, wraps
from typing import Any

from distributed.worker_state_machine import WorkerState


@cache
def start_tasks_by_priority() -> None:
    """It changes dask's own class, whose instances have no room for other attributes."""
    to_memory = WorkerState._transition_to_memory

    @wraps(to_memory)
    def in_order(*arguments: Any, **options: Any) -> Any:
        ready, instructions = to_memory(*arguments, **options)
        last_first = sorted(ready, key=lambda task: task.priority or (), reverse=True)
        return {task: ready[task] for task in last_first}, instructions  # dask pops from the end

    WorkerState._transition_to_memory = in_order  # type: ignore[method-assign]
