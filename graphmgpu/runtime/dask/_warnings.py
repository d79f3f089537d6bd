"""Takes a warning from the task that has found its cause to the caller who computes the result.

dask's own `warn` would reach every client of a cluster, and in a thread where a filter that turns
it into an error has no effect.
"""

import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import scipy

from graphmgpu.backends._notices import warn
from graphmgpu.runtime.device._recording import running_worker

TOPIC = "graphmgpu-warnings"
#: A task is given this by the process that calls its operation. That process gets the warning if
#: nobody is waiting for a result that is made from the task's array.
THIS_PROCESS = uuid.uuid4().hex
#: On a cluster, a warning with this in its place reaches only those who wait for a result.
UNKNOWN_PROCESS = ""
#: The name of the first result of the operation whose task is running.
running_operation = ContextVar("running_operation", default="")

_waiting: dict[object, tuple[Collection[str], dict[str, str]]] = {}


def warn_caller(process: str, message: str) -> None:
    """Called in a task. The event reaches a client before the news that the task has ended."""
    array = running_operation.get()
    if process != THIS_PROCESS and (worker := running_worker()):
        worker.log_event(TOPIC, (array, process, message))
    else:
        receive(array, THIS_PROCESS, message)


def receive(array: str, process: str, message: str) -> None:
    inboxes = [inbox for arrays, inbox in [*_waiting.values()] if array in arrays]
    for inbox in inboxes:
        inbox.setdefault(array, message)
    if not inboxes and process == THIS_PROCESS:
        warn(message, scipy.linalg.LinAlgWarning)


@contextmanager
def warnings_about(arrays: Collection[str]) -> Iterator[None]:
    """When the block ends, this thread gives the warnings that have come for these arrays."""
    inbox: dict[str, str] = {}
    _waiting[key := object()] = arrays, inbox
    try:
        yield
    finally:
        del _waiting[key]
    for message in inbox.values():
        warn(message, scipy.linalg.LinAlgWarning)
