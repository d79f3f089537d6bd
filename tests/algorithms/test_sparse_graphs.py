"""Sparse solves and products as task graphs."""

import csv
import gc
from contextvars import copy_context

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from distributed import wait
from helpers import assert_matches, eventually, extents, forms, hosted, random, seeds, tiles
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import LinAlgError
from scipy.sparse.linalg import LinearOperator, cg, spsolve_triangular
from sparse_helpers import backward_error, banded, grid, interleaved, reference, scattered

import graphmgpu as gm
from graphmgpu.runtime.device._process import device
from graphmgpu.runtime.host._sources import by_reference

# Each worker compiles the CPU kernel for itself.
pytestmark = pytest.mark.only_on_workers(2)

options = st.fixed_dictionaries({"lower": st.booleans(), "unit_diagonal": st.booleans()})
widths = st.sampled_from([(), (1,), (3,), (9,), (0,)])
dtypes = st.sampled_from(["float64", "complex64"])


@st.composite
def systems(draw):
    n, dtype, seed, copies = draw(extents), draw(dtypes), draw(seeds), draw(st.sampled_from([1, 3]))
    a = interleaved(scattered(n, dtype, seed), copies).astype(dtype)
    return a, random((n * copies, *draw(widths)), dtype, seed)


@given(systems(), forms, options, st.sampled_from("NTC"), st.sampled_from([2, 3, 5, None]))
def test_solver(where, system, form, options, trans, parts):
    a, b = system
    x = gm.TriangularSolver(a, parts=parts, **options).solve(form.of(b), trans=trans)
    expected = reference(a, b, trans=trans, **options)
    assert_matches(x, expected, where.cuda and form.kind == "device")
    np.testing.assert_allclose(gm.to_numpy(x), expected, atol=1e-5)


@given(systems(), forms, options, st.sampled_from("NTC"), st.sampled_from([2, None]))
def test_solving_once_from_the_right(where, system, form, options, trans, tile):
    a, b = system
    x = gm.solve_triangular(a, form.of(b.T), side="right", trans=trans, tile=tile, **options)
    flipped = {"trans": "T" if trans == "N" else "N", **options}
    expected = reference(a.conj() if trans == "C" else a, b, **flipped).T
    assert_matches(x, expected, where.cuda and form.kind == "device")
    np.testing.assert_allclose(gm.to_numpy(x), expected, atol=1e-5)


@given(extents, extents, widths, st.sampled_from(["f8", "c8", "i1", "u8", "?"]), forms, tiles)
def test_product(where, m, k, width, dtype, form, tile):
    a, b = random((m, k), dtype) * (random((m, k), seed=1) > 0.5), random((k, *width), dtype)
    c = gm.matmul(sp.coo_array(a), form.of(b), tile=tile)
    assert_matches(c, a @ b, where.cuda and form.kind == "device")
    np.testing.assert_allclose(gm.to_numpy(c), a @ b, atol=1e-4)


def test_a_large_product_reads_only_the_bands_of_b_that_it_needs(where):
    a, b = banded(100_000, 5), random((100_000, 4))
    tiled = da.from_array(b, (20_000, 4))
    c = gm.matmul(a, tiled, tile=25_000)
    assert_matches(c, a @ b)
    needed = c.dask.cull([(c.name, 0, 0)])
    assert sum(key[0] == tiled.name for key in needed) == 2


def test_real_matrices(where, matrices):
    with (matrices / "MANIFEST.tsv").open() as manifest:
        names = [row["file"] for row in csv.DictReader(manifest, delimiter="\t")]
    for name in names:
        a = sp.csr_array(scipy.io.mmread(matrices / name, spmatrix=False))
        b, zeros = random(a.shape[0], a.dtype), np.flatnonzero(a.diagonal() == 0)
        for lower, parts in ((lower, parts) for lower in (True, False) for parts in (1, 2, 5)):
            if len(zeros):
                with pytest.raises(LinAlgError, match=rf"row {zeros[0]}$"):
                    gm.TriangularSolver(a, lower=lower, parts=parts)
                continue
            t = (sp.tril if lower else sp.triu)(a, format="csr")
            solver = gm.TriangularSolver(a, lower=lower, parts=parts)
            ours = backward_error(t, gm.to_numpy(solver.solve(b)), b)
            scipys = backward_error(t, spsolve_triangular(t, b, lower=lower), b)
            assert solver.parts == parts
            assert ours <= max(10 * scipys, np.finfo(a.dtype).eps / 2), (name, lower, parts)


