"""Plans and graphs for machines with more than four workers. These tests need no cluster."""

from collections import Counter, defaultdict
from functools import partial
from graphlib import TopologicalSorter
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plan_helpers import (
    GIB,
    Plan,
    distributed,
    gpus,
    host_matrix,
    matrix,
    plan_product,
    plan_solve,
    products_of,
)

from graphmgpu._cli._imagined import imagined_job, imagined_operand
from graphmgpu.algorithms._cholesky import cholesky
from graphmgpu.algorithms._gemm import gemm, syrk
from graphmgpu.algorithms._lu import lu
from graphmgpu.cluster._description import described
from graphmgpu.drivers._matrix import drive
from graphmgpu.drivers._systems import solve
from graphmgpu.graph._array import as_array
from graphmgpu.plan._recording import run
from graphmgpu.program._ownership import Ownership
from graphmgpu.program._program import Options
from graphmgpu.program._simulation import Simulation
from graphmgpu.program._steps import flops_of
from graphmgpu.program._work import Work
from graphmgpu.program.tiling._edges import edges_of, sizes, widest
from graphmgpu.report._explanation import on_described
from graphmgpu.runtime.dask._context import Context
from graphmgpu.runtime.dask._placement import place_of

HOSTS = tuple(rank // 8 for rank in range(64))
KINDS = "matmul", "solve-triangular", "cholesky", "lu"


def predicted(description, kind, n):
    hardware = described(description)
    x = imagined_job(kind, n, n, np.dtype(float), True, hardware.machine)
    return on_described(x, hardware, tile_again=False)


def flops_by_rank(plan):
    flops = Counter()
    for task in plan.tasks:
        flops[task.owner] += sum(flops_of(step, task.target.shape) for step in task.steps)
    return flops


def test_a_column_of_tiles_lies_on_one_host_whatever_the_order_of_ranks():
    hosts = (0, 1, 2) * 3
    owner = Ownership.of((9, 9), 9, (), hosts).owner
    assert all(len({hosts[owner(i, j)] for i in range(9)}) == 1 for j in range(9))
    assert Counter(owner(*tile) for tile in np.ndindex(9, 9)) == dict.fromkeys(range(9), 9)


def test_between_hosts_a_square_grid_is_worth_a_little_more_work():
    assert Ownership.of((30, 30), 64).rows == 2
    assert Ownership.of((30, 30), 64, (), HOSTS).rows == 8


@pytest.mark.parametrize("speeds", [(), (1,) * 4 + (0.5,) * 4])
def test_the_updates_of_cholesky_are_shared_out_by_their_work(speeds):
    machine = gpus(8, speeds=speeds)
    plan = Plan(machine, cholesky, matrix(131072, 131072), False)
    flops, speeds = flops_by_rank(plan), speeds or (1,) * 8
    longest = max(flops[rank] / speed for rank, speed in enumerate(speeds))
    assert longest < 1.1 * flops.total() / sum(speeds)
    assert all(task.owner == plan.program.usual_owner(task.target) for task in plan.finals)


def test_updates_move_only_within_their_host():
    a = matrix(131072, 131072)
    plan = plan_solve(a, a, True, gpus(16, hosts=HOSTS[:16]))
    pairs = {(task.owner, plan.program.usual_owner(task.target)) for task in plan.tasks}
    assert any(helper != owner for helper, owner in pairs)
    assert all(HOSTS[helper] == HOSTS[owner] for helper, owner in pairs)


def test_between_hosts_the_older_updates_of_a_tile_share_longer_tasks():
    plan = Plan(gpus(64, hosts=HOSTS), cholesky, matrix(300_000, 300_000), False)
    tasks = [task for task in plan.tasks if plan.tile_of(task) == (22, 30)]
    assert [len(products_of(task)) for task in tasks] == [6, 8, 4, 2, 1, 1]
    assert [k for task in tasks for k in products_of(task)] == list(range(22))
    assert [task.final for task in tasks] == [False] * 5 + [True]


def test_between_hosts_the_owner_of_a_tile_of_zeros_helps_with_its_mirror_image():
    plan = Plan(gpus(64, hosts=HOSTS), cholesky, matrix(300_000, 300_000), False)
    tasks = sorted((x for x in plan.tasks if plan.tile_of(x) == (26, 30)), key=lambda x: x.part)
    helper = plan.program.usual_owner(plan.program.results[0].tile_at((30, 26)))
    assert [k for task in tasks for k in products_of(task)] == list(range(26))
    assert [k for x in tasks if x.owner == helper for k in products_of(x)] == list(range(8))
    flops = flops_by_rank(plan)
    assert max(flops.values()) < 1.45 * flops.total() / 64  # 1.64 with no helpers


def test_a_solve_between_hosts_begins_tiles_early_even_with_one_for_each_worker():
    description = {
        "workers": 16,
        "hardware": {"hosts": 2, "peer": "300 GB/s", "network": "25 GB/s"},
    }
    assert predicted(description, "solve-triangular", 131072).efficiency > 0.75


def test_between_hosts_a_worker_takes_the_tiles_of_a_column_one_at_a_time():
    plan = Plan(gpus(64, hosts=HOSTS), cholesky, matrix(300_000, 300_000), False)
    index_of = plan.program.results[0].index_of
    waits = {plan.tile_of(task): index_of(*task.after) for task in plan.tasks if task.after}
    assert waits == {(i, j): (i - 8, j) for j in range(32) for i in range(8, j + 1)}
    assert all(task.start or not task.sums for task in plan.tasks if task.after)


def test_cholesky_does_not_cut_its_tiles_for_very_many_gpus():
    plan = Plan(gpus(64, hosts=HOSTS), cholesky, matrix(131072, 131072), False)
    assert widest(plan.inner) == 8192


def test_a_larger_matrix_gets_larger_tiles_and_a_vector_does_not_cut_them():
    machine = gpus(64, hosts=HOSTS)
    assert max(distributed((131072, 131072), machine)[0].chunks[0]) == 8192
    a, _ = distributed((393216, 393216), machine)
    assert max(a.chunks[0]) == 12288
    vector = host_matrix(393216, 1)
    for plan in plan_product(a, vector, machine), plan_solve(a, vector, True, machine):
        assert widest(plan.edges[0]) == widest(plan.inner) == 12288


@pytest.mark.parametrize("workers", [3, 4, 5, 6, 7, 8, 12])
def test_a_product_of_any_shape_is_shared_out_evenly(workers):
    draw, machine = Random(workers), gpus(workers)
    for _ in range(4):
        m, k, n = (draw.randint(40_000, 160_000) for _ in range(3))
        (a, _), (b, _) = distributed((m, k), machine), distributed((k, n), machine)
        plan = plan_product(a, b, machine)
        assert (sizes(plan.edges[0]), sizes(plan.edges[1])) == (a.chunks[0], b.chunks[1])
        assert max(flops_by_rank(plan).values()) < 1.05 * 2 * m * k * n / workers


@pytest.mark.parametrize("n", [101_000, 157_777, 219_000])
def test_factorizations_keep_to_the_tiles_of_to_device(n):
    a, _ = distributed((n, n), machine := gpus(8))
    assert sizes(Plan(machine, cholesky, a, False).inner) == a.chunks[0]
    assert set(Plan(machine, lu, a).inner) > set(edges_of(a.chunks[1]))


def test_a_tile_crosses_to_another_host_once():
    n = 65536
    links = predicted({"workers": 16, "hardware": {"hosts": 2}}, "matmul", n).links
    far = (link for link in links if HOSTS[int(link.sender)] != HOSTS[int(link.receiver)])
    # Each host has half of the columns. It needs the other half of A, and none of B.
    assert sum(link.bytes for link in far) == 8 * n**2


def purposes(description, kind, n):
    x = imagined_job(kind, n, n, np.dtype(float), True, described(description).machine)
    return Counter(key[0].rpartition("-")[0] for key in x.dask)


def test_a_tile_of_a_product_has_no_relay_on_a_host_with_one_reader():
    assert not purposes({"workers": 16, "hardware": {"hosts": 4}}, "matmul", 65536)["matmul-fetch"]
    assert purposes({"workers": 16, "hardware": {"hosts": 2}}, "matmul", 65536)["matmul-fetch"]


@pytest.mark.parametrize("lower", [False, True])
def test_a_tile_of_cholesky_crosses_to_a_host_once_and_few_have_relays(lower):
    options = Options(gpus(64, hosts=HOSTS), np.dtype(float))
    a = imagined_operand(options, (131072, 131072), True)
    x = as_array(run("cholesky", options, cholesky, a, lower))
    tasks = {key: task for key, task in x.dask.items() if task}
    ranks, readers = {key: place_of(task).owner for key, task in tasks.items()}, defaultdict(set)
    for key, task in tasks.items():
        gates = getattr(task.args[0], "after", ())  # a helper waits for a tile on another host
        for other in () if gates and not task.args[0].start else task.dependencies & tasks.keys():
            if HOSTS[ranks[other]] != HOSTS[ranks[key]]:
                readers[other, HOSTS[ranks[key]]].add(ranks[key])
    assert {len(each) for each in readers.values()} == {1}
    fetches = [task.args[0].key[1:] for key, task in tasks.items() if "fetch" in key[0]]
    if lower:  # a whole host reads a row of L, and each tile of the last row is prefetched
        assert len(fetches) < 0.4 * len(readers)
    else:  # only a diagonal tile and the one above it, for each host that has a later column
        hosts, counts = {j: min(7, 15 - j) for j in range(15)}, Counter(fetches)
        above = {(j - 1, j): hosts[j] for j in range(1, 15)}
        of_tiles = {key: count for key, count in counts.items() if len(key) == 2}
        assert of_tiles == above | {(j, j): 1 for j in hosts}  # which then go round the ring
        assert len(fetches) == sum(above.values()) + sum(hosts.values())


@pytest.mark.parametrize(("workers", "inputs"), [(4, 0), (8, 1)])
def test_many_workers_make_a_tile_of_the_factor_before_any_zeros(workers, inputs):
    x = imagined_job("cholesky", 131072, 0, np.dtype(float), True, gpus(workers))
    for i, j in zip(*np.tril_indices(16, -1), strict=True):
        task = x.dask[x.name, i, j]
        owners = [place_of(x.dask[key]).owner for key in task.dependencies]
        assert owners == [place_of(task).owner] * inputs


def test_a_block_column_comes_and_goes_in_one_piece_for_each_row_of_the_grid():
    found = purposes({"workers": 8}, "lu", 65536)
    assert found["lu-factor-bundle"] == found["to-device-x-part"] == 2 * found["lu-factor"]


def test_the_rows_of_u_do_not_travel_during_lu():
    n, links = 65536, predicted({"workers": 4}, "lu", 65536).links
    moved = sum(link.bytes for link in links if "host" not in (link.sender, link.receiver))
    # L goes to three other workers, and most of the matrix moves on its way in and out.
    assert moved < (3 * 0.55 + 2 * 0.75) * 8 * n**2


@pytest.mark.parametrize(("workers", "hosts", "n"), [(2, 1, 32768), (8, 1, 65536), (16, 2, 65536)])
def test_a_narrow_right_hand_side_travels_to_the_block_columns(workers, hosts, n):
    machine = described({"workers": workers, "hardware": {"hosts": hosts}}).machine
    options = Options(machine, np.dtype(float), on_device=True)
    a, b = (imagined_operand(options, (n, width), True) for width in (n, 64))
    driver = partial(solve, structure="general", lower=False)
    tasks = dict(as_array(*drive(driver, [a, b], Context(machine, True, True), options)).dask)
    purpose = {key: key[0].rpartition("-")[0] for key in tasks}
    columns = [key for key in tasks if purpose[key] == "lu-factor"]
    visits = []
    for key in (key for key in tasks if purpose[key].startswith("lu-solve")):
        read = tasks[key].dependencies.intersection(columns)
        assert {place_of(tasks[column]).owner for column in read} <= {place_of(tasks[key]).owner}
        visits += [column[-1] for column in read if purpose[key] in ("lu-solve-sum", "lu-solve")]
    assert visits == [*range(len(columns) - 1), *range(len(columns))[::-1]]
    assert not any(name.endswith("-part") and "lu-factor" not in name for name in purpose.values())


def test_the_workers_of_a_host_share_its_relays():
    received = Counter()
    for link in predicted({"workers": 16, "hardware": {"hosts": 2}}, "lu", 131072).links:
        if "host" not in (link.sender, link.receiver):
            far = HOSTS[int(link.sender)] != HOSTS[int(link.receiver)]
            received[link.receiver] += link.bytes * far
    assert max(received.values()) < 3 * received.total() / 16


def test_the_model_fetches_the_most_urgent_input_first():
    hardware = described({"workers": 2, "hardware": {"peer": "1 GB/s"}})
    graph = {name: Work(0, size=10**9, ready=True) for name in "abc"}
    graph |= {name.upper(): Work(1, [name], priority=1) for name in "ab"}
    # This one reaches its worker last, but its input overtakes the one that is still waiting.
    graph["start"] = Work(1)
    graph["C"] = Work(1, ["start", "c"], uses_device=True, kernel_seconds=10)
    assert Simulation(graph, {"A", "B", "C"}, hardware).seconds == pytest.approx(12, abs=0.1)


@pytest.mark.parametrize("n", [70_000, 81_234])
def test_the_predicted_peak_counts_a_lazy_operand_or_its_factor_but_not_both(n):
    hardware = described({"workers": 1, "arithmetic": "native"})  # which takes no workspace
    options = Options(hardware.machine, np.dtype(float))
    a = run(
        "matmul", options, gemm, *(imagined_operand(options, x, True) for x in [(n, 9), (9, n)])
    )
    x = as_array(run("cholesky", options, cholesky, a, False))
    assert 0.5 < on_described(x, hardware, tile_again=False).peak_bytes / (8 * n**2) < 1


def test_the_model_spills_for_running_tasks_that_outgrow_their_reserve():
    hardware = described({"workers": 1, "memory": {"device": "64 GiB"}})

    def spilled(buffers):
        graph = {at: Work(0, size=GIB, on_device=True, ready=True) for at in range(55)}
        graph["task"] = Work(0, uses_device=True, buffers=buffers)
        return Simulation(graph, {"task"}, hardware).spilled

    assert (spilled(8 * GIB), spilled(20 * GIB)) == (0, 12 * GIB)


@given(
    st.sampled_from(KINDS),
    st.sampled_from([(5, 1), (6, 2), (6, 3), (12, 2)]),
    st.sampled_from(["256 MiB", "2 GiB", "40 GiB"]),
    st.booleans(),
)
def test_no_marker_waits_for_a_task_that_waits_for_it(kind, size, budget, resident):
    workers, hosts = size
    settings = {"workers": workers, "memory": {"device": budget}, "hardware": {"hosts": hosts}}
    x = imagined_job(kind, 9000, 9000, np.dtype(float), resident, described(settings).machine, 768)
    needs = {key: task.dependencies if task else () for key, task in x.dask.items()}
    assert set(TopologicalSorter(needs).static_order()) == set(needs)


@pytest.fixture(scope="module")
def tight_lu():
    """On 12 GPUs of three hosts, for a matrix that fills more than half of their memory."""
    settings = {"workers": 12, "memory": {"device": "8 GiB"}, "hardware": {"hosts": 3}}
    machine = described(settings).machine
    options = Options(machine, np.dtype(float))
    x = as_array(run("lu", options, lu, imagined_operand(options, (56_000, 56_000), True)))
    return machine, x.chunks[1], dict(x.dask)


def test_in_tight_memory_a_block_column_goes_round_the_hosts_once(tight_lu):
    machine, widths, tasks = tight_lu
    assert any("-room-" in key[0] for key in tasks)
    hosts = {
        key: machine.host_of(place_of(task).owner)
        for key, task in tasks.items()
        if "fetch" in key[0]
    }
    sources = {key: tasks[key].args[0].key for key in hosts}
    assert len(widths) < len(sources) <= 2 * len(widths)
    assert len(set(sources.values())) == len(sources)  # no link carries a tile twice
    passed_on = [(hosts[source], hosts[key]) for key, source in sources.items() if source in hosts]
    assert set(passed_on) == {(0, 1), (1, 2), (2, 0)}


@pytest.mark.parametrize(("workers", "n"), [(2, 24_000), (12, 56_000)])
def test_a_marker_does_not_keep_two_partial_sums_of_one_tile(workers, n):
    options = Options(gpus(workers, 8 * GIB), np.dtype(float))
    tasks = as_array(run("lu", options, lu, imagined_operand(options, (n, n), True))).dask
    markers = [task for key, task in tasks.items() if "-room-" in key[0]]
    held = [Counter(key[1:-1] for key in x.dependencies if "-sum-" in key[0]) for x in markers]
    assert {count for each in held for count in each.values()} == {1}


@pytest.mark.parametrize(
    ("machine", "orders", "draws", "shares"),
    [
        ("nvlink-8", (100_000, 220_000), 4, (0.85, 0.80, 0.70, 0.55)),
        ("nodes-8x8", (300_000, 530_000), 1, (0.75, 0.60, 0.45, 0.30)),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_predicted_shares_at_random_orders(repository, machine, orders, draws, shares, kind):
    draw, description = Random(1), repository / f"deploy/machines/{machine}.yaml"
    for n in [draw.randint(*orders) for _ in range(draws)]:
        assert predicted(description, kind, n).efficiency >= shares[KINDS.index(kind)], n


@pytest.mark.parametrize(("workers", "n"), [(4, 70_000), (6, 100_000), (8, 131072)])
def test_the_workers_share_a_symmetric_product_evenly(workers, n):
    """The upper triangle alone would give some of them a quarter more than their share."""
    work = Counter()
    for task in Plan(gpus(workers), syrk, matrix(n, n), False).tasks:
        work[task.owner] += len(products_of(task))
    assert max(work.values()) * workers < 1.12 * work.total()
