"""Hermitian eigenproblems, on one device and by splitting the spectrum."""

import os
import signal

import dask
import numpy as np
import pytest
import scipy.linalg
from eigen_helpers import (
    assert_as_accurate_as_lapack,
    assert_signs,
    computed,
    definite,
    errors,
    hard_spectra,
    hermitian,
    real_matrices,
    with_one_triangle,
    with_spectrum,
)
from helpers import (
    FLOATS,
    assert_matches,
    cluster_of,
    extents,
    forms,
    seeds,
    tiles,
)
from hypothesis import given
from hypothesis import strategies as st

import graphmgpu as gm
from graphmgpu.drivers import _splitting
from graphmgpu.graph._mixing import is_resident
from graphmgpu.program._machine import Machine

N = 63  # with `little_room`, a spectrum of this size is split at least once


@given(extents, st.sampled_from(FLOATS), st.booleans(), tiles, forms, seeds)
def test_one_device(where, n, dtype, lower, tile, form, seed):
    a = hermitian(n, dtype, seed)
    given = form.of(with_one_triangle(a, lower))
    assert_as_accurate_as_lapack(a, gm.eigh(given, lower=lower, tile=tile))
    on_device = where.cuda and form.kind == "device"
    assert_matches(gm.eigvalsh(given, lower=lower, tile=tile), np.linalg.eigvalsh(a), on_device)


@pytest.mark.parametrize(
    ("dtype", "lower", "tile", "place"),
    [("float32", False, None, gm.to_device), ("complex128", True, 32, np.asarray)],
)
def test_splitting(where, little_room, dtype, lower, tile, place):
    if tile and where.client and not where.cuda:
        pytest.skip("takes long, and the test of a lost worker has several tiles too")
    a = hermitian(48, dtype)
    results = gm.eigh(place(with_one_triangle(a, lower)), lower=lower, tile=tile)
    assert [*map(is_resident, results)] == [where.cuda and place is gm.to_device] * 2
    assert_as_accurate_as_lapack(a, results)
    # The signs do not depend on the method.
    theirs = np.linalg.eigh(a)[1]
    theirs /= np.sign(np.take_along_axis(theirs, abs(theirs).argmax(axis=0)[None], 0))
    np.testing.assert_allclose(gm.to_numpy(results[1]), theirs, atol=1e3 * np.finfo(dtype).eps)


HARD = hard_spectra(N)


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("is_split", [False, True])
def test_hard_spectra(request, kind, is_split):
    if is_split:
        request.getfixturevalue("little_room")
    assert_as_accurate_as_lapack(HARD[kind], gm.eigh(HARD[kind]))


@pytest.mark.parametrize(("n", "dtype"), [(17, "complex64"), (24, "float32"), (63, "float64")])
def test_a_stack_with_matrices_of_rank_one(n, dtype):
    a = hermitian((300, n), dtype)
    a[::50] = 1
    w, v = computed(gm.eigh(a))
    assert max(errors(*each).max() for each in zip(a, w, v, strict=True)) < 100


@pytest.mark.gpu
@pytest.mark.parametrize("largest", [2000, 500])
def test_hard_spectra_with_emulated_products(monkeypatch, largest):
    monkeypatch.setattr("graphmgpu.drivers._eigh.has_room", lambda shape: shape[0] <= largest)
    with dask.config.set({"graphmgpu.arithmetic": "emulated"}):
        for a in hard_spectra(600).values():
            assert_as_accurate_as_lapack(a, gm.eigh(a))


@pytest.mark.parametrize("multiple", [1, 20])
def test_a_split_right_at_an_eigenvalue(little_room, monkeypatch, multiple):
    """The mean of this spectrum is an eigenvalue, so the sign is that of a singular matrix."""
    monkeypatch.setattr(_splitting, "_point_with", lambda *_: 0.0)
    a = with_spectrum(np.r_[-np.arange(1, 16), np.zeros(multiple), np.arange(1, 16)], "complex128")
    assert_as_accurate_as_lapack(a, gm.eigh(a))


def test_a_split_outside_the_spectrum_is_made_again(little_room, monkeypatch):
    monkeypatch.setattr(_splitting, "_point_with", lambda *_: 10.0)
    assert_as_accurate_as_lapack(a := hermitian(40), gm.eigh(a))


