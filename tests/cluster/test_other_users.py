"""A cluster on a host with other users. The tests play one of them, for which they need root."""

import asyncio
import os
import socket
import stat
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import dask
import pytest
from click.testing import CliRunner
from cluster_helpers import (
    COMMAND,
    OTHER_USER,
    Program,
    X,
    answering,
    as_other_user,
    assert_closed_to_others,
    family,
    free_port,
    job,
    listening,
    pids,
    saved,
    tls_in,
)
from distributed import Client, LocalCluster
from distributed.comm import connect
from helpers import assert_matches
from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.websocket import websocket_connect

import graphmgpu as gm
from graphmgpu._cli import main
from graphmgpu.cluster import _tls
from graphmgpu.cluster._scratch import scratch_folder
from graphmgpu.runtime.host import _sockets

ONE = {"backend": "cpu", "workers": 1}


def port_of(address):
    return urlsplit(address).port


def status_of(link, **headers):
    with closing(HTTPConnection(urlsplit(link).netloc, timeout=60)) as connection:
        connection.request("GET", urlsplit(link).path, headers=headers)
        return connection.getresponse().status


def test_every_port_of_a_default_cluster_is_its_owners(backend):
    before = listening(family())
    with gm.Cluster({"backend": backend, "workers": 1}) as cluster:
        # The scheduler, the nanny and the worker; and the HTTP ports of the first and the last.
        assert_closed_to_others(listening(family()) - before, 5)
        assert_matches(job(), X)
        (first,) = pids(cluster.client, 1).values()
        os.kill(first, 9)
        pids(cluster.client, 1, without=first)
        assert_closed_to_others(listening(family()) - before, 5)

        link = cluster.client.dashboard_link
        assert status_of(link) == status_of(link, Origin=link.removesuffix("/status")) == 200
        assert status_of(link, Origin="http://127.0.0.1:1") == 403
        with Client(cluster.client.scheduler.address, set_as_default=False) as plain:
            assert plain.submit(abs, -2).result() == 2


def test_a_scheduler_and_workers_that_commands_start(backend, tmp_path):
    settings = {"backend": backend, "workers": 1, "scheduler": f"127.0.0.1:{free_port()}"}
    path = saved(tmp_path / "c.yaml", **settings)
    with Program(*COMMAND, "up", path) as up, Program(*COMMAND, "worker", path) as worker:
        up.expect("tcp://")
        with gm.Cluster(path) as cluster:
            cluster.client.wait_for_workers(1, 120)
            assert "another user" not in up.errors
            assert_closed_to_others(listening(family(up.pid) | family(worker.pid)), 5)
            assert up.errors.count("another user has tried to connect") == 1
            assert_matches(job(), X)
            for folder in scratch_of(cluster.client):
                assert folder.is_relative_to(scratch_folder())


def scratch_of(client):
    on_scheduler = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.local_directory)
    folders = [on_scheduler]
    for nanny in False, True:
        folders += client.run(lambda dask_worker: dask_worker.local_directory, nanny=nanny).values()
    return list(map(Path, folders))


def test_with_tls_the_http_ports_are_still_the_owners(tmp_path):
    _tls.write_certificates(tmp_path, 1)
    before = listening(family())
    with gm.Cluster(ONE | {"tls": tls_in(tmp_path)}) as cluster:
        (worker,) = cluster.client.cluster.scheduler.workers.values()
        with_tls = {*map(port_of, (cluster.client.scheduler.address, worker.address, worker.nanny))}
        opened = listening(family()) - before
        assert_closed_to_others({each for each in opened if each.port not in with_tls}, 2)


def test_a_trusted_network_and_the_users_own_cluster_stay_open():
    _tls.owner_only()  # as after any default cluster in this process
    before = listening(family())
    with (
        gm.Cluster(ONE | {"trusted_network": True}),
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0"),
    ):
        opened = listening(family()) - before
        assert len(opened) == 7
        assert answering(opened, OTHER_USER) == {each.port for each in opened}


