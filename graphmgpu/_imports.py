"""Imports that are put off until they are needed. It uses the standard library alone."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


@contextmanager
def importing() -> Iterator[None]:
    """A module makes many objects and no garbage, so the collector is kept from searching them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # these two calls only move them to the oldest generation
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def imported(name: str) -> ModuleType:
    if name in sys.modules:
        return import_module(name)  # which waits if another thread is still importing it
    with importing():
        return import_module(name)


def import_arrays() -> None:
    """dask.array, the operations, and the module that gives `Array` NumPy's methods."""
    imported("graphmgpu.arrays._protocols")
