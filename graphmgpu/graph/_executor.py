"""The one place that chooses what runs a graph: the cluster, this thread, or a pool of threads.

With no cluster, a small call runs in the caller's thread. So does a job that stays on a GPU, since
its tasks leave the host little to do. Elementwise ones only launch kernels, and so share one queue.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

from dask.base import get_scheduler
from dask.local import get_sync
from distributed import Client

from graphmgpu.graph._layers import is_one_task
from graphmgpu.plan._elementwise import entries_for_host, only_launches
from graphmgpu.plan._fusion import MOST_SMALL_TASKS
from graphmgpu.plan._nodes import Foreign, Fused, Node, Operation, Recorded
from graphmgpu.plan._plan import Plan
from graphmgpu.program._machine import Machine
from graphmgpu.runtime.dask._arrays import only_views
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.dask._failure import get_in_threads
from graphmgpu.runtime.dask._graphs import origin_of
from graphmgpu.runtime.dask._in_task import get_in_task
from graphmgpu.runtime.device._device import is_queueing, retiring_in_this_thread
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.device._recording import recorders, running_worker

#: The origin of a layer whose tasks only call CuPy's functions on device tiles.
LAUNCHES = object()
#: Of an array on the host, such as pivots, that is too small to be worth other threads.
_FEW_ENTRIES = 2**19


def is_brief(plan: Plan, client: Client | None) -> bool:
    """Whether the host has so little to do for a plan that one thread should do all of it."""
    machine = context_of(client).machine
    if client:
        return is_one_task(plan.nodes, machine)
    work = [node for node in plan.nodes if not _is_view(node)]
    if max(map(entries_for_host, work), default=0) > _FEW_ENTRIES:  # even if its result is small
        return False
    exists = bool(work) and all(map(_is_computed, work))
    if exists or _stays_on_gpu(work, machine):
        return True
    return is_one_task(work, machine) or bool(_launching(plan))


def _stays_on_gpu(nodes: Sequence[Node], machine: Machine) -> bool:
    """With less room, an LU has several block columns, and needs a second thread to look ahead."""
    size = sum(x.declared.working_bytes for x in nodes if isinstance(x, Recorded))
    has_room = machine.cuda and machine.is_lone_with_room(size)
    return has_room and bool(nodes) and all(map(_leaves_host_idle, nodes))


def _leaves_host_idle(node: Node) -> bool:
    if isinstance(node, Foreign):
        names = [x for x in node.names if origin_of(node.graph, x) is not LAUNCHES]
        return node.is_computed or only_views(node.graph, names, MOST_SMALL_TASKS)
    if isinstance(node, Fused):
        return all(map(_leaves_host_idle, node.operations))
    assert isinstance(node, Operation)
    arrays = (x for x in (*node.operands, *node.declared.results) if not x.on_device)
    return not node.annotations and all(prod(x.shape) <= _FEW_ENTRIES for x in arrays)


def _is_computed(node: Node) -> bool:
    return isinstance(node, Foreign) and node.is_computed


def _is_view(node: Node) -> bool:
    """Whether dask's functions have made it, and it takes them next to no time."""
    if not isinstance(node, Foreign) or node.is_computed:
        return False
    return only_views(node.graph, node.names, MOST_SMALL_TASKS)


def _launching(plan: Plan) -> list[Any] | None:
    """The operations of a plan, if all of them only launch kernels."""
    work = [node for node in plan.nodes if not _is_computed(node)]
    return work if work and all(map(only_launches, work)) else None


def brief_executor(plan: Plan, client: Client | None) -> Callable[..., Any]:
    """For a brief plan whose tiles stay where they are made. Tasks that only launch kernels take
    less time than a queue of their own would, so they share one if all their results fit in memory.
    A profile shows each task by its own queue.
    """
    work = None if client or recorders or is_queueing() else _launching(plan)
    size = sum(node.declared.working_bytes for node in work or ())
    if work and context_of(None).machine.is_lone_with_room(4 * size):
        return _get_in_one_queue
    return executor(client, brief=True, wait=False)


def _get_in_one_queue(tasks: Any, keys: Any) -> Any:
    with device(needs_cuda=True).queue() as queue:
        queue.shared = True
        return get_sync(tasks, keys)


def _get_in_this_thread(tasks: Any, keys: Any) -> Any:
    with retiring_in_this_thread():
        return get_sync(tasks, keys)


def executor(client: Client | None, brief: bool = False, wait: bool = True) -> Callable[..., Any]:
    """A function of tasks and keys. A cluster gives futures, unless the caller is to `wait`.

    With no cluster, it stays in this process, as others would write to their own copy of an array.
    A `brief` graph stays in this thread too, since waking another would take longer than its tasks.
    """
    if client:
        context_of(client)  # the graph may be older than the cluster, which then lacks our plugins
        return partial(client.get, sync=wait)
    if running_worker():
        return get_in_task
    if is_queueing() or (not brief and get_scheduler() is get_sync):
        return get_sync
    return _get_in_this_thread if brief else get_in_threads


def with_executor(options: dict[str, Any]) -> dict[str, Any]:
    """For dask's `compute` and `persist`, which find a cluster or start threads by themselves."""
    if "scheduler" in options:
        return options
    get = executor(current_client())
    return options | {"scheduler": get} if get in (get_sync, get_in_task) else options
