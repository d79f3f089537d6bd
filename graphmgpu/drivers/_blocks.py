"""Making matrices, and putting them together."""

from functools import partial
from typing import Any

import numpy as np

from graphmgpu.algorithms import _copies
from graphmgpu.backends._sparse._embedding import uniform_at
from graphmgpu.drivers._matrix import Matrix, job, options, run
from graphmgpu.graph._operand import private
from graphmgpu.program._dtypes import DType
from graphmgpu.program._steps import Shape


def side_by_side(*parts: Matrix) -> Matrix:
    return run("join", options(), _copies.side_by_side, *parts)


def constant(values: Any, dtype: DType | None = None) -> Matrix:
    """An operand from values that the client has."""
    return Matrix.of(private(np.array(values, dtype or options().dtype), job().context))


def identity(n: int) -> Matrix:
    return run("identity", options(), _copies.from_indices, np.equal, (n, n))


def random(shape: Shape, *, seed: int = 0) -> Matrix:
    """Real random numbers from -1 to 1, which are the same in every call."""
    return run("random", options(), _copies.from_indices, partial(uniform_at, seed), shape)


def hermitian_part(x: Matrix) -> Matrix:
    half = x * 0.5
    return half + half.H
