"""cuSOLVER's statuses are read, and its 64-bit interface takes what the older one refuses."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import random

import graphmgpu as gm

pytestmark = pytest.mark.gpu

CALLS = {
    "potrf": lambda a: gm.cholesky(a @ a.T),
    "getrf": lambda a: gm.lu_factor(a)[0],
    "geqrf": lambda a: gm.qr(a).Q,
    "gesvd": lambda a: gm.svd(a).S,
    "syevd": gm.eigvalsh,
}


def _replace(monkeypatch, name, routine):
    from graphmgpu.backends._cuda import _cusolver

    library, names = _cusolver._library(), (f"cusolverDnX{name}", f"cusolverDnX{name}_bufferSize")
    stand_in = SimpleNamespace(**{names[0]: routine, names[1]: getattr(library, names[1])})
    monkeypatch.setattr(_cusolver, "_library", lambda: stand_in)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_is_refused(monkeypatch, name):
    monkeypatch.setattr("graphmgpu.backends._cuda._panel_lu.CudaPanels.can_factor", lambda a: False)
    _replace(monkeypatch, name, lambda *_: 3)
    with pytest.raises(gm.LinAlgError, match=f"cuSOLVER's {name} has refused.*status 3"):
        gm.wait(CALLS[name](random((9, 9))))


@pytest.mark.parametrize("name", ["geqrf", "gesvd", "syevd"])
def test_a_status_that_is_left_on_the_device(monkeypatch, name):
    import cupy

    def fails(*arguments):
        stream = cupy.cuda.get_current_stream().ptr
        cupy.cuda.runtime.memsetAsync(arguments[-1].value, 1, 4, stream)
        return 0

    _replace(monkeypatch, name, fails)
    with pytest.raises(gm.LinAlgError, match="has not converged"):
        gm.wait(CALLS[name](random((9, 9))))


def test_an_svd_whose_workspace_passes_32_bits(monkeypatch):
    """The SVD itself would take many minutes, so the test ends where its workspace is allocated."""
    import cupy

    from graphmgpu.backends._cuda._cusolver import SolverHandle

    class Asked(Exception):
        pass

    def view(shape, dtype):
        if np.ndim(shape) and len(shape) == 1:
            raise Asked(shape[0])
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(unowned, 0))

    small = cupy.empty(1)
    unowned = cupy.cuda.UnownedMemory(small.data.ptr, 8 * 28_000**2, small)
    monkeypatch.setattr(cupy, "empty", view)
    with pytest.raises(Asked) as asked:
        SolverHandle().gesvd(view((28_000, 28_000), np.float64).T, vectors=True)
    assert asked.value.args[0] > 28_000


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_the_workspace_of_syevd_is_within_what_the_driver_counts(dtype):
    """At the largest order that the driver hands to cuSOLVER. Nothing is allocated."""
    import cupy

    from graphmgpu.backends._cuda._cusolver import SolverHandle, _eigenproblem
    from graphmgpu.drivers._eigh import _WORKSPACE, TWO_STAGES_FROM

    problem = _eigenproblem(TWO_STAGES_FROM, like := cupy.empty((1, 1), dtype), like.real, True)
    _, size, _ = SolverHandle()._workspace("syevd", like, problem, None)
    assert 1 <= size.value / (TWO_STAGES_FROM**2 * like.itemsize) <= _WORKSPACE
