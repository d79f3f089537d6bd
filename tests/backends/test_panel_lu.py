"""The GPU's kernel for the panels of LU, against LAPACK."""

import numpy as np
import pytest
import scipy.linalg
from helpers import FLOATS, random

import graphmgpu as gm

pytestmark = pytest.mark.gpu


def factored(a, start, stop):
    """The matrix and its pivots, after the panel of these columns has been factored in a part of a
    larger array.
    """
    cupy = pytest.importorskip("cupy")
    from graphmgpu.backends._cuda._panel_lu import CudaPanels

    around = cupy.asarray(np.pad(a, 1, constant_values=7))
    inner = around[1:-1, 1:-1]
    assert CudaPanels.can_factor(inner)
    (panels := CudaPanels(inner, cupy.empty)).factor(start, stop)
    result = inner.get()
    inner[...] = 7
    assert (around.get() == 7).all()
    return result, panels.pivots.get()[start:stop] - 1


def lapacks(a, start, stop):
    panel = a[start:, start:stop]
    lu, pivots, _ = scipy.linalg.get_lapack_funcs("getrf", [panel])(panel)
    expected = a.copy()
    for row, pivot in enumerate(pivots + start, start):
        expected[[row, pivot]] = expected[[pivot, row]]
    expected[start:, start:stop] = lu
    return expected, pivots + start


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "start", "stop"),
    [
        ((1, 1), 0, 1),
        ((33, 40), 0, 33),
        ((128, 128), 0, 128),
        ((300, 200), 7, 107),
        ((1100, 170), 40, 168),
        ((33000, 128), 0, 128),
    ],
)
def test_a_panel_has_lapacks_pivots_and_factors(dtype, shape, start, stop):
    a = random(shape, dtype)
    (lu, pivots), (expected, their_pivots) = (f(a, start, stop) for f in (factored, lapacks))
    np.testing.assert_array_equal(pivots, their_pivots)
    np.testing.assert_allclose(lu, expected, rtol=0, atol=5000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_first_of_equal_rows_is_the_pivot_and_a_column_of_zeros_has_none(dtype):
    rng = np.random.default_rng(0)
    a = np.zeros((400, 70), dtype)
    a[np.arange(400), rng.integers(70, size=400)] = rng.choice([-2, 1, 2], 400)
    a[:, [0, 31, 45]] = 0
    for ours, theirs in zip(factored(a, 0, 70), lapacks(a, 0, 70), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("edge", ["minexp", "maxexp"])
def test_entries_near_the_ends_of_the_range(dtype, edge):
    a, info = random((150, 40), dtype), np.finfo(dtype)
    scale = info.dtype.type(2) ** (getattr(info, edge) - 6)
    (lu, pivots), (expected, their_pivots) = factored(a * scale, 0, 40), lapacks(a, 0, 40)
    np.testing.assert_array_equal(pivots, their_pivots)
    np.testing.assert_allclose(np.tril(lu, -1), np.tril(expected, -1), atol=1e4 * info.eps)


def test_a_nan_is_the_pivot_of_its_column():
    a = random((200, 40))
    a[150, 3] = np.nan
    lu, pivots = factored(a, 0, 40)
    assert np.isnan(lu.diagonal()[3:]).all()
    assert (np.arange(40) <= pivots).all()
    assert (pivots < 200).all()


@pytest.mark.parametrize(("shape", "tile"), [((700, 700), None), ((700, 500), 300)])
def test_columns_that_are_too_tall_for_it_go_to_cusolver(monkeypatch, shape, tile):
    monkeypatch.setattr("graphmgpu.backends._cuda._panel_lu.CudaPanels.can_factor", lambda a: False)
    lu, pivots = map(gm.to_numpy, gm.wait(*gm.lu_factor(a := random(shape), tile=tile)))
    expected, their_pivots = lapacks(a, 0, shape[1])
    np.testing.assert_array_equal(pivots, their_pivots)
    np.testing.assert_allclose(lu, expected, rtol=0, atol=1e-10)
