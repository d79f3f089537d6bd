"""What only CuPy's sparse matrices and a GPU can show."""

import time

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import FLOATS, assert_matches, random
from numpy.linalg import LinAlgError
from sparse_helpers import grid, reference, scattered

import graphmgpu as gm

pytestmark = pytest.mark.gpu


@pytest.fixture
def cp():
    import cupy

    return cupy


def on_gpu(a, form="csr"):
    import cupyx.scipy.sparse

    return getattr(cupyx.scipy.sparse, f"{form}_matrix")(a.asformat(form))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dia"])
def test_cupy_formats(cp, form):
    a, b = scattered(40, "complex128"), random((40, 2), "complex128")
    for lower, unit in (True, False), (False, True):
        options = {"lower": lower, "unit_diagonal": unit}
        solver = gm.LocalTriangularSolver(on_gpu(a, form), **options)
        x = solver.solve(cp.asarray(b, order="F"), trans="C")
        assert type(x) is cp.ndarray
        np.testing.assert_allclose(x.get(), reference(a, b, trans="C", **options))
        for update in 2 * a, on_gpu(2 * a):
            solver.update(update)
            np.testing.assert_allclose(solver.solve(b), reference(2 * a, b, **options))
    assert_matches(gm.TriangularSolver(on_gpu(a, form), parts=2).solve(b), reference(a, b), True)
    assert_matches(gm.solve_triangular(on_gpu(a, form), b), reference(a, b), True)
    assert_matches(gm.matmul(on_gpu(a, form), b), a @ b, True)


@pytest.mark.parametrize("index", ["int32", "int64"])
def test_cupy_matrices_are_checked_and_left_alone(cp, index):
    a = on_gpu(sp.csr_matrix([[2.0, 0, 0], [3, 1, 0], [1, 1, 4]]))
    a.indices, a.indptr = cp.array([0, 1, 0, 2, 0, 0], index), a.indptr.astype(index)
    x = gm.LocalTriangularSolver(a, lower=True).solve([2, 4, 6])
    assert (x.tolist(), a.indices.tolist()) == ([1, 1, 1], [0, 1, 0, 2, 0, 0])
    a.indices[3] = 1
    with pytest.raises(LinAlgError, match="row 2"):
        gm.LocalTriangularSolver(a, lower=True)
    a.indices[3] = 3
    with pytest.raises(ValueError, match="out of range"):
        gm.LocalTriangularSolver(a, lower=True)


@pytest.mark.whole_gpu
def test_a_solve_allocates_nothing_outside_the_pool(cp):
    solver, b = gm.LocalTriangularSolver(grid(300)), cp.ones(90_000)
    solver.solve(b)
    pool = cp.get_default_memory_pool()
    before = pool.total_bytes(), cp.cuda.runtime.memGetInfo()
    for _ in range(200):
        solver.solve(b)
    assert (pool.total_bytes(), cp.cuda.runtime.memGetInfo()) == before


HOG = """
extern "C" __global__ void hog(volatile int* stop, long long most) {
  for (const long long start = clock64(); !*stop && clock64() - start < most;) __nanosleep(1000);
}
"""


@pytest.mark.parametrize("width", [1, 16])
def test_a_solve_ends_while_another_kernel_fills_the_gpu(cp, width):
    t = sp.tril(grid(250), format="csr")
    solver, b = gm.LocalTriangularSolver(t, lower=True), cp.ones((t.shape[0], width))
    hogging, solving = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
    device, stop = cp.cuda.Device().attributes, cp.zeros(1, "int32")
    slots = device["MultiProcessorCount"] * (device["MaxThreadsPerMultiProcessor"] // 512)
    with solving:
        expected = solver.solve(b).get()
    cp.cuda.Device().synchronize()
    with hogging:  # it leaves room for a few blocks, of the many that the solve launches
        cp.RawKernel(HOG, "hog")((slots - 2,), (512,), (stop, np.int64(6 * 10**10)))
    time.sleep(0.05)
    with solving:
        x = solver.solve(b).get()
        still_hogging = not hogging.done
        stop.set(np.ones(1, "int32"))
    hogging.synchronize()
    assert still_hogging
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("lower", "unit"), [(True, False), (False, True)])
def test_cusparse_is_used_where_it_wins(cp, monkeypatch, dtype, lower, unit):
    from graphmgpu.backends._cuda._sparse import _autotuner

    monkeypatch.setattr(_autotuner, "_MARGIN", 1e6)
    a, options = scattered(300, dtype), {"lower": lower, "unit_diagonal": unit}
    solver = gm.LocalTriangularSolver(a, **options)
    for scale in 1, 0.5:
        solver.update(scale * a)
        for shape, trans in (300, "N"), ((300, 5), "N"), (300, "T"), (300, "C"):
            b = random(shape, dtype)
            expected = reference(scale * a, b, trans=trans, **options)
            atol = 200 * np.finfo(dtype).eps
            np.testing.assert_allclose(solver.solve(b, trans=trans), expected, atol=atol)
    winners = solver._factors._patterns[False].winners
    assert [width for (width, _), cusparse in winners.items() if cusparse] == [1, 5]
    every_bit = np.full(300 * np.dtype(dtype).itemsize, 255, np.uint8).view(dtype)
    assert np.isnan(solver.solve(every_bit)).all()
