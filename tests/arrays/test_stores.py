"""`store`, `to_zarr` and `to_hdf5` write the values, wherever the tiles and the target are."""

import os
import random
import threading
from contextlib import ExitStack

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from dask.array import to_zarr as dasks_to_zarr
from helpers import random as random_array

import graphmgpu as gm

h5py = pytest.importorskip("h5py")

EXAMPLES = int(os.environ.get("GRAPHMGPU_TEST_EXAMPLES", 20))
A = random_array((6, 6))
same = np.testing.assert_array_equal


class Plain:
    """It has no shape, and its slices are copies."""

    def __init__(self, a):
        self._a = a

    def __getitem__(self, index):
        return self._a[index].copy()

    def __setitem__(self, index, block):
        self._a[index] = block


@pytest.fixture
def make(tmp_path):
    """Gives a target of some kind with these values."""

    def make(kind, a):
        path = tmp_path / f"{len(os.listdir(tmp_path))}.{kind}"
        chunks = (3,) * a.ndim
        if kind in ("zarr", "shards", "memory"):
            shards = (6,) * a.ndim if kind == "shards" else None
            store = {} if kind == "memory" else path
            return zarr.create_array(store, data=a, chunks=chunks, shards=shards)
        if kind == "h5":
            return stack.enter_context(h5py.File(path, "w")).create_dataset("A", data=a)
        if kind in ("npy", "shared"):
            shared = kind == "shared" and gm.host_empty(a.shape, a.dtype)
            out = (
                np.lib.format.open_memmap(path, "w+", a.dtype, a.shape) if kind == "npy" else shared
            )
            out[...] = a
            return out
        return {"numpy": np.array, "masked": np.ma.array, "plain": Plain}[kind](a.copy())

    with ExitStack() as stack:
        yield make


KINDS = ["numpy", "masked", "npy", "shared", "zarr", "shards", "memory", "h5", "plain"]


def tiles(a=A):
    return gm.to_device(a, tile=4)


def failing():
    def fail(tile, block_id=None):
        return 1 / 0 if block_id == (1, 1) else tile

    return gm.asarray(da.ones((6, 6), chunks=4).map_blocks(fail, meta=np.empty((0, 0))))


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_writes_the_callers_array(where, kind, make):
    tiles().store(out := make(kind, 0 * A))
    same(out[:, :], A)
    same(gm.to_numpy((tiles() * 2).store(out, return_stored=True)), 2 * A)
    out = make(kind, 0 * A)
    pending = tiles().store(out, compute=False)
    same(out[:, :], 0)
    pending.compute()
    same(out[:, :], A)


@pytest.mark.parametrize("kind", KINDS)
def test_lazy_stores_that_dask_computes(where, kind, make):
    outs = make(kind, 0 * A), make(kind, 0 * A)
    pending = [tiles().store(out, compute=False) for out in outs]
    if where.client and kind not in ("zarr", "shards"):
        with pytest.raises(RuntimeError, match="leave out compute=False"):
            dask.compute(pending)
        return
    dask.compute(pending)
    same([out[:, :] for out in outs], [A, A])
    lazy = (tiles() * 2).store(outs[0], compute=False, return_stored=True)
    same(lazy.compute(), 2 * A)
    same(outs[0][:, :], 2 * A)


def test_random_regions(where, make):
    for seed in range(EXAMPLES):
        rng = random.Random(seed)
        kind, dtype = rng.choice(KINDS[:-1]), rng.choice(["f8", "f4", "c16", "i4"])
        expected = random_array([rng.randint(1, 14) for _ in range(rng.randint(1, 3))], dtype, seed)
        region = []
        for n in expected.shape[: rng.randint(0, 3)]:
            start, stop = rng.randrange(-n, n), rng.choice([None, rng.randint(0, n + 2)])
            region.append(rng.choice([start, *(slice(start, stop, step) for step in (1, 1, 2))]))
        out, region = make(kind, expected), tuple(region)
        a = 9 * random_array(np.shape(expected[region]), "f8", seed + 1)
        x = gm.to_device(a, tile=rng.randint(2, 5)) if seed % 2 else da.from_array(a, 4)
        gm.asarray(np.asarray(a) if not a.ndim else x).store(out, regions=region)
        expected[region] = a
        same(out[...], expected, f"seed {seed}")


def test_lazy_stores_that_share_chunks(where, make):
    out = make("zarr", 0 * A)
    parts = [
        tiles(A[at : at + 1]).store(out, regions=np.s_[at : at + 1,], compute=False)
        for at in range(6)
    ]
    if where.client:
        with pytest.raises(RuntimeError, match=r"call the compute\(\) method"):
            dask.compute(parts)
        for part in parts:
            part.compute()
    else:
        dask.compute(parts)
    same(out[...], A)