LISTENER = """
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print(server.getsockname()[1], flush=True)
while True:
    print("received", len(server.accept()[0].recv(1)), flush=True)
"""


def test_nothing_joins_a_port_that_another_user_has_taken(tmp_path):
    with Program(*as_other_user(LISTENER), 0) as other:
        settings = ONE | {"scheduler": f"127.0.0.1:{other.expect('')}"}
        with pytest.raises(gm.ConfigError, match=r"no process of yours listens.*trusted_network"):
            gm.Cluster(settings)
        path = saved(tmp_path / "c.yaml", **settings)
        failed = CliRunner().invoke(main, ["cluster", "worker", str(path)])
        assert (failed.exit_code, "no process of yours" in failed.stderr) == (2, True)
        for _ in range(2):
            other.expect("received 0\n")


def test_a_cluster_does_not_return_to_a_port_that_has_changed_hands():
    """As that of a dead worker may, while others still have its address."""

    async def attempt(dask_worker=None, dask_scheduler=None):
        arguments = (dask_worker or dask_scheduler or client).connection_args
        try:
            await asyncio.wait_for(connect(address, 0.05, **arguments), 30)
        except OSError as error:
            return str(error.__cause__)

    with Program(*as_other_user(LISTENER), 0) as other, gm.Cluster(ONE) as cluster:
        address, client = f"tcp://127.0.0.1:{other.expect('')}", cluster.client
        answers = [client.sync(attempt)]
        client = None  # which cannot be pickled
        answers.append(cluster.client.run_on_scheduler(attempt))
        for nanny in False, True:
            answers += cluster.client.run(attempt, nanny=nanny).values()
    assert answers == [f"no process of this user listens at {address[6:]}"] * 4


@pytest.fixture(params=["_by_sock_diag", "_by_proc", "_by_process"])
def lookup(request, monkeypatch):
    monkeypatch.setattr(_sockets, "_LOOKUPS", [getattr(_sockets, request.param)])
    monkeypatch.setattr(_sockets, "working_lookup", _sockets.working_lookup.__wrapped__)
    if not _sockets.working_lookup():
        assert request.param == "_by_sock_diag"
        pytest.skip("this kernel has no sock_diag")


CALLER = """
line = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
line.send(b"hello")
if sys.argv[2] == "reset":
    line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1] + [0] * 7))
if sys.argv[2] != "stays":
    line.close()
print("called", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("caller", ["stays", "closes", "reset"])
def test_whose_connection(lookup, caller):
    """Linux calls a closed socket root's, and root is who runs this."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        there = server.getsockname()
        with socket.create_connection(there), server.accept()[0] as own:
            assert _sockets.peer_is_ours(own) is True
        with Program(*as_other_user(CALLER), there[1], caller) as other:
            other.expect("called")
            with server.accept()[0] as theirs:
                assert _sockets.peer_is_ours(theirs) is (False if caller == "stays" else None)
        # The listener must not stand in for a connection from its port that does not exist.
        assert _sockets._ask(there, ("127.0.0.1", 1)) is None


def test_whose_listener(lookup):
    with socket.create_server(("127.0.0.2", 0)) as server, socket.socket() as only_bound:
        _, port = server.getsockname()
        assert _sockets.listener_is_ours(("127.0.0.2", port)) is True
        only_bound.bind(("127.0.0.3", port))
        assert _sockets.listener_is_ours(("127.0.0.3", port)) is None
        with Program(*as_other_user(LISTENER), port) as other:
            other.expect(str(port))
            assert _sockets.listener_is_ours(("127.0.0.1", port)) is False


