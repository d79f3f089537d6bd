"""Arithmetic, ufuncs and indexing of results, with operands on the host and on the devices."""

import operator

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from distributed import wait
from helpers import FLOATS, assert_matches, forms, held, positive, random, seeds
from hypothesis import given
from hypothesis import strategies as st

import graphmgpu as gm
from graphmgpu.graph._mixing import is_resident, on_host
from graphmgpu.runtime.device._meta import device_meta

A, V = positive(12), random(12)


#: Each works on NumPy arrays too. `b` has the values of `a`, in host memory.
PROGRAMS = {
    "jitter": lambda a, b: a + 1e-6 * da.eye(12, chunks=7),
    "centred": lambda a, b: a - b.mean(axis=0),
    "centred lazily": lambda a, b: (a - a.mean(axis=0)) / a.std(),
    "residual": lambda a, b: V - a @ V,
    "reflected": lambda a, b: da.from_array(b, 4) - 2 / (1 + a**2),
    "ufuncs": lambda a, b: np.maximum(np.exp(-abs(a)), b.T),
    "outer": lambda a, b: a[:, :1] * V,
    "comparison": lambda a, b: (a > b / 2) & ~(a == 0),
    "where": lambda a, b: np.where(b > 0, a, V),
    "clip": lambda a, b: a.clip(V - 1, 1),
    "joined": lambda a, b: np.concatenate([b, a.T]),
    "slices": lambda a, b: a[2:9, ::-2][[3, 1]].T,
    "reductions": lambda a, b: a.sum(axis=1) + np.max(a, axis=0) + a.trace(),
    "diagonal": lambda a, b: a.mT.diagonal(1),
    "scalar": lambda a, b: a.sum() - 1,
    "converted": lambda a, b: a.astype("complex64").conj().real.reshape(3, 4, 12) + 1,
    "divmod": lambda a, b: divmod(a + 9, b + 5)[0],
}


@pytest.mark.parametrize("place", [held, gm.asarray])
@pytest.mark.parametrize("program", PROGRAMS)
def test_host_and_device_operands_mix(where, program, place):
    result, expected = PROGRAMS[program](place(A), A), np.asarray(PROGRAMS[program](A, A))
    assert type(result) is type(result.persist()) is gm.Array
    assert_matches(result, expected, where.cuda and place is held)
    np.testing.assert_allclose(np.asarray(result), expected, atol=1e-6)


dtypes = st.sampled_from([*FLOATS, "int8", "uint16", "bool"])
binary = st.sampled_from([operator.add, operator.mul, operator.eq, np.logical_or])
shapes = st.sampled_from([(9, 7), (7,), (9, 1), (1, 1), (), (2, 9, 7)])


@given(binary, dtypes, dtypes, shapes, forms, st.booleans(), seeds)
def test_any_second_operand(where, function, dtype, other_dtype, shape, form, swapped, seed):
    a, b = random((9, 7), dtype, seed), random(shape, other_dtype, seed + 1)
    order = slice(None, None, -1 if swapped else 1)
    result = function(*(gm.to_device(a, tile=4), form.of(b))[order])
    assert_matches(result, function(*(a, b)[order]), where.cuda)


TRUTHS = np.array([[0, 1j, 2], [np.nan, 0, 1e-60j]])


@pytest.mark.parametrize("other", [TRUTHS[::-1], np.stack([TRUTHS.real] * 2), [0, 0, 1j], 1j, 0])
def test_a_complex_number_is_true_unless_it_is_zero(where, other):
    x = held(TRUTHS, 2)
    assert_matches(np.logical_not(x), np.logical_not(TRUTHS), where.cuda)
    for ufunc in np.logical_and, np.logical_or, np.logical_xor:
        assert_matches(ufunc(x, other), ufunc(TRUTHS, other), where.cuda)


UFUNCS = {each.__name__: each for each in vars(np).values() if isinstance(each, np.ufunc)}
UFUNCS = {name: each for name, each in UFUNCS.items() if not each.signature}


@pytest.mark.parametrize("name", sorted(UFUNCS.keys() - {"isnat"}))  # which is for dates
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_ufunc_agrees_with_numpy(name):
    ufunc, compared = UFUNCS[name], 0
    whole = np.array([[[-3, 2, 5], [7, -6, 4]], [[2, 2, 3], [1, 4, 3]]], "int16")
    for values in whole, (whole / 4.5).astype("float32"), whole / 4.5 + 0.3j * whole[::-1]:
        operands = values[: ufunc.nin]
        try:
            expected = ufunc(*operands)
        except TypeError:
            continue
        results = ufunc(*map(held, operands))
        pairs = zip(results, expected, strict=True) if ufunc.nout > 1 else [(results, expected)]
        for result, each in pairs:
            np.testing.assert_allclose(np.asarray(result), each, rtol=1e-5, strict=True)
            compared += 1
    assert compared


