"""The driver's own count of device memory."""

from threading import Event, Thread
from typing import Self

import pynvml

from graphmgpu.backends._discovery import visible_gpus


def used_bytes() -> int:
    """On the first GPU, by all processes."""
    handle = pynvml.nvmlDeviceGetHandleByUUID(visible_gpus()[0].uuid)
    return int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)


class Peak:
    """The highest count inside a `with` block."""

    def __enter__(self) -> Self:
        self.bytes = used_bytes()
        self._over = Event()
        self._thread = Thread(target=self._watch)
        self._thread.start()
        return self

    def _watch(self) -> None:
        while not self._over.wait(0.01):
            self.bytes = max(self.bytes, used_bytes())

    def __exit__(self, *exception: object) -> None:
        self._over.set()
        self._thread.join()
        self.bytes = max(self.bytes, used_bytes())
