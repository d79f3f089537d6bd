"""What a script pays once: imports, new shared memory, and what the user's cache keeps."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import eventually

import graphmgpu as gm
from graphmgpu.backends._host import region_of
from graphmgpu.backends._user_cache import cached
from graphmgpu.graph._layers import plan_of
from graphmgpu.runtime.host import _huge_pages
from graphmgpu.runtime.host._shared import SharedArray

SCRIPT = """
import os, sys
import graphmgpu as gm

def loaded():
    return sorted({"dask", "dask.array", "pydantic", "scipy.linalg", "scipy.io"} & {*sys.modules})

if __name__ == "__main__":
    print(loaded())
    threads = os.environ.get("OMP_NUM_THREADS")
    with gm.Cluster(backend="cpu", workers=1, dashboard="off") as cluster:
        product = gm.to_numpy(gm.matmul([[1.0, 2.0]], [[3.0], [4.0]]))
        print(product, *cluster.client.run(loaded).values())
        assert os.environ.get("OMP_NUM_THREADS") == threads
"""


def printed(*words, **options):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_script_and_its_workers_import_only_what_they_use(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    assert printed(script) == ["[]", "[[11.]] ['dask', 'scipy.linalg']"]


OPERATIONS = """
import sys
import numpy as np
import graphmgpu as gm

if __name__ == "__main__":
    import scipy.sparse
    tall = np.random.default_rng(0).random((90, 12))
    a = tall.T @ tall
    calls = [(name, a) for name in "inv cholesky lu_factor slogdet eigh polar".split()]
    calls += [(name, a, a[0]) for name in ("solve", "solve_triangular")]
    calls += ("qr", tall), ("svd", tall), ("solve_triangular", scipy.sparse.csr_array(a), a)
    with gm.Cluster(backend="cpu", workers=1, dashboard="off") as cluster:
        for tile in None, 6:
            for name, *operands in calls:
                results = getattr(gm, name)(*operands, tile=tile)
                gm.to_numpy(results[0] if isinstance(results, tuple) else results)
                if any(cluster.client.run(lambda: "dask.array" in sys.modules).values()):
                    sys.exit(f"{name} with tile={tile} has made the worker import dask.array")
    print("done")
"""


def test_solves_and_factorizations_spare_a_worker_importing_dasks_arrays(tmp_path):
    """That takes half a second, in the middle of a first call."""
    (script := tmp_path / "script.py").write_text(OPERATIONS)
    assert printed(script) == ["done"]


def test_an_array_has_numpys_meaning_by_whatever_import_it_came():
    code = """
from graphmgpu.api._linalg import matmul
x = matmul([[1.0], [2.0]], [[3.0, 4.0]])
x[0] += 1
print(x.compute().tolist())
"""
    assert printed("-c", code) == ["[[4.0, 5.0], [6.0, 8.0]]"]


def test_every_public_name_is_found():
    assert sorted(gm._HOMES) == sorted(gm.__all__)
    assert {*gm.__all__} <= {*dir(gm)}
    with pytest.raises(AttributeError, match="no attribute 'matmull'"):
        gm.matmull  # noqa: B018


def huge_bytes(array):
    with open("/proc/self/smaps") as lines:
        for line in lines:
            if "-" in (span := line.split()[0]):
                start, stop = (int(bound, 16) for bound in span.split("-"))
            elif line.startswith("ShmemPmdMapped") and start <= array.ctypes.data < stop:
                return int(line.split()[1]) * 1024
    return 0


@pytest.mark.parametrize("advice", [_huge_pages._MADV_COLLAPSE, 9999], ids=["new", "old kernel"])
def test_shared_memory_is_the_same_in_pages_of_any_size(monkeypatch, advice):
    monkeypatch.setattr(_huge_pages, "_MADV_COLLAPSE", advice)
    monkeypatch.setattr("graphmgpu.runtime.host._shared.shared_pool._last_busy", {})
    shared = SharedArray.new((9_000_001,), np.dtype(float))
    own = shared.array()
    own[:] = np.arange(len(own))
    np.testing.assert_array_equal(seen := shared.freeze().mapped[...], own)
    assert not seen.flags.writeable
    if advice != 9999 and not huge_bytes(own):
        pytest.skip("this host gives shared memory no huge pages")
    assert (huge_bytes(seen) > 0) == (advice != 9999)


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "graphmgpu"


def test_the_cache_keeps_bytes_by_their_key(folder):
    found = [
        cached("kind", key, lambda made=made: made)
        for key, made in [(1, b"a"), (2, b"b"), (1, b"c")]
    ]
    assert found == [b"a", b"b", b"a"]
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("harm", ["empty", "cut", "changed", "old", "a folder"])
def test_a_damaged_cache_costs_only_time(folder, harm):
    cached("kind", 1, lambda: b"first")
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    path.write_bytes(
        {"empty": b"", "cut": whole[:-1], "changed": whole[:-1] + b"!"}.get(harm, whole)
    )
    if harm == "old":
        os.utime(path, (0, 0))
    if harm == "a folder":
        path.unlink()
        path.mkdir()
    assert cached("kind", 1, lambda: b"second", lasting=60) == b"second"


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.touch()
    assert [cached("kind", 1, lambda made=made: made) for made in (b"a", b"b")] == [b"a", b"b"]


@pytest.mark.gpu
def test_a_large_operand_is_pinned_while_the_next_is_copied(monkeypatch):
    monkeypatch.setattr("graphmgpu.graph._operand._PREPARED_FROM_BYTES", 2**22)
    a = np.random.default_rng(0).standard_normal((1100, 1100))
    (operation,) = plan_of(x := gm.matmul(a, a + 1)).nodes
    eventually(lambda: all(region_of(each.data.array).pinned for each in operation.operands))
    np.testing.assert_allclose(gm.to_numpy(x), a @ (a + 1), atol=1e-10)


@pytest.mark.gpu
@pytest.mark.parametrize("harm", ["", "cache.touch()", "compile(0); shutil.rmtree(cache)"])
def test_precompiled_headers_are_not_needed_and_not_left(folder, tmp_path, harm):
    program = f"""
import pathlib, shutil, cupy
import graphmgpu.backends._cuda
cache = pathlib.Path({str(folder)!r})
compile = lambda n: cupy.ElementwiseKernel("T x", "T y", f"y = x + {{n}}")(cupy.asarray([1.0]))
{harm}
print(*compile(1).get(), *compile(2).get())
"""
    variables = os.environ | {"CUPY_CACHE_DIR": str(tmp_path / "cupy")}
    assert printed("-c", program, env=variables, cwd=tmp_path) == ["2.0 3.0"]
    assert not [*tmp_path.rglob("*.pch")]
