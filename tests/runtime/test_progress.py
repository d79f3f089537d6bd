"""The progress bar in a terminal. `test_notebook.py` has that of a notebook."""

import io
import re
import sys
import threading
import time

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from helpers import eventually

import graphmgpu as gm
from graphmgpu.api._jobs import driven
from graphmgpu.drivers._matrix import stage, wait
from graphmgpu.runtime.dask import _progress

pytestmark = pytest.mark.only_on_workers(2)

CLEARED = "\x1b[1A\x1b[2K"  # up one line, and erase it
SHARE = r"(\d+)%, [\d:]+ so far, .*? left"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def attach(monkeypatch):
    """pytest replaces stderr when a test starts, so the test itself has to call this."""

    def attached(stream, delay=0.02):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", "120")
        monkeypatch.setattr(_progress, "DELAY", delay)
        monkeypatch.setattr(_progress, "_INTERVAL", 0.01)
        return stream

    return attached


def chain(pause, length=10):
    """Four tasks, one after the other. Each calls `pause` with the number of those before it."""

    def paused(tile, step):
        pause(step)
        return tile

    rows = [da.ones(length)]
    for step in range(4):
        rows.append(rows[-1].map_blocks(paused, step, meta=np.empty(0)))
    return gm.asarray(da.stack(rows))


def slow(seconds):
    return chain(lambda _: time.sleep(seconds / 4))


def watched(screen, length=10):
    """It goes on only as the bar moves, however late a busy machine draws it."""

    def pause(step):
        deadline = time.monotonic() + 20
        while len(set(re.findall(SHARE, screen.read_text(errors="replace")))) < min(step, 2):
            assert time.monotonic() < deadline, "the bar did not move"
            time.sleep(0.01)

    return chain(pause, length)


WAITS = {
    "to_numpy, fetched": lambda screen: gm.to_numpy(watched(screen)),
    "to_numpy, written by workers": lambda screen: gm.to_numpy(watched(screen, 2**17)),
    "save": lambda screen: gm.save("x.zarr", {"x": watched(screen)}),
    "wait": lambda screen: gm.wait(watched(screen), slow(0)),
    "float": lambda screen: float(watched(screen).sum()),
    "compute": lambda screen: watched(screen).compute(),
}


@pytest.mark.parametrize("name", WAITS)
def test_long_work_shows_how_far_it_is(attach, where, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    screen, callbacks = tmp_path / "screen", set(Callback.active)
    with screen.open("w") as terminal:  # a file, so that workers can see it too
        terminal.isatty = lambda: True
        attach(terminal)
        WAITS[name](screen)
    text = screen.read_text()
    assert len(set(re.findall(SHARE, text))) > 1
    assert ("saving" if name == "save" else "computing") in text
    assert ("B/s" in text) == name.startswith(("to_numpy", "save"))
    assert text.endswith(CLEARED)
    assert Callback.active == callbacks


def test_it_is_silent_for_short_work_in_a_pipe_and_when_turned_off(attach, where):
    terminal = attach(Terminal(), delay=30)
    gm.wait(slow(0))
    pipe = attach(io.StringIO())
    gm.wait(slow(0.1))
    attach(terminal)
    with dask.config.set({"graphmgpu.progress": False}):
        gm.wait(slow(0.1))
    assert terminal.getvalue() == pipe.getvalue() == ""


def test_short_calls_start_no_thread(attach, monkeypatch):
    attach(Terminal(), delay=30)
    gm.to_numpy(gm.matmul(np.eye(2), np.eye(2)))
    started = []
    monkeypatch.setattr(threading.Thread, "start", started.append)
    assert float(gm.wait(gm.matmul(np.eye(2), np.eye(2))).sum()) == 2
    assert not started


def test_a_driver_names_its_stages_however_short_their_waits(attach):
    terminal = attach(Terminal())

    def driver(x):
        with stage("[bold]iterating") as iteration:
            iteration.report(0.25)
            with stage("round 1"):
                eventually(lambda: wait(x * 2) and "round 1" in terminal.getvalue())
        return x * 3

    driven(driver, None, False, np.eye(2))
    assert re.search(r"\[bold\]iterating: round 1 .* 25%", terminal.getvalue())


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failure_clears_the_bar_and_the_next_wait_has_one(attach, error):
    terminal = attach(Terminal())

    def fail_once_shown(label):
        with stage(label):
            eventually(lambda: label in terminal.getvalue())
            raise error

    for label in "first", "second":
        with pytest.raises(error):
            fail_once_shown(label)
        assert terminal.getvalue().endswith(CLEARED)
