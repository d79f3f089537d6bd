"""The slices in which a GPU multiplies a sparse matrix keep to what its kernel can take."""

import numpy as np
import pytest

from graphmgpu.backends._sparse._slices import LONG, slices_of


@pytest.mark.parametrize("seed", range(20))
def test_rows_of_any_lengths(seed):
    rng = np.random.default_rng(seed)
    lengths = (rng.pareto(0.7, rng.integers(300)) * rng.choice([1, 20])).clip(0, 5000).astype(int)
    tops, firsts, offsets, pieces = slices_of(starts := np.append(0, lengths.cumsum()))
    heights = np.diff(tops)
    assert (tops[0], tops[-1]) == (0, len(lengths))
    assert ((heights > 0) & (heights <= 32)).all()
    np.testing.assert_array_equal(np.repeat(firsts[:-1], heights) + offsets, starts[:-1])
    assert {*np.flatnonzero(lengths > LONG)} <= {*tops[:-1][heights == 1]}
    assert pieces[:, 1].sum() == lengths[lengths > LONG].sum()


def test_a_row_that_is_far_longer_than_its_neighbours_is_a_slice():
    lengths = np.array([3] * 10 + [200] + [3] * 21)
    assert slices_of(np.append(0, lengths.cumsum())).tops.tolist() == [0, 10, 11, 32]
