"""The blocks of an emulated product, and their workspace."""

import numpy as np
import pytest
from helpers import FLOATS
from hypothesis import given
from hypothesis import strategies as st

from graphmgpu.program._blocking import LONGEST, Extents, best_block, workspace_for
from graphmgpu.program._emulation import Speeds

GIB = 2**30
HOPPER = Speeds(6e13, 1.55e15, 4e12)
extents = st.integers(1, 70_000)


@given(
    whole=st.builds(Extents, extents, extents, extents),
    dtype=st.sampled_from(FLOATS).map(np.dtype),
    room=st.integers(23, 35).map(lambda bits: 3 << bits - 1),
    speeds=st.sampled_from([None, HOPPER]),
)
def test_blocks_cover_the_product_within_the_planned_workspace(whole, dtype, room, speeds):
    room = max(room, GIB) if speeds else room
    block = best_block(whole, dtype, room, speeds, False)
    assert block or speeds
    if block:
        assert block.workspace(dtype) <= workspace_for(whole, dtype, room) <= room
        for edges, extent, most in zip(whole.edges(block), whole[:3], block[:3], strict=True):
            assert (edges[0], edges[-1]) == (0, extent)
            assert 0 < np.diff(edges).min() <= np.diff(edges).max() <= most <= LONGEST


def test_the_room_of_a_budget_of_64_mib_has_a_block():
    assert best_block(Extents(1500, 1500, 1500), np.dtype(float), 4 * 2**20, None, False)


@pytest.mark.parametrize(
    ("side", "room", "levels"), [(16384, 24 * GIB, 1), (16384, 12 * GIB, 0), (8192, 24 * GIB, 0)]
)
def test_strassens_scheme_needs_a_long_block_and_room_for_it(side, room, levels):
    whole = Extents(side, side, side)
    assert best_block(whole, np.dtype(float), room, HOPPER, False) == whole._replace(levels=levels)
