"""Runs a driver on the caller's arrays."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from graphmgpu.algorithms._copies import download
from graphmgpu.api import _checks as check
from graphmgpu.api._data import to_device
from graphmgpu.drivers._matrix import Matrix, drive
from graphmgpu.graph._array import Array, as_array
from graphmgpu.graph._generated import formula_behind
from graphmgpu.graph._mixing import is_resident
from graphmgpu.graph._operand import operand
from graphmgpu.plan._recording import run
from graphmgpu.program._program import Options
from graphmgpu.runtime.dask._context import context_of, current_client

DriverFunction = Callable[..., Matrix | Sequence[Matrix]]


def driven(
    driver: DriverFunction, tile: int | None, finite: bool, *arrays: Any, pivots: Any = None
) -> list[Array]:
    """The arithmetic is in a floating-point dtype that holds all of the arrays. Any `pivots` are
    the last operand, and have no part in that.
    """
    context, dtype = context_of(current_client()), check.solve_dtype(*(x.dtype for x in arrays))
    operands = [operand(x, context) for x in (*arrays, pivots) if x is not None]
    options = Options(context.machine_for(dtype), dtype, tile)
    return [*map(as_array, drive(driver, operands, context, options, finite))]


def on_devices_meanwhile(
    a: Any, copies: int, tile: int | None
) -> tuple[Any, Callable[[Array], Array]]:
    """For a method of several calls, whose results would otherwise cross the bus after each. A host
    operand goes to the devices if they have room for so many copies. The function that comes with
    it takes a result to where the operand was.
    """
    dtype, context = check.solve_dtype(a.dtype), context_of(current_client())
    size, machine = prod(a.shape) * dtype.itemsize, context.machine_for(dtype)
    if is_resident(a) or not size or not machine.can_keep(copies * size):
        return a, lambda x: x

    def back(x: Array) -> Array:
        own = Options(machine, x.dtype, tile)
        return as_array(run("download", own, download, operand(x, context)))

    return to_device(a, tile=tile), back


def on_square(
    driver: DriverFunction, tile: int | None, finite: bool, a: Any, *others: Any, pivots: Any = None
) -> list[Array]:
    """The same for a driver that may read only one triangle of its first matrix."""
    if tile is None and isinstance(a, Array) and (made := formula_behind(a)):
        tile = made[0].tile  # larger tiles would reach further into the other triangle
    return driven(driver, tile, finite, a, *others, pivots=pivots)