def test_locks_delayed_targets_and_schedulers(where, make, tmp_path, monkeypatch):
    for options in {"lock": threading.Lock()}, {"lock": False}, {"scheduler": "sync"}:
        gm.asarray(da.from_array(A, 4)).store(out := make("zarr", 0 * A), **options)
        same(out[...], A)
    monkeypatch.chdir(tmp_path)  # which the workers do not follow
    out = zarr.create_array("here.zarr", data=0 * A)
    tiles().store(dask.delayed(zarr.open_array)(tmp_path / "here.zarr", mode="r+"))
    (tiles() + gm.load("here.zarr")).to_zarr(out)
    same(out[...], 2 * A)


def test_a_netcdf_variable_grows(where, tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None), file.createDimension("j", 6)
        tiles().store(out := file.createVariable("A", "f8", ("t", "j")))
        tiles().store(out, regions=(slice(6, 12),))
        same(out[...], np.r_[A, A])


def test_a_target_that_does_not_fit(make, tmp_path):
    for kind in KINDS[:-1]:
        for shape in (5, 6), (7, 6), (6,), (6, 6, 1):
            with pytest.raises(ValueError, match=r"has shape \(6, 6\), and its place"):
                tiles().store(make(kind, np.zeros(shape)))
    for target in "a.npy", [0], None:
        with pytest.raises(TypeError, match="the target must be an array"):
            tiles().store(target)
    with pytest.raises(TypeError, match="slices and integers"):
        tiles().store(0 * A, regions=([0, 1],))
    gm.save(tmp_path / "a.zarr", A)
    with pytest.raises(ValueError, match="read-only"):
        tiles().store(zarr.open_array(tmp_path / "a.zarr", mode="r"))


@pytest.mark.parametrize("kind", ["numpy", "npy", "shared", "zarr", "memory", "h5"])
def test_a_store_over_its_own_source(where, kind, make):
    readers = [gm.asarray]
    if kind == "zarr" or (kind in ("h5", "memory") and not where.client):
        readers += [lambda a, inline=x: da.from_array(a, 2, inline_array=inline) for x in (0, 1)]
    if kind in ("npy", "zarr"):
        readers.append(lambda a: gm.load(a.filename if kind == "npy" else a.store.root))
    for read in readers:
        (gm.asarray(read(out := make(kind, A))).rechunk(3).T[::-1] * 2).store(out)
        same(out[...], 2 * A.T[::-1])
        if kind in ("npy", "zarr"):
            with pytest.raises(ValueError, match="leave out compute=False"):
                gm.asarray(read(out)).T.store(out, compute=False)


@pytest.mark.parametrize("kind", ["zarr", "npy"])
def test_dasks_store_over_its_own_source(where, kind, make):
    if kind == "npy" and where.client:
        pytest.skip("dask would write to the workers' copies of a memory map")
    for compute in True, False:
        out = make(kind, A)
        x = gm.load(out.filename if kind == "npy" else out.store.root)
        y = gm.matmul(x, x, tile=3)
        dask.compute(da.store(y, out, lock=False, compute=compute))
        np.testing.assert_allclose(out[...], A @ A)
    da.store(gm.asarray(A), dask.delayed(out), lock=False)
    same(out[...], A)


@pytest.mark.parametrize("options", [{"overwrite": True}, {"mode": "w"}], ids=str)
def test_to_zarr_over_its_own_source(where, options, tmp_path):
    (link := tmp_path / "link.zarr").symlink_to(path := tmp_path / "a.zarr")
    for read, url in (
        (gm.load, path),
        (da.from_zarr, str(link)),
        (zarr.open, f"file://{path}"),
        (gm.load, zarr.storage.LocalStore(path)),
    ):
        gm.save(path, tiles())
        x = gm.matmul(read(path), 2 * np.eye(6), tile=4).T
        with pytest.raises(ValueError, match="leave out compute=False"):
            x.to_zarr(url, compute=False, **options)
        with pytest.raises(ZeroDivisionError):
            failing().to_zarr(url, **options)
        with pytest.raises(ValueError, match="exists"):
            x.to_zarr(url)
        x.to_zarr(url, **options)
        same(zarr.open(path)[...], 2 * A.T)
    assert sorted(os.listdir(tmp_path)) == ["a.zarr", "link.zarr"]


