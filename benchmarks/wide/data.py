"""Operands as users have them, drawn from a seed, in NumPy or CuPy."""

from collections.abc import Callable
from math import exp, log
from random import Random
from typing import Any

import numpy as np

_KINDS = "normal", "counts", "not centred", "collinear", "kernel"
_LEAST_ORDER = 500
#: Complex arithmetic takes four times as long, and so allows this part of a real order.
_COMPLEX_SHARE = 4 ** (-1 / 3)
_ROWS_PER_ORDER = 40  # of a sparse matrix


class Draw:
    """Its order is odd, and spread evenly in its logarithm up to the `largest`."""

    def __init__(self, seed: str, xp: Any, dtypes: str, largest: int, shrink: int) -> None:
        self.xp, self._random, self._shrink = xp, Random(seed), shrink
        self._source = xp.random.default_rng(self._random.getrandbits(32))
        self.dtype, self.kind = np.dtype(self._random.choice(dtypes)), self._random.choice(_KINDS)
        self.kind = "normal" if self.dtype == np.float16 else self.kind  # others would overflow
        share = _COMPLEX_SHARE if self.dtype.kind == "c" else 1
        self.n = self.between(_LEAST_ORDER, largest * share)

    def between(self, least: float, most: float) -> int:
        return int(exp(self._random.uniform(log(least), log(most))) / self._shrink) | 1

    def _normal(self, *shape: int) -> Any:
        real = np.float64 if self.dtype.char in "dD" else np.float32
        x = self._source.standard_normal(shape, dtype=real)
        if self.dtype.kind == "c":
            x = x + 1j * self._source.standard_normal(shape, dtype=real)
        return x

    def normal(self, *shape: int) -> Any:
        return self._normal(*shape).astype(self.dtype, copy=False)

    def _kernel(self, p: Any, q: Any) -> Any:
        """Gaussian, between two sets of points."""
        x = p @ q.conj().swapaxes(-1, -2)
        x -= (abs(p) ** 2).sum(-1)[..., :, None] / 2
        x -= (abs(q) ** 2).sum(-1)[..., None, :] / 2
        return self.xp.exp(x, out=x)

    def matrix(self, *shape: int) -> Any:
        *stack, m, n = shape
        if self.kind == "counts" or self.dtype.kind == "i":
            x = self.xp.floor(abs(self._normal(*shape)) ** 2)
        elif self.kind == "kernel":
            x = self._kernel(self._normal(*stack, m, 5), self._normal(*stack, n, 5))
        else:
            x = self._normal(*shape)
            size = np.finfo(self.dtype).eps ** -0.2
            x += size * abs(self._normal(*stack, 1, n)) * (self.kind == "not centred")
            x += size * self._normal(*stack, m, 1) * (self.kind == "collinear")
        return x.astype(self.dtype, copy=False)

    def _shifted(self, x: Any, shift: Any) -> Any:
        at = self.xp.arange(min(x.shape[-2:]))
        x[..., at, at] += shift
        return x

    def of_full_rank(self, *shape: int) -> Any:
        """A kernel gets the ridge that its users would add."""
        return self._shifted(self.matrix(*shape), 1 if self.kind in ("kernel", "counts") else 0)

    def square(self) -> Any:
        return self.of_full_rank(self.n, self.n)

    def definite(self, *shape: int) -> Any:
        """A kernel or a matrix of covariances, with a ridge."""
        *stack, n = shape or (self.n,)
        if self.kind == "kernel":
            x = self._kernel(points := self._normal(*stack, n, 5), points)
        else:
            factor = self.matrix(*stack, n, min(n, 256))
            x = factor @ factor.conj().swapaxes(-1, -2)
            x /= abs(x).max()
        x = (x + x.conj().swapaxes(-1, -2)) / 2
        return self._shifted(x, np.finfo(self.dtype).eps ** 0.1).astype(self.dtype, copy=False)

    def factor(self) -> Any:
        """A lower Cholesky factor."""
        return self.xp.linalg.cholesky(self.definite())

    def oblong(self) -> tuple[int, int]:
        """A square, tall or wide shape with about as many entries as the square."""
        if (form := self._random.choice(["square", "tall", "tall", "wide"])) == "square":
            return self.n, self.n
        short = max(3, int(self.n / self._random.uniform(1.5, 20)) | 1)
        return (self.n**2 // short | 1, short)[:: 1 if form == "tall" else -1]

    def sides(self, rows: int) -> Any:
        """Right-hand sides: one, a few, or up to as many as there are rows."""
        width = self._random.choice([0, 0, 7, self._random.randint(1, min(rows, self.n)) | 1])
        return self.normal(rows, width) if width else self.normal(rows)

    def stack(self) -> tuple[int, int]:
        """A count and an order, with a tenth as many entries as the square."""
        order = self._random.randint(3, 100) | 1
        return max(2, self.n**2 // (10 * order**2)), order

    def sparse(self) -> Any:
        """A positive definite SciPy matrix."""
        from benchmarks import patterns

        rows = self.n * _ROWS_PER_ORDER // self._shrink + 3000
        makers: dict[str, Callable[[], Any]] = {
            "grid": lambda: patterns.poisson(round(rows ** (1 / 3))),
            "hubs": lambda: patterns.laplacian_with_hubs(rows),
            "mesh": lambda: patterns.uneven_mesh(rows // 2),
        }
        self.kind = self._random.choice([*makers])
        a = makers[self.kind]()
        a.setdiag(1.05 * a.diagonal())  # so that any method converges, in any precision
        return a.astype(self.dtype)
