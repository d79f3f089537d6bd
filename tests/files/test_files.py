"""Binary files, round trips, and saving that is whole or not at all."""

import errno
import io
import os
import pickle
import resource
import tracemalloc
import zipfile

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import zarr
from helpers import assert_matches, cluster_of, random, triangle
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.lib import format as npy

import graphmgpu as gm
from graphmgpu.api import _files
from graphmgpu.backends import _host
from graphmgpu.files import _replacing
from graphmgpu.graph import _collect
from graphmgpu.runtime.host._mapped import file_behind
from graphmgpu.runtime.transfer import _probe

BINARY = ["npy", "npz", "zarr"]
KINDS = [*BINARY, "mtx", "mtx.gz", "mtx.bz2", "csv", "tsv", "txt", "csv.gz"]
DTYPES = ["?", "i1", "i4", "i8", "u1", "u8", "f2", "f4", "f8", "c8", "c16"]


@pytest.fixture
def alone():
    with dask.config.set(scheduler="sync"):
        yield


def values_of(x):
    return x.toarray() if scipy.sparse.issparse(x) else gm.to_numpy(x)


def same(got, expected):
    """As Python's numbers, which are compared exactly, and with the signs of their zeros."""

    def parts(x):
        if x.dtype.kind in "biu":
            return x.ravel().tolist()
        return list(map(repr, x.astype(complex).ravel().tolist()))

    assert got.shape == expected.shape
    assert (got.ravel().tolist() if expected.dtype.kind in "biu" else parts(got)) == parts(expected)


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_every_format_and_dtype_reads_back_exactly(kind, tmp_path, alone, data):
    shapes = (
        array_shapes(min_dims=0, max_dims=3, min_side=0)
        if kind in BINARY
        else array_shapes(min_dims=2, max_dims=2)
    )
    shape, path = data.draw(shapes), tmp_path / f"x.{kind}"
    for dtype in data.draw(st.permutations(DTYPES))[:3]:
        a = data.draw(arrays(dtype, shape))
        gm.save(path, da.from_array(a, 2) if a.size and data.draw(st.booleans()) else a)
        back = gm.to_numpy(gm.load(path, squeeze=False))
        same(back, a)
        assert back.dtype == a.dtype or kind not in BINARY
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("kind", KINDS)
def test_extreme_values_sparse_matrices_and_vectors(kind, tmp_path, alone):
    path = tmp_path / f"x.{kind.upper()}"
    for dtype in map(np.dtype, DTYPES):
        if dtype.kind in "fc":
            info = np.finfo(dtype)
            entries = [info.max, info.smallest_subnormal, 0.1, np.nan, -np.inf, 0]
        else:
            entries = (
                [1, 0] * 3
                if dtype.kind == "b"
                else [np.iinfo(dtype).max, np.iinfo(dtype).min, 1] * 2
            )
        a = np.array(entries, dtype).reshape(2, 3)
        for x in a, *([] if dtype == "f2" else [scipy.sparse.coo_matrix(a)]):
            gm.save(path, x)
            back = gm.load(path)
            assert scipy.sparse.issparse(back) == (x is not a and kind[:3] in ("npz", "mtx"))
            same(values_of(back), a)
    gm.save(path, [0.0, 1.5, 2])
    same(values_of(gm.load(path)), np.array([0, 1.5, 2]).reshape(-1, *[1] * kind.count("mtx")))


@pytest.mark.parametrize("kind", ["npy", "zarr", "csv"])
def test_the_output_may_be_an_input(where, kind, tmp_path):
    a, b = triangle(37), random((37, 23))
    paths = tmp_path / f"a.{kind}", tmp_path / f"b.{kind}"
    gm.save(paths[0], a)
    gm.save(paths[1], gm.to_device(b, tile=16))
    old = gm.load(paths[1])
    gm.save(paths[1], gm.solve_triangular(gm.load(paths[0]).T, old, lower=True, tile=16))
    gm.save(paths[0], gm.load(paths[0])[3:].rechunk(((5, 20, 9), 11)) + 1)
    assert_matches(gm.load(paths[1]), np.linalg.solve(np.tril(a.T), b))
    assert_matches(gm.load(paths[0]), a[3:] + 1)
    if kind != "csv":
        with pytest.raises(FileNotFoundError, match="removed or replaced"):
            gm.to_numpy(gm.matmul(a, old))


