"""Keeps other users of this host out of a cluster's loopback ports, and the cluster out of theirs.

dask unpickles the first message of a connection, at both ends. So each end asks the kernel who
holds the other before it reads anything. Later messages cost nothing, and the protocol stays plain
TCP, which any dask client of the same user speaks.

dask has no hook for this, so its servers and its TCP connector are patched for the whole process.
The patches act only for a `Security` that has `owner_only()` as its `extra_conn_args`.
"""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import dask
from distributed.comm import Comm, parse_host_port
from distributed.comm.registry import backends
from distributed.comm.tcp import TCPBackend, TCPConnector, TCPListener
from distributed.node import ServerNode
from tornado.httputil import HTTPServerRequest
from tornado.iostream import IOStream
from tornado.routing import Matcher
from tornado.tcpserver import TCPServer
from tornado.web import HTTPError, RequestHandler

from graphmgpu.runtime.host._sockets import listener_is_ours, peer_is_ours, peer_is_process

logger = logging.getLogger(__name__)

_KEY = "graphmgpu-owner-only"


class _Mark(dict[str, bool]):
    def __reduce__(self) -> tuple[Callable[[], "_Mark"], tuple[()]]:
        return owner_only, ()  # a worker's process unpickles it, and is patched, before it listens


def owner_only() -> _Mark:
    """The `extra_conn_args` of a `Security` whose servers and clients talk to this user alone."""
    patch_dask()
    return _Mark({_KEY: True})


def _is_marked(extra_conn_args: Mapping[str, Any] | None) -> bool:
    return _KEY in (extra_conn_args or {})


@cache
def patch_dask() -> None:
    listen, start_http_server = ServerNode.listen, ServerNode.start_http_server

    # Neither method yields to the event loop once its socket listens, so nothing is accepted early.
    async def listen_guarded(node: Any, *arguments: Any, **options: Any) -> None:
        await listen(node, *arguments, **options)
        listener = node.listeners[-1]  # one for TLS admits by certificate instead
        if isinstance(listener, TCPListener) and _is_marked(node.security.extra_conn_args):
            assert listener.tcp_server is not None
            _guard(listener.tcp_server)

    def start_http_server_guarded(node: Any, *arguments: Any, **options: Any) -> None:
        start_http_server(node, *arguments, **options)
        if _is_marked(node.security.extra_conn_args):
            _guard(node.http_server)
            refusals = [(_ForAnotherHost(), _WrongHost), (_FromAnotherSite(), _Forbidden)]
            node.http_application.add_handlers(".*", refusals)

    ServerNode.listen = listen_guarded  # type: ignore[method-assign, assignment]
    ServerNode.start_http_server = start_http_server_guarded  # type: ignore[method-assign, assignment]
    backends["tcp"] = _Backend()


def _guard(server: TCPServer) -> None:
    handle_stream = server.handle_stream

    def admit(stream: IOStream, address: Any) -> Any:
        ours = None
        try:
            if ours := peer_is_ours(stream.socket):
                return handle_stream(stream, address)
            if ours is False:
                _report_refusal()
        finally:
            if not ours:
                stream.close()
        return None

    server.handle_stream = admit  # type: ignore[method-assign]


@cache  # or another user could fill the log
def _report_refusal() -> None:
    logger.warning(
        "A process of another user has tried to connect to this cluster, and was refused. "
        "To share a cluster, give it the setting tls, or 'trusted_network: true'."
    )


class _FromAnotherSite(Matcher):
    """The owner's browser connects as the owner, also for the scripts of a stranger's page. dask
    would let those open the dashboard's websockets.
    """

    def match(self, request: HTTPServerRequest) -> dict[str, Any] | None:
        origin = request.headers.get("Origin")
        return {} if origin and urlsplit(origin).netloc.lower() != request.host.lower() else None


class _ForAnotherHost(Matcher):
    """A stranger can point the name of their site at loopback, which is DNS rebinding. Their page
    then counts as the dashboard's own, and only the header Host gives it away. Any port will do,
    since a tunnel has its own.
    """

    def __init__(self) -> None:
        self._proxy = _host_in_link()

    def match(self, request: HTTPServerRequest) -> dict[str, Any] | None:
        name = request.host_name.strip("[]").removesuffix(".")
        return None if _is_loopback(name) or name == self._proxy or _is_jupyters(request) else {}


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ip_address(name).is_loopback
    return name.rpartition(".")[2] == "localhost"


def _host_in_link() -> str | None:
    """dask fills that template with these fields and with the environment."""
    fields = {**os.environ, "scheme": "http", "host": "localhost", "port": 0}
    with suppress(LookupError, ValueError):
        template: str = dask.config.get("distributed.dashboard.link")
        return urlsplit(template.format(**fields)).hostname
    return None


def _is_jupyters(request: Any) -> bool:
    """The server that started this kernel passes on its own name as the host, and has made the user
    log in. The headers that it adds prove nothing, as a page can set them too.
    """
    server = os.environ.get("JPY_PARENT_PID", "")
    return server.isdecimal() and peer_is_process(request.connection.stream.socket, int(server))


class _WrongHost(RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.finish(
            "This server answers only to loopback names, such as localhost. Behind a proxy, put "
            "its URL in dask's setting distributed.dashboard.link before the cluster starts."
        )


class _Forbidden(RequestHandler):
    def prepare(self) -> None:
        raise HTTPError(403)


class _Connector(TCPConnector):
    async def connect(self, address: str, deserialize: bool = True, **options: Any) -> Comm:
        host, port = parse_host_port(address)

        def require_owner() -> None:
            # Only a scheduler of the owner's, which trusts its network, names other addresses.
            checked = _is_marked(options.get("extra_conn_args")) and host.startswith("127.")
            if checked and not listener_is_ours((host, port)):
                raise ConnectionRefusedError(f"no process of this user listens at {address}")

        # The other end has no user until it is accepted, so its listener is checked instead. That
        # is done on both sides of connecting, as the port may change hands meanwhile.
        require_owner()
        comm: Comm = await super().connect(address, deserialize, **options)
        try:
            require_owner()
        except OSError:
            comm.abort()
            raise
        return comm


class _Backend(TCPBackend):
    def get_connector(self) -> _Connector:
        return _Connector()
