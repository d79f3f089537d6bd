"""What a caller is told about a matrix that cannot be solved with, or hardly."""

import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._reductions import all_of
from graphmgpu.program._dtypes import DType
from graphmgpu.runtime.dask._warnings import warn_caller


def singular(row: int, name: str | None = None) -> np.linalg.LinAlgError:
    diagonal = f"the diagonal of {name}" if name else "the diagonal"
    return np.linalg.LinAlgError(f"singular matrix: {diagonal} is zero in row {row}")


def indefinite(row: int, name: str = "the matrix") -> np.linalg.LinAlgError:
    return np.linalg.LinAlgError(
        f"{name} is not positive definite: its leading block becomes singular or indefinite "
        f"in row {row}"
    )


def require_finite(rows: Tile) -> Tile:
    """Returns True for each row."""
    finite = all_of(np.isfinite(rows).reshape(len(rows), -1), 1)
    if not all_of(finite):
        raise ValueError("an array must not contain infs or NaNs, as check_finite is true")
    return finite


def warn_if_singular(process: str, rcond: float, dtype: DType, name: str = "the matrix") -> None:
    """`rcond` is the reciprocal of the condition number."""
    if rcond < np.finfo(dtype).eps:
        warn_caller(
            process,
            f"Ill-conditioned matrix (rcond is about {rcond:.0e}): {name} is singular to the "
            f"precision of {dtype}, so the result may have no correct digit",
        )


def warn_of_range(process: str, dtype: DType) -> None:
    warn_caller(
        process,
        f"The entries of the matrix are so near an end of the range of {dtype} that the result "
        "may have no correct digit; multiply the matrix and any right-hand side by a factor",
    )
