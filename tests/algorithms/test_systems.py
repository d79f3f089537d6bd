"""Cholesky, LU, and what is computed with them."""

import csv
import warnings
from contextlib import suppress

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
from distributed import get_task_stream, wait
from helpers import (
    FLOATS,
    assert_matches,
    cluster_of,
    extents,
    forms,
    hosted,
    positive,
    random,
    seeds,
    tiles,
    triangle,
)
from hypothesis import given
from hypothesis import strategies as st
from plan_helpers import Plan, host_matrix

import graphmgpu as gm
from graphmgpu.algorithms import _lu
from graphmgpu.algorithms._cholesky import cholesky
from graphmgpu.backends._base import is_cupy
from graphmgpu.backends._cpu import CpuStream
from graphmgpu.kernels._condition import PROBES
from graphmgpu.program._machine import Machine
from graphmgpu.program._operand import Operand
from graphmgpu.program._steps import Gemm
from graphmgpu.program.tiling import _columns
from graphmgpu.report._residual import sampled_backward_error
from graphmgpu.runtime.device import _process

floats = st.sampled_from(FLOATS)
widths = st.sampled_from([(), (1,), (6,), (19,), (0,)])


def shuffled(n, dtype="float64", seed=0):
    """Well conditioned, with its pivots all over the columns."""
    return triangle(n, dtype, seed)[np.random.default_rng(seed).permutation(n)]


def only(a, lower):
    """With NaN in the other triangle."""
    return np.where(np.tri(len(a), dtype=bool).transpose((0, 1) if lower else (1, 0)), a, np.nan)


def on_device(where, *forms):
    return where.cuda and any(form.kind == "device" for form in forms)


@pytest.mark.only_on_workers(1, 4)
@given(extents, floats, st.booleans(), forms, tiles, seeds)
def test_cholesky(where, n, dtype, lower, form, tile, seed):
    a = positive(n, dtype, seed)
    c = gm.cholesky(form.of(only(a, lower)), lower=lower, tile=tile)
    assert_matches(c, scipy.linalg.cholesky(a, lower), on_device(where, form))


@pytest.mark.only_on_workers(1, 4)
@given(extents, floats, forms, tiles, seeds)
def test_lu_factor(where, n, dtype, form, tile, seed):
    a = shuffled(n, dtype, seed)
    ours, theirs = dask.persist(*gm.lu_factor(form.of(a), tile=tile)), scipy.linalg.lu_factor(a)
    assert_matches(ours[0], theirs[0], on_device(where, form))
    assert_matches(ours[1], theirs[1].astype(np.int32), on_device(where, form))


@given(
    extents,
    widths,
    floats,
    floats,
    st.sampled_from(["gen", "sym", "her", "pos"]),
    st.booleans(),
    forms,
    forms,
    tiles,
)
def test_solve(where, n, width, dtype, b_dtype, assume, lower, form, b_form, tile):
    a = {"gen": shuffled, "pos": positive}.get(assume, triangle)(n, dtype)
    if assume in ("sym", "her"):
        a = (a + (a.T if assume == "sym" else a.conj().T)) * np.dtype(dtype).type(-1)
    b, given = random((n, *width), b_dtype), a if assume == "gen" else only(a, lower)
    x = gm.solve(form.of(given), b_form.of(b), assume_a=assume, lower=lower, tile=tile)
    assert_matches(x, np.linalg.solve(a, b), on_device(where, form, b_form))


@given(extents, widths, floats, st.sampled_from("NTC"), st.booleans(), forms, forms, tiles)
def test_solves_with_scipys_factors(where, n, width, dtype, trans, lower, form, b_form, tile):
    a, b, there = shuffled(n, dtype), random((n, *width), dtype), on_device(where, form, b_form)
    lu, piv = scipy.linalg.lu_factor(a)
    x = gm.lu_solve((form.of(lu), form.of(piv)), b_form.of(b), trans=trans, tile=tile)
    assert_matches(x, np.linalg.solve({"N": a, "T": a.T, "C": a.conj().T}[trans], b), there)
    a = positive(n, dtype)
    c = only(scipy.linalg.cholesky(a, lower), lower)
    assert_matches(gm.cho_solve((form.of(c), lower), b_form.of(b)), np.linalg.solve(a, b), there)


