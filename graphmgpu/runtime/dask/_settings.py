"""What a worker that graphmgpu starts is told about itself."""

import gc
import signal
from contextlib import suppress
from dataclasses import dataclass

from distributed import Worker, WorkerPlugin

from graphmgpu._imports import imported
from graphmgpu.program._dtypes import Arithmetic

#: Seconds of waiting for a worker on the user's own cluster, where one may first have to queue.
FOREIGN_PATIENCE = 600.0


@dataclass(frozen=True)
class WorkerSettings(WorkerPlugin):
    """It travels with the worker, so that every client and every restart finds the same."""

    budget: int | None = None  # only this one is enforced
    peer_access: bool = True
    lock: str | None = None  # a file that all workers of its GPU have
    patience: float = FOREIGN_PATIENCE
    arithmetic: Arithmetic = "auto"
    imports: tuple[str, ...] = ()  # modules that its first task would otherwise wait for

    name = "graphmgpu-settings"

    def setup(self, worker: Worker) -> None:
        # Ctrl-C reaches the whole process group. It is for the parent to decide what that ends.
        # The process has ignored it from its start, but the user's script may have set a handler.
        with suppress(ValueError):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        for module in self.imports:  # now, while the client is still busy with its own
            with suppress(ImportError):  # `context_failure` reports that
                imported(module)

    def teardown(self, worker: Worker) -> None:
        if worker.nanny:  # its process ends now, and need not search its modules for garbage
            gc.freeze()


def settings_of(worker: Worker) -> WorkerSettings:
    settings = worker.plugins.get(WorkerSettings.name)
    return settings if isinstance(settings, WorkerSettings) else WorkerSettings()
