"""Changes in place, views and copies mean what they do in NumPy."""

import copy
import pickle

import dask.array as da
import numpy as np
import pytest
from helpers import assert_matches, held, random

import graphmgpu as gm

A = random((6, 6))


def centre(a):
    a -= a.mean(0)


def scale_a_column(a):
    column = a[:, 0]
    column *= 2


def through_nested_views(a):
    a.T[1:][::-2, 3].reshape(-1, 1)[...] = 7


def eliminate(a):
    for k in range(5):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


def on_the_diagonal(a):
    a[np.diag_indices(6)] += 1
    a.flat[::7] *= 2
    a.ravel()[::7] -= 3
    np.einsum("ii->i", a)[:3] += 5


def by_masks(a):
    a[a < 0] *= -1
    a[a[:, 0] > 0.5] = 0
    np.divide(1, a, out=a, where=a != 0)


def each_row(a):
    for row in a:
        row /= np.linalg.norm(row)


def write_to_copies(a):
    copies = a.astype(float), +a, a.copy(), copy.copy(a), a.flatten(), a[[0, 1]], np.conj(a)
    for each in (*copies, a.T.reshape(-1), a[:, 1:].ravel(), np.tile(a, 1), np.roll(a, 0)):
        each[0] = 1
    entry = a[0, 0]
    entry += 1


CHANGES = [
    *(centre, scale_a_column, through_nested_views, eliminate, on_the_diagonal, by_masks),
    *(each_row, write_to_copies, lambda a: np.fill_diagonal(a, 0), lambda a: a.sort(0)),
    *(lambda a: np.matmul(a, a, out=a), lambda a: np.cumsum(a[:3], 1, out=a[3:])),
]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_change_reaches_the_array_and_its_views_but_no_earlier_result(where, change):
    x, a = gm.to_device(A, tile=4), A.copy()
    view, earlier = x[::-1].T, 2 * x
    change(x), change(a)
    assert_matches(x, a, where.cuda, tolerance=1e-13)
    np.testing.assert_allclose(view, a[::-1].T, atol=1e-13)
    np.testing.assert_array_equal(earlier, 2 * A)


def test_a_change_keeps_the_dtype(where):
    x = held(A.astype("f4"))
    x += A
    assert_matches(x, (A.astype("f4") + A).astype("f4"), where.cuda)
    whole = held(np.arange(4))
    with pytest.raises(TypeError, match="Cannot cast"):
        whole += 0.5
    with pytest.raises(ValueError, match="broadcast"):
        whole += np.ones((2, 4), int)


def test_an_array_of_numpys_is_changed_at_the_call(where):
    a = A.copy()
    a += held(A)
    np.testing.assert_array_equal(a, 2 * A)


def test_the_source_of_an_array_and_its_kept_or_pickled_copies_are_independent():
    a = A.copy()
    x = gm.asarray(a)
    others = gm.wait(x), x.persist(), x.rechunk(x.chunks), pickle.loads(pickle.dumps(x))
    x += 1
    for each in (a, *others):
        np.testing.assert_array_equal(each, A)


def test_a_view_that_is_in_doubt_raises_once_either_is_changed():
    for changed in 0, 1:
        x = held(A)[:, [0, 2, 4]]
        pair = x, x.reshape(-1)
        pair[changed][0] = 1
        assert np.asarray(pair[changed]).flat[0] == 1
        with pytest.raises(RuntimeError, match=r"\.copy\(\)"):
            pair[1 - changed] + 1


def test_read_only_views_follow_their_base():
    x = held(A)
    views = x.diagonal(), np.broadcast_to(x, (2, 6, 6))[1].diagonal()
    x += 1
    for view in views:
        np.testing.assert_array_equal(view, A.diagonal() + 1)
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 0


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_a_shuffle_loses_no_row():
    x = held(A)
    with pytest.raises(ValueError, match="permutation"):
        np.random.default_rng(0).shuffle(x)
    np.testing.assert_array_equal(x, A)


def test_dasks_own_functions_leave_their_argument_alone():
    x = gm.asarray(A)
    np.testing.assert_allclose(da.cov(x), np.cov(A))
    np.testing.assert_array_equal(da.repeat(x, 2, 0), A.repeat(2, 0))
    flipped = da.flip(x, 0)
    flipped[0] = 0
    np.testing.assert_array_equal(x, A)


def test_the_out_of_dasks_own_functions_is_a_change_in_place():
    x, a = gm.asarray(A), A.copy()
    row = x[0]
    da.add(row, 1, out=row), da.multiply(x, 2, out=x)
    a[0] += 1
    np.testing.assert_array_equal(x, 2 * a)
    np.testing.assert_array_equal(row, 2 * a[0])


def test_a_long_chain_of_views_is_read_again_without_recursion():
    x = view = gm.asarray(A)
    for _ in range(1100):
        view = view[...]
    x += 1
    np.testing.assert_array_equal(view, A + 1)


def test_a_function_that_changes_its_blocks_leaves_a_kept_array_alone(where):
    def double(block, other):
        block += other
        other[...] = 0
        return block

    x, y = held(A), held(A.copy())
    np.testing.assert_array_equal(gm.to_numpy(x.map_blocks(double, y, meta=x)), 2 * A)
    np.testing.assert_array_equal(np.stack([x, y]), [A, A])


def test_numpy_gets_a_copy_or_an_error():
    for x in gm.asarray(A), gm.wait(gm.to_device(A)), gm.wait(gm.to_device(A).sum()):
        for convert in np.asarray, np.array:
            with pytest.raises(ValueError, match=r"write it back with x\[...\] = a"):
                convert(x, copy=False)
            before, changed = np.asarray(x).copy(), convert(x)
            changed[...] = 7
            np.testing.assert_array_equal(np.asarray(x), before)
