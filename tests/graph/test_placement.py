"""Tasks run where the plan put them, whatever dask does to the graph."""

import gc
import time

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import get_task_stream, wait
from helpers import eventually, random, triangle

import graphmgpu as gm
from graphmgpu.backends._base import is_cupy
from graphmgpu.program._ownership import Ownership


def ranks(client):
    return client.run(lambda dask_worker: dask_worker.name)


def where_tiles_were_made(client, array, action):
    with get_task_stream(client) as stream:
        action()
    rank = ranks(client)
    return {t["key"][1:]: rank[t["worker"]] for t in stream.data if t["key"][0] == array.name}


def other(like=None):
    """Another result, with the same kind of tiles."""
    a = random((16, 16))
    return gm.matmul(gm.to_device(a) if is_cupy(getattr(like, "_meta", a)) else a, a, tile=4)


DOWNSTREAM = {
    "persist": lambda x: wait(x.persist()),
    "to_numpy": gm.to_numpy,
    "slice": lambda x: gm.to_numpy(x[1:, 2:]),
    "arithmetic": lambda x: gm.to_numpy((x.T + 1).sum()),
    "two results": lambda x: gm.to_numpy(x + other(x)),
    "optimized twice": lambda x: gm.to_numpy(dask.optimize(x)[0] + dask.optimize(other(x))[0]),
    "optimized pair": lambda x: gm.to_numpy(sum(y + 0 for y in dask.optimize(x, other(x)))),
    "delayed": lambda x: dask.compute(*map(dask.delayed(len), x.to_delayed().flat)),
}


@pytest.mark.parametrize("action", DOWNSTREAM.values(), ids=DOWNSTREAM)
def test_ownership_survives_the_optimizer(where, client, action, tmp_path):
    np.save(tmp_path / "a.npy", triangle(16))
    a, b = np.load(tmp_path / "a.npy", mmap_mode="r"), da.ones((16, 16), chunks=4)
    owner = Ownership.of((4, 4), where.workers).owner
    for x in gm.to_device(b, tile=4), gm.matmul(a, a, tile=4), gm.solve_triangular(a, b, tile=4):
        made = where_tiles_were_made(client, x, lambda x=x: action(x))
        assert made == {index: owner(*index) for index in np.ndindex(4, 4)}


def names_of_moved(client):
    def received(dask_worker):
        return [key for each in dask_worker.transfer_incoming_log for key in each["keys"]]

    return {key[0] for keys in client.run(received).values() for key in keys}


def test_a_chunk_is_cut_where_it_lies(client):
    """dask would deal out the many tasks that cut a few chunks, or let idle workers steal them."""
    a = random((64, 64))
    for whole in gm.to_device(a, tile=64), gm.to_device(a, tile=32), da.from_array(a) + 0:
        wait(whole := whole.persist())
        holder = next(iter(client.who_has(whole).values()))
        busy = client.map(time.sleep, [0.3] * 4, workers=[*holder], pure=False, priority=1)
        np.testing.assert_array_equal(gm.to_numpy(gm.to_device(whole, tile=8)), a)
        wait(busy)
        assert whole.name not in names_of_moved(client)


def test_the_large_operand_never_moves(client):
    t = gm.to_device(triangle(64), tile=8).persist()
    tall = gm.to_device(random((256, 8)), tile=8).persist()
    v = random(64)
    for result in (
        gm.solve_triangular(t, v, lower=True, tile=8),
        gm.solve_triangular(t, v, trans="T", tile=8),
        gm.solve_triangular(t.T, v, side="right", tile=8),
        gm.matmul(t, v, tile=8),
        gm.matmul(v, t, tile=8),
        gm.matmul(tall.T, tall, tile=8),
    ):
        gm.to_numpy(result)
    assert not names_of_moved(client) & {t.name, tall.name}


def test_the_next_block_row_has_priority(client):
    def priorities(dask_scheduler, token):
        tasks = dask_scheduler.tasks.values()
        ours = (f"solve-triangular-{token}", f"solve-triangular-sum-{token}")
        return sorted((task.priority, task.key[1]) for task in tasks if task.key[0] in ours)

    x = gm.solve_triangular(triangle(24), random((24, 4)), tile=4)
    held = (x + 1).persist()
    wait(held)
    rows = [row for _, row in client.run_on_scheduler(priorities, token=x.name.rpartition("-")[2])]
    assert rows == sorted(rows, reverse=True)
    assert set(rows) == set(range(6))


def test_workers_that_the_user_names_are_respected(client):
    chosen = max(ranks(client))
    c = client.persist(other(), workers=[chosen])
    wait(c)
    assert {worker for holders in client.who_has(c).values() for worker in holders} == {chosen}


def test_nothing_runs_at_the_call(where):
    def explode(tile):
        raise AssertionError("computed too early")

    lazy = da.ones((8, 8), chunks=4).map_blocks(explode, meta=np.empty((0, 0)))
    x = gm.solve_triangular(lazy, gm.gemm(gm.to_device(lazy), lazy, gm.matmul(lazy, lazy)))
    with pytest.raises(AssertionError, match="too early"):
        gm.to_numpy(x)


def test_the_graph_grows_with_the_tiles_and_not_with_the_steps(where):
    a = da.ones((256, 256), chunks=16)
    for operation, most in (gm.matmul, 256), (gm.solve_triangular, 2 * 256 + where.workers):
        assert len(operation(a, a, tile=16).dask) - len(a.dask) <= most


class Witness:
    """Unpickled, it says whether the garbage collector was on at that moment."""

    def __reduce__(self):
        return gc.isenabled, ()


def test_the_scheduler_takes_in_a_graph_with_its_collector_paused(client):
    gm.to_numpy(gm.matmul(random((4, 4)), random((4, 4))))  # which installs the plugins
    assert client.submit(bool, Witness(), pure=False).result() is False
    assert client.run_on_scheduler(gc.isenabled)


def test_a_result_that_is_computed_again_keeps_its_owners(where, client):
    def states(dask_scheduler):
        return [state for key, state in dask_scheduler.tasks.items() if key[0] == name]

    x, owner = (
        gm.matmul(random((16, 16)), random((16, 16)), tile=4),
        Ownership.of((4, 4), where.workers).owner,
    )
    name, scheduler = x.name, client.cluster.scheduler
    wait(held := x.persist())
    forgotten = states(scheduler)  # as the scheduler's logs hold them
    del held
    eventually(lambda: not states(scheduler))
    wait(held := x.persist())
    assert len(forgotten) == 16
    assert all(state.worker_restrictions for state in states(scheduler))
    rank = ranks(client)
    found = {key[1:]: rank[workers[0]] for key, workers in client.who_has(held).items()}
    assert found == {index: owner(*index) for index in np.ndindex(4, 4)}
