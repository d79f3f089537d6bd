"""Saving loses nothing, leaves nothing behind, and a loss after it is noticed."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from importlib.util import find_spec

import dask.array as da
import locket
import numpy as np
import pytest
import zarr
from helpers import random

import graphmgpu as gm
from graphmgpu.files import _replacing

A = random((6, 6))


def values(path, **options):
    return gm.load(path, **options).compute(scheduler="sync")


def same(path, expected, **options):
    np.testing.assert_array_equal(values(path, **options), expected, strict=True)


def in_tiles(a):
    return gm.asarray(da.from_array(a, 4))


SAVES = {"save": gm.save, "to_zarr": lambda path, x: gm.asarray(x).to_zarr(path, overwrite=True)}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(
    "name", ["notes.txt", ".hidden", "c/0/notes", "c/0/7", "0.0", "c/0/0.bak", "plots/a.png", "b/"]
)
def test_a_file_in_the_directory_of_an_array_stays(save, name, tmp_path):
    gm.save(path := tmp_path / "a.zarr", in_tiles(A))
    (other := path / name).parent.mkdir(exist_ok=True)
    other.mkdir() if name.endswith("/") else other.write_text("mine")
    with pytest.raises(FileExistsError, match=f"would delete .*{name.strip('/')}"):
        SAVES[save](path, 2 * A)
    assert other.exists()
    same(path, A)


@pytest.mark.parametrize("save", SAVES)
def test_a_file_that_arrives_during_the_save_stays(save, tmp_path):
    gm.save(path := tmp_path / "a.zarr", A)

    def write_notes(tile):
        (path / "notes.txt").write_text("mine")
        return tile

    with pytest.raises(FileExistsError, match=r"would delete notes\.txt"):
        SAVES[save](path, da.ones(3).map_blocks(write_notes, meta=np.empty(0)))
    same(path, A)
    assert os.listdir(tmp_path) == ["a.zarr"]


@pytest.mark.parametrize(
    "layout",
    [
        {"zarr_format": 2, "attributes": {"unit": "m"}},
        {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"chunk_key_encoding": {"name": "default", "separator": "."}},
        {"shards": (4, 4)},
        {"data": np.array(1.5), "chunks": ()},
        {"data": np.array(1.5), "chunks": (), "zarr_format": 2},
    ],
)
def test_an_array_of_any_layout_is_replaced(layout, tmp_path):
    zarr.create_array(path := tmp_path / "a.zarr", **{"data": A, "chunks": (2, 2)} | layout)
    gm.save(path, 2 * A)
    same(path, 2 * A)


def test_an_array_that_replaces_one_in_a_consolidated_group(tmp_path):
    zarr.open_group(path := tmp_path / "g.zarr").create_array("A", data=A, chunks=(2, 2))
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)
    gm.save(path / "A", da.from_array(A[:2, :4] + 1, 2))
    same(path, A[:2, :4] + 1)


@pytest.mark.parametrize("dtype", ["f8", "c8", "i4", "?"])
@pytest.mark.parametrize("lost", ["c/1/0", "c/1", "c"])
def test_a_lost_chunk_is_named(dtype, lost, tmp_path):
    gm.save(path := tmp_path / "a.zarr", in_tiles(a := np.zeros((6, 6), dtype)))
    same(path, a)
    earlier = gm.load(path)
    shutil.rmtree(path / lost) if (path / lost).is_dir() else (path / lost).unlink()
    uses = gm.load, lambda _: gm.save(tmp_path / "b.npy", zarr.open(path))
    for use in *uses, lambda _: gm.to_device(zarr.open(path)):
        with pytest.raises(ValueError, match=rf"chunk {lost}\S* of .*a\.zarr is missing"):
            use(path)
    with pytest.raises(RuntimeError, match="has been written to"):
        gm.to_numpy(earlier)
    del zarr.open_array(path, mode="r+").attrs["graphmgpu_all_chunks"]  # as the message says
    same(path, zarr.open(path)[...])


def test_a_chunk_that_is_cut_or_changed_is_noticed(tmp_path):
    gm.save(path := tmp_path / "a.zarr", A)
    content = (chunk := path / "c/0/0").read_bytes()
    for damaged in b"", content[:-9], content[:99] + bytes([content[99] ^ 1]) + content[100:]:
        chunk.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"a\.zarr: a chunk is damaged"):
            values(path)


def test_chunks_that_other_programs_leave_out(tmp_path):
    zarr.create_array(path := tmp_path / "theirs.zarr", shape=(6, 6), chunks=(2, 2), dtype="f8")
    same(path, np.zeros((6, 6)))
    gm.save(path := tmp_path / "ours.zarr", in_tiles(A))
    array = zarr.open_array(path, mode="r+")
    array[:4] = 0
    array.resize((13, 6))
    same(path, array[...])
    copy = zarr.create_array(
        tmp_path / "copy.zarr", data=0 * A, chunks=(3, 3), attributes=dict(array.attrs)
    )
    same(tmp_path / "copy.zarr", copy[...])
    gm.save(path, in_tiles(np.ones((6, 6), int)))
    in_tiles(np.zeros((6, 6), int)).store(zarr.open_array(path, mode="r+"))
    same(path, np.zeros((6, 6), int))


SAVING = """
import os, sys, threading, dask.array as da, numpy as np, graphmgpu as gm
def stall(tile):
    os.write(1, b".")
    os.read(0, 1)
    return tile