REALS = [0, -0.0, 1, -1, 0.1, 0.5, -2.5, 3, -7, 300, 1e-10, 1e17, np.inf, -np.inf, np.nan]
PARTS = [0, 1, -1, 0.5, -2.5]
SPECIAL = [
    np.array([0, 1, 2, 7, 9, 33, 127, -1, -7, -128], "int8"),
    *(np.array(REALS, dtype) for dtype in ("float32", "float64")),
    np.array([*(complex(a, b) for a in PARTS for b in PARTS), np.nan, np.inf, complex(1, np.nan)]),
]


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(UFUNCS.keys() - {"isnat"}))
@np.errstate(all="ignore")
def test_a_gpu_agrees_with_numpy_on_zeros_infinities_and_nan(name):
    ufunc, compared = UFUNCS[name], 0
    for values in SPECIAL:
        operands = (values[:, None], values)[: ufunc.nin]
        try:
            expected = ufunc(*operands)
        except (TypeError, ValueError):
            continue
        results = ufunc(*map(gm.to_device, operands))
        pairs = zip(results, expected, strict=True) if ufunc.nout > 1 else [(results, expected)]
        for result, each in pairs:
            tolerance = 8 * np.finfo(each.dtype).resolution if each.dtype.kind in "fc" else 0
            np.testing.assert_allclose(np.asarray(result), each, rtol=tolerance, strict=True)
            compared += 1
    assert compared


def assigned(x):
    x[x.real > -9] = 3
    return x


AFTER_A_MASK = {
    "operator": lambda x: x + 1,
    "ufunc": np.exp,
    "sum": lambda x: (x * 2).sum(),
    "where": lambda x: np.where(x.real > 0, x, 0),
    "logical": lambda x: np.logical_or(x, 0),
    "conj": lambda x: x.conj(),
    "round": lambda x: x.round(1),
    "abs": abs,
    "isreal": np.isreal,
    "angle": np.angle,
    "std": lambda x: x.real.std(),
    "cumsum": lambda x: x.cumsum(0),
    "argmax": lambda x: x.real.argmax(0),
    "assigned": assigned,
}


@pytest.mark.parametrize("place", [held, gm.asarray])
@pytest.mark.parametrize("program", AFTER_A_MASK)
def test_a_mask_that_leaves_one_entry(place, program):
    a = V + 1j
    x, kept = place(da.from_array(a, 5)), np.arange(12) == 7
    one = gm.asarray(da.Array.__getitem__(x, da.from_array(kept, 5)).compute_chunk_sizes())
    assert one.chunks == ((0, 1, 0),)
    got = on_host(AFTER_A_MASK[program](one).compute())  # with the shape that its tiles have
    np.testing.assert_allclose(got, AFTER_A_MASK[program](a[kept]), strict=True)


@pytest.mark.parametrize("mask", [A > 0, V > 0])
def test_what_a_mask_selects_is_declared_to_be_on_the_devices(mask):
    x = da.from_array(A, 5)
    x = gm.Array(x.dask, x.name, x.chunks, meta=device_meta(2, x.dtype))
    assert is_resident(x[da.from_array(mask, 5)])


def test_what_a_mask_selects_mixes_with_host_arrays(where):
    x = held(A)
    selected = x[x > 0].compute_chunk_sizes()
    assert_matches(selected + A[A > 0], 2 * A[A > 0], where.cuda)


def test_out_receives_a_result_from_the_other_side(where):
    out = gm.asarray(0 * A)
    np.clip(held(A), 1, 2, out=out)
    np.testing.assert_array_equal(out, A.clip(1, 2))


def test_python_numbers_take_the_arrays_precision():
    x = gm.asarray(np.ones(3, "int8"))
    assert [(x + 1).dtype, (x.astype("f4") * 0.1).dtype, (x / 2).dtype] == ["int8", "f4", "f8"]
    with pytest.raises(OverflowError):
        x + 300
    with pytest.raises(ValueError, match="broadcast"):
        x + np.ones(4)


def test_other_kinds_of_array_are_left_to_numpy():
    x, masked, band = gm.asarray(A), np.ma.masked_less(A, 0), scipy.sparse.csr_array(np.triu(A))
    with pytest.warns(RuntimeWarning, match="to the client"):
        results = x + masked, x @ A.astype(np.longdouble), x * band, x == None  # noqa: E711
    np.testing.assert_array_equal(results[0].mask, masked.mask)
    np.testing.assert_allclose(results[1].compute(), A @ A, atol=1e-14)
    np.testing.assert_array_equal(results[2].toarray(), A * np.triu(A))
    np.testing.assert_array_equal(results[3], np.zeros(A.shape, bool), strict=True)


def test_an_operand_of_arithmetic_is_taken_at_the_call(where):
    b = A.copy()
    results = held(A) + b, gm.asarray(b), np.where(b > 0, held(A), b)
    b[...] = 0
    for result, expected in zip(results, (2 * A, A, A), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_assigning_across_sides(where):
    on_device, on_host, expected = held(A), gm.asarray(A), A.copy()
    on_device[3], on_host[3], expected[3] = V, held(V), V
    for x in on_device, on_host:
        np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(gm.asarray(V)[held(V) > 0], V[V > 0])


def test_tiles_stay_on_their_workers(client):
    wait(a := held(random((40, 40)), 8))
    b = gm.wait(gm.add_diagonal(np.exp(a - da.ones((40, 40), chunks=13)) * random(40), 1))
    assert b.chunks == a.chunks
    holders = [{key[1:]: set(at) for key, at in client.who_has(x).items()} for x in (a, b)]
    assert holders[0] == holders[1]


@pytest.mark.parametrize("shape", [(1031, 777), (33, 20011), (5, 301, 401)])
@pytest.mark.parametrize(
    "program",
    [
        lambda x: np.exp(-x * x) + x[..., :1] * x[0],
        lambda x: abs(x).sum(0),
        lambda x: (x * 2).var(-1),
        lambda x: (x + 1).max(),
    ],
)
def test_a_large_host_tile_is_computed_in_slabs(shape, program):
    values = random(shape)
    x = gm.asarray(da.from_array(values, -1))
    np.testing.assert_allclose(np.asarray(program(x)), program(values), atol=1e-11, strict=True)
