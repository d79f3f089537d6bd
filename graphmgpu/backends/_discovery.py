"""Which GPUs this process could use, found through NVML so that no CUDA context is made."""

import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    id: int | str  # as CUDA_VISIBLE_DEVICES takes it
    uuid: str
    name: str
    memory: int


def visible_gpus() -> list[Gpu]:
    """The GPUs in CUDA_VISIBLE_DEVICES, or all of them. Empty where there is no driver."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = []
    for entry in map(str, range(count)) if listed is None else listed.split(","):
        gpu = find_gpu(entry.strip())
        if gpu is None:
            break  # CUDA, too, ignores everything after an entry that it cannot find
        gpus.append(gpu)
    return gpus


def find_gpu(entry: str) -> Gpu | None:
    """The GPU with this NVML index, UUID, start of a UUID, or MIG id."""
    with suppress(pynvml.NVMLError):
        if entry.isdecimal():
            return _describe(pynvml.nvmlDeviceGetHandleByIndex(int(entry)), int(entry))
        if entry.startswith("MIG-"):
            return _describe(pynvml.nvmlDeviceGetHandleByUUID(entry), entry)
        if entry.startswith("GPU-"):
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            found = [h for h in handles if pynvml.nvmlDeviceGetUUID(h).startswith(entry)]
            if len(found) == 1:
                return _describe(found[0], pynvml.nvmlDeviceGetUUID(found[0]))
    return None


def _describe(handle: Any, id: int | str) -> Gpu:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return Gpu(id, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), memory)


def usable_gpu() -> Gpu | None:
    """The GPU that CuPy would use in this process, if CuPy is installed."""
    return next(iter(visible_gpus()), None) if find_spec("cupy") else None