x = da.ones(3).map_blocks(stall, meta=np.empty(0))
jobs = [(path, {"x": x} if "group" in path.rpartition("/")[2] else x) for path in sys.argv[1:]]
threads = [threading.Thread(target=gm.save, args=job) for job in jobs]
for step in threading.Thread.start, threading.Thread.join:
    list(map(step, threads))
"""


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL, None])
def test_the_next_save_removes_what_a_killed_one_left(ending, tmp_path):
    names = "a[1].npy", "a.zarr", "a.csv", "group.zarr", "group.npz"
    paths = [tmp_path / name for name in (*names, *["group.h5"] * bool(find_spec("h5py")))]
    for path in paths:
        gm.save(path, A)
    (tmp_path / ".a.csv.mine.partial").mkdir()
    before = sorted(os.listdir(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SAVING, *paths], **pipes) as other:
        assert other.stdout.read(len(paths)) == b"." * len(paths)
        for path in paths:
            gm.save(path, 2 * A)
        assert len(os.listdir(tmp_path)) == len(before) + len(paths)  # a live save is left alone
        if ending:
            other.send_signal(ending)
            other.wait()
    for path in paths:
        same(path, 2 * A if ending else np.ones(3))
        gm.save(path, A)
    assert sorted(os.listdir(tmp_path)) == before


def test_a_save_in_another_thread_is_left_alone(tmp_path):
    started, go = threading.Event(), threading.Event()

    def stall(tile):
        started.set()
        go.wait()
        return tile

    x = da.ones(3).map_blocks(stall, meta=np.empty(0))
    (thread := threading.Thread(target=gm.save, args=(path := tmp_path / "a.npy", x))).start()
    started.wait()
    try:
        gm.save(path, A)
    finally:
        go.set()
        thread.join()
    same(path, np.ones(3))


def test_an_array_that_a_crash_left_aside_comes_back(tmp_path):
    gm.save(path := tmp_path / "a.zarr", A)
    (tmp_path / ".a.zarr.0123abcd.partial/a.zarr").mkdir(parents=True)
    path.rename(tmp_path / ".a.zarr.0123abcd.old")
    with pytest.raises(ZeroDivisionError):
        gm.save(path, da.ones(3).map_blocks(lambda _: 1 / 0, meta=np.empty(0)))
    same(path, A)
    assert os.listdir(tmp_path) == ["a.zarr"]


def test_where_there_are_no_locks_nothing_is_removed(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(locket, "lock_file", refuse)
    (other := tmp_path / ".a.npy.0123abcd.partial/new").mkdir(parents=True)
    gm.save(tmp_path / "a.npy", A)
    same(tmp_path / "a.npy", A)
    assert other.exists()


def test_flushing_goes_on_without_a_pause_until_nothing_new_is_written(tmp_path, monkeypatch):
    (path := tmp_path / "a.npy").touch()
    steps, idle = [], threading.Event()

    def sync(_):
        steps.append("sync")
        os.utime(path, (0, min(3, steps.count("sync") + 1)))  # as a write does

    class Watched(threading.Event):
        def wait(self, timeout):
            if steps:
                steps.append("pause")
                idle.set()
            return super().wait(timeout)

    monkeypatch.setattr(_replacing, "_sync_file", sync)
    monkeypatch.setattr(_replacing, "Event", Watched)
    with _replacing.flushing(path):
        os.utime(path, (0, 1))
        assert idle.wait(60)
    assert (steps[:3], set(steps[3:])) == (["sync"] * 3, {"pause"})
