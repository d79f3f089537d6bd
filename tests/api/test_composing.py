"""Results go on into NumPy's functions, other libraries and further operations."""

import gc
import operator
import pickle
import weakref
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_matches, forms, held, hosted, operations_in, positive, random, triangle
from hypothesis import given
from hypothesis import strategies as st

import graphmgpu as gm
from graphmgpu.backends._base import is_cupy
from graphmgpu.runtime.dask._arrays import array_behind

A, V = positive(12), random(12)


NUMPYS = {
    "operator": (lambda a: a @ a, "matmul"),
    "reflected": (lambda a: A @ a, "matmul"),
    "method": (lambda a: a.dot(V), "matmul"),
    "dot": (lambda a: np.dot(a, np.stack([A, A])), "matmul"),
    "matmul": (lambda a: np.matmul(V, a), "matmul"),
    "tensordot": (lambda a: np.tensordot(a, A, 2), "matmul"),
    "einsum": (lambda a: np.einsum("ij,kj", a, A), "matmul"),
    "solve": (lambda a: np.linalg.solve(a, V), "lu-factor"),
    "promoted": (lambda a: np.linalg.solve(a.astype("f4"), np.arange(12, dtype="i1")), "lu-factor"),
    "inv": (np.linalg.inv, "lu-factor"),
    "det": (lambda a: np.linalg.det(a.astype("f4")), "lu-factor"),
    "slogdet": (lambda a: np.linalg.slogdet(a).logabsdet, "lu-factor"),
    "cholesky": (np.linalg.cholesky, "cholesky"),
    "upper": (lambda a: np.linalg.cholesky(a, upper=True), "cholesky"),
}


@pytest.mark.parametrize(("function", "operation"), NUMPYS.values(), ids=NUMPYS)
def test_numpys_functions_run_our_operations(where, function, operation):
    result = function(held(A))
    assert type(result) is gm.Array
    assert operation in operations_in(result)
    assert_matches(result, np.asarray(function(A)), where.cuda)


@pytest.mark.parametrize("product", [np.dot, np.matmul, partial(np.einsum, "ij,jk")])
@pytest.mark.parametrize("kind", [np.array, gm.asarray])
def test_a_product_fills_out(product, kind):
    out = kind(0 * A)
    assert product(gm.asarray(A), A, out=out) is out
    np.testing.assert_allclose(out, A @ A, atol=1e-14)


def test_numpys_errors():
    with pytest.raises(np.linalg.LinAlgError, match="square"):
        np.linalg.inv(gm.asarray(A[:3]))


SUMS = {
    "ij,jk->ik": True,
    "ij,ij": True,
    "bij,bjk->kbi": True,
    "...j,jk->...k": True,
    "ijk,jl,km->ilm": True,
    "ij,jk,k->": True,
    "ijk,k->i": True,
    "i,j->ij": False,
    "ii->i": False,
    "iij,j->i": True,
    "ij,ij->ij": False,
}


@pytest.mark.parametrize("dtype", ["complex128", "int8"])
@pytest.mark.parametrize(("subscripts", "is_product"), SUMS.items())
def test_einsum(where, subscripts, is_product, dtype):
    lengths = dict(zip("bijklm", (2, 3, 4, 5, 1, 6), strict=True))
    terms = subscripts.split("->")[0].replace("...", "bi").split(",")
    arrays = [random([lengths[at] for at in term], dtype, seed) for seed, term in enumerate(terms)]
    result = gm.einsum(subscripts, gm.to_device(arrays[0], tile=2), *arrays[1:])
    assert ("matmul" in operations_in(result)) == is_product
    assert_matches(result, np.asarray(np.einsum(subscripts, *arrays)), where.cuda)


@pytest.mark.parametrize("axes", [0, 1, ((2, 0), (0, 2)), (-1, 0), ((), ())])
@pytest.mark.parametrize("inner", [4, 0])
def test_tensordot(axes, inner):
    a, b = random((2, 3, inner)), random((inner, 5, 2))
    assert_matches(gm.tensordot(da.from_array(a, 2), b, axes), np.tensordot(a, b, axes))


