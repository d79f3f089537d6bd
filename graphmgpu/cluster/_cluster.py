"""The public Cluster."""

import warnings
from contextlib import ExitStack
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Self

from dask.system import CPU_COUNT
from distributed import Client
from distributed.system import MEMORY_LIMIT

from graphmgpu.backends._discovery import Gpu, find_gpu, visible_gpus
from graphmgpu.cluster._launch import launch
from graphmgpu.cluster._reading import Config, read_settings
from graphmgpu.cluster._roster import Seat, cpu_roster, gpu_roster
from graphmgpu.cluster._settings import ConfigError, Settings
from graphmgpu.runtime._shared import shared_pool
from graphmgpu.runtime._site import prepare
from graphmgpu.runtime._worker import WorkerSetup


class Cluster:
    """Start one worker per GPU of this host, and make them dask's default cluster.

    Workers are separate processes, so a script must create the cluster under
    ``if __name__ == "__main__":``.

    Parameters
    ----------
    config : path or mapping, optional
        A YAML file, or its contents, with the keys ``backend``, ``devices``, ``workers``,
        ``memory``, ``peer_access``, ``protocol``, ``trusted_network`` and ``dashboard``. By default
        every visible GPU gets a worker; where there is none, CPU workers run the same graphs and a
        warning says so.

    Attributes
    ----------
    client : distributed.Client

    Raises
    ------
    ConfigError
        If the settings are wrong, or ask for what this host lacks.
    """

    def __init__(self, config: Config = None) -> None:
        settings, origin = read_settings(config)
        try:
            self._seats = _roster(settings)
            _check_protocol(settings, self._seats)
        except ConfigError as error:
            raise ConfigError(f"{origin}: {error}") from None
        with ExitStack() as stack:
            stack.callback(shared_pool.clear)
            locks = _locks(self._seats, stack)
            workers = launch(self._seats, settings)
            stack.callback(workers.close)
            self.client = Client(workers)
            stack.callback(self.client.close)
            self.client.wait_for_workers(len(self._seats))
            budgets = {name: seat.budget for name, seat in enumerate(self._seats)}
            prepare(self.client, WorkerSetup(budgets, settings.peer_access, locks))
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Stop the client, the workers and the scheduler. Persisted arrays are lost."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __str__(self) -> str:
        gpus = dict.fromkeys(seat.gpu for seat in self._seats)
        devices = ", ".join(f"{gpu.name} (GPU {gpu.id})" if gpu else "the CPU" for gpu in gpus)
        return f"{len(self._seats)} worker{'s' * (len(self._seats) > 1)} on {devices}"

    def __repr__(self) -> str:
        return f"<graphmgpu.Cluster: {self}>"


def _roster(settings: Settings) -> list[Seat]:
    if settings.backend != "cpu":
        visible = visible_gpus()
        obstacle = _obstacle(visible)
        if obstacle is None:
            chosen = [_choose(entry, visible) for entry in settings.devices or ()]
            return gpu_roster(settings, MEMORY_LIMIT, chosen or visible)
        if settings.backend == "cuda":
            raise ConfigError(f"backend is cuda, but {obstacle}; use 'backend: cpu' to do without")
        message = f"starting CPU workers, as {obstacle}; 'backend: cpu' silences this"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return cpu_roster(settings, MEMORY_LIMIT, CPU_COUNT)


def _locks(seats: list[Seat], stack: ExitStack) -> dict[int, str]:
    """For each worker that shares its GPU, the file by which they take turns."""
    gpus = [seat.gpu.uuid if seat.gpu else None for seat in seats]
    sharing = [name for name, gpu in enumerate(gpus) if gpu and gpus.count(gpu) > 1]
    folder = stack.enter_context(TemporaryDirectory(prefix="graphmgpu-")) if sharing else ""
    return {name: f"{folder}/{gpus.index(gpus[name])}" for name in sharing}


def _check_protocol(settings: Settings, seats: list[Seat]) -> None:
    if settings.protocol != "ucx":
        return
    if seats[0].gpu is None:
        raise ConfigError("protocol: ucx is for GPU workers; use 'protocol: tcp' on the CPU")
    if not find_spec("distributed_ucxx"):
        raise ConfigError(
            "protocol: ucx needs distributed-ucxx; install graphmgpu's extra ucx-cu12 or ucx-cu13"
        )


def _obstacle(visible: list[Gpu]) -> str | None:
    if not visible:
        return "no GPU is visible (see nvidia-smi and CUDA_VISIBLE_DEVICES)"
    if missing := [name for name in ("cupy", "dask_cuda") if not find_spec(name)]:
        return f"{missing[0]} is not installed (install graphmgpu's extra cu12 or cu13)"
    return None


def _choose(entry: str, visible: list[Gpu]) -> Gpu:
    """An index counts the visible GPUs, as it does in CUDA."""
    if entry.isdecimal():
        gpu = visible[int(entry)] if int(entry) < len(visible) else None
    else:
        gpu = find_gpu(entry)
    if gpu is None:
        known = ", ".join(f"{index} ({each.uuid})" for index, each in enumerate(visible))
        raise ConfigError(f"devices: there is no GPU {entry}; choose from {known}")
    return gpu
