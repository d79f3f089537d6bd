"""Which keys go together. A dask port runs any code sent to it, so none may open by accident."""

from collections import Counter
from collections.abc import Iterator

from graphmgpu.cluster._settings import Settings
from graphmgpu.cluster._values import is_loopback

_CERTS = "'graphmgpu cluster certs DIR' makes the files"
_TRUST = "'trusted_network: true' if that is safe here"


def broken_rules(settings: Settings) -> Iterator[str]:
    yield from _contradictions(settings)
    if not settings.trusted_network:
        yield from _openings(settings)


def _contradictions(settings: Settings) -> Iterator[str]:
    ways = [key for key in ("scheduler", "ssh", "slurm") if getattr(settings, key)]
    if len(ways) > 1:
        yield f"{' and '.join(ways)} each say where the cluster runs; keep one"
    scheme, scheduler = settings.scheme, settings.scheduler
    if scheduler and scheduler.protocol not in (None, scheme):
        yield f"protocol: {scheme} is not the scheduler's {scheduler.protocol}; leave protocol out"
    if scheduler and settings.port is not None:
        yield "port: the scheduler's address has the port; leave this key out"
    source = "protocol" if settings.protocol else "scheduler"
    if scheme == "tls" and not settings.tls:
        yield f"{source}: tls needs the key tls, with ca, cert and key; {_CERTS}"
    if scheme != "tls" and settings.tls:
        yield f"{source}: {scheme} would leave the key tls unused; write tls there, or remove it"
    if scheme == "ucx" and settings.backend == "cpu":
        yield f"{source}: ucx is for GPU workers; use tcp or tls on the CPU"
    if settings.ssh and settings.backend != "cpu":
        for host, count in Counter(settings.ssh.worker_hosts).items():
            if count > 1:
                yield f"ssh.hosts: {host} would get {count} workers on each GPU; list it once"
    if settings.slurm and settings.slurm.gpus_per_node and settings.backend == "cpu":
        yield "slurm.gpus_per_node: 'backend: cpu' would leave those GPUs idle; remove one of them"


def _openings(settings: Settings) -> Iterator[str]:
    if settings.scheme == "ucx":
        yield (
            "protocol: ucx listens on every interface without encryption, and whoever "
            f"reaches it can run code; add {_TRUST}"
        )
    dashboard = settings.dashboard and settings.dashboard.rpartition(":")[0]
    if dashboard and not is_loopback(dashboard):
        yield (
            f"dashboard: {dashboard} is not an IPv4 loopback address, and a dashboard asks for no "
            f"certificate; use 127.0.0.1 and an SSH tunnel, or add {_TRUST}"
        )
    if not settings.tls:
        for cause in _beyond_loopback(settings):
            yield (
                f"{cause}, and whoever reaches a dask port can run code; "
                f"add tls ({_CERTS}), or {_TRUST}"
            )


def _beyond_loopback(settings: Settings) -> Iterator[str]:
    named = [
        ("host", settings.host),
        ("scheduler", settings.scheduler and settings.scheduler.host),
        *(("ssh.hosts", host) for host in (settings.ssh.hosts if settings.ssh else ())),
    ]
    for key, host in named:
        if host and not is_loopback(host):
            yield f"{key}: {host} is not loopback"
    if settings.slurm and not settings.host:
        yield "slurm: the scheduler has to listen on the network"
