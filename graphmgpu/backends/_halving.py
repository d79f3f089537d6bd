"""Solves and Cholesky factors on one device, halved for as long as an engine's products gain."""

from collections import Counter
from functools import partial

from graphmgpu.backends._base import Allocator, Stream, Tile
from graphmgpu.backends._engine import Engine, Product, ProductOperand
from graphmgpu.backends._substitution import middle_of, solve_by_halves
from graphmgpu.program._dtypes import Scalar
from graphmgpu.program._emulation import SIDE_UNIT


def solve(
    engine: Engine,
    stream: Stream,
    a: Tile,
    x: Tile,
    lower: bool,
    unit: bool,
    normwise: bool = False,
) -> Counter[str]:
    """x = inv(a) @ x for a triangle. It returns the flops that the engine has counted."""
    order, flops = len(a), Counter[str]()
    while order > SIDE_UNIT:
        half = middle_of(order, SIDE_UNIT)
        if not engine.pays(stream, order - half, x.shape[1], half, x.dtype, False):
            break
        order = half

    def update(alpha: Scalar, left: Tile, right: Tile, beta: Scalar, c: Tile) -> None:
        operands = ProductOperand(left), ProductOperand(right)
        flops.update(engine.multiply(stream, Product(alpha, *operands, beta, c, False, normwise)))

    solve_by_halves(update, partial(stream.trsm, lower=lower, unit=unit), order, a, x, lower)
    return flops


def cholesky(
    engine: Engine, stream: Stream, a: Tile, empty: Allocator, flops: Counter[str]
) -> list[tuple[int, Tile]]:
    """a = U with U^H U = a, from its upper triangle (Gustavson's recursive Cholesky, 1997).
    It returns the first row and the status of each `potrf`, and adds to the `flops`.
    """
    half = middle_of(len(a), SIDE_UNIT)
    rest = len(a) - half
    if rest <= 0 or not engine.pays(stream, rest, rest, half, a.dtype, True):
        return [(0, stream.potrf(a, empty))]
    first, right, below, last = a[:half, :half], a[:half, half:], a[half:, :half], a[half:, half:]
    statuses, is_complex = cholesky(engine, stream, first, empty, flops), a.dtype.kind == "c"
    if is_complex:  # U^H X = B is U^T conj(X) = conj(B)
        stream.conjugate(right)
    flops += solve(engine, stream, first.T, right, lower=True, unit=False, normwise=True)
    if is_complex:  # X^H waits where the zeros will be
        stream.copy(below, right.T)
        stream.conjugate(right)
    operands = ProductOperand(below if is_complex else right.T), ProductOperand(right)
    flops += engine.multiply(stream, Product(-1, *operands, 1, last, upper=True, normwise=True))
    stream.combine(below, 0)
    return statuses + [(half + at, x) for at, x in cholesky(engine, stream, last, empty, flops)]
