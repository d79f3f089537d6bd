"""What readers say about a file. The caller adds its name."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import scipy.sparse
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT

from graphmgpu.backends._base import HostArray

EXACT = 2**53  # float64 holds every integer up to this
#: Tells the user something about a file that loads.
Note = Callable[[str], None]


class BadFile(ValueError):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class TooLarge(ValueError, MemoryError):
    """A size that memory cannot hold. The file may be right, or its header damaged."""


def require_memory(size: int, what: str) -> None:
    if size > MEMORY_LIMIT:
        shown = format_bytes(size) if size < 2**60 else "over 1 EiB"
        raise TooLarge(
            f"{what} would take {size} bytes ({shown}), and this host has {MEMORY_LIMIT} bytes "
            f"({format_bytes(MEMORY_LIMIT)}); only dense .npy, .zarr, HDF5, netCDF, PLINK and "
            "Parquet arrays may be larger than memory"
        )


def made_dense(x: Any, path: object) -> Any:
    if not scipy.sparse.issparse(x):
        return x
    require_memory(prod(map(int, x.shape)) * x.dtype.itemsize, f"{path}: the dense matrix")
    return x.toarray()


def first_rounded(integers: HostArray) -> int | None:
    """The first that float64 cannot hold."""
    large = integers[np.abs(integers.astype(float)) >= EXACT]
    return next((n for n in map(int, large) if float(n) != n), None)


def quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:37]}...")


def listed(items: Sequence[object], most: int = 5) -> str:
    """A name with control characters is escaped, so that a terminal shows it as text."""
    shown = (text if text.isprintable() else repr(text) for text in map(str, items[:most]))
    return ", ".join(shown) + ", ..." * (len(items) > most)
