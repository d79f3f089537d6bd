"""Our two-stage eigensolver. The simulated GPU compiles its CUDA source for the processor."""

import shutil
import sys

import dask
import numpy as np
import pytest
import scipy.linalg
from eigen_helpers import (
    assert_as_accurate_as_lapack,
    computed,
    definite,
    errors,
    hard_spectra,
    hermitian,
    real_matrices,
    with_one_triangle,
    with_spectrum,
)
from helpers import FLOATS, assert_matches, random, seeds, tiles
from hypothesis import example, given, settings
from hypothesis import strategies as st

import graphmgpu as gm
from graphmgpu._cli._imagined import imagined_job
from graphmgpu.backends._discovery import usable_gpu
from graphmgpu.cluster._description import described
from graphmgpu.drivers import _eigh
from graphmgpu.program.tiling._two_stage import Blocking
from graphmgpu.report._explanation import on_described

#: A matrix of order 100 has several of each kind of block.
SMALL = Blocking(width=8, delay=16, group=32, leaf=12)


@pytest.fixture
def two_stages(monkeypatch):
    """Gives a function that sets the blocks, which are otherwise the usual ones."""
    if usable_gpu() is None:
        pytest.skip("needs a GPU or --simulated-gpu")
    if "stand_in_driver" in sys.modules and not shutil.which("g++"):
        pytest.skip("needs g++ to run kernels on the simulated GPU")
    monkeypatch.setattr(_eigh, "TWO_STAGES_FROM", 1)
    monkeypatch.delattr("graphmgpu.kernels._eigen.eigh")
    return lambda blocking: monkeypatch.setattr(Blocking, "of", lambda *_: blocking)