@pytest.mark.parametrize("options", [{"overwrite": True}, {"mode": "w", "compute": False}], ids=str)
def test_dasks_to_zarr_does_not_delete_its_own_source(where, options, tmp_path):
    (link := tmp_path / "link.zarr").symlink_to(path := tmp_path / "a.zarr")
    gm.save(path, tiles())
    for read, url in (gm.load, path), (da.from_zarr, str(link)), (zarr.open, f"file://{path}"):
        x = gm.matmul(read(path), 2 * np.eye(6), tile=4).T
        plain = x.map_blocks(np.negative)
        for write, y in (dasks_to_zarr, x), (da.Array.to_zarr, plain):
            with pytest.raises(ValueError, match=r"delete first; call graphmgpu.asarray\(x\)"):
                write(y, url, **options)
            same(zarr.open(path)[...], A)
    gm.asarray(plain).to_zarr(path, overwrite=True)
    same(zarr.open(path)[...], -2 * A.T)


def test_dasks_to_zarr_in_a_group_and_in_memory(tmp_path):
    gm.save(path := tmp_path / "g.zarr", {"a": A, "b": A})
    x = 2 * gm.load(path, name="a")
    for place in {}, {"component": "a"}, {"name": "/a"}:
        with pytest.raises(ValueError, match="would delete first"):
            da.to_zarr(x, path, overwrite=True, **place)
    for name in "b", "new":
        da.to_zarr(x, path, name, overwrite=True)
        same(zarr.open(path)[name][...], 2 * A)
    da.to_zarr(x, store := zarr.storage.MemoryStore(), overwrite=True)
    with pytest.raises(ValueError, match="would delete first"):
        da.to_zarr(gm.asarray(da.from_zarr(store)).T, store, overwrite=True)
    same(zarr.open(store)[...], 2 * A)


def test_to_zarr_in_a_group_and_with_options(where, tmp_path):
    path = tmp_path / "new/g.zarr"
    tiles().to_zarr(path, "run/A", chunks=(5, 5), zarr_format=2, attributes={"unit": "m"})
    stored = tiles().rechunk(((1, 5), 6)).to_zarr(path, component="b", return_stored=True)
    array = zarr.open_group(path)["run/A"]
    assert (array.chunks, dict(array.attrs)) == ((5, 5), {"unit": "m"})
    (gm.load(path, name="run/A").T + stored).to_zarr(path, "run/A", overwrite=True)
    same(zarr.open_group(path)["run/A"][...], A.T + A)
    with pytest.raises(FileExistsError, match="not a zarr array"):
        stored.to_zarr(path, overwrite=True)
    pending = tiles().to_zarr(path := tmp_path / "later.zarr", compute=False)
    zarr.open_array(path, mode="r+").attrs["unit"] = "m"
    dask.compute(pending)
    tiles(A[:2]).to_zarr(zarr.open_array(path, mode="r+"), region=np.s_[3:5, :])
    same(zarr.open(path)[...], A[[0, 1, 2, 0, 1, 5]])


def test_to_zarr_in_a_store_that_is_no_directory(where):
    tiles().to_zarr(store := zarr.storage.MemoryStore())
    (gm.asarray(da.from_zarr(store)).T * 2).to_zarr(store, overwrite=True)
    same(zarr.open(store)[...], 2 * A.T)


def test_to_hdf5(where, tmp_path):
    tiles().to_hdf5(path := tmp_path / "a.h5", "/run/A", compression="gzip")
    (gm.load(path) * 2).to_hdf5(str(path), "B", chunks=None)
    gm.matmul(gm.load(path, name="B"), np.eye(6), tile=4).T.to_hdf5(path, "B")
    gm.asarray(np.array(1.5)).to_hdf5(path, "one")
    tiles(A[:0]).to_hdf5(path, "none")
    for name in "B", "C":
        with pytest.raises(ZeroDivisionError):
            failing().to_hdf5(path, name)
    with pytest.raises(TypeError, match="Shapes do not match"):
        failing()[1:].to_hdf5(path, "B")
    with pytest.raises(ValueError, match="unavailable"):
        failing().to_hdf5(path, "C", compression="rar")
    with h5py.File(path) as file:
        assert sorted(file) == ["B", "none", "one", "run"]
        assert (file["run/A"].compression, file["run/A"].chunks) == ("gzip", (4, 4))
        for name, a in {"run/A": A, "B": 2 * A.T, "one": np.array(1.5), "none": A[:0]}.items():
            same(file[name][...], a, strict=True)
    assert os.listdir(tmp_path) == ["a.h5"]
