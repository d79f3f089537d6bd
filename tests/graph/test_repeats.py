"""The warning about an operation that is computed again and again."""

import gc
import itertools
import re
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import graphmgpu as gm
from graphmgpu.graph import _repeats
from graphmgpu.graph._layers import data_of

A = np.random.default_rng(0).standard_normal((64, 64)) / 20 + np.eye(64)
B, STEPS = A[0].copy(), 12


@pytest.fixture(autouse=True)
def _small_matrices_count_as_large(monkeypatch):
    """Each computation seems to take a second, and the rates are so low that tasks weigh little."""
    monkeypatch.setattr(_repeats, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr(_repeats, "_FLOP_RATE", 1e3)
    monkeypatch.setattr(_repeats, "_BYTE_RATE", 1e4)
    monkeypatch.setattr(_repeats, "_has_warned", False)


def warnings_of(program):
    with warnings.catch_warnings(record=True, action="always") as caught:
        program()
    return [each for each in caught if "gm.wait" in str(each.message)]


def iteration(keep=lambda x: x):
    a, x = gm.asarray(A), gm.asarray(B)
    for _ in range(STEPS):
        x = keep(x - 0.5 * (a @ x - B))
        float(np.linalg.norm(x))


def elementwise_iteration():
    x = gm.asarray(np.abs(A))
    for _ in range(STEPS):
        x, old = (x + 2 / x) / 2, x
        bool(np.abs(x - old).max() < 1e-9)


def solves_with_a_lazy_factor(keep=lambda *xs: xs):
    factors = keep(*gm.lu_factor(A))
    for at in range(STEPS):
        gm.to_numpy(gm.lu_solve(factors, A[at]))


def entries_one_by_one():
    x = gm.solve(A, B)
    for at in range(STEPS):
        float(x[at])


@pytest.mark.parametrize(
    "program", [iteration, elementwise_iteration, solves_with_a_lazy_factor, entries_one_by_one]
)
def test_it_warns_once(program):
    assert len(warnings_of(program)) == 1
    assert not warnings_of(entries_one_by_one)


def test_it_names_the_operation_and_the_users_line():
    (warning,) = warnings_of(solves_with_a_lazy_factor)
    assert re.match("the same lu.* operation has now been computed 5 times", str(warning.message))
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)


def a_few_uses():
    x = gm.matmul(A, A)
    return float(x.sum()), float(x.max()), np.asarray(x), gm.wait(x, x.T, x + 1, x * 2, -x)


def the_same_call():
    a = gm.wait(A)
    for _ in range(STEPS):
        (product := a @ a).compute()
    return product


def a_cheap_lazy_operand():
    a = gm.asarray(A) * 2
    for at in range(STEPS):
        gm.wait(a @ (A + at))


def each_tile_once():
    x = gm.matmul(A, A, tile=16)
    for i, j in itertools.product(range(0, 64, 16), repeat=2):
        np.asarray(x[i : i + 16, j : j + 16])


def a_matrix_from_a_function():
    a = gm.from_function(lambda i, j: i + j, A.shape)
    for at in range(STEPS):
        gm.wait(a @ A[at])


ORDINARY = [a_few_uses, the_same_call, a_cheap_lazy_operand, each_tile_once]


@pytest.mark.parametrize("program", [*ORDINARY, a_matrix_from_a_function])
def test_ordinary_programs_get_none(program):
    assert not warnings_of(program)


def test_the_remedy_works(where):
    assert not warnings_of(lambda: (iteration(gm.wait), solves_with_a_lazy_factor(gm.wait)))


def test_a_cluster_does_not_compute_again_what_it_keeps(client):
    kept = gm.wait(lazy := gm.matmul(A, A, tile=32))
    assert not warnings_of(lambda: [float(lazy.sum()) for _ in range(STEPS)])
    del kept
    assert warnings_of(lambda: [float(lazy.sum()) for _ in range(STEPS)])


def test_quick_repeats_get_none(monkeypatch):
    monkeypatch.setattr(_repeats.time, "monotonic", itertools.count(step=0.05).__next__)
    x = gm.matmul(A, A)
    assert not warnings_of(lambda: [np.asarray(x) for _ in range(100)])


def test_counting_keeps_no_operation_alive():
    x = gm.matmul(A, A)
    assert warnings_of(lambda x=x: [np.asarray(x) for _ in range(STEPS)])
    node = weakref.ref(data_of(x).node)
    del x
    gc.collect()
    assert node() is None