@given(extents, floats, forms, tiles, seeds)
def test_inv_and_slogdet(where, n, dtype, form, tile, seed):
    a, there = shuffled(n, dtype, seed), on_device(where, form)
    assert_matches(gm.inv(form.of(a), tile=tile), np.linalg.inv(a), there)
    assume = ["gen", "pos", "her"][seed % 3]
    a = {"gen": a, "pos": positive(n, dtype), "her": -positive(n, dtype)}[assume]
    ours = gm.slogdet(form.of(a if assume == "gen" else only(a, False)), assume_a=assume, tile=tile)
    for got, expected in zip(dask.persist(*ours), np.linalg.slogdet(a), strict=True):
        assert_matches(got, np.asarray(expected), there)


@given(extents, extents, widths, forms, forms, st.booleans())
def test_backward_error(where, m, n, width, form, x_form, sparse):
    a, x, b = random((m, n), "complex128"), random((n, *width), seed=1), random((m, *width), "i4")
    r, *norms = (
        np.abs(each).sum(axis=tuple(range(1, each.ndim))).max(initial=0)
        for each in (a @ x - b, a, x, b)
    )
    error = gm.backward_error(scipy.sparse.csr_array(a) if sparse else form.of(a), x_form.of(x), b)
    expected = np.asarray(r / (norms[0] * norms[1] + norms[2]) if r else 0.0)
    assert_matches(error, expected, on_device(where, x_form, *[form] * (not sparse)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def test_backward_error_is_the_same_at_every_scale(where, dtype, form):
    a, x, b = (
        (np.sign(random(s, dtype, len(s))) * 0.9).astype(dtype) for s in [(9, 9), (9,), (9,)]
    )
    expected, top = error_of(a, x, b), np.finfo(dtype).maxexp - 1
    for p, q in (top, 0), (0, top), (top, 8 - top), (8 - top, 0), (-top // 2, 8 - top // 2):
        scaled = a * 2.0**p, x * 2.0**q, b * 2.0 ** (p + q)
        got = gm.to_numpy(gm.backward_error(form(scaled[0]), *scaled[1:]))
        assert got == pytest.approx(expected, rel=1e-5)
        assert sampled_backward_error(form(scaled[0]), *scaled[1:])[0] == pytest.approx(got, 1e-5)
    large = 2.0**top
    assert gm.to_numpy(gm.backward_error(form(a * large), x * large, b)) == pytest.approx(
        error_of(a, x, 0 * b), rel=1e-5
    )
    assert gm.to_numpy(gm.backward_error(form(0 * a), x * large, b / large)) == 1
    a[0, 0] = np.nan
    assert np.isnan(gm.to_numpy(gm.backward_error(form(a), x, b)))


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_sizes_that_fill_the_kernels(where, dtype):
    a, b = positive(1100, dtype), random((1100, 1100), dtype)
    for lower in True, False:
        out = gm.to_numpy(gm.cholesky(hosted(a), lower=lower, tile=600), hosted(b))
        np.testing.assert_allclose(
            out, scipy.linalg.cholesky(a, lower), atol=200 * np.finfo(dtype).eps
        )
    lu, piv = map(gm.to_numpy, gm.lu_factor(b, tile=400))
    assert np.abs(np.tril(lu, -1)).max() <= 1.5  # LAPACK compares complex pivots by |re| + |im|
    assert error_of(b, scipy.linalg.lu_solve((lu, piv), a[0]), a[0]) < 20 * np.finfo(dtype).eps


def error_of(a, x, b):
    wide = np.clongdouble if np.iscomplexobj(a) else np.longdouble
    a, x, b = (each.astype(wide) for each in (scipy.sparse.csr_array(a), x, b))
    return np.abs(a @ x - b).max() / (
        np.abs(a).sum(axis=1).max() * np.abs(x).max() + np.abs(b).max()
    )


def assert_as_accurate_as_scipy(a, assume, tile, label):
    b = a @ random(len(a), a.dtype)
    if assume == "pos":
        theirs = scipy.linalg.cho_solve(scipy.linalg.cho_factor(a), b)
    else:
        theirs = scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b)
    with warnings.catch_warnings(action="ignore", category=gm.LinAlgWarning):
        ours = gm.to_numpy(gm.solve(a, b, assume_a=assume, tile=tile))
    assert error_of(a, ours, b) <= max(10 * error_of(a, theirs, b), np.finfo(a.dtype).eps), label


@pytest.mark.slow_to_emulate
def test_real_matrices(where, arithmetic, matrices, pytestconfig):
    with (matrices / "MANIFEST.tsv").open() as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if int(row["n"]) <= 5000]
    assert rows
    for row in rows:
        a = gm.load(matrices / row["file"]).toarray()
        most = 700 if arithmetic == "emulated" else 1500  # for a CPU
        if where.cuda or len(a) < most or pytestconfig.getoption("--all-clusters"):
            for assume in ["gen", "pos"][: 1 + (row.get("spd") == "yes")]:
                assert_as_accurate_as_scipy(a, assume, len(a) // 3 + 1, row["file"])


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("dtype", FLOATS)
def test_lapacks_kinds_of_matrices(where, arithmetic, dtype):
    info, n = np.finfo(dtype), 60
    q, z = (np.linalg.qr(random((n, n), dtype, seed))[0] for seed in (1, 2))
    small = float(info.tiny / info.eps) / 4

    def conditioned(condition, other):
        return (q * np.geomspace(1, 1 / condition, n)) @ other.conj().T

    for assume, other in ("gen", z), ("pos", q):
        grades = np.geomspace(1, info.eps, n)
        kinds = {
            "graded": grades[:, None] * conditioned(10, other) * grades,
            "nearly singular": conditioned(0.1 / info.eps, other),
            "near overflow": conditioned(2, other) / small,
            "near underflow": conditioned(2, other) * small,
        }
        for kind, a in kinds.items():
            a = (a + a.conj().T) / 2 if assume == "pos" else a
            assert_as_accurate_as_scipy(a.astype(dtype), assume, 25, f"{kind}, {assume}")


@pytest.mark.only_on_workers(2, 3)
@pytest.mark.parametrize(("n", "tile"), [(50, 12), (1100, None)])
def test_a_narrow_solve_with_several_block_columns(where, n, tile):
    a, b = shuffled(n), random((n, 20))
    x = gm.solve(gm.to_device(a), b, tile=tile)
    assert_matches(x, np.linalg.solve(a, b), where.cuda)
    assert not tile or x.chunksize == (tile, tile)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_solve_with_one_block_column_leaves_the_pivots_on_the_device(where, dtype):
    a = shuffled(n := 150, dtype)
    x = gm.solve(a, b := random((n, 3), dtype), tile=n)
    assert not any("pivots" in key[0] for key in dict(x.dask))
    assert_matches(x, scipy.linalg.solve(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [None, 1500])
def test_panels_with_a_padded_leading_dimension(tile):
    a, x = shuffled(4501), random(4501)
    assert_matches(gm.solve(gm.to_device(a), a @ x, tile=tile), x, True, tolerance=1e-12)


def test_pivots_that_lie_in_other_tiles(where):
    reverse, b = np.eye(12)[::-1], random(12)
    assert_matches(gm.solve(da.from_array(reverse, 4), b, tile=4), b[::-1])
    a = random((12, 12))
    a[:4, :4] *= 1e-15
    assert_matches(gm.solve(a, b, tile=4), np.linalg.solve(a, b), tolerance=1e-12)
    assert_matches(gm.inv([[0, 2], [1, 0]]), np.array([[0, 1], [0.5, 0]]))


@pytest.mark.parametrize("tile", [4, None])
def test_a_singular_or_indefinite_matrix_names_its_row(where, tile):
    a, b = positive(12), random(12)
    a[9, 9] = -1
    for lazy in gm.cholesky(a, tile=tile), gm.solve(a, b, assume_a="pos", lower=True, tile=tile):
        with pytest.raises(np.linalg.LinAlgError, match=r"not positive definite.*row 9$"):
            gm.to_numpy(lazy)
    a[:, 9] = 0
    for lazy in gm.solve(a, b, tile=tile), gm.inv(a, tile=tile):
        with pytest.raises(np.linalg.LinAlgError, match=r"singular.*row 9$"):
            gm.to_numpy(lazy)
    assert dask.compute(*gm.slogdet(a, tile=tile)) == (0, -np.inf)


@pytest.mark.parametrize("place", [(0, 0), (5, 5), (2, 7), (11, 11)])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_nan_never_gives_numbers(where, place, dtype):
    a = positive(12, dtype)
    a[place] = np.nan
    assert np.isnan(gm.to_numpy(gm.solve(a, np.ones(12, dtype), tile=4))).any()
    with suppress(np.linalg.LinAlgError):  # libraries differ on whether a NaN is positive
        assert np.isnan(gm.to_numpy(gm.cholesky(a, tile=4))).any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: gm.cholesky(a[1:]), ValueError, "square"),
        (lambda a: gm.cholesky(a, lower="L"), TypeError, "lower"),
        (lambda a: gm.inv(a[None, 1:]), ValueError, "square"),
        (lambda a: gm.solve(a, a[1:]), ValueError, "with 3 rows"),
        (lambda a: gm.solve(a, a, assume_a="band"), ValueError, "assume_a must be one of 'gen'"),
        (lambda a: gm.solve(scipy.sparse.csr_array(a), a), TypeError, "toarray"),
        (lambda a: gm.cho_solve(a, a), TypeError, "must be a pair"),
        (lambda a: gm.lu_solve((a, [0, 1]), a), ValueError, "the 3 integers"),
        (lambda a: gm.lu_solve((a, [1, 2, 3]), a), ValueError, "rows from 0 to 2"),
        (lambda a: gm.backward_error(a, a, a[0]), ValueError, "do not match"),
    ],
)
def test_wrong_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(np.eye(3))


