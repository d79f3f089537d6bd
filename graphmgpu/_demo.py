"""Jobs with known answers, which are timed on the cluster and checked with NumPy."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from distributed import Client

from graphmgpu.api._arrays import from_function, wait
from graphmgpu.api._data import to_numpy
from graphmgpu.api._factorizations import cholesky, lu_factor, lu_solve
from graphmgpu.api._linalg import matmul, solve_triangular
from graphmgpu.backends._base import HostArray, Tile
from graphmgpu.graph._array import Array
from graphmgpu.runtime.dask._context import context_of
from graphmgpu.runtime.dask._progress import stage

_TOLERANCE = 1e-13
_RANK = 8


def _block(i: Tile, j: Tile, left: Tile, right: Tile, ones: Tile) -> Tile:
    return left[i[:, 0]] @ right[j[0]].T + (ones[i] == j)


class _Matrix(NamedTuple):
    """left @ right.T, plus a one in column ones[i] of each row i.

    The devices can make it at any size, and NumPy multiplies a vector by it in linear time.
    """

    left: HostArray
    right: HostArray
    ones: HostArray

    @classmethod
    def of_order(cls, n: int, positive: bool) -> "_Matrix":
        """It is well conditioned. Unless it is positive definite, LU must swap all its rows."""
        factors = np.random.default_rng(positive).standard_normal((2, n, _RANK))
        left, right = (0.7 * x / np.linalg.norm(x, 2) for x in factors)
        ones = np.arange(n)
        return cls(left, left, ones) if positive else cls(left, right, ones[::-1].copy())

    def on_devices(self) -> Array:
        (kept,) = _kept(from_function(_block, (len(self.ones),) * 2, args=(*self,)))
        return kept

    def times(self, v: HostArray) -> HostArray:
        return np.asarray(self.left @ (self.right.T @ v) + v[self.ones])

    def lower_triangle_times(self, v: HostArray) -> HostArray:
        sums = np.cumsum(self.right * v[:, None], axis=0)
        in_triangle = self.ones <= np.arange(len(v))
        return np.asarray((self.left * sums).sum(axis=1) + v[self.ones] * in_triangle)


def _kept(*arrays: Array) -> tuple[Array, ...]:
    kept: Any = wait(*arrays)
    return (kept,) if len(arrays) == 1 else tuple(kept)


class Demonstration(NamedTuple):
    """A call whose operands are on the devices."""

    call: Callable[[], tuple[Array, ...]]
    flops: float
    #: From a random vector and the call's results, two vectors that must be equal.
    sides: Callable[..., tuple[Any, HostArray]]


def _product(n: int) -> Demonstration:
    a, b = _Matrix.of_order(n, True), _Matrix.of_order(n, False)
    left, right = a.on_devices(), b.on_devices()
    return Demonstration(
        lambda: (matmul(left, right),), 2 * n**3, lambda v, c: (c @ v, a.times(b.times(v)))
    )


def _triangular_solve(n: int) -> Demonstration:
    a, b = _Matrix.of_order(n, True), _Matrix.of_order(n, False)
    left, right = a.on_devices(), b.on_devices()
    return Demonstration(
        lambda: (solve_triangular(left, right, lower=True),),
        n**3,
        lambda v, x: (a.lower_triangle_times(to_numpy(x @ v)), b.times(v)),
    )


def _cholesky(n: int) -> Demonstration:
    tiles = (a := _Matrix.of_order(n, True)).on_devices()
    return Demonstration(
        lambda: (cholesky(tiles),), n**3 / 3, lambda v, u: (u.T @ (u @ v), a.times(v))
    )


def _lu(n: int) -> Demonstration:
    tiles = (a := _Matrix.of_order(n, False)).on_devices()
    return Demonstration(
        lambda: lu_factor(tiles), 2 * n**3 / 3, lambda v, *lu: (lu_solve(lu, a.times(v)), v)
    )


JOBS = {
    "matmul": _product,
    "solve_triangular": _triangular_solve,
    "cholesky": _cholesky,
    "lu_factor": _lu,
}


@dataclass(frozen=True)
class Measurement:
    seconds: float
    flops: float
    error: float

    @property
    def correct(self) -> bool:
        return self.error <= _TOLERANCE


def default_size(client: Client) -> int:
    """Large enough to fill a GPU, and small enough to leave most of every memory free."""
    machine = context_of(client).machine
    size = 16384 if machine.cuda else 2048
    while size > 256 and 8 * 8 * size**2 > machine.workers * min(
        machine.budget, machine.host_limit
    ):
        size //= 2
    return size


def run(name: str, job: Demonstration) -> Measurement:
    for _ in range(2):  # the first run loads kernels and fills the pools
        results: tuple[Array, ...] = ()
        time.sleep(0.1)  # for the workers to hear that they are gone
        start = time.perf_counter()
        with stage(name):
            results = _kept(*job.call())
        seconds = time.perf_counter() - start
    got, expected = job.sides(np.random.default_rng(2).standard_normal(len(results[0])), *results)
    error = np.linalg.norm(to_numpy(got) - expected) / np.linalg.norm(expected)
    return Measurement(seconds, job.flops, float(error))