@pytest.mark.parametrize("form", [">f8", "fortran", ">c8 fortran"])
def test_any_order_of_entries_or_bytes(where, form, tmp_path):
    a = random((37, 23), form.split()[0] if ">" in form else "f8")
    np.save(tmp_path / "a.npy", np.asfortranarray(a) if "fortran" in form else a)
    x, native = gm.load(tmp_path / "a.npy"), a.astype(a.dtype.newbyteorder("="))
    assert_matches(x, native)
    product = gm.matmul(x.T, x, tile=16)
    assert_matches(product, native.T @ native)
    assert x.name not in product.dask.layers  # the tasks read the file themselves
    np.save(tmp_path / "a.npy", a[1:])
    with pytest.raises(FileNotFoundError, match="removed or replaced"):
        gm.to_numpy(gm.matmul(x.T, x))


@pytest.mark.filterwarnings("ignore:the workers cannot see")
def test_workers_on_other_hosts(monkeypatch, tmp_path):
    monkeypatch.setattr(_probe.Probe, "challenge", lambda self: (None, "another host"))
    a = random((40, 40))
    with cluster_of("cpu", 2):
        for shared_disk in True, False:
            if not shared_disk:
                for module in _files, _collect:
                    monkeypatch.setattr(module, "is_within_reach", lambda *_: False)
            for path in tmp_path / "a.npy", tmp_path / "a.zarr":
                gm.save(path, a)
                gm.save(path, gm.matmul(gm.load(path), a, tile=16))
                assert_matches(gm.load(path), a @ a)