def test_real_matrices(matrices, monkeypatch, pytestconfig):
    for a in real_matrices(matrices, pytestconfig):
        assert_as_accurate_as_lapack(a, gm.eigh(a))
        with monkeypatch.context() as patch:
            patch.setattr("graphmgpu.drivers._basics.stored_bytes", lambda _: 4 * a.nbytes)  # noqa: B023
            assert_as_accurate_as_lapack(a, gm.eigh(a))


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize(
    ("subset", "numbers"),
    [
        ({"subset_by_index": [0, 2]}, slice(0, 3)),
        ({"subset_by_index": (20, 50)}, slice(20, 51)),
        ({"subset_by_value": [57.5, np.inf]}, slice(58, N)),
        ({"subset_by_value": np.array([9.5, 40.5])}, slice(10, 41)),
        ({"subset_by_value": [-9, -1]}, slice(0, 0)),
    ],
)
def test_subsets(request, is_split, subset, numbers):
    if is_split:
        request.getfixturevalue("little_room")
    a = with_spectrum(np.arange(N))
    assert_as_accurate_as_lapack(a, gm.eigh(a, **subset), numbers)
    assert_matches(gm.eigvalsh(a, **subset), np.arange(N + 0.0)[numbers], tolerance=1e-13)


def test_a_subset_includes_its_upper_bound_and_not_its_lower():
    assert_matches(gm.eigvalsh(np.diag([1, 2, 3, 4]), subset_by_value=[1, 3]), np.array([2.0, 3]))


def test_a_subset_skips_the_parts_that_it_does_not_need(little_room):
    def flops(**subset):
        with gm.profile() as profile:
            gm.eigh(hermitian(100), **subset)
        return profile.devices[0].flops

    assert flops(subset_by_index=[0, 4]) < 0.8 * flops()


def assert_solves_generalized(a, b, kind, results):
    w, v = computed(results)
    values = scipy.linalg.eigh(a, b, type=kind, eigvals_only=True)
    assert (w.dtype, v.dtype) == (values.dtype, a.dtype)
    near = 100 * np.finfo(a.dtype).eps
    np.testing.assert_allclose(w, values, rtol=0, atol=near * abs(values).max())
    left = {1: a @ v, 2: a @ b @ v, 3: b @ a @ v}[kind]
    right = (b @ v if kind == 1 else v) * w[..., None, :]
    np.testing.assert_allclose(left, right, rtol=0, atol=near * abs(left).max())
    gram = v.mT.conj() @ (np.linalg.solve(b, v) if kind == 3 else b @ v)
    np.testing.assert_allclose(gram - np.eye(a.shape[-1]), 0, atol=near)
    assert_signs(v)


@pytest.mark.parametrize("kind", [1, 2, 3])
@pytest.mark.parametrize(
    ("shape", "dtype", "lower"),
    [
        (13, "complex128", False),
        (13, "float32", True),
        (6, "float64", False),
        ((3, 2, 5), "complex128", False),
    ],
)
def test_generalized_problems(where, kind, shape, dtype, lower):
    a, b = hermitian(shape, dtype), definite(np.atleast_1d(shape)[-2:], dtype)
    given = (with_one_triangle(x, lower) for x in (a, b))
    assert_solves_generalized(a, b, kind, gm.eigh(*given, lower=lower, type=kind, tile=8))


def test_a_generalized_problem_that_is_split(little_room):
    a, b = hermitian(40), definite(40)
    assert_solves_generalized(a, b, 1, gm.eigh(a, b))
    assert gm.eigh(a, b, subset_by_value=[50, 60])[1].shape == (40, 0)


@pytest.mark.parametrize(
    ("shape", "dtype", "tile"),
    [((700, 3), "float32", None), ((2, 3, 40), "complex128", None), ((2, 9), "float64", 5)],
)
def test_stacks(where, shape, dtype, tile):
    a = hermitian(shape, dtype) * np.geomspace(1e-20, 1e20, shape[-2], dtype=dtype)[:, None, None]
    w, v = computed(gm.eigh(with_one_triangle(a, True), tile=tile))
    assert max(errors(a[at], w[at], v[at]).max() for at in np.ndindex(shape[:-1])) < 40
    assert_signs(v)
    np.testing.assert_allclose(gm.eigvalsh(a, subset_by_index=[1, 2]), w[..., 1:3], rtol=1e-2)


@pytest.mark.parametrize("shape", [(0, 4, 4), (3, 0, 0), (1, 1, 1)])
def test_stacks_with_hardly_any_entries(shape):
    for ours, theirs in zip(gm.eigh(np.ones(shape)), np.linalg.eigh(np.ones(shape)), strict=True):
        assert_matches(ours, theirs)


