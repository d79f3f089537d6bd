"""Runs an operation on one matrix, or on each matrix of a stack."""

from collections.abc import Callable, Sequence
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from graphmgpu.algorithms._copies import ResultType
from graphmgpu.algorithms._stacks import StackJob, stacked
from graphmgpu.api import _checks as check
from graphmgpu.api._arrays import asarray
from graphmgpu.backends._base import is_cupy
from graphmgpu.graph._array import Array, as_array, kept, value_of
from graphmgpu.graph._layers import plan_of
from graphmgpu.graph._operand import operand
from graphmgpu.kernels._stacks import StackTask
from graphmgpu.plan._nodes import Recorded
from graphmgpu.plan._recording import record
from graphmgpu.program._dtypes import DType
from graphmgpu.program._limits import Size, require_size
from graphmgpu.program._program import Options
from graphmgpu.program.tiling._stacks import is_batched
from graphmgpu.runtime.dask._context import context_of, current_client
from graphmgpu.runtime.dask._warnings import THIS_PROCESS

#: Each of these gets tasks of its own, which take milliseconds to build.
MOST_LARGE_MATRICES = 10_000


class Stackable(NamedTuple):
    """An operation whose operands are all matrices or stacks of them."""

    name: str
    #: Its results for one matrix.
    single: Callable[..., Sequence[Array]]
    #: For many small matrices at once.
    batched: StackJob
    #: From the sides of the first matrix, the order by which it counts as small.
    order: Callable[[Sequence[int]], int] = max
    #: One small matrix is taken as a stack too, since its own operations would be many.
    batches_one: bool = False
    #: The argument that is factored, if an error has to tell it from another.
    factored: str | None = None

    def __call__(
        self, tile: int | None, finite: bool, dtype: DType, *arrays: Any
    ) -> Sequence[Array]:
        if not (stack := check.stack_shape(*arrays)) and not self.batches_one:
            return self.single(*arrays)
        context = context_of(current_client())
        machine, cores = context.machine_for(dtype), [x.shape[-2:] for x in arrays]
        entries = self.batched.entries + sum(map(prod, cores))
        small = is_batched(machine, tile, self.order(cores[0]), entries, dtype.itemsize)
        if not stack and (0 in cores[0] or not small):
            return self.single(*arrays)
        if 0 not in stack and 0 in cores[0]:  # all results are alike, and LAPACK would refuse
            first = self.single(*(_matrix(sliceable(x), (0,) * len(stack)) for x in arrays))
            return [kept(da.broadcast_to(value_of(x), stack + x.shape)) for x in first]
        if 0 not in stack and not small:
            return self._one_by_one(stack, arrays)
        options = Options(machine, dtype)
        task = StackTask(dtype, finite, THIS_PROCESS, self.factored)
        operands = (operand(x, context) for x in arrays)
        return [
            *map(
                as_array,
                record(self.name, options, stacked, self.batched, task, *operands).results(),
            )
        ]

    def _one_by_one(self, stack: tuple[int, ...], arrays: Sequence[Any]) -> list[Array]:
        if prod(stack) > MOST_LARGE_MATRICES:
            raise ValueError(
                f"the stack has {prod(stack):,} matrices that are too large for batched routines, "
                f"and the limit is {MOST_LARGE_MATRICES:,}; split it"
            )
        # A matrix that is broadcast is taken once, and so it is also factored once.
        arrays = [x if len(x.shape) > 2 and _is_sliced(x) else asarray(x) for x in arrays]
        made = (self.single(*(_matrix(x, at) for x in arrays)) for at in np.ndindex(stack))
        results = [*islice(made, 2)]
        if len(results) == 2:  # the second shows how many tasks each further matrix adds
            first, second = (set(plan_of(each[0]).nodes) for each in results)
            sizes = (x.declared.size for x in second - first if isinstance(x, Recorded))
            tasks, products = Size.of(sizes)
            require_size(
                prod(stack) * max(tasks, results[1][0].npartitions), prod(stack) * products
            )
        results += made
        return [kept(_stacked(each, stack)) for each in zip(*results, strict=True)]


def _is_sliced(x: Any) -> bool:
    return isinstance(x, np.ndarray | da.Array) or is_cupy(x)


def sliceable(x: Any) -> Any:
    """An operand on which slices and transposes read nothing."""
    return x if _is_sliced(x) else asarray(x)


def transposed(x: Any) -> Any:
    """Each matrix of a stack."""
    x = sliceable(x)
    return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def _matrix(x: Any, index: tuple[int, ...]) -> Any:
    own = index[len(index) + 2 - x.ndim :]
    return x[tuple(map(min, own, (n - 1 for n in x.shape)))] if own else x


def _stacked(arrays: Sequence[da.Array], stack: tuple[int, ...]) -> Any:
    if not stack:
        return value_of(arrays[0])
    step = len(arrays) // stack[0]
    return da.stack(
        [_stacked(arrays[at : at + step], stack[1:]) for at in range(0, len(arrays), step)]
    )


def solved(
    name: str,
    single: Callable[..., Sequence[Array]],
    function: Callable[..., Any],
    flops: Callable[[int, int], float],
    options: tuple[int | None, bool],
    *arrays: Any,
) -> Array:
    """For an operation whose last operand is the right-hand side, which may be one vector. `flops`
    is given its rows and columns, and `options` are the tile and whether to check for NaNs.
    """
    *others, b = arrays
    if not any(len(x.shape) > 2 for x in arrays):
        return single(*arrays)[0]
    columns = sliceable(b)[:, None] if len(b.shape) == 1 else b
    job = StackJob(function, (ResultType(columns.shape[-2:]),), flops(*columns.shape[-2:]))
    dtype = check.solve_dtype(others[0].dtype, b.dtype)
    (x,) = Stackable(name, single, job)(*options, dtype, *others, columns)
    return x[..., 0] if len(b.shape) == 1 else x
