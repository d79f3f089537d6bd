"""The singular value decomposition. `kernels._signs` says which signs its vectors get."""

from dataclasses import replace
from functools import partial

import numpy as np

from graphmgpu.algorithms import _signs
from graphmgpu.algorithms._copies import ResultType
from graphmgpu.drivers._basics import bytes_to_decompose, on_one_device, require_room
from graphmgpu.drivers._matrix import Matrix, job, options, run, running
from graphmgpu.drivers._qr import qr, r_factor
from graphmgpu.drivers._tall import suits_one_device
from graphmgpu.kernels import _decompositions
from graphmgpu.kernels._signs import FIELDS, overall_leaders, turn_columns, turn_rows
from graphmgpu.program._machine import stored_bytes


def svd(a: Matrix) -> list[Matrix]:
    """U, S and V^H. A long matrix is first reduced to its R factor."""
    if suits_one_device(a):
        return _small_svd(a)
    if a.shape[0] > a.shape[1]:
        q, r = qr(a)
        u, s, vh = svd(r)
        return [q @ u, s, vh]
    q, r = qr(a.T)
    u, s, vh = svd(r.T)
    u, vh = _with_signs(u, vh @ q.T)
    return [u, s, vh]


def singular_values(a: Matrix) -> Matrix:
    if not suits_one_device(a):
        a = r_factor(a if a.shape[0] > a.shape[1] else a.T)
    values = ResultType((*a.shape[:-2], min(a.shape[-2:])), np.finfo(options().dtype).dtype)
    require_room(a.shape)
    return on_one_device(_decompositions.singular_values, a, gives=[values])[0]


def _small_svd(a: Matrix) -> list[Matrix]:
    """It is in double precision if there is room, as NumPy's is. In single precision, cuSOLVER
    loses ten rounding units.
    """
    (*stack, m, n), dtype = a.shape, options().dtype
    k, info, wide = min(m, n), np.finfo(dtype), np.result_type(dtype, float)
    fits = bytes_to_decompose(wide, a.shape) <= stored_bytes(options().machine.budget)
    u = ResultType((*stack, m, k), dtype)
    s = ResultType((*stack, k), info.dtype)
    vh = ResultType((*stack, k, n), dtype)
    require_room(a.shape)
    with running(replace(job(), options=options(dtype=wide if fits else dtype))):
        return on_one_device(partial(_decompositions.svd, float(info.eps)), a, gives=[u, s, vh])


def _with_signs(u: Matrix, vh: Matrix) -> tuple[Matrix, Matrix]:
    dtype = options().dtype
    epsilon, wide = float(np.finfo(dtype).eps), np.result_type(dtype, float)
    of_tiles = run("leaders", options(dtype=wide), _signs.leaders_of_tiles, epsilon, vh)
    overall = ResultType((vh.shape[0], FIELDS), wide)
    (leaders,) = on_one_device(partial(overall_leaders, epsilon), of_tiles, gives=[overall])
    return (
        run("signs", options(), _signs.turned, turn_columns, epsilon, u, leaders),
        run("signs", options(), _signs.turned, turn_rows, epsilon, vh, leaders),
    )
