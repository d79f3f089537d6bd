"""Compiling several kernels at once, for a call that is about to need them all."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy


def side_by_side(*compilations: Callable[[], Any]) -> list[Any]:
    """Their results, for the current device. NVRTC runs without Python's lock."""
    device = cupy.cuda.Device()
    with ThreadPoolExecutor(len(compilations), "graphmgpu-compile", device.use) as threads:
        return [each.result() for each in [*map(threads.submit, compilations)]]