def test_a_system_that_names_no_users_gets_no_open_cluster(monkeypatch):
    monkeypatch.setattr(_sockets, "_LOOKUPS", [lambda own, peer: None])
    monkeypatch.setattr(_tls, "working_lookup", _sockets.working_lookup.__wrapped__)
    with pytest.raises(gm.ConfigError, match=r"does not say which user.*tls.*trusted_network"):
        gm.Cluster(ONE)


def test_folders_that_another_user_has_prepared_are_not_used(backend):
    with ExitStack() as stack:
        shared = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shared.chmod(0o1777)
        own = Path(tempfile.mkdtemp(dir=shared))
        (shared / "graphmgpu-scratch-!open").mkdir(0o755)
        preparing = (
            "os.chdir(sys.argv[1]); os.umask(0); os.mkdir('dask-scratch-space'); "
            "os.mkdir('graphmgpu-scratch-!', 0o700); os.symlink(sys.argv[2], 'graphmgpu-scratch-#')"
        )
        subprocess.run([*as_other_user(preparing), shared, own], check=True)
        before = set(shared.iterdir())
        stack.enter_context(dask.config.set({"temporary-directory": str(shared)}))
        cluster = stack.enter_context(gm.Cluster({"backend": backend, "workers": 1}))
        (made,) = set(shared.iterdir()) - before
        assert (made.owner(), stat.S_IMODE(made.stat().st_mode)) == (shared.owner(), 0o700)
        assert all(folder.is_relative_to(made) for folder in scratch_of(cluster.client))
        assert not any(path.startswith(f"{shared}/dask") for path in sys.path)
        assert scratch_folder() == str(made)  # so that the next cluster clears it


def test_the_http_ports_answer_only_to_their_own_names(monkeypatch):
    monkeypatch.setenv("JPY_PARENT_PID", str(os.getppid()))
    proxy = {"distributed.dashboard.link": "https://hub.example/proxy/{port}/status"}
    with dask.config.set(proxy), gm.Cluster(ONE, dashboard="127.0.0.2:0") as cluster:
        scheduler = cluster.client.cluster.scheduler
        (worker,) = scheduler.workers.values()
        status = f"http://127.0.0.2:{scheduler.http_server.port}/status"
        health = f"http://127.0.0.1:{worker.services['dashboard']}/health"
        for link in status, status.replace("status", "json/identity.json"), health:
            assert status_of(link) == 200
            for own in "LocalHost:9", "localhost.", "a.localhost", "[::1]:9", "hub.example":
                assert status_of(link, Host=own, Origin=f"http://{own}") == 200
            for other in f"a.example:{port_of(link)}", "localhost.example", "127.0.0.1.example":
                assert status_of(link, Host=other) == 403
                assert status_of(link, Host=other, Origin=f"http://{other}") == 403
        forwarded = {"Host": "jupyter.example", "X-Forwarded-Context": "/proxy/8787"}
        assert status_of(status, **forwarded) == 403
        monkeypatch.setenv("JPY_PARENT_PID", str(os.getpid()))  # this process plays the server
        assert status_of(status, **forwarded) == 200
        assert status_of(status, **forwarded, Origin="http://a.example") == 403


def test_the_dashboards_websocket_serves_its_own_page_alone():
    tokens = pytest.importorskip("bokeh.util.token")

    async def greeting(link, origin, **headers):
        request = HTTPRequest(f"ws{link[4:]}/ws", headers={"Origin": origin, **headers})
        token = tokens.generate_jwt_token(tokens.generate_session_id())
        with closing(await websocket_connect(request, subprotocols=["bokeh", token])) as line:
            return await line.read_message()

    with gm.Cluster(ONE) as cluster:
        link = cluster.client.dashboard_link
        assert "ACK" in asyncio.run(greeting(link, link.removesuffix("/status")))
        with pytest.raises(HTTPClientError, match="403"):
            asyncio.run(greeting(link, "http://127.0.0.1:1"))
        with pytest.raises(HTTPClientError, match="403"):
            asyncio.run(greeting(link, "http://a.example", Host="a.example"))
