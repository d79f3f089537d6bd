"""What a driver can do with its lazy matrices."""

import numpy as np
import pytest
from helpers import random

import graphmgpu as gm
from graphmgpu.api._jobs import driven
from graphmgpu.drivers._matrix import values_of, wait, with_options

VIEWS = {
    "itself": lambda x: x,
    "transposed": lambda x: x.T,
    "adjoint": lambda x: x.T.conj(),
    "conjugated product": lambda x: (x * 2).conj(),
    "transposed product": lambda x: (x * 2).T,
}


@pytest.mark.parametrize("place", [np.array, gm.to_device])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_can_be_returned_kept_and_read(where, view, place):
    a = random((9, 9), "D")

    def driver(x):
        np.testing.assert_array_equal(values_of(view(x), usually=0), view(a))
        return view(x), *wait(view(x))

    for result in driven(driver, 4, False, place(a)):
        np.testing.assert_array_equal(gm.to_numpy(result), view(a))


@pytest.mark.parametrize("shapes", [((9, 1), (9, 7)), ((7,), (9, 7)), ((9, 1), (1, 7))])
def test_operands_broadcast_from_either_side(where, shapes):
    a, b = map(random, shapes)
    first, second = driven(lambda x, y: (x - y, y - x), 4, False, a, b)
    np.testing.assert_array_equal(gm.to_numpy(first), a - b)
    np.testing.assert_array_equal(gm.to_numpy(second), b - a)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_sums_of_host_matrices_pass_through_a_gpu(where, dtype, monkeypatch):
    """The tiles are uneven, and the last are too short to be cut into bands."""
    monkeypatch.setattr("graphmgpu.algorithms._elementwise.STREAMED_FROM", 1)
    a, row, column = (random(shape, dtype) for shape in ((171, 171), (171,), (171, 1)))

    def driver(x, y, z):
        with with_options(on_device=False):
            return (x * 0.5 - x.H) * y + z

    with gm.profile() as seen:
        result = gm.to_numpy(driven(driver, 75, False, a, row, column)[0])
    expected = (a * 0.5 - a.conj().T) * row + column
    np.testing.assert_allclose(result, expected, atol=100 * np.finfo(dtype).eps, strict=True)
    assert (sum(each.bytes_downloaded for each in seen.devices) > a.nbytes / 2) == where.cuda


def test_shapes_that_do_not_broadcast_are_named():
    with pytest.raises(ValueError, match=r"\(3, 4\).*\(4, 3\)"):
        driven(lambda x: x + x.T, None, False, np.ones((3, 4)))
