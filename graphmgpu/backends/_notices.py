"""Warnings. Those about slower routes are given once, and reach the user from a worker too."""

import sys
import traceback
import warnings
from collections.abc import Callable
from itertools import takewhile

#: On which workers pass their warnings to the clients.
TOPIC = "graphmgpu-notices"

_given: set[str] = set()
_send: Callable[[str, str], None] | None = None


def redirect(send: Callable[[str, str], None] | None) -> None:
    global _send
    _send = send


def warn_once(topic: str, message: str) -> None:
    if topic not in _given:
        _given.add(topic)
        if _send is None:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            _send(topic, message)


def warn(message: str, category: type[Warning]) -> None:
    """The warning names the caller's line, however deep in the package it arises."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    inside = [*takewhile({"graphmgpu", "contextlib", "dask", "numpy"}.__contains__, packages)]
    warnings.warn(message, category, stacklevel=1 + len(inside))