def test_cg_takes_as_many_iterations_as_with_scipys_solves(where):
    a, b = grid(16), random(256)
    t = sp.csr_array(sp.tril(a) / 2)  # symmetric Gauss-Seidel

    def iterations(preconditioner):
        steps = []
        assert cg(a, b, rtol=1e-10, M=preconditioner, callback=steps.append)[1] == 0
        return len(steps)

    def scipys(r):
        return spsolve_triangular(t.T.tocsr(), spsolve_triangular(t, r), lower=False)

    expected = iterations(LinearOperator(a.shape, scipys, dtype=float))
    assert expected < iterations(None)
    for solver in (
        gm.LocalTriangularSolver(t, lower=True),
        gm.TriangularSolver(t, lower=True, parts=2),
    ):
        operator = solver.as_linear_operator()
        assert iterations(operator.T @ operator) == pytest.approx(expected, rel=0.02)


def in_caches(client, what):
    return sum(client.run(lambda: getattr(device().cache, what)).values())


def test_earlier_results_keep_their_values_and_the_analysis_is_shared(where):
    a, b = scattered(60), random(60)
    solver = gm.TriangularSolver(a, parts=3)
    old, made = solver.solve(b), where.client and in_caches(where.client, "made")
    solver.update(2 * a)
    new = solver.solve(b)
    del solver
    x = reference(a, b)
    np.testing.assert_allclose(dask.compute(old, new), [x, x / 2])
    if where.client:
        assert in_caches(where.client, "made") == made + 3  # values, and no patterns


def test_workers_let_go_of_a_solver(client):
    gc.collect()
    client.run(gc.collect)  # what earlier tests have left
    eventually(lambda: in_caches(client, "nbytes") == 0)
    solver = gm.TriangularSolver(banded(1000, 9), lower=True, parts=2)
    assert in_caches(client, "nbytes") > 12 * 9000
    del solver
    eventually(lambda: in_caches(client, "nbytes") == 0)


def tasks_of(x):
    return [task for task in x.dask.values() if hasattr(task, "func")]


def test_a_repeated_solve_has_a_task_for_each_part_and_sends_no_matrix(where, client):
    n, b = 30_000, hosted(np.ones(30_000))

    def moved():
        client.run(lambda: device().drain())
        times = client.run(lambda: [timing.bytes_uploaded for timing in device().timings])
        return sum(map(sum, times.values()))

    for band in 1, 20:  # each has as many levels as rows
        a = banded(n, band)
        solver = gm.TriangularSolver(a, lower=True, parts=4)
        solver.solve(b).compute()
        client.run(lambda: device().timings.clear())
        made, x = in_caches(client, "made"), solver.solve(b)
        assert len(tasks_of(x)) == 4 + 3
        as_for_the_scheduler = copy_context()
        as_for_the_scheduler.run(by_reference.set, True)
        assert len(as_for_the_scheduler.run(cloudpickle.dumps, tasks_of(x))) < 10_000
        np.testing.assert_allclose(a @ gm.to_numpy(x), b)
        assert in_caches(client, "made") == made
        assert moved() <= b.nbytes + 3 * 2 * band * 8

        picks = [key for key in x.dask if "pick-x" in key[0]]
        assert [len(pick) for pick in client.get(x.dask, picks)] == [band] * 3


@pytest.mark.parametrize("mixed", [False, True])
def test_independent_components_exchange_nothing(where, mixed):
    a = interleaved(grid(9), 4) if mixed else sp.block_diag([grid(side) for side in (9, 8, 10, 9)])
    b = random((a.shape[0], 2))
    x = gm.TriangularSolver(a, parts=4).solve(b)
    assert not [key for key in x.dask if "pick-x" in key[0]]
    assert_matches(x, reference(a, b))


def test_many_columns_are_shared_between_replicas(where, client):
    a = banded(20_000, 30)
    b = hosted(random((20_000, 128 * where.workers if where.cuda else 16)))
    solver = gm.TriangularSolver(a, lower=True)
    assert (solver.parts, solver.solve(b[:, 0]).npartitions) == (1, 1)
    x = solver.solve(b).persist()
    wait(x)
    assert (
        len({worker for workers in client.who_has(x).values() for worker in workers})
        == where.workers
    )
    made = in_caches(client, "made")
    np.testing.assert_allclose(a @ gm.to_numpy(solver.solve(b)), b, atol=1e-12)
    assert in_caches(client, "made") == made


def test_a_local_solver_runs_inside_a_task(client):
    a, b = scattered(40), random(40)
    solver = client.submit(gm.LocalTriangularSolver, a)
    x = client.submit(lambda solver, b: solver.solve(b), solver, b).result()
    np.testing.assert_allclose(x, reference(a, b))
