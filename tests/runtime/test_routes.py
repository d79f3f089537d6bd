"""The route between each two workers, and how much takes it."""

import asyncio
import socket
import time
from collections import Counter
from functools import partial
from importlib.util import find_spec
from itertools import permutations
from threading import Event, Thread

import numpy as np
import pytest
from distributed import wait
from helpers import cluster_of, eventually, random, triangle

import graphmgpu as gm
from graphmgpu.backends._base import is_cupy
from graphmgpu.runtime.dask import _links, _transport, _worker
from graphmgpu.runtime.device._gpu_lock import GpuLock
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.transfer._routes import DASK, IPC, SHARED, Pair, choose_route

MIB = 2**20


def routes_of(hosts, gpus, can_read, **others):
    """For workers on these hosts and GPUs, where `can_read` has (reader's GPU, owner's GPU)."""
    return {
        (i, j): choose_route(
            Pair(
                hosts[i] == hosts[j],
                True,
                gpus[i] == gpus[j],
                (gpus[j], gpus[i]) in can_read,
                **others,
            ),
            {},
        )
        for i, j in permutations(range(len(hosts)), 2)
    }


def test_no_peer_access():
    routes = routes_of("hhh", "abc", set())
    assert set(routes.values()) == {(SHARED, "the driver reports no peer access")}


def test_one_way_access():
    routes = routes_of("hh", "ab", {("b", "a")})
    assert (routes[0, 1].route, routes[1, 0].route) == (IPC, SHARED)


def test_a_mixed_cluster():
    """Two linked cards, the second with two workers; an unlike card; and another host."""
    linked = {("a", "b"), ("b", "a")}
    for (i, j), choice in routes_of("hhhhk", "abbcd", linked).items():
        assert choice.route == (DASK if 4 in (i, j) else SHARED if 3 in (i, j) else IPC)
    for (i, j), choice in routes_of("hhhhk", "abbcd", linked, settings_allow=False).items():
        assert choice.route == (DASK if 4 in (i, j) else SHARED)
    assert {c.route for c in routes_of("hhk", "abc", linked, protocol="ucx").values()} == {DASK}


def test_a_failed_trial_leads_to_the_next_route():
    pair = Pair(same_host=True, gpus=True, driver_allows=True)
    route, reason = choose_route(pair, {IPC: "damaged"})
    assert (route, "damaged" in reason) == (SHARED, True)
    assert choose_route(pair, {IPC: "damaged", SHARED: "refused"}).route == DASK


@pytest.mark.only_on_workers(1, 2, 3, 4)
def test_topology(where):
    found = gm.topology()
    names = [each.worker for each in found.devices]
    assert len(names) == where.workers
    assert [each.share for each in found.devices] == pytest.approx([1 / len(names)] * len(names))
    assert [(r.sender, r.receiver) for r in found.routes] == list(permutations(names, 2))
    for route in found.routes:
        assert route.route in ((IPC, SHARED) if where.cuda else (SHARED,))
        assert route.bytes_per_second > 0
        assert route.reason in str(found)
    assert found.devices[0].name in str(found)


def received(client):
    """Bytes by route, summed over the workers, since the last call."""

    def take(dask_worker):
        counter = _worker.hooks[dask_worker].bytes_by_route
        taken = counter.copy()
        counter.clear()
        return taken

    first, *others = client.run(take).values()
    return sum(others, first)


def required(client, *pairs):
    """The bytes that must cross: each tile, once to each other worker that uses it. A pair is an
    operand and a function from a tile of it to the keys of the result that need it.
    """
    holders = {key: set(held) for key, held in client.who_has().items()}
    total = 0
    for operand, users in pairs:
        for i, j in np.ndindex(operand.numblocks):
            readers = set().union(*(holders[key] for key in users(i, j)))
            total += operand.blocks[i, j].nbytes * len(readers - holders[operand.name, i, j])
    return total