def test_contractions_are_checked_and_see_symmetry():
    with pytest.raises(ValueError, match="equal length"):
        gm.tensordot(A, A[:5], 1)
    with pytest.raises(ValueError, match="does not match"):
        gm.einsum("ij,jk", A, A[:5])
    np.testing.assert_allclose(gm.einsum(A, [0, 1], V, [1], [0]), A @ V)
    for gram in gm.einsum("ni,nj->ij", A, A), gm.tensordot(A, A, (0, 0)):
        assert gm.explain(gram).flops == 12**3


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_genotypes_do_not_wrap(where, dtype):
    g = np.random.default_rng(0).integers(0, 3, (900, 20), "int8")
    expected = np.matmul(g.T, g, dtype=dtype)
    assert_matches(gm.matmul(g.T, g, dtype=dtype, tile=16), expected)
    assert_matches(np.matmul(held(g.T, 300), g, dtype=dtype), expected, where.cuda)
    with pytest.raises(TypeError, match="cannot hold"):
        gm.matmul(A, A, dtype="int32")


def test_a_sparse_matrix_on_the_right(where):
    b = scipy.sparse.csr_array(np.triu(random((12, 7))))
    for a in A[:5], V:
        assert_matches(gm.matmul(a, b), a @ b)
        assert_matches(held(a) @ b, a @ b, where.cuda)


def test_xarray_stays_lazy(where):
    xarray = pytest.importorskip("xarray")
    a = xarray.DataArray(held(A), dims=("t", "x"))
    assert isinstance(a.mean("t").data, gm.Array)
    np.testing.assert_allclose(a.mean("t").values, A.mean(axis=0))
    np.testing.assert_allclose((a - a.mean("t")).std("t").values, A.std(axis=0))
    gram = xarray.dot(a, a.rename(x="y"), dim="t")
    assert "matmul" in operations_in(gram.data)
    np.testing.assert_allclose(gram.values, A.T @ A, atol=1e-14)

    failing = da.from_delayed(dask.delayed(operator.truediv)(1, 0), (12, 12), float)
    lazy = gm.matmul(xarray.DataArray(failing), A)
    with pytest.raises(ZeroDivisionError):
        lazy.compute()


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_on_the_host():
    assert_matches(gm.matmul(OnlyDlpack(A), V), A @ V)


