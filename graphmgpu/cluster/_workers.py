"""The workers that this host gets, and the options with which dask starts each of them."""

import os
import warnings
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from graphmgpu.backends import _driver
from graphmgpu.backends._discovery import Gpu, visible_gpus
from graphmgpu.cluster._devices import obstacle_here, select
from graphmgpu.cluster._roster import WorkerSpec, cpu_roster, gpu_roster
from graphmgpu.cluster._settings import ConfigError, Settings
from graphmgpu.program._machine import stored_bytes
from graphmgpu.runtime.dask._nvml import is_monitored
from graphmgpu.runtime.dask._settings import WorkerSettings
from graphmgpu.runtime.dask._spawning import set_before_imports
from graphmgpu.runtime.dask._versions import require_cuda_parts
from graphmgpu.runtime.host._memfd import path_of

_BLAS_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_BEFORE_SPAWNING = "distributed.nanny.pre-spawn-environ"
_NOT_ASKING = "DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC"
#: A GPU worker's variables, unless the user has set them.
_DEFAULTS = {
    # By default CUDA has 8 queues, and streams that share one wait for each other.
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    # If the script uses JAX when it is imported, each worker would take 75% of every GPU for it.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def specs_here(settings: Settings) -> list[WorkerSpec]:
    obstacle = "backend is cpu" if settings.backend == "cpu" else obstacle_here()
    if obstacle is None:
        if settings.scheme == "ucx" and not find_spec("distributed_ucxx"):
            raise ConfigError(
                "protocol: ucx needs distributed-ucxx; "
                "install graphmgpu's extra ucx-cu12 or ucx-cu13"
            )
        gpus, left_out = select(settings)
        for gpu in left_out:
            warnings.warn(f"one GPU gets no worker, as {gpu}", RuntimeWarning, stacklevel=4)
        return gpu_roster(settings, MEMORY_LIMIT, gpus)
    if settings.backend == "cuda":
        raise ConfigError(f"backend is cuda, but {obstacle}; use 'backend: cpu' to do without")
    if settings.scheme == "ucx":
        raise ConfigError(f"protocol: ucx is for GPU workers, and {obstacle}; use 'protocol: tcp'")
    if settings.backend == "auto":
        message = f"starting CPU workers, as {obstacle}; 'backend: cpu' silences this"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return cpu_roster(settings, MEMORY_LIMIT, CPU_COUNT)


def summary(specs: Sequence[WorkerSpec]) -> str:
    gpus = dict.fromkeys(spec.gpu for spec in specs)
    devices = ", ".join(f"{gpu.name} (GPU {gpu.id})" if gpu else "the CPU" for gpu in gpus)
    return f"{len(specs)} worker{'s' * (len(specs) > 1)} on {devices}"


def settings_of(
    specs: Sequence[WorkerSpec], settings: Settings, stack: ExitStack
) -> list[WorkerSettings]:
    """Workers that share a GPU lock one file, which lives until `stack` is closed."""
    gpus = [spec.gpu.uuid if spec.gpu else None for spec in specs]
    locks: dict[str | None, str] = {}
    for gpu in {gpu for gpu in gpus if gpu and gpus.count(gpu) > 1}:
        descriptor = os.memfd_create("gpu-lock")  # it has no path, so it ends with the process
        stack.callback(os.close, descriptor)
        locks[gpu] = path_of(descriptor)
    return [
        WorkerSettings(
            spec.budget,
            settings.peer_access,
            locks.get(gpu),
            settings.worker_timeout,
            settings.arithmetic,
            ("graphmgpu.backends._cuda._backend" if gpu else "scipy.linalg",),
        )
        for spec, gpu in zip(specs, gpus, strict=True)
    ]


def device_ids(specs: Sequence[WorkerSpec]) -> list[int | str]:
    """Each worker's GPU, as dask-cuda is told it. Where NVML knows no CPU affinity, as on WSL2,
    dask-cuda fails on a card that is named by its UUID.
    """
    gpus = [spec.gpu for spec in specs if spec.gpu]
    return [gpu.id if gpu.index is None else gpu.index for gpu in gpus]


def cuda_options(settings: Settings) -> dict[str, Any]:
    """dask-cuda's options. Its own memory limit would be replaced, and asks NVML about GPU 0."""
    require_cuda_parts()
    options: dict[str, Any] = {"device_memory_limit": None}
    if settings.scheme == "ucx" and not settings.peer_access:
        options["enable_nvlink"] = False  # with no transport named, UCX uses all that it finds
    return options


def _visible_to(own: Gpu, specs: Sequence[WorkerSpec]) -> str:
    """A worker's own GPU comes first, and then those that it may read from. They are named by
    UUID, as CUDA and NVML number cards differently. A slice can be used only by itself.

    A script that has touched CUDA may name any of the visible cards when the worker imports it.
    Otherwise the worker does not see those that were left out, which may be broken.
    """
    gpus = [spec.gpu for spec in specs if spec.gpu]
    unused = [gpu for gpu in visible_gpus() if gpu not in gpus]
    gpus += unused if unused and _driver.uuids() else []
    cards = [] if own.is_slice else [gpu for gpu in gpus if not gpu.is_slice]
    return ",".join(dict.fromkeys(gpu.uuid for gpu in (own, *cards)))


def tailor(
    spec: WorkerSpec,
    specs: Sequence[WorkerSpec],
    worker_settings: WorkerSettings,
    options: MutableMapping[str, Any],
    environment: dict[str, str],
    scheme: str,
) -> None:
    """Change what dask-cuda has chosen for one of this host's workers."""
    from graphmgpu.runtime.dask._spill import Store

    assert spec.gpu is not None
    limits = {"device_memory_limit": stored_bytes(spec.budget), "memory_limit": spec.host_limit}
    options["data"] = Store, limits
    options["plugins"] = [*options["plugins"], worker_settings]
    makes_context = scheme != "ucx"  # UCX must be the first to touch the GPU
    if makes_context or not is_monitored():  # dask-cuda would ask the monitor, and log an error
        options["preload_argv"] = ["--no-create-cuda-context"]
    environment["CUDA_VISIBLE_DEVICES"] = _visible_to(spec.gpu, specs)
    environment |= {name: os.environ.get(name, value) for name, value in _DEFAULTS.items()}
    set_before_imports(environment, makes_context)


@contextmanager
def variables_restored(*names: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def spawning(specs: Sequence[WorkerSpec]) -> Iterator[None]:
    """A CPU worker runs one task at a time, whose BLAS uses that worker's share of the cores.

    A nanny passes variables to its worker by setting them here, where they would limit the BLAS of
    every process that the user starts later.
    """
    variables = dask.config.get(_BEFORE_SPAWNING)
    if specs[0].gpu is None:
        variables = variables | dict.fromkeys(_BLAS_THREADS, max(1, CPU_COUNT // len(specs)))
    with (
        variables_restored(*variables, _NOT_ASKING),
        dask.config.set({_BEFORE_SPAWNING: variables}),
    ):
        if any(spec.gpu and spec.gpu.is_slice for spec in specs):
            # dask-cuda would ask about the whole card, which a container may not. It has no other
            # switch for that.
            os.environ[_NOT_ASKING] = "1"
        yield
