"""Keeps Ctrl-C from being lost.

Python raises KeyboardInterrupt in whatever code is running. If that is a finalizer or one of the
garbage collector's callbacks, of which dask has many, it prints the exception and carries on.
"""

import _thread
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_PAUSE = 0.01  # seconds for the finalizer to return


class _Hook:
    def __init__(self) -> None:
        self.previous = sys.unraisablehook

    def __call__(self, unraisable: Any) -> None:
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and issubclass(unraisable.exc_type, KeyboardInterrupt):
            # The interrupted code may hold the locks that `threading.Thread` takes.
            _thread.start_new_thread(_interrupt, (threading.get_ident(),))
        else:
            self.previous(unraisable)


def _interrupt(thread: int) -> None:
    time.sleep(_PAUSE)
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:
        signal.pthread_kill(thread, signal.SIGINT)  # which also ends a wait


@contextmanager
def interrupts_kept() -> Iterator[None]:
    """Inside the block, an interrupt that Python would drop is raised again."""
    if isinstance(sys.unraisablehook, _Hook):
        yield
        return
    sys.unraisablehook = hook = _Hook()
    try:
        yield
    finally:
        if sys.unraisablehook is hook:
            sys.unraisablehook = hook.previous


@contextmanager
def interrupts_held() -> Iterator[None]:
    """For a brief step that must not be left half done. A first Ctrl-C takes effect when the block
    ends, and a second one at once.
    """
    previous, pressed = signal.getsignal(signal.SIGINT), threading.Event()
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return

    def hold(*_: object) -> None:
        signal.signal(signal.SIGINT, previous)
        pressed.set()

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if pressed.is_set():
        previous(signal.SIGINT, None)
