"""The products of the eigensolver, and the compact form of its Householder reflectors."""

from collections import Counter
from typing import Any

import cupy

from graphmgpu.backends._base import Tile
from graphmgpu.backends._engine import Engine, Product, ProductOperand
from graphmgpu.program._dtypes import Scalar


class Products:
    """For matrices and stacks."""

    def __init__(self, stream: Any, engine: Engine) -> None:
        self.stream, self._engine = stream, engine
        self.flops = Counter[str]()  # as the engine counts them

    def gemm(self, alpha: Scalar, a: Tile, b: Tile, beta: Scalar, c: Tile, **how: bool) -> Tile:
        """Returns c, which becomes alpha * a @ b + beta * c. `how` has flags of a `Product`. Errors
        are bounded by norms unless it says otherwise, as suits orthogonal transformations.
        """
        if a.size and b.size:
            left, right, how = ProductOperand(a), ProductOperand(b), {"normwise": True} | how
            product = Product(alpha, left, right, beta, c, **how)
            self.flops.update(self._engine.multiply(self.stream, product))
        else:
            self.stream.combine(c, beta)
        return c

    def of(self, a: Tile, b: Tile) -> Tile:
        return self.gemm(1, a, b, 0, cupy.empty((*a.shape[:-1], b.shape[-1]), a.dtype))

    def reflector_factor(self, v: Tile, vh: Tile, tau: Tile) -> Tile:
        """The triangle T for which I - V T V^H is the product of the reflectors I - tau v v^H, from
        the first column of V to the last (Schreiber and Van Loan, 1989).

        T solves (I + D U) T = D, where D has the taus and U is V^H V above its diagonal. Unlike
        the usual form of that equation, this one allows a tau of zero.
        """
        order = tau.shape[-1]
        gram = cupy.zeros((*tau.shape, order), v.dtype)
        self.gemm(1, vh, v, 0, gram, upper=v.ndim == 2)
        gram *= tau[..., None]
        t = cupy.eye(order, dtype=v.dtype) * tau[..., None]
        if v.ndim == 3:
            return self.stream.batched.trsm(gram, t, False, "N", True)
        self.stream.trsm(gram, t, False, True)
        return t


def adjoint(x: Tile) -> Tile:
    """That of a real matrix is a view."""
    if x.strides[-1] > x.strides[-2]:  # CuPy's threads run along the last axis
        return x.swapaxes(-1, -2).conj()
    return x.conj().swapaxes(-1, -2)