def test_cholesky_computes_and_stores_one_triangle(where):
    a = positive(64)

    def block(tile, block_id=None):
        assert block_id[0] >= block_id[1], "the other triangle was computed"
        return tile

    lazy = gm.to_device(da.from_array(a, 16).map_blocks(block, meta=a[:0, :0]), tile=16)
    c = gm.cholesky(lazy, lower=True, tile=16).persist()
    strides = dask.compute(*(dask.delayed(lambda t: t.strides)(t) for t in c.to_delayed().flat))
    assert [any(each) for each in strides] == np.tri(4, dtype=bool).ravel().tolist()
    assert_matches(gm.matmul(c, c.T), a, is_cupy(c._meta))


def test_a_persisted_factor_is_not_made_again(client):
    a, b = positive(40), random(40)
    c, *factors = dask.persist(gm.cholesky(a, tile=16), *gm.lu_factor(a, tile=16))
    wait([c, *factors])
    with get_task_stream(client) as stream:
        for x in gm.cho_solve((c, False), b), gm.lu_solve(factors, b):
            assert_matches(x, np.linalg.solve(a, b))
    names = {str(task["key"]).strip("('").split("-")[0] for task in stream.data}
    assert "solve" in names
    assert not names & {"cholesky", "lu"}


def test_look_ahead():
    machine, a = Machine(2, True, 2**36, 2**36, 2), host_matrix(40, 40)
    plan = Plan(machine, cholesky, a, False, tile=10, on_device=True)
    assert [*map(plan.tile_of, plan.finals[:5])] == [(0, 0), (0, 1), (1, 1), (0, 2), (0, 3)]
    tasks = plan.finals + Plan(machine, _lu.lu, a, tile=10, on_device=True).finals
    products = [
        [len(step.tiles) for step in task.steps if isinstance(step, Gemm)] for task in tasks
    ]
    assert max(map(sum, products)) == 1


