"""A matrix from a function, as a dask array that our operations see through."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da

from graphmgpu.algorithms._copies import distribute
from graphmgpu.graph._layers import data_of
from graphmgpu.graph._operand import FROM_FUNCTION, made_where_read
from graphmgpu.plan._data import Generated
from graphmgpu.plan._recording import run
from graphmgpu.program._dtypes import DType
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Options
from graphmgpu.program.tiling._edges import regular, sizes
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.dask._graphs import Task, TaskRef, literal
from graphmgpu.runtime.tasks._generated import Formula, FunctionSource


def generated(
    function: Callable[..., Any],
    shape: tuple[int, ...],
    arrays: Sequence[da.Array],
    dtype: DType,
    tile: int | None,
    diagonals: int = 0,
) -> Operand:
    """The `arrays` have one tile each. `diagonals` is as in `Formula`."""
    machine = context_of(current_client()).machine_for(dtype)
    formula = Formula(function, dtype, machine.cuda, tile, machine.budget, diagonals)
    tiles = (TaskRef((x.name, *[0] * x.ndim)) for x in arrays)
    source = Task(None, FunctionSource, literal(formula), *tiles)
    data = Generated(source, (*map(data_of, arrays),), (formula, (*arrays,)))
    x = Operand(data, shape, dtype, machine.cuda, (0, 1))
    if tile:
        x = replace(x, stored_chunks=tuple(sizes(regular(n, tile)) for n in shape))
    return run(FROM_FUNCTION, Options(machine, dtype, tile), distribute, x)


def formula_behind(x: da.Array) -> tuple[Formula, tuple[Any, ...]] | None:
    """If `x` is the unchanged result of `generated`, its formula and arguments."""
    made = made_where_read(data_of(x))
    return made.data.definition if made else None
