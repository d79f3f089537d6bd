"""Keeps dask and dask-cuda from questions to NVML that some hosts refuse."""

import dask
import pynvml
from distributed.diagnostics import nvml

_MONITORING = "distributed.diagnostics.nvml"


def stop_failing_monitor() -> None:
    """Every dask server reads the first GPU for its dashboard, and does not start if that fails.

    It fails with a broken driver, a lost card, or a card in MIG mode inside a container. Then this
    process, and the workers that it starts, do without those readings.
    """
    try:
        if nvml.device_get_count():
            nvml.one_time()
            nvml.real_time()
            for index in range(nvml.device_get_count()):  # dask-cuda's workers ask every card
                pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
    except (pynvml.NVMLError, ValueError):
        nvml.NVML_STATE = nvml.NVMLState.DISABLED_CONFIG
        dask.config.set({_MONITORING: False})


def is_monitored() -> bool:
    return bool(dask.config.get(_MONITORING))
