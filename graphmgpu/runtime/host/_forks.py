"""Keeps a result that lies in shared memory from being shared with a forked child.

Before a fork, its map is replaced by a private one of the same file, at the same address. Parent
and child then each copy the pages that they write to, as with any NumPy array.
"""

import mmap
import os
from weakref import WeakSet

from graphmgpu.backends._base import HostArray
from graphmgpu.runtime.host._huge_pages import map_over
from graphmgpu.runtime.host._shared import SharedArray

_results: WeakSet[SharedArray] = WeakSet()


def as_result(shared: SharedArray) -> HostArray:
    """The array, for a caller who takes it for private memory."""
    _results.add(shared)
    return shared.array()


def _make_private() -> None:
    for shared in [*_results]:
        _results.discard(shared)
        shared.abandon()  # the file no longer follows its map
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        map_over(shared.memory.region, shared.memory.descriptor, protection, mmap.MAP_PRIVATE)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_make_private)
