"""Workers that differ in speed or in budget."""

import time
from collections import Counter

import numpy as np
import pytest
from helpers import cluster_of, triangle
from machine_helpers import Machine, card
from plan_helpers import GIB, gpus, host_matrix, matrix, plan_product

import graphmgpu as gm
from graphmgpu.backends._cpu import CpuStream
from graphmgpu.program._emulation import Speeds
from graphmgpu.runtime.device import _speed
from graphmgpu.runtime.device._process import device


def test_a_worker_with_half_the_speed_gets_about_half_the_work():
    def pace(dask_worker):
        """Products take a set time, which other load on this host does not change."""
        rate, gemm = (8e9, 4e9)[dask_worker.name], CpuStream.gemm

        def paced(self, alpha, a, b, beta, c):
            end = time.perf_counter() + 2 * c.size * b.shape[-2] / rate
            gemm(self, alpha, a, b, beta, c)
            time.sleep(max(0, end - time.perf_counter()))

        CpuStream.gemm = paced
        _speed.processor = lambda: f"model {dask_worker.name}"

    def flops(dask_worker):
        done = sum(timing.flops for timing in device().timings)
        device().timings.clear()
        return dask_worker.name, done

    a = triangle(1200)
    with cluster_of("cpu", 2) as cluster:
        cluster.client.run(pace)
        assert [d.share for d in gm.topology().devices] == pytest.approx([2 / 3, 1 / 3], abs=0.04)
        for operation, expected in (gm.matmul, a @ a), (gm.solve_triangular, None):
            result = gm.to_numpy(operation(a, a, tile=200))
            np.testing.assert_allclose(
                *((np.triu(a) @ result, a) if expected is None else (result, expected)), atol=1e-12
            )
            done = dict(cluster.client.run(flops).values())
            assert done[1] / done[0] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("speeds", [(1, 0.5), (0.3, 1, 1), (1, 1, 0.5, 0.5)])
def test_default_tiles_are_fine_enough_to_follow_the_speeds(speeds):
    machine = gpus(len(speeds), speeds=speeds)
    for x in host_matrix(65536, 65536), matrix(32768, 32768):
        plan = plan_product(x, x, machine)
        tiles = Counter(task.owner for task in plan.finals)
        shares = [tiles[rank] / tiles.total() for rank in range(len(speeds))]
        assert shares == pytest.approx([speed / sum(speeds) for speed in speeds], rel=0.3)


def test_each_worker_holds_what_its_own_budget_allows():
    machine = gpus(2, 16 * GIB, budgets=(16 * GIB, 72 * GIB))
    x = matrix(32768, 32768)
    plan = plan_product(x, x, machine)
    assert plan.working_bytes <= 8 * GIB
    assert plan.replica_bytes[0] <= 8 * GIB < plan.replica_bytes[1]


def test_small_differences_count_as_none():
    assert _speed.relative([50e12, 45e12]) == ()
    assert _speed.relative([50e12, 45e12, 10e12]) == (1, 1, 0.2)


def test_a_device_can_be_timed(client):
    for rates in client.run(_speed.measure, True).values():
        assert 1e8 < min(rates.values()) <= max(rates.values()) < 1e16


# Made-up rates, near those that NVIDIA states for these cards.
A100 = {"float32": 19e12, "float64": 18e12, "int8": 500e12}
RTX_4090 = {"float32": 55e12, "float64": 1.2e12, "int8": 550e12}


def test_a_card_with_weak_float64_gets_work_by_the_rate_that_it_will_reach(tmp_path):
    cards = card("A100", rates=A100), card("RTX 4090", rates=RTX_4090)
    printed = Machine(tmp_path, *cards).run("""
        if __name__ == "__main__":
            quickly()
            a = np.random.default_rng(0).random((320, 320))
            with gm.Cluster(SMALL) as cluster:
                for arithmetic in "auto", "native":
                    with dask.config.set({"graphmgpu.arithmetic": arithmetic}):
                        share = gm.topology().devices[1].share
                        cluster.client.run(lambda: stand_in_cupy.flops.clear())
                        assert np.allclose(gm.to_numpy(gm.matmul(a, a, tile=32)), a @ a)
                    done = cluster.client.run(lambda: (place(), stand_in_cupy.flops.total()))
                    print(share, dict(done.values())["RTX 4090"] / (2 * len(a) ** 3))
    """)
    auto, native = ([*map(float, line.split())] for line in printed)
    assert auto == pytest.approx([0.5, 0.5], abs=0.03)
    assert native == pytest.approx([1.2 / 19.2] * 2, abs=0.03)


def test_the_time_of_a_whole_block_corrects_the_choice_of_emulation():
    single, side = np.dtype(np.float32), 4096
    guessed = Speeds(RTX_4090["float32"], RTX_4090["int8"], 0.9e12)
    expected = guessed.emulated_seconds(side, side, side, single, 7)
    assert guessed.fitted(side, single, 0.9 * expected) == guessed
    timed = guessed.fitted(side, single, 2 * expected)
    assert timed.emulated_seconds(side, side, side, single, 7) == pytest.approx(2 * expected)
    block = 16384, 16384, 16384, single
    assert (guessed.emulation_pays(*block), timed.emulation_pays(*block)) == (True, False)
    assert timed.gain(single, "emulated") < timed.gain(single, "auto") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("room", [2**28, 2**31])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_real_emulated_block_is_timed_where_float64_is_weak(monkeypatch, dtype, room):
    import cupy

    from graphmgpu.backends._cuda._int8 import _speeds

    blocks, fitted, pool = [], Speeds.fitted, cupy.get_default_memory_pool()
    monkeypatch.setattr(Speeds, "fitted", lambda *given: blocks.append(given) or fitted(*given))
    monkeypatch.setattr(_speeds, "_WEAK", 1)  # so that every card counts
    monkeypatch.setattr(_speeds, "_measured", {})
    monkeypatch.setattr(_speeds, "_from_cache", _speeds._measure_anew)
    with device(needs_cuda=True).queue() as queue:
        before = pool.used_bytes()
        speeds = queue.backend.speeds(queue.lane.compute, np.dtype(dtype), queue.room(room))
        assert pool.used_bytes() <= before
    ((_, side, _, seconds),) = blocks
    print(f"{side}: {seconds * 1e3:.2f} ms, {speeds}")
    assert (side == 4096) == (room == 2**31)
    assert speeds.emulated_seconds(side, side, side, np.dtype(dtype), 14) > 0.99 * seconds > 0
