"""Which versions of dask work, and whether the processes of a cluster have versions that agree."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from inspect import isfunction, unwrap
from pkgutil import resolve_name

from distributed import Client
from packaging.version import Version

#: The oldest is the one that dask-cuda pins. A client and its cluster may have any two of them.
OLDEST, NEWEST = "2026.7.1", "2027.1.0"

#: What we replace, change or call beyond dask's documented interface. dask may drop any of these
#: without notice. Some would be missed only in the middle of a job, and a patch would do nothing.
_PRIVATE_PARTS = {
    "dask._task_spec": "Alias DataNode List Task TaskRef convert_legacy_graph",
    "dask.array": (
        "Array._chunks Array._key_array Array._meta Array._name chunk.getitem "
        "core._setup_zarr_store core.handle_out einsumfuncs.parse_einsum_input"
    ),
    "dask.blockwise": "Blockwise().indices Blockwise().output_indices Blockwise().task",
    "dask.callbacks": "Callback._callback Callback.active",
    "dask.highlevelgraph": "MaterializedLayer().mapping",
    "dask.threaded": "ContextAwareThreadPoolExecutor.submit",
    "distributed": (
        "Client._graph_to_futures Client._instances Client().scheduler_comm "
        "Nanny().env Nanny.kill Nanny().process "
        "Nanny().worker_kwargs Scheduler.bulk_schedule_unrunnable_after_adding_worker "
        "Scheduler.client_desires_keys Scheduler.client_releases_keys Scheduler.computations "
        "Scheduler.request_remove_replicas Scheduler().stream_comms Scheduler().stream_handlers "
        "Scheduler.transition Scheduler.transitions Scheduler.unrunnable Scheduler.worker_send "
        "Security.extra_conn_args SpecCluster._close SpecCluster._correct_state "
        "SpecCluster._correct_state_internal SpecCluster()._created Worker._get_cause "
        "Worker._update_metrics_received_data Worker().digests_max Worker().digests_total "
        "Worker.execute Worker.gather_dep Worker.get_data Worker().handlers Worker().preloads "
        "Worker().stream_handlers"
    ),
    "distributed.active_memory_manager": (
        "ActiveMemoryManagerExtension().policies ReduceReplicas.run"
    ),
    "distributed.batched": (
        "BatchedSend().interval BatchedSend().next_deadline BatchedSend().recent_message_log "
        "BatchedSend().waker"
    ),
    "distributed.client": "_current_client",
    "distributed.comm": (
        "registry.backends tcp.TCPBackend.get_connector tcp.TCPListener().tcp_server"
    ),
    "distributed.deploy.cluster": "Cluster._update_worker_status",
    "distributed.diagnostics.nvml": "NVML_STATE NVMLState.DISABLED_CONFIG one_time real_time",
    "distributed.nanny": "AsyncProcess WorkerProcess().process WorkerProcess().stopped",
    "distributed.node": (
        "ServerNode().http_application ServerNode().http_server ServerNode.listen "
        "ServerNode.start_http_server"
    ),
    "distributed.protocol.numpy": "deserialize_numpy_ndarray",
    "distributed.protocol.pickle": "dumps",
    "distributed.protocol.serialize": "dask_dumps dask_loads merge_and_deserialize",
    "distributed.scheduler": (
        "Scheduler._generate_taskstates TaskState.priority TaskState.run_spec "
        "TaskState.worker_restrictions"
    ),
    "distributed.spans": (
        "SpansSchedulerExtension.heartbeat SpansSchedulerExtension().root_spans "
        "SpansSchedulerExtension().spans_search_by_name "
        "SpansSchedulerExtension().spans_search_by_tag"
    ),
    "distributed.stealing": "fast_tasks",
    "distributed.utils": "_offload_executor get_mp_context",
    "distributed.worker_state_machine": (
        "ExecuteFailureEvent GatherDepFailureEvent GatherDepNetworkFailureEvent "
        "GatherDepSuccessEvent WorkerState._transition_to_memory WorkerState._transitions "
        "WorkerState.executed_count"
    ),
}

#: The same for dask-cuda, which only a host that starts GPU workers imports.
_CUDA_PARTS = {
    "dask_cuda": (
        "CUDAWorker().nannies LocalCUDACluster().cuda_visible_devices "
        "LocalCUDACluster.new_worker_spec"
    ),
    "dask_cuda.device_host_file": (
        "DeviceHostFile().device DeviceHostFile().device_buffer DeviceHostFile().device_keys "
        "DeviceHostFile().host_buffer DeviceHostFile().others"
    ),
}
_DASK_CUDA = "26.10"
_DASKS = "dask", "distributed"  # the starts of their modules' names


def _installing(dask_version: str) -> str:
    return f"pip install dask=={dask_version} distributed=={dask_version}"


def require_private_parts(of_arrays: bool = False) -> None:
    """Those of dask.array are asked for apart, as a worker need not import that."""
    parts = {at: names for at, names in _PRIVATE_PARTS.items() if (at == "dask.array") == of_arrays}
    if missing := _missing(parts):
        raise ImportError(
            f"graphmgpu needs {missing}, which dask {version('dask')} lacks. It works with dask "
            f"{OLDEST} to {NEWEST}; run '{_installing(NEWEST)}'"
        )


def require_cuda_parts() -> None:
    import dask_cuda

    if missing := _missing(_CUDA_PARTS):
        raise ImportError(
            f"graphmgpu needs {missing}, which dask-cuda {dask_cuda.__version__} lacks; "
            f"run 'pip install dask-cuda=={_DASK_CUDA}.*'"
        )


def _missing(parts: dict[str, str]) -> str | None:
    paths = ((module, name) for module, names in parts.items() for name in names.split())
    return next((f"{module}.{name}" for module, name in paths if not _exists(module, name)), None)


def _exists(module: str, path: str) -> bool:
    """An attribute that only instances have is written `Class().name`."""
    inner, _, name = path.rpartition(".")
    try:
        owner = resolve_name(f"{module}:{inner.removesuffix('()')}")
    except (ImportError, AttributeError):
        return False
    if not inner.endswith("()"):
        return hasattr(owner, name)
    # One of its methods names it. A method that another library has replaced cannot be judged.
    return any(
        name in unwrap(method).__code__.co_names or not str(method.__module__).startswith(_DASKS)
        for kind in owner.__mro__
        if kind.__module__.startswith(_DASKS)
        for method in vars(kind).values()
        if isfunction(method) and isfunction(unwrap(method))
    )


def installed(*packages: str) -> dict[str, str]:
    """Their versions. One that is run from a clone has none."""
    found = {}
    for name in packages:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _own_versions() -> dict[str, str]:
    """Of what the processes of a cluster must have in common."""
    python = ".".join(platform.python_version_tuple()[:2])
    return {"Python": python} | installed("graphmgpu", "dask")


def _work_together(*dask_versions: str) -> bool:
    return all(Version(OLDEST) <= Version(each) <= Version(NEWEST) for each in dask_versions)


def disagreements(client: Client) -> list[tuple[str, str]]:
    """How a cluster's versions fail to fit this process's, each with its remedy."""
    workers = client.run(_own_versions, on_error="ignore").values()
    theirs = {
        pair for each in (client.run_on_scheduler(_own_versions), *workers) for pair in each.items()
    }
    ours, found = _own_versions(), []
    for name, other in sorted(theirs):
        own = ours.get(name, other)
        if other != own and not (name == "dask" and _work_together(own, other)):
            remedy = f"run '{_installing(other)}'" if name == "dask" else f"use {name} {other}"
            found.append((f"{name} is {other} on the cluster and {own} here", f"{remedy} here"))
    return found
