"""Whether a TCP socket of this host belongs to this user.

Both ends of a loopback connection are sockets of one kernel, which knows who made each. Linux
answers for one socket in about 20 microseconds, through sock_diag(7). A kernel without that, such
as gVisor, lists all sockets in /proc, and Windows names the process of each. Those take
milliseconds.

Linux reports root as the user of a socket that its process has closed, while the data that it has
sent can still be read. Such a socket has no inode, and counts here as nobody's.
"""

import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import psutil

#: An IPv4 address and a port.
Endpoint = tuple[str, int]
#: Given a socket's own endpoint and its peer's: whether it is this user's, or None if nobody's.
_Lookup = Callable[[Endpoint, Endpoint], bool | None]

_ANY_ADDRESS = "0.0.0.0"
_NO_PEER = _ANY_ADDRESS, 0  # that of a listening socket
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _TCP_LISTEN = 4, 20, 1, 10
_ALL_STATES, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
#: nlmsghdr and inet_diag_req_v2, whose ports and addresses are in network order.
_REQUEST = struct.Struct("=IHH8x BB2xI 4s16s16s4x8s")
#: Of nlmsghdr and inet_diag_msg: the message's type, and the socket's state, user and inode.
_REPLY = struct.Struct("=4xH10x xB2x48x12xII")


def peer_is_ours(connection: socket.socket) -> bool | None:
    """Whether this user holds the other end. None if no process does, or if that is unknown."""
    try:
        return _ask(connection.getpeername(), connection.getsockname())
    except OSError:  # the peer has reset the connection
        return None


def peer_is_process(connection: socket.socket, pid: int) -> bool:
    """Whether that process holds the other end."""
    with suppress(OSError, psutil.Error):
        ends = connection.getpeername(), connection.getsockname()
        return any((x.laddr, x.raddr) == ends for x in psutil.Process(pid).net_connections("tcp4"))
    return False


def listener_is_ours(endpoint: Endpoint) -> bool | None:
    """Whether this user listens there. None if no process does, or if that is unknown."""
    return _ask(endpoint, _NO_PEER)


def _ask(own: Endpoint, peer: Endpoint) -> bool | None:
    lookup = working_lookup()
    return lookup(own, peer) if lookup else None


@cache
def working_lookup() -> _Lookup | None:
    """The fastest way to ask that finds both ends of a trial connection."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(there := server.getsockname()) as client,
    ):
        for lookup in _LOOKUPS:
            with suppress(OSError, psutil.Error):
                if lookup(there, _NO_PEER) and lookup(client.getsockname(), there):
                    return lookup
    return None


def _by_sock_diag(own: Endpoint, peer: Endpoint) -> bool | None:
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(socket.AF_INET, socket.IPPROTO_TCP, _ALL_STATES),
        struct.pack("!HH", own[1], peer[1]),
        *(socket.inet_aton(own[0]), socket.inet_aton(peer[0]), _NO_COOKIE),
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)  # the kernel answers within `send`
    kind, state, user, inode = _REPLY.unpack_from(reply.ljust(_REPLY.size, b"\0"))
    # Asked for a connection that does not exist, the kernel answers with a listener on its port.
    found = kind == _SOCK_DIAG_BY_FAMILY and (state == _TCP_LISTEN) == (peer == _NO_PEER)
    return user == os.geteuid() if found and inode else None


def _by_proc(own: Endpoint, peer: Endpoint) -> bool | None:
    def text(address: str, port: int) -> str:
        return f"{int.from_bytes(socket.inet_aton(address), sys.byteorder):08X}:{port:04X}"

    wanted = {(text(*each), text(*peer)) for each in _bindings(own, peer)}
    with open("/proc/net/tcp") as table:
        next(table)  # the headings
        for _, local, remote, state, _, _, _, user, _, inode, *_ in map(str.split, table):
            is_listening = int(state, 16) == _TCP_LISTEN
            if (local, remote) in wanted and is_listening == (peer == _NO_PEER) and int(inode):
                return int(user) == os.geteuid()
    return None


def _by_process(own: Endpoint, peer: Endpoint) -> bool | None:
    for each in psutil.net_connections("tcp4"):
        remote = _NO_PEER if each.status == psutil.CONN_LISTEN else each.raddr
        if each.laddr in _bindings(own, peer) and remote == peer and each.pid:
            with suppress(psutil.Error):
                return psutil.Process(each.pid).username() == psutil.Process().username()
    return None


def _bindings(own: Endpoint, peer: Endpoint) -> list[Endpoint]:
    """A listener may be bound to every address."""
    return [own, (_ANY_ADDRESS, own[1])] if peer == _NO_PEER else [own]


_LOOKUPS = (_by_sock_diag, _by_proc) if sys.platform == "linux" else (_by_process,)
