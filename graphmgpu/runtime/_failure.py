"""Waiting for the rest of a failed array's tasks, which may still write to the caller's memory."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from distributed import Scheduler, Worker

_PATIENCE = 60  # seconds
_OVER = ("memory", "erred", "error", "released", "forgotten")


async def until_dropped(name: str, dask_scheduler: Scheduler) -> None:
    await _until_over(name, dask_scheduler.tasks)


async def until_written(name: str, dask_worker: Worker) -> None:
    await _until_over(name, dask_worker.state.tasks)


async def _until_over(name: str, tasks: Mapping[Any, Any]) -> None:
    deadline = time.monotonic() + _PATIENCE
    own = [task for key, task in tasks.items() if isinstance(key, tuple) and key[:1] == (name,)]
    while any(task.state not in _OVER for task in own) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
