"""Shows progress once the main thread has waited for a second, if somebody is there to see it.

The caller only notes its stages in a list. One background thread watches the clock, asks how far
the work is, and draws. So a short call starts no thread and imports nothing.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from math import ceil

import dask
from dask.utils import format_bytes
from distributed import Client
from distributed.utils import is_kernel

from graphmgpu.runtime.dask._progress_bars import in_notebook, in_terminal
from graphmgpu.runtime.dask._task_counts import TaskCount

DELAY, _INTERVAL = 1.0, 0.25  # seconds
_LARGEST_NUMBER = 16  # bytes; the rate at which a single number is made means nothing


@dataclass
class Stage:
    label: str
    #: Gives the part of the stage that is done, from 0 to 1, or None if that is not known.
    part_done: Callable[[], float | None] | None = None
    size: int = 0  # bytes that it delivers
    start: float = field(default_factory=time.monotonic)

    def report(self, part: float) -> None:
        """Say how far the stage is. The bar otherwise follows each graph that runs inside it."""
        self.part_done = lambda: part


class _Wait:
    """The stages that the caller is in, from the outermost."""

    def __init__(self) -> None:
        self.stages, self.start = list[Stage](), time.monotonic()
        self.is_over, self.showing = threading.Event(), threading.Lock()


class _Watcher:
    def __init__(self) -> None:
        self.wait, self._has_news = _Wait(), threading.Event()
        threading.Thread(target=self._watch, name="graphmgpu-progress", daemon=True).start()

    def begin(self) -> _Wait:
        self.wait.is_over.set()  # an interrupt may have kept its last stage from doing so
        self.wait = _Wait()
        self._has_news.set()
        return self.wait

    def _watch(self) -> None:
        while self._has_news.wait():
            self._has_news.clear()
            time.sleep(_INTERVAL)  # or each call of a quick loop would wake this thread
            if not (wait := self.wait).is_over.wait(wait.start + DELAY - time.monotonic()):
                threading.Thread(target=_show, args=(wait,), daemon=True).start()
                wait.is_over.wait()


@cache
def _watcher(_process: int) -> _Watcher:
    """A forked child needs a thread of its own."""
    return _Watcher()


def _is_seen() -> bool:
    """Tasks run in other threads, so a worker never draws."""
    return (
        threading.current_thread() is threading.main_thread()
        and (is_kernel() or _is_terminal())
        and dask.config.get("graphmgpu.progress", True) not in (False, "off")
    )


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is None, closed, or an object that only writes
        return False


@contextmanager
def stage(label: str) -> Iterator[Stage]:
    """Names the work in a block. Stages may nest, and the bar then has all their labels.
    The outermost starts the clock, so a loop of short waits inside it shows progress too.
    """
    own = Stage(label)
    if not _is_seen():
        yield own
        return
    watcher = _watcher(os.getpid())
    wait = watcher.wait if watcher.wait.stages else watcher.begin()
    outer = wait.stages
    try:
        wait.stages = [*outer, own]
        yield own
    finally:
        wait.stages = outer
        if not outer:
            wait.is_over.set()
            with wait.showing:  # the bar is gone before the caller prints anything
                pass


@contextmanager
def counting_tasks(client: Client | None, size: int = 0) -> Iterator[None]:
    """A stage that waits for one graph, which delivers `size` bytes."""
    if not _is_seen():
        yield
        return
    with stage("") as own, (count := TaskCount(client)).listening():
        own.part_done, own.size = count, size
        yield


def _show(wait: _Wait) -> None:
    """It has a thread of its own, so that a failure to draw ends this bar alone."""
    with wait.showing:
        if wait.is_over.is_set():
            return
        with in_notebook() if is_kernel() else in_terminal() as draw:
            while stages := wait.stages:
                label = ": ".join(each.label for each in stages if each.label) or "computing"
                draw(label, *_part_and_pace(stages, wait.start))
                wait.is_over.wait(_INTERVAL)


def _part_and_pace(stages: list[Stage], start: float) -> tuple[float | None, str]:
    measured = next((each for each in stages if each.part_done), stages[0])
    part, now = measured.part_done() if measured.part_done else None, time.monotonic()
    elapsed = f"{timedelta(seconds=int(now - start))} so far"
    if not part:
        return None, elapsed
    rate = part / (now - measured.start)
    speed = f"{format_bytes(int(rate * measured.size))}/s, " * (measured.size > _LARGEST_NUMBER)
    left = timedelta(seconds=ceil((1 - part) / rate))
    return part, f"{part:.0%}, {elapsed}, {speed}{left} left"