def check_transfers(client, tile, count):
    n = tile * count
    a, b = triangle(n), random((n, n), seed=1)
    left, right = (gm.to_device(x, tile=tile).persist() for x in (a, b))
    wait([left, right])
    received(client)
    v, span = random(n), range(count)

    c = gm.matmul(left, right, tile=tile).persist()
    wait(c)
    moved = received(client)
    least = required(
        client,
        (left, lambda i, _: [(c.name, i, j) for j in span]),
        (right, lambda _, j: [(c.name, i, j) for i in span]),
    )
    assert least <= moved.total() <= 1.1 * least
    np.testing.assert_allclose(gm.to_numpy(c) @ v, a @ (b @ v), atol=1e-9)
    c = None

    x = gm.solve_triangular(left, right, lower=True, tile=tile).persist()
    wait(x)
    moved += (solving := received(client))
    least = required(
        client,
        (left, lambda i, k: [(x.name, i, j) for j in span if k <= i]),
        (x, lambda k, j: [(x.name, i, j) for i in span[k:]]),
    )
    assert least <= solving.total() <= 1.1 * least
    np.testing.assert_allclose(np.tril(a) @ (gm.to_numpy(x) @ v), b @ v, atol=1e-9)
    return {route for route, size in moved.items() if size > MIB}


def test_a_tile_crosses_once(where):
    if where.workers == 1:
        pytest.skip("needs two workers")
    assert check_transfers(where.client, 384, 4) <= {IPC, SHARED}


def working_set(dask_worker):
    """Watches a worker's task buffers and the tiles that it has fetched, until called again."""
    if watch := vars(dask_worker).pop("watch", None):
        watch["over"] = True
        return watch["peak"]
    watch = dask_worker.watch = {"over": False, "peak": 0}

    async def look():
        while not watch["over"]:
            fetched = {
                id(tile): getattr(tile, "nbytes", 0)
                for key, tile in dask_worker.data.items()
                if "-fetch-" in key[0] or dask_worker.state.tasks[key].run_spec is None
            }
            watch["peak"] = max(watch["peak"], sum(fetched.values()) + device().working_bytes)
            await asyncio.sleep(0.002)

    dask_worker.loop.add_callback(look)
    return None


@pytest.mark.parametrize("workers", [2, 4])
@pytest.mark.host
def test_under_a_small_budget_the_peak_is_inside_it_and_tiles_still_cross_once(workers):
    tile, count = 192, 10
    needed_from_others = 8 * (tile * count) ** 2 // 2  # by each worker, for the product
    budget = needed_from_others // 2
    with cluster_of("cpu", workers, budget) as cluster:
        cluster.client.run(working_set)
        assert check_transfers(cluster.client, tile, count) == {SHARED}
        peaks = cluster.client.run(working_set).values()
    assert budget / 10 < min(peaks) <= max(peaks) <= budget


def test_an_owner_keeps_its_tile_when_dask_drops_copies(where):
    if where.workers == 1:
        pytest.skip("needs two workers")
    client, x = where.client, gm.to_device(random((40, 40)), tile=10).persist()
    wait(x)
    owners = client.who_has(x)
    client.replicate(x)
    client.amm.run_once()
    eventually(lambda: client.who_has(x) == owners)


def test_tiles_of_any_layout_cross_unchanged(where):
    if where.workers == 1:
        pytest.skip("needs two workers")
    client, cuda, whole = where.client, where.cuda, random((4, 300, 400), "complex64")
    sender, receiver = list(client.nthreads())[:2]

    def views(tile):
        return [tile, tile.T, tile[:, ::-2, 1:], tile[1].T, tile.real, tile[:0], tile[0, 0, :3]]

    def make(at):
        tile = __import__("cupy").asarray(whole) if cuda else whole
        return views(tile)[at]

    def seen(tile):
        return is_cupy(tile), tile.get() if is_cupy(tile) else tile

    for at, expected in enumerate(views(whole)):
        tile = client.submit(make, at, workers=[sender], pure=False)
        on_device, got = client.submit(seen, tile, workers=[receiver]).result()
        assert on_device == where.cuda
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("zeros", "arrived damaged"), ("dropped", "arrived damaged"), ("stuck", "had not ended")],
)
def test_a_route_that_fails_its_trial_is_not_used(backend, fault, reason):
    def sabotage():
        honest, earlier = _transport.unpack, []

        def unpack(sent, closers):
            tile = honest(sent, closers)
            if tile is sent:
                return tile
            if fault == "stuck":
                time.sleep(2)
            earlier.append(tile)
            return {"zeros": tile * 0, "dropped": earlier[0], "stuck": tile}[fault]

        _transport.unpack = unpack
        if fault == "stuck":
            _links._TRIAL_SECONDS = 0.5

    warned = Event()
    with cluster_of(backend, 2) as cluster:
        cluster.client.subscribe_topic("graphmgpu-notices", lambda _: warned.set())
        cluster.client.run(sabotage)
        if fault == "dropped":  # the buffer of a later trial still has the bytes of this one
            gm.topology()
            cluster.client.run(
                lambda dask_worker: _worker.hooks[dask_worker].links._choices.clear()
            )
        routes = gm.topology().routes
        assert {(r.route, reason in r.reason) for r in routes} == {(DASK, True)}
        assert check_transfers(cluster.client, 384, 2) == {DASK}
        assert warned.wait(5)


