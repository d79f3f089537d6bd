"""How the command imports its modules. This one needs only the standard library."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from graphmgpu._imports import importing


@contextmanager
def loading() -> Iterator[None]:
    """Encloses imports. Those of dask.array and CuPy are left to the commands that need them."""
    with _stopping_at_once(), importing():
        yield


def _stop(*_: object) -> None:
    os.write(2, b"Stopped.\n")
    os._exit(130)


@contextmanager
def _stopping_at_once() -> Iterator[None]:
    """There is nothing to clean up yet, and an import may drop a KeyboardInterrupt or turn it into
    another error. A process that ignores Ctrl-C, as a worker does, goes on ignoring it.
    """
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
