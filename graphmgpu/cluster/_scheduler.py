"""Where a scheduler listens, however it is started."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from warnings import catch_warnings, filterwarnings

from distributed import SpecCluster

from graphmgpu.cluster._settings import ConfigError, Settings
from graphmgpu.cluster._values import DEFAULT_DASHBOARD, LOOPBACK

C = TypeVar("C", bound=SpecCluster)

#: With no address, dask would serve HTTP on every interface, or on that of the worker.
UNSEEN_HTTP = f"{LOOPBACK}:0"
#: dask counts a death against every task that was ready on that worker, and that is most of ours.
_DEATHS_ALLOWED = 5


def scheduler_options(settings: Settings, host: str) -> dict[str, Any]:
    return {
        "protocol": settings.scheme,
        "host": host,
        "port": settings.port or 0,
        "dashboard": settings.dashboard is not None,
        "dashboard_address": settings.dashboard or UNSEEN_HTTP,
        "allowed_failures": _DEATHS_ALLOWED,
    }


def require_port(host: str, port: int | None, key: str = "host") -> None:
    """dask would log tracebacks, and leave the scheduler's HTTP port open."""
    for number, problem in (
        (0, f"{key}: {host} is not an address of this host ({{}}); name one that is"),
        (port, f"{'port' if key == 'host' else key}: {port} is taken ({{}}); choose another port"),
    ):
        try:
            socket.create_server((host, number or 0)).close()
        except OSError as error:
            raise ConfigError(problem.format(str(error.strerror).partition(" (")[0])) from None


@contextmanager
def giving_way() -> Iterator[None]:
    """If the dashboard's usual port is busy, it takes a free one without a word."""
    with catch_warnings():
        filterwarnings("ignore", f"Port {DEFAULT_DASHBOARD.rpartition(':')[2]} is already in use")
        yield


def started(kind: type[C], **options: Any) -> C:
    """A dask cluster, of which nothing stays if its start is interrupted."""
    cluster = kind.__new__(kind)
    try:
        with giving_way():
            kind.__init__(cluster, **options)
    except BaseException:
        with suppress(Exception):
            cluster.close()
        raise
    return cluster
