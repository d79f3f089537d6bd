"""Tells whoever is listening about memory that no pool could supply, and about memory in use."""

from typing import Protocol


class Watcher(Protocol):
    def allocated(self, start: float, stop: float, on_device: bool) -> None:
        """Device memory was allocated, or host memory pinned. Times are `time.monotonic`'s."""

    def in_use(self, size: int) -> None: ...


#: By a name of the listener's choosing. While it is empty, nothing is measured.
watchers: dict[object, Watcher] = {}


def allocated(start: float, stop: float, on_device: bool) -> None:
    for watcher in list(watchers.values()):
        watcher.allocated(start, stop, on_device)


def in_use(size: int) -> None:
    for watcher in list(watchers.values()):
        watcher.in_use(size)
