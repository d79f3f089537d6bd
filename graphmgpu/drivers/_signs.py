"""The signs that `kernels._signs` defines, for vectors in several tiles."""

from functools import partial

import numpy as np

from graphmgpu.algorithms import _signs
from graphmgpu.algorithms._copies import ResultType
from graphmgpu.drivers._basics import on_one_device
from graphmgpu.drivers._matrix import Matrix, options, run
from graphmgpu.kernels._signs import FIELDS, overall_leaders, turn_columns, turn_rows, turn_vectors
from graphmgpu.program._steps import Effort


def signed_singular_vectors(u: Matrix, vh: Matrix) -> tuple[Matrix, Matrix]:
    epsilon, leaders = _leaders(vh)
    return (
        run("signs", options(), _signs.turned, turn_columns, epsilon, u, leaders),
        run("signs", options(), _signs.turned, turn_rows, epsilon, vh, leaders),
    )


def signed_eigenvectors(v: Matrix) -> Matrix:
    if 0 in v.shape:
        return v
    epsilon, leaders = _leaders(v.T)
    return run("signs", options(), _signs.turned, turn_vectors, epsilon, v, leaders)


def _leaders(rows: Matrix) -> tuple[float, Matrix]:
    dtype = options().dtype
    epsilon, wide = float(np.finfo(dtype).eps), np.result_type(dtype, float)
    of_tiles = run("leaders", options(dtype=wide), _signs.leaders_of_tiles, epsilon, rows)
    function, overall = partial(overall_leaders, epsilon), ResultType((rows.shape[0], FIELDS), wide)
    return epsilon, on_one_device(function, of_tiles, gives=[overall], effort=Effort())[0]