def test_a_matrix_larger_than_the_budget(backend):
    n, budget = (6000, 128 * 2**20) if backend == "cuda" else (1200, 4 * 2**20)
    a, b = positive(n), random(n)
    with cluster_of(backend, 2, budget) as cluster, gm.profile() as seen:
        for matrix, assume in (a, "pos"), (a[::-1], "gen"):
            assert error_of(matrix, gm.to_numpy(gm.solve(matrix, b, assume_a=assume)), b) < 1e-15
        peaks = cluster.client.run(lambda: _process.device().peak_working_bytes).values()
        with pytest.raises(MemoryError, match="is allowed"):
            gm.lu_factor(a, tile=n)
    assert 0 < max(*peaks, *(device.peak_bytes for device in seen.devices)) <= budget
    flops = n**3 + 2 * 4 * PROBES * n**2  # with both estimates of the condition
    assert sum(device.flops for device in seen.devices) == pytest.approx(flops, rel=0.1)


def test_the_workspace_of_getrf_stays_within_the_plan():
    """A CPU worker stands in for cuSOLVER, which may ask for as much as it factors."""

    def take_workspace(plain=CpuStream.getrf):
        CpuStream.getrf = lambda own, a, empty: plain(own, a, empty((a.size,), a.dtype))

    a = random((2000, 256))
    with cluster_of("cpu", 1, "10 MiB") as cluster:  # so a block column is factored in four panels
        cluster.client.run(take_workspace)
        lu = gm.to_numpy(gm.lu_factor(a, tile=128)[0])
        (peak,) = cluster.client.run(lambda: _process.device().peak_working_bytes).values()
    np.testing.assert_allclose(lu, scipy.linalg.lu_factor(a)[0], atol=1e-11)
    assert 0 < peak <= _columns.given(2001, (0, 128)).task_bytes(8)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_block_columns_that_are_factored_in_panels_and_outgrow_memory(where, monkeypatch, dtype):
    monkeypatch.setattr(_columns, "_room", lambda *_: 0)
    monkeypatch.setattr(Machine, "can_keep", lambda *_: False)
    monkeypatch.setattr(Operand, "held_bytes", 2**60)
    a, b = shuffled(300, dtype), random((300, 3), dtype)
    lu, piv = gm.lu_factor(a, tile=130)
    for ours, theirs in zip((lu, piv), scipy.linalg.lu_factor(a), strict=True):
        np.testing.assert_allclose(gm.to_numpy(ours), theirs, atol=50 * np.finfo(dtype).eps)
    assert_matches(gm.solve(a, b, tile=130), np.linalg.solve(a, b))
    a = positive(300, dtype)
    for lower in True, False:
        c = gm.cholesky(a, lower=lower, tile=130)
        for got in gm.to_numpy(c, hosted(a)), gm.to_numpy(c + 0):
            np.testing.assert_allclose(
                got, scipy.linalg.cholesky(a, lower), atol=50 * np.finfo(dtype).eps
            )


@pytest.mark.parametrize(("assume", "share"), [("gen", 2 / 3), ("pos", 1 / 3), ("sym", 2 / 3)])
@pytest.mark.parametrize("machine", [None, {"workers": 2}])
def test_explain(where, assume, share, machine):
    x = gm.solve(gm.to_device(positive(256), tile=64), random(256), assume_a=assume, tile=64)
    estimate = 4 * PROBES * 256**2  # of the condition
    assert gm.explain(x, machine).flops == pytest.approx(share * 256**3 + estimate, rel=0.1)