def _fail(error):
    def fail(tile, block_id=None):
        if block_id == (1, 1):
            raise error
        return tile

    return da.ones((8, 8), chunks=4).map_blocks(fail, meta=np.empty((0, 0)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_failure_leaves_the_old_file_whole(kind, tmp_path, alone):
    path, old = tmp_path / f"x.{kind}", random((3, 3))
    gm.save(path, old)
    for error in KeyboardInterrupt, ZeroDivisionError:
        with pytest.raises(error):
            gm.save(path, _fail(error))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # writes fail as on a full disk
    try:
        with pytest.raises(OSError, match=path.name) as caught:
            gm.save(path, random((200, 200)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    same(values_of(gm.load(path)), old)
    assert os.listdir(tmp_path) == [path.name]


def test_links_modes_and_other_peoples_directories_stay(tmp_path, alone, monkeypatch):
    gm.save(tmp_path / "real.npy", [1])
    (tmp_path / "real.npy").chmod(0o600)
    (tmp_path / "link.npy").symlink_to("real.npy")
    gm.save(tmp_path / "link.npy", [2])
    assert np.load(tmp_path / "real.npy") == 2
    assert (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o600

    group = zarr.open_group(tmp_path / "g.zarr")
    group["a"] = np.arange(3)
    same(values_of(gm.load(tmp_path / "g.zarr")), np.arange(3))
    with pytest.raises(FileExistsError, match="not a zarr array"):
        gm.save(tmp_path / "g.zarr", [1])
    group["b"] = np.arange(2)
    with pytest.raises(ValueError, match=r"group of 2 arrays \(a, b\)"):
        gm.load(tmp_path / "g.zarr")

    monkeypatch.setattr(_replacing, "_EXCHANGE", -1)  # as where directories cannot be swapped
    gm.save(tmp_path / "g.zarr/b", [7])
    same(values_of(gm.load(tmp_path / "g.zarr/b")), np.array([7]))
    assert sorted(os.listdir(tmp_path / "g.zarr")) == ["a", "b", "zarr.json"]


@pytest.mark.parametrize(
    ("name", "x", "error", "message"),
    [
        ("x.xlsx", [1], ValueError, "extension is unknown; use one of .npy"),
        ("none/x.npy", [1], FileNotFoundError, "directory does not exist"),
        ("x.csv", np.ones((2, 2, 2)), ValueError, "use .npy"),
        ("x.csv", np.ones((0, 2)), ValueError, "use .npy"),
        ("x.npy", np.array([None]), TypeError, "dtype object"),
        ("x.npy", scipy.sparse.csr_array((10**6, 10**6)), MemoryError, "dense matrix would take"),
    ],
)
def test_what_cannot_be_saved(tmp_path, name, x, error, message):
    with pytest.raises(error, match=message):
        gm.save(tmp_path / name, x)
    assert not os.listdir(tmp_path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    trap = Trap(str(tmp_path / "sprung"))
    np.save(tmp_path / "a.npy", np.array([trap]))
    np.savez(tmp_path / "a.npz", np.array([trap]))
    np.savez(tmp_path / "sparse.npz", format="csr", shape=(1, 1), data=np.array([trap]))
    (tmp_path / "plain.npy").write_bytes(pickle.dumps(trap))
    zarr.create_array(
        tmp_path / "a.zarr", shape=(1,), dtype="f8", zarr_format=2, compressors={"id": "pickle"}
    )
    (tmp_path / "a.zarr/0").write_bytes(pickle.dumps(trap))
    for path in list(tmp_path.iterdir()):
        with pytest.raises(ValueError, match=rf"{path.name}: .*(pickle|not a NumPy array)"):
            gm.to_numpy(gm.load(path))
    assert not (tmp_path / "sprung").exists()


def _claiming(shape):
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return header.getvalue() + bytes(64)


def test_broken_binary_files_are_refused_before_any_allocation(tmp_path):
    for name, shape in {"cut.npy": (3, 3), "vast.npy": (10**9, 10**9)}.items():
        (tmp_path / name).write_bytes(_claiming(shape))
    with zipfile.ZipFile(tmp_path / "vast.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", _claiming((20_000, 20_000)))
    with zipfile.ZipFile(tmp_path / "liar.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", _claiming((20_000, 20_000)))
        archive.infolist()[0].file_size = 4 * 10**9
    np.savez(tmp_path / "two.npz", a=[1], b=[2])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "two.npz").read_bytes()[:-30])
    parts = {"format": "csr", "shape": (1, 1), "data": [1], "indices": [5], "indptr": [0, 1]}
    np.savez(tmp_path / "stray.npz", **parts)
    np.save(tmp_path / "words.npy", ["a"])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "empty.zarr").mkdir()
    zarr.create_array(tmp_path / "chunk.zarr", shape=(10**7,) * 2, chunks=(10**7,) * 2, dtype="f8")
    zarr.create_array(tmp_path / "vast.zarr", shape=(10**9,) * 2, chunks=(9, 9), dtype="f8")
    tracemalloc.start()
    try:
        for path in tmp_path.iterdir():
            with pytest.raises(ValueError, match=f"{path.name}: "):
                gm.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    for name in "none.npy", "none.zarr", "none.csv":
        with pytest.raises(FileNotFoundError, match=name):
            gm.load(tmp_path / name)


@pytest.mark.parametrize("kind", ["npy", "zarr", "csv", "mtx"])
def test_loading_ten_times_as_much_takes_at_most_ten_times_the_memory(
    kind, tmp_path, alone, monkeypatch
):
    # On other file systems, load takes checksums, with a buffer for each thread.
    monkeypatch.setattr("graphmgpu.runtime.host._write_times._file_system", lambda _: "ext4")
    peaks = []
    for rows in 100, 1000:
        gm.save(path := tmp_path / f"{rows}.{kind}", random((rows, 200)))
        tracemalloc.start()
        gm.load(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] <= (2 if kind in BINARY else 10) * peaks[0]


@pytest.mark.parametrize("kind", ["npy", "npz"])
def test_tiles_are_saved_by_system_calls_with_no_cluster_too(kind, tmp_path, alone, monkeypatch):
    written, move = [], _host.move_rows

    def counted(descriptor, offset, pitch, rows, write, compiled):
        written.append(rows.nbytes * write)
        move(descriptor, offset, pitch, rows, write, compiled)

    monkeypatch.setattr(_host, "move_rows", counted)
    a = random((512, 512))
    x = gm.matmul(a, a, tile=256)
    gm.save(path := tmp_path / f"c.{kind}", x if kind == "npy" else {"x": x, "y": x + 1})
    assert sum(written) == a.nbytes * (1 if kind == "npy" else 2)
    np.testing.assert_allclose(np.load(path) if kind == "npy" else np.load(path)["x"], a @ a, 1e-8)


@pytest.mark.parametrize("compiled", [False, True])
def test_copies_to_and_from_any_view_of_a_file(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(_host, "_COPY_THREADS", 4)
    monkeypatch.setattr(_host, "_COMPILED_FROM_BYTES", 0 if compiled else 2**60)
    monkeypatch.setattr(_host.private_pool, "limit", 0)
    a = random((900, 700))
    on_disk = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f8", a.shape)
    whole = file_behind(on_disk, writable=True)[...]
    for box in np.s_[...], np.s_[3:800, 5:600], np.s_[::-2], np.s_[:, 7], np.s_[9], np.s_[:, ::3]:
        for dtype, order in ("f8", "C"), ("f8", "F"), (">f8", "C"):
            on_disk[...], expected = 0, np.zeros_like(a)
            expected[box] = a[box]
            _host.copy(whole[box].T, np.array(a[box].T, dtype, order=order))
            np.testing.assert_array_equal(on_disk, expected)
            _host.copy(back := np.empty(a[box].shape, dtype, order), whole[box])
            np.testing.assert_array_equal(back, a[box])
    os.truncate(tmp_path / "a.npy", 10**6)
    with pytest.raises(OSError, match="has become shorter"):
        _host.copy(np.empty((900, 500)), whole[:, :500])
