"""Bounds on what dask remembers of finished jobs."""

from collections import deque
from collections.abc import Collection
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin, Worker

_UNNAMED = ("default",)
_MOST_METRICS = 500
_SWEEP_EVERY = 128  # tasks
_NOT_STARTED = "released", "fetch", "flight", "missing"


class ShortHistory(SchedulerPlugin):
    name = "graphmgpu-history"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        for worker in scheduler.workers:
            self.add_worker(scheduler, worker)
        if extension := scheduler.extensions.get("spans"):
            count = extension.heartbeat

            def heartbeat(worker: Any, metrics: dict[Any, float]) -> None:
                """Workers report late, and would be closed for naming a span that has gone."""
                count(worker, {key: n for key, n in metrics.items() if key[1] in extension.spans})

            extension.heartbeat = heartbeat

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        """The last thousand messages to a worker are kept, with any operands inside them."""
        scheduler.stream_comms[worker].recent_message_log = deque(maxlen=0)

    def update_graph(self, scheduler: Scheduler, **_: Any) -> None:
        """Each job gets a span, which is never dropped. Those that the user has named stay."""
        if not (extension := scheduler.extensions.get("spans")):
            return
        unnamed = extension.spans_search_by_name[_UNNAMED]
        for span in unnamed[: -(scheduler.computations.maxlen or 1)]:
            # A group that still has tasks may get more, and would look for its span.
            if not (span.children or any(g.name in scheduler.task_groups for g in span.groups)):
                del extension.spans[span.id]
                for spans in (
                    unnamed,
                    extension.spans_search_by_tag["default"],
                    extension.root_spans,
                ):
                    spans.remove(span)


def trim_metrics(worker: Worker) -> None:
    """A worker keeps totals for each span for ever, beside those that it sends the scheduler."""
    if len(worker.digests_total) > _MOST_METRICS:
        by_span = [key for key in worker.digests_total if isinstance(key, tuple)]
        for key in by_span[: -_MOST_METRICS // 2]:
            del worker.digests_total[key]
            worker.digests_max.pop(key, None)
            if worker.digests:
                worker.digests.pop(key, None)


def forget_finished(worker: Worker) -> None:
    """A worker keeps a record of every task behind a result that it holds, and never uses it."""
    state = worker.state
    if state.executed_count % _SWEEP_EVERY:
        return
    finished = [
        task
        for task in state.tasks.values()
        if task.state == "released"
        and all(reader.state in ("released", "memory") for reader in task.dependents)
    ]
    for task in finished:
        for reader in task.dependents:
            reader.dependencies.discard(task)
        task.dependents.clear()
    state._transitions(dict.fromkeys(finished, "forgotten"), stimulus_id="graphmgpu-forget")


def forget_former_inputs(worker: Worker, key: Key, inputs: Collection[Key]) -> None:
    """For a task that a worker is told to run. If it has run there before, and a checkpoint has
    since taken its place, the worker's record would have it wait for inputs that no longer exist.
    """
    if (task := worker.state.tasks.get(key)) and task.state in _NOT_STARTED:
        for former in [each for each in task.dependencies if each.key not in inputs]:
            task.dependencies.remove(former)
            former.dependents.discard(task)