def test_a_subset_of_a_stack_by_value():
    a = np.array([with_spectrum([1, 2, 3, 9]), with_spectrum([-1, 0, 2, 3])])
    w, v = computed(gm.eigh(a, subset_by_value=[1.5, 5]))
    np.testing.assert_allclose(w, [[2, 3], [2, 3]])
    np.testing.assert_allclose(a @ v, v * w[:, None], atol=1e-13)
    with pytest.raises(ValueError, match="from 2 to 3 eigenvalues"):
        gm.eigvalsh(a, subset_by_value=[0.5, 5])


@pytest.mark.parametrize("shape", [5, 40, (2, 5)])
def test_matrices_that_are_refused(little_room, shape):
    a, b = hermitian(shape), definite(shape)
    b[..., 3, 3] = -1
    with pytest.raises(gm.LinAlgError, match=r"\bb is not positive definite.*row 3"):
        gm.wait(gm.eigvalsh(a, b))
    with pytest.raises(TypeError, match="lower=False"):
        gm.eigvalsh(a, "U")
    a[..., 4, 1] = np.inf
    with pytest.raises(gm.LinAlgError, match="an infinity or a NaN"):
        gm.wait(gm.eigvalsh(a))
    with pytest.raises(ValueError, match="check_finite"):
        gm.wait(gm.eigvalsh(a, lower=False, check_finite=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": np.eye(3)}, "order, 4"),
        ({"b": np.ones((4, 3))}, "square"),
        ({"type": 4}, "type"),
        ({"driver": "gvd"}, "driver"),
        ({"subset_by_index": [0, 4]}, "from 0 to 3"),
        ({"subset_by_index": [2, 1]}, "from 0 to 3"),
        ({"subset_by_index": [0.5, 1]}, "integers"),
        ({"subset_by_index": 2}, "a pair"),
        ({"subset_by_value": [1, np.nan]}, "a lower and a higher"),
        ({"subset_by_value": [0, 1], "subset_by_index": [0, 1]}, "not both"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        gm.eigh(np.eye(4), **options)


@pytest.mark.parametrize("call", [gm.eigh, gm.svd, gm.qr])
def test_a_matrix_too_large_for_the_host_is_refused(call):
    with pytest.raises(MemoryError, match=r"keeps about .* TiB"):
        call(gm.from_function(np.minimum, (400_000, 400_000)))


def test_one_device_is_lazy_and_explained():
    w, _ = gm.eigh(hermitian(30))
    with gm.profile() as profile:
        gm.to_numpy(w)
    assert profile.devices[0].flops == gm.explain(w).flops > 4 * 30**3


def test_beyond_the_budget_and_through_a_lost_worker(backend, monkeypatch):
    """A worker is lost between the two halves of the first split."""
    budget, n = (4 * 2**20, 230) if backend == "cpu" else (64 * 2**20, 1100)
    a, original, losses = hermitian(n), _splitting.orthonormalized, []

    def after_a_loss(*arguments, **options):
        if len(losses) == 1:
            os.kill(next(iter(cluster.client.run(os.getpid).values())), signal.SIGKILL)
        losses.append(True)
        return original(*arguments, **options)

    with cluster_of(backend, 2, budget) as cluster:
        monkeypatch.setattr(_splitting, "orthonormalized", after_a_loss)
        assert_as_accurate_as_lapack(a, gm.eigh(a))
    assert len(losses) >= 2


@pytest.mark.only_on_workers(3)
def test_parts_are_solved_side_by_side(where, client, little_room):
    if where.workers != 3:
        pytest.skip("is about one cluster of each backend")
    with gm.profile() as profile:
        gm.eigvalsh(hermitian(48))
    # Each matrix is one tile, so a second worker has no other arithmetic.
    assert sum(each.flops > 0 for each in profile.devices) == 2


def test_with_no_cluster_a_large_job_leaves_the_gpu(little_room, monkeypatch):
    """Nothing could spill there. The results come back, as the operands are on the GPU."""
    a = hermitian(40, "complex128")
    if not is_resident(x := gm.wait(gm.to_device(a.T, tile=24)).T):
        pytest.skip("needs a GPU or --simulated-gpu")
    monkeypatch.setattr(Machine, "can_keep", lambda *_: False)
    with gm.profile() as profile:
        results = gm.eigh(x)
    assert profile.devices[0].bytes_uploaded > 20 * a.nbytes
    assert all(map(is_resident, [*results, *gm.svd(x), *gm.qr(x), *gm.lstsq(x, x[0])]))
    assert_as_accurate_as_lapack(a, results)
    np.testing.assert_allclose(gm.lstsq(x, a[:, 0])[0], np.eye(40)[0], atol=1e-12)