def test_workers_of_one_gpu_take_turns(tmp_path):
    ours, theirs = GpuLock(tmp_path / "lock"), GpuLock(tmp_path / "lock")
    ours.join()
    ours.join()
    other = Thread(target=theirs.join, daemon=True)
    other.start()
    ours.leave()
    other.join(0.2)
    assert other.is_alive()
    ours.leave()
    other.join(10)
    assert not other.is_alive()


@pytest.mark.gpu
@pytest.mark.parametrize(("peer_access", "route"), [("auto", IPC), ("off", SHARED)])
def test_peer_access_between_workers_of_one_gpu(peer_access, route):
    with cluster_of("cuda", 2, devices=[0], peer_access=peer_access) as cluster:
        assert {r.route for r in gm.topology().routes} == {route}
        assert check_transfers(cluster.client, 1024, 4) == {route}


def count_mappings(dask_worker):
    from graphmgpu.backends._cuda._peer import _driver

    def counted(name, original, argument):
        dask_worker.mappings[name] += 1
        return original(argument)

    dask_worker.mappings = Counter()
    for name in "open", "close":
        setattr(_driver, name, partial(counted, name, getattr(_driver, name)))


@pytest.mark.gpu
def test_a_steady_run_opens_no_mapping():
    def mappings():
        return sum(client.run(lambda dask_worker: dask_worker.mappings).values(), Counter())

    def square(x):
        received(client)
        np.testing.assert_allclose(gm.to_numpy(gm.matmul(x, x, tile=512)), a @ a, atol=1e-9)
        assert received(client)[IPC] >= a.nbytes // 2

    def all_closed_once_the_pools_are_emptied():
        client.run(lambda: __import__("cupy").get_default_memory_pool().free_all_blocks())
        return mappings()["close"] >= opened

    a = random((2048, 2048))
    with cluster_of("cuda", 2, 2**31, devices=[0]) as cluster:
        client = cluster.client
        client.run(count_mappings)
        square(x := gm.wait(gm.to_device(a, tile=512)))
        opened = mappings()["open"]
        for _ in range(3):
            square(x)
        assert opened > 0
        assert mappings() == {"open": opened}

        del x
        eventually(all_closed_once_the_pools_are_emptied)
        a = random((2048, 2048), seed=1)  # in new blocks, which may have the old addresses
        square(gm.wait(gm.to_device(a, tile=512)))


@pytest.mark.gpu
@pytest.mark.parametrize("peer_access", ["auto", "off"])
def test_received_tiles_count_towards_a_gpu_budget(peer_access):
    budget, a = 96 * MIB, triangle(4096)
    with cluster_of("cuda", 2, budget, devices=[0], peer_access=peer_access) as cluster:
        held = gm.to_device(a).persist()
        x = gm.to_numpy(gm.solve_triangular(held, gm.matmul(held, held), lower=True))
        pools = cluster.client.run(
            lambda: __import__("cupy").get_default_memory_pool().total_bytes()
        )
    assert max(pools.values()) <= budget
    np.testing.assert_allclose(np.tril(a) @ x, a @ a, atol=1e-11)


@pytest.mark.gpu
@pytest.mark.parametrize(("peer_access", "route"), [("auto", DASK), ("off", SHARED)])
def test_ucx(peer_access, route):
    if not find_spec("distributed_ucxx"):
        pytest.skip("needs distributed-ucxx")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("UCX listens on every interface; run this in a network namespace of its own")
    settings = {"protocol": "ucx", "trusted_network": True, "peer_access": peer_access}
    with cluster_of("cuda", 2, devices=[0], **settings) as cluster:
        assert cluster.client.scheduler.address.startswith("ucx")
        assert {r.route for r in gm.topology().routes} == {route}
        assert check_transfers(cluster.client, 1024, 4) == {route}