@settings(max_examples=max(2, settings().max_examples // 2))
@given(st.integers(1, 150), st.sampled_from(FLOATS), st.booleans(), tiles, seeds)
@example(1, "float64", True, None, 0)
@example(2, "complex64", False, None, 0)
@example(9, "complex128", True, None, 0)
@example(65, "float32", False, None, 0)
@example(96, "float64", True, 40, 0)
def test_any_order(two_stages, n, dtype, lower, tile, seed):
    two_stages(SMALL)
    given = with_one_triangle(a := hermitian(n, dtype, seed), lower)
    assert_as_accurate_as_lapack(a, gm.eigh(given, lower=lower, tile=tile and max(tile, n // 4)))
    assert_matches(gm.eigvalsh(given, lower=lower), np.linalg.eigvalsh(a))


def structured(n):
    beside = np.eye(n, k=1) + np.eye(n, k=-1)
    return {
        "second differences": 2 * np.eye(n) - beside,
        "nearly the identity": np.eye(n) + 1e-9 * beside,
        "a zero diagonal": beside,
        "a permutation": np.eye(n)[::-1],
        "an arrow": np.pad(np.diag(np.arange(n - 1.0)), (1, 0), constant_values=1),
        "graded rows": hermitian(n) * np.outer(*[np.geomspace(1, 1e-150, n)] * 2),
        "decaying": scipy.linalg.toeplitz(0.2 ** np.arange(n)).astype("float32"),
        "equal blocks": np.kron(np.eye(n // 21), hermitian(21, "complex128")),
        "nearly subnormal": hermitian(n) * 1e-305,
    }


def hard(n):
    """Matrices of ones have a test of their own."""
    return {kind: a for kind, a in hard_spectra(n).items() if "ones" not in kind} | structured(n)


HARD = hard(105)


@pytest.mark.parametrize("kind", HARD)
def test_hard_spectra(two_stages, kind):
    two_stages(SMALL)
    assert_as_accurate_as_lapack(HARD[kind], gm.eigh(HARD[kind]))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_usual_blocks_and_their_memory(where, two_stages, dtype):
    if not where.cuda:
        pytest.skip("is about GPUs")
    a = hermitian(n := 330, dtype)
    results = gm.eigh(gm.wait(gm.to_device(a)))
    predicted = gm.explain(results[1])
    with gm.profile() as profile:
        results = gm.wait(*results)
    assert_as_accurate_as_lapack(a, results)
    assert sum(each.flops for each in profile.devices) == predicted.flops > 8 * n**3
    assert max(each.peak_bytes for each in profile.devices) <= predicted.peak_bytes


@pytest.mark.parametrize(("dtype", "shift"), [("float64", 1), ("complex64", 0)])
def test_a_matrix_of_ones(two_stages, dtype, shift):
    """A product rounds its n equal terms the same way, which LAPACK's shorter sums do less. That
    shows in the residual, but it must not add up from one reflector to the next.
    """
    a = np.ones((n := 400, n), dtype) + shift * np.eye(n, dtype=dtype)
    assert (errors(a, *computed(gm.eigh(a))) < [n / 4, 30]).all()


def test_a_band_stays_one(two_stages):
    """Reflectors that were made of noise would fill it, and add their rounding errors."""
    two_stages(SMALL)
    a = np.eye(200) + 1e-17 * np.eye(200, k=-1)
    assert errors(a, *computed(gm.eigh(a))).max() < 5


def test_real_matrices(two_stages, matrices, pytestconfig):
    for a in real_matrices(matrices, pytestconfig):
        assert_as_accurate_as_lapack(a, gm.eigh(a))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_subsets(two_stages, dtype):
    two_stages(SMALL)
    a = with_spectrum(np.arange(70), dtype)
    assert_as_accurate_as_lapack(a, gm.eigh(a, subset_by_index=[5, 5]), slice(5, 6))
    assert_as_accurate_as_lapack(a, gm.eigh(a, subset_by_index=[20, 60]), slice(20, 61))
    assert_as_accurate_as_lapack(a, gm.eigh(a, subset_by_value=[9.5, 40.5]), slice(10, 41))
    assert_matches(gm.eigvalsh(a, subset_by_index=[68, 69]), np.array([68, 69], a.real.dtype))


def test_a_subset_for_which_there_is_no_room_beside_all_vectors(two_stages, monkeypatch):
    two_stages(SMALL)
    monkeypatch.setattr(_eigh, "_has_room_for_two_stages", lambda n, columns: columns == n)
    a = hermitian(70)
    assert_as_accurate_as_lapack(a, gm.eigh(a, subset_by_index=[3, 60]), slice(3, 61))


def test_the_drivers_around_it(two_stages, little_room):
    """Whole numbers, a generalized problem, and an SVD."""
    two_stages(SMALL)
    whole = np.rint(9 * hermitian(50))
    assert_as_accurate_as_lapack(whole, gm.eigh(whole.astype(np.int64)))
    w, v = computed(gm.eigh(a := hermitian(50), b := definite(50)))
    np.testing.assert_allclose(a @ v, b @ v * w, atol=1e-13)
    u, s, vh = computed(gm.svd(a := random((50, 45), "complex128")))
    np.testing.assert_allclose(u * s @ vh, a, atol=1e-13)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_entries_that_are_not_finite(two_stages, bad):
    a = hermitian(70)
    a[69, 3] = bad
    with pytest.raises(gm.LinAlgError, match="an infinity or a NaN"):
        gm.wait(gm.eigvalsh(a))


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["native", "emulated"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_many_sweeps_at_once(two_stages, dtype, arithmetic):
    """A race between thread blocks would change the bits from one run to the next."""
    a = hermitian(3001, dtype) + 1  # so that its norm is far above its entries
    with dask.config.set({"graphmgpu.arithmetic": arithmetic}):
        first, second = (computed(gm.eigh(a)) for _ in range(2))
    np.testing.assert_array_equal(first[1], second[1])
    assert errors(a, *first).max() < 100


@pytest.mark.gpu
def test_hard_spectra_in_the_usual_blocks(two_stages):
    for a in hard(840).values():
        assert_as_accurate_as_lapack(a, gm.eigh(a))


def test_one_gpu_holds_three_matrices(monkeypatch):
    """cuSOLVER would need twice as many, so the spectrum would be split."""
    monkeypatch.setattr(_eigh, "TWO_STAGES_FROM", 1)
    hardware = described({"workers": 1, "hardware": {"device_memory": "139 GiB"}})
    x = imagined_job("eigh", n := 65536, n, np.dtype(float), True, hardware.machine)
    predicted = on_described(x, hardware, False)
    assert predicted.flops < 10 * n**3
    assert not any("spills" in note for note in predicted.notes)
