"""The public Cluster."""

import asyncio
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from html import escape
from typing import Any, Self

import dask
from distributed import Client
from distributed.core import Status

from graphmgpu.cluster import _local, _slurm, _ssh
from graphmgpu.cluster._joining import reach
from graphmgpu.cluster._reading import Config, LoadedSettings, read
from graphmgpu.cluster._settings import ConfigError, Settings
from graphmgpu.cluster._tls import security
from graphmgpu.cluster._validation import blaming
from graphmgpu.cluster._workers import specs_here, summary
from graphmgpu.runtime.dask._context import current_client, members, prepare
from graphmgpu.runtime.dask._interrupts import interrupts_held, interrupts_kept
from graphmgpu.runtime.dask._losses import inherited
from graphmgpu.runtime.dask._nvml import stop_failing_monitor
from graphmgpu.runtime.dask._progress import stage
from graphmgpu.runtime.dask._versions import disagreements
from graphmgpu.runtime.dask._worker import context_failure
from graphmgpu.runtime.host._shared import shared_pool
from graphmgpu.runtime.transfer._device_snapshots import device_snapshots

_JOINING_SECONDS = 10

#: The clusters that this process has started and not closed, oldest first.
_open: list["Cluster"] = []


class Cluster:
    """Start one worker per GPU, or join a running cluster, and make it dask's default.

    Workers are separate processes, so a script must create the cluster under
    ``if __name__ == "__main__":``.

    Parameters
    ----------
    config : path or mapping, optional
        A YAML file, or its contents; ``docs/clusters.md`` lists the keys. With ``scheduler``,
        ``ssh`` or ``slurm`` the workers are on other hosts. By default every visible GPU of this
        host gets a worker, on loopback; where there is none, CPU workers run the same graphs and a
        warning says so.
    **settings
        The same keys as keywords, such as ``workers=2``. Each replaces that key of `config`.

    Attributes
    ----------
    client : distributed.Client

    Raises
    ------
    ConfigError
        If the settings are wrong, ask for what a host lacks, or name one that cannot be reached;
        or if a GPU is full or refuses a worker.

    Warns
    -----
    RuntimeWarning
        If it starts workers while those of an earlier ``Cluster`` of this process still run.

    Examples
    --------
    >>> with gm.Cluster(backend="cpu", workers=1) as cluster:
    ...     print(cluster, gm.to_numpy(gm.matmul([1.0, 2.0], [3.0, 4.0])))
    1 worker on the CPU 11.0
    """

    def __init__(self, config: Config = None, **settings: Any) -> None:
        source = config if isinstance(config, LoadedSettings) else read(config, **settings)
        chosen = source.settings
        if not chosen.scheduler:
            _warn_of_earlier_workers()
        self._summary: str | None = None
        self._has_dashboard = chosen.dashboard is not None
        with stage("starting the cluster"), blaming(source.origin), ExitStack() as stack:
            stack.enter_context(interrupts_kept())
            stack.callback(shared_pool.clear)
            stack.callback(device_snapshots.clear)
            stop_failing_monitor()
            self.client = self._connect(chosen, stack)
            arithmetic = chosen.arithmetic if "arithmetic" in chosen.model_fields_set else None
            prepare(self.client, chosen.worker_timeout, arithmetic)
            if not chosen.scheduler:
                _open.append(self)
                stack.callback(_open.remove, self)
            self._stack = stack.pop_all()

    def _connect(self, settings: Settings, stack: ExitStack) -> Client:
        specs = []
        if settings.scheduler:
            keys = security(settings)
            patience = min(_JOINING_SECONDS, settings.worker_timeout)
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has a running loop
                thread.submit(asyncio.run, reach(settings, keys, patience)).result()
            client = _client(settings.scheduler_address, stack, security=keys)
        elif settings.ssh:
            client = _client(_ssh.launch(settings, stack), stack)
        elif settings.slurm:
            client = _client(jobs := _slurm.launch(settings, stack), stack)
        else:
            specs = specs_here(settings)
            client = _client(_local.launch(specs, settings, stack), stack)
            self._summary = summary(specs)
        if specs and specs[0].gpu:
            for failure in filter(None, client.run(context_failure, on_error="ignore").values()):
                raise ConfigError(failure)
        if settings.slurm:
            _slurm.wait_for_nodes(client, jobs, settings)
        if not specs:
            _compare_versions(client)
        return client

    def close(self) -> None:
        """Stop what was started; a cluster that was joined runs on. Persisted arrays are lost."""
        if self.client not in inherited:
            self._stack.close()

    @staticmethod
    def close_all() -> None:
        """Close every cluster that this process has started, even if no variable names it.

        Call it first in a notebook's cell that starts a cluster, and the cell can run again.

        Examples
        --------
        >>> gm.Cluster.close_all()
        """
        with ExitStack() as stack:
            for cluster in _open:
                stack.callback(cluster.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __str__(self) -> str:
        if self._summary:
            return self._summary
        if self.client.status != "running":
            return "closed"
        workers = members(self.client, "str()").values() if self.client.nthreads() else ()
        models = Counter(worker.model if worker.gpu else "the CPU" for worker in workers)
        kinds = (f"{count} worker{'s' * (count > 1)} on {model}" for model, count in models.items())
        return f"{', '.join(kinds) or 'no workers'} at {self.client.scheduler_info()['address']}"

    def __repr__(self) -> str:
        state, link = self._state_and_link()
        return f"<graphmgpu.Cluster: {state}{link and f', dashboard at {link}'}>"

    def _repr_html_(self) -> str:
        state, link = map(escape, self._state_and_link())
        anchor = link and f', dashboard at <a href="{link}" target="_blank">{link}</a>'
        return f"<p><b>graphmgpu.Cluster</b>: {state}{anchor}</p>"

    def _state_and_link(self) -> tuple[str, str]:
        if self.client.status != "running":
            return "closed", ""
        return str(self), self.client.dashboard_link if self._has_dashboard else ""


def _client(cluster: Any, stack: ExitStack, **options: Any) -> Client:
    with interrupts_held():  # nothing could close a client that is half made
        client = Client(cluster, **options)
        stack.callback(_disconnect, client)
    return client


def _disconnect(client: Client) -> None:
    """If two clients close in the order in which they were made, dask goes on asking for one."""
    client.close()
    if dask.config.get("scheduler", None) == "dask.distributed" and not current_client():
        dask.config.set(scheduler=None)


def _warn_of_earlier_workers() -> None:
    """They are not stopped, since arrays or a `Client` that are still in use may depend on them."""
    started = filter(None, (each.client.cluster for each in _open if each.client not in inherited))
    if running := [each.scheduler_address for each in started if each.status == Status.running]:
        warnings.warn(
            f"the workers of an earlier gm.Cluster still run, at {' and '.join(running)}, and "
            "keep the GPUs and the memory that they have; unless you want both, close that one, "
            "or call gm.Cluster.close_all() before you start another",
            RuntimeWarning,
            stacklevel=3,
        )


def _compare_versions(client: Client) -> None:
    try:
        differences = disagreements(client)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"the scheduler cannot run this graphmgpu's code ({error}); "
            "install the same version on every host"
        ) from error
    for difference, remedy in differences:
        warnings.warn(f"{difference}, so jobs may fail; {remedy}", RuntimeWarning, stacklevel=4)
