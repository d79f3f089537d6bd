"""Put a new file or directory in the place of an old one, whole or not at all."""

import ctypes
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

from graphmgpu.files._scratch import aside, scratch

_HERE, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
_IDLE = 0.02  # seconds between looks at a file that nobody is writing to


def check_place(path: Path) -> None:
    """Raise what writing to `path` would, before any time is spent."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "its directory does not exist", str(path))
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    if not all(os.access(each, os.W_OK) for each in (target.parent, target) if each.exists()):
        raise PermissionError(errno.EACCES, "it or its directory is read-only", str(path))


@contextmanager
def replacing(path: Path, check: Callable[[Path], None] = check_place) -> Iterator[Path]:
    """A path to write to. If the block succeeds, that takes the place of `path`, unless `check`
    then raises for what is there.
    """
    target = Path(os.path.realpath(path))  # a link stays one
    # Nobody else can look inside, so the new file is never more open than the old one.
    with scratch(target) as folder:
        yield (new := folder / path.name)
        for each in (*(new.rglob("*") if new.is_dir() else ()), new):
            _sync(each)
        check(path)
        if target.exists():
            shutil.copymode(target, new)
        if new.is_dir() and target.exists():
            _exchange(new, target)
        else:
            os.replace(new, target)
        _sync(target.parent)


@contextmanager
def flushing(path: Path) -> Iterator[None]:
    """Keep the disk busy with what has been written so far, so that little is left at the end."""
    over = Event()

    def flush(synced: int) -> None:
        while not over.is_set():
            if (written := path.stat().st_mtime_ns) == synced:
                over.wait(_IDLE)
            else:
                _sync_file(path)
                synced = written

    with ThreadPoolExecutor(1) as thread:
        flushed = thread.submit(flush, path.stat().st_mtime_ns)
        try:
            yield
        finally:
            over.set()
    flushed.result()  # the system reports a failed write only once


def _sync(path: Path) -> None:
    """Some file systems report a full disk only now."""
    if path.is_dir():
        with suppress(OSError):  # not all can do this for a directory
            _sync_file(path)
    else:
        _sync_file(path)


def _sync_file(path: Path) -> None:
    # Windows flushes only what is open for writing, which a directory cannot be.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(new: Path, old: Path) -> None:
    with suppress(AttributeError, OSError, TypeError):
        swap = ctypes.CDLL(None).renameat2
        if swap(_HERE, os.fsencode(new), _HERE, os.fsencode(old), _EXCHANGE) == 0:
            return
    # Without that call there is a moment with neither, in which a crash leaves the old one here.
    waiting = aside(new.parent)
    try:
        os.rename(old, waiting)
        os.rename(new, old)
    finally:
        if waiting.exists():
            os.rename(waiting, new if old.exists() else old)