def on_the_gpu_in(library, values, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU
    module = pytest.importorskip(library)
    if library == "cupy":
        return OnlyDlpack(module.asarray(values))
    if library == "torch":
        if not module.cuda.is_available():
            pytest.skip("needs a PyTorch that is built for CUDA")
        return module.tensor(values, device="cuda")
    if module.default_backend() != "gpu":
        pytest.skip("needs JAX's plugin for CUDA")
    return module.numpy.asarray(values)


@pytest.mark.gpu
@pytest.mark.only_on_workers
@pytest.mark.parametrize("library", ["cupy", "torch", "jax"])
def test_dlpack_on_a_gpu(where, library, monkeypatch):
    single, v = A.astype("float32"), V.astype("float32")  # JAX has no float64 by default
    a = on_the_gpu_in(library, single, monkeypatch)
    assert_matches(gm.matmul(a, v), single @ v, on_device=True)
    assert_matches(gm.asarray(single) + gm.asarray(a), 2 * single, on_device=True)


@pytest.mark.gpu
@pytest.mark.only_on_workers
def test_a_tensor_is_taken_after_the_work_on_its_stream(where, monkeypatch):
    a = on_the_gpu_in("torch", np.zeros((12, 12)), monkeypatch)
    values, torch = on_the_gpu_in("torch", A, monkeypatch), pytest.importorskip("torch")
    busy = torch.ones((8192, 8192), device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):
            busy = busy @ busy
        product = gm.matmul(a.copy_(values).T, V)
    assert_matches(product, A.T @ V, on_device=True)


@given(forms, st.sampled_from([(), (5,), (0, 3), (9, 7), (2, 3, 4)]))
def test_asarray_leaves_an_array_where_it_is(where, form, shape):
    a = random(shape)
    assert_matches(x := gm.asarray(form.of(a)), a, where.cuda and form.kind == "device")
    assert type(x) is gm.Array


def test_many_small_chunks_of_one_array_are_read_in_place(client):
    a = random((1500, 1500))
    product = gm.matmul(da.from_array(a, 100), a[0])
    assert len(product.dask) <= len(gm.matmul(a, a[0]).dask)
    assert_matches(product, a @ a[0])
    cut = da.from_array(a, 750)
    swapped = dict(zip(cut.dask, [*cut.dask.values()][::-1], strict=True))
    assert (
        array_behind(da.Array(swapped, cut.name, cut.chunks, float).dask, cut.name, cut.chunks)
        is None
    )


@pytest.mark.parametrize("chunk", [30, 2100, 2111, 5000])
def test_equal_chunks_give_equal_tiles(chunk):
    x = da.ones((5030, 5030), chunks=chunk)
    for result in gm.matmul(x, x[:, :600]), gm.cholesky(x), gm.solve_triangular(x, x[:, :600]):
        for sizes in result.chunks:
            assert set(sizes[:-1]) <= {max(sizes)}


def test_a_pickle_keeps_the_class():
    again = pickle.loads(pickle.dumps(gm.asarray(A) @ A + 1))
    assert type(again) is gm.Array
    assert_matches(again, A @ A + 1)


@pytest.mark.parametrize("shape", [(12, 12), (7, 12), (12, 7), (0, 3)])
@pytest.mark.parametrize("kind", [np.array, held, lambda a: da.from_array(a, (5, 3))])
def test_add_diagonal(where, shape, kind):
    a, on_device = random(shape, "float32"), where.cuda and kind is held
    vector, eye = random(min(shape), "complex128"), np.eye(*shape, dtype="float32")
    assert_matches(gm.add_diagonal(kind(a), 0.5), a + 0.5 * eye, on_device)
    expected = a.astype(complex)
    expected[np.diag_indices(len(vector))] += vector
    assert_matches(gm.add_diagonal(kind(a), vector), expected, on_device)
    with pytest.raises(ValueError, match="or a vector of"):
        gm.add_diagonal(kind(a), np.ones(13))


def test_add_diagonal_copies_no_other_tile():
    with dask.config.set(scheduler="sync"):
        a = held(A)
        tiles = [[*x.dask.values()] for x in (a, gm.add_diagonal(a, 1).persist())]
    assert sum(any(new is old for old in tiles[0]) for new in tiles[1]) == 6


def test_wait_raises_without_fetching(where):
    with pytest.raises(gm.LinAlgError, match="row 7"):
        gm.wait(gm.cholesky(held(A - 9 * np.diag(np.arange(12) == 7))))
    factor, vector = gm.wait(gm.cholesky(held(A)), V)
    assert type(factor) is type(vector) is gm.Array
    assert not operations_in(factor)
    assert is_cupy(factor._meta) == where.cuda
    np.testing.assert_allclose(factor.T @ factor, A, atol=1e-14)
    assert gm.wait() == ()


@pytest.mark.parametrize("kind", [np.array, held, gm.asarray, lambda a: da.from_array(a, 200) + 0])
def test_equal_operations_run_once(where, kind):
    k, y = kind(positive(400)) if kind is not held else held(positive(400), 200), random(400)
    with gm.profile() as alone:
        gm.wait(gm.solve(k, y, assume_a="pos"))
    with gm.profile() as both:
        dask.compute(gm.solve(k, y, assume_a="pos"), gm.slogdet(k, assume_a="pos"))
    assert len({sum(device.flops for device in p.devices) for p in (alone, both)}) == 1


def test_operations_that_only_look_equal():
    b, x = hosted(triangle(12)), da.from_array(A, 6)
    results = [
        *(gm.matmul(each, V) for each in (x, x.T, A, A + 1, b, b.T)),
        *(gm.gemm(x, V, V, alpha=alpha) for alpha in (0.0, 1, 2)),
        *(gm.asarray(x) * zero for zero in (0.0, -0.0)),
        *(gm.map_batches(np.negative if same else lambda rows: rows, x) for same in (0, 0, 1)),
    ]
    assert len({each.name for each in results}) == len(results)


def test_a_call_does_not_find_an_earlier_calls_result():
    x = da.from_array(A, 6)
    gc.disable()
    try:
        lazy = gm.matmul(x, x)
        name, origin = lazy.name, weakref.ref(lazy.dask.layers[lazy.name].origin.node)
        assert gm.matmul(x, x).name == name
        del lazy
        assert origin() is None
        assert gm.matmul(x, x).name != name
    finally:
        gc.enable()
