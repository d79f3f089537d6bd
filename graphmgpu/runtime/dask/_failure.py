"""Waits that follow a failure or an interrupt. Those on a cluster end if a worker is frozen."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from threading import local
from typing import Any

import dask
import psutil
from dask import threaded
from dask.system import CPU_COUNT
from distributed import Client, Scheduler, Worker

from graphmgpu.runtime.dask._context import worker_timeout
from graphmgpu.runtime.host._gate import Gate

_SHARE = 0.8  # of worker_timeout, so that the caller too returns within it
_OVER = ("memory", "erred", "error", "released", "forgotten")
_callers = local()


def get_in_threads(graph: Any, keys: Any) -> Any:
    """dask's threaded scheduler, except that no task is still writing once this has raised."""
    pools, count = vars(_callers), dask.config.get("num_workers", None) or CPU_COUNT
    if (name := f"{os.getpid()}-{count}") not in pools:  # threads do not survive a fork
        pools[name] = threaded.ContextAwareThreadPoolExecutor(count)
    try:
        return threaded.get(graph, keys, pool=pools[name])
    except BaseException:
        pools.pop(name).shutdown(cancel_futures=True)
        raise


@contextmanager
def releasing_at_once(client: Client | None) -> Iterator[None]:
    """After a failure, dask releases futures in its own thread. If the caller asked for their keys
    again before that, it would be given the very tiles that were just refused.
    """
    try:
        yield
    except Exception:
        if client and not client.asynchronous and client.status == "running":
            client.sync(asyncio.sleep, 0)
        raise


def stop_writers(client: Client, gate: Gate) -> bool:
    """Whether no task can write to the array behind a gate any more. A worker that is still in the
    middle of writing after `worker_timeout` is killed, and its nanny starts another.
    """
    seconds = _SHARE * worker_timeout(client)
    if gate.close(seconds):
        return True
    with suppress(Exception):
        for process in filter(gate.is_held_by, client.run_on_scheduler(_worker_processes)):
            psutil.Process(process).kill()
    return gate.close(seconds)


def _worker_processes(dask_scheduler: Scheduler) -> list[int]:
    return [worker.pid for worker in dask_scheduler.workers.values()]


def await_writers(client: Client, name: str) -> bool:
    """Whether the tasks of this name have ended. It returns within `worker_timeout`."""
    seconds = _SHARE * worker_timeout(client)

    async def wait() -> None:
        await client.run_on_scheduler(_dropped, name, seconds)
        await client.run(_ended_on_worker, name, seconds, on_error="ignore")

    with suppress(Exception):
        client.sync(wait, callback_timeout=seconds)
        return True
    return False


def run_in_time(client: Client, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """As `Client.run`, but it leaves out the workers that fail or do not answer in time."""
    seconds = _SHARE * worker_timeout(client)

    async def ask(address: str) -> dict[str, Any]:
        with suppress(TimeoutError):
            call = client.run(function, *arguments, workers=[address], on_error="ignore")
            return dict(await asyncio.wait_for(call, seconds))
        return {}

    async def ask_all() -> dict[str, Any]:
        answers = await asyncio.gather(*map(ask, await client.nthreads()))
        return {address: each for answer in answers for address, each in answer.items()}

    return dict(client.sync(ask_all))


def await_all(client: Client, function: Callable[[], None]) -> None:
    """As `run_in_time`, for a function with no result. It takes one trip less."""
    seconds = _SHARE * worker_timeout(client)

    async def ask() -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(client.run(function, on_error="ignore"), seconds)

    client.sync(ask)


async def _dropped(name: str, seconds: float, dask_scheduler: Scheduler) -> None:
    await _until_over(name, dask_scheduler.tasks, seconds)


async def _ended_on_worker(name: str, seconds: float, dask_worker: Worker) -> None:
    await _until_over(name, dask_worker.state.tasks, seconds)


async def _until_over(name: str, tasks: Mapping[Any, Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    own = [task for key, task in tasks.items() if isinstance(key, tuple) and key[:1] == (name,)]
    while any(task.state not in _OVER for task in own) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
