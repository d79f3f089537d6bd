"""Warnings about slower routes. Each is given once, and reaches the user from a worker too."""

import warnings
from collections.abc import Callable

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
