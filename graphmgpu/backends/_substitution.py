"""Triangular solves by halving, which turns nearly all of their arithmetic into products."""

from collections.abc import Callable

from graphmgpu.backends._base import Tile
from graphmgpu.program._dtypes import Scalar


def middle_of(extent: int, unit: int) -> int:
    """Where to halve an extent of more than one unit, so that the first half has whole units."""
    return -(-extent // (2 * unit)) * unit


def solve_by_halves(
    gemm: Callable[[Scalar, Tile, Tile, Scalar, Tile], None],
    leaf: Callable[[Tile, Tile], None],
    order: int,
    a: Tile,
    x: Tile,
    lower: bool,
) -> None:
    """x = inv(a) @ x, where `leaf` substitutes in triangles of at most `order` rows."""
    if len(a) <= order:
        leaf(a, x)
        return
    middle = middle_of(len(a), order)
    first, second = slice(middle), slice(middle, None)
    if not lower:
        first, second = second, first
    solve_by_halves(gemm, leaf, order, a[first, first], x[first], lower)
    gemm(-1, a[second, first], x[first], 1, x[second])
    solve_by_halves(gemm, leaf, order, a[second, second], x[second], lower)
