"""What the devices did, and what a job will cost."""

import dask.array as da
from distributed import Client

from graphmgpu.api import _checks as check
from graphmgpu.cluster._cluster import Cluster
from graphmgpu.cluster._description import described
from graphmgpu.cluster._reading import Config
from graphmgpu.report._explanation import Explanation, on_cluster, on_described
from graphmgpu.report._profile import Profile
from graphmgpu.runtime.dask._context import current_client


def profile() -> Profile:
    """Record what the workers of the current cluster do during a ``with`` block.

    Times come from CUDA events on the streams that do the work, or from a monotonic clock on CPU
    workers. With no cluster, the one device is this process's.

    Returns
    -------
    Profile
        After the block it prints as a table, whose last line is ``diagnosis``. ``seconds`` is the
        time until the devices were done. ``save(path)`` writes a trace for Perfetto, and
        ``plot(path)`` draws the timeline. ``devices`` has a record for each worker:

        ``name``, ``device``
            The worker, and its GPU or CPU.
        ``compute_seconds``, ``upload_seconds``, ``download_seconds``, ``peer_seconds``
            How long it computed and copied. These overlap.
        ``idle_seconds``
            How long it did neither.
        ``flops``, ``emulated_flops``
            Those of products and solves, and the emulated ones among them.
        ``bytes_uploaded``, ``bytes_downloaded``, ``bytes_from_peers``
            Its copies, spilled tiles included.
        ``peak_bytes``
            The most memory in use in CuPy's pool, including stored tiles. On a CPU worker, it
            counts the buffers of tasks.
        ``allocations``
            How often the pool had to allocate. A CPU worker has no pool, so each buffer counts.

    Examples
    --------
    >>> with gm.profile() as p:
    ...     c = gm.to_numpy(gm.matmul(np.ones((100, 100)), np.ones((100, 100))))
    >>> sum(device.flops for device in p.devices)
    2000000
    """
    return Profile()


def explain(x: da.Array, cluster: Config | Cluster | Client = None) -> Explanation:
    """Predict what computing `x` costs, without running any of it.

    Parameters
    ----------
    x : dask.array.Array
        One with NumPy tiles is explained as ``to_numpy(x)``, and one with CuPy tiles as
        ``x.persist()``.
    cluster : path, mapping, Cluster or Client, optional
        A YAML file or a mapping describes a machine, for which the operations are planned anew.
        By default it is the current cluster, whose rates are measured at the first call.

    Returns
    -------
    Explanation
        It prints as a table, and has these fields:

        ``tasks``, ``flops``, ``bytes_moved``
            The job's totals.
        ``seconds``
            The time of a warm call.
        ``efficiency``
            The job's rate over the devices' rate in products.
        ``bottleneck``
            "compute", "bus" (copies from and to the host), "peer" (copies between a host's
            workers), "network" or "scheduler".
        ``peak_bytes``
            An upper bound on the memory of the fullest device, with any workspace that emulation
            may take, unless the arithmetic is "native".
        ``devices``
            For each worker, its ``name``, ``flops``, ``peak_bytes`` and ``budget``.
        ``links``
            The ``sender``, ``receiver`` and ``bytes`` for each pair of workers, and to and from
            "host".
        ``notes``
            Whether tiles will spill, and what the prediction leaves out.

    Raises
    ------
    ConfigError
        For a description that cannot be used.
    MemoryError
        If the job does not fit the described machine.

    Examples
    --------
    >>> a = gm.from_function(lambda i, j: i + j, (20_000, 20_000))
    >>> cost = gm.explain(a @ a, {"workers": 2, "hardware": {"float64": "1 TFLOP/s"}})
    >>> cost.flops, cost.bottleneck
    (16000000000000, 'compute')
    """
    if not isinstance(x, da.Array):
        raise TypeError(
            f"x must be a lazy dask array, such as gm.matmul(a, b); got {type(x).__name__}"
        )
    check.array_of_any_dtype(x, "x")
    if isinstance(cluster, Cluster):
        return on_cluster(x, cluster.client)
    if cluster is None or isinstance(cluster, Client):
        return on_cluster(x, cluster or current_client())
    return on_described(x, described(cluster))
