"""Eigenvalues and eigenvectors of Hermitian matrices."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np

from graphmgpu.algorithms._copies import ResultType
from graphmgpu.algorithms._stacks import StackJob
from graphmgpu.api import _checks as check
from graphmgpu.api._arrays import wait
from graphmgpu.api._jobs import on_square
from graphmgpu.api._stacks import Stackable
from graphmgpu.drivers import _eigh
from graphmgpu.drivers._splitting import Subset
from graphmgpu.graph._array import Array
from graphmgpu.kernels._eigen import Problem, of_stack

_DRIVERS, _GENERALIZED_DRIVERS = ("ev", "evd", "evr", "evx"), ("gv", "gvd", "gvx")


def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = False,
    subset_by_index: Sequence[int] | None = None,
    subset_by_value: Sequence[float] | None = None,
    driver: str | None = None,
    tile: int | None = None,
) -> Any:
    """``a @ v = v * w`` for a real symmetric or complex Hermitian `a`, as `scipy.linalg.eigh`.

    Parameters
    ----------
    a : array_like
        A square matrix of any size, or a stack of them.
    b : array_like, optional
        A positive definite matrix or stack, for the generalized problem ``a @ v = b @ v * w``.
    lower : bool
        Read the lower triangles of `a` and `b`, not the upper.
    eigvals_only : bool
        Compute and return only `w`.
    type : {1, 2, 3}
        With `b`, 2 is ``a @ b @ v = v * w`` and 3 is ``b @ a @ v = v * w``.
    subset_by_index : pair of int, optional
        The numbers of the first and the last eigenvalue that are wanted, counted from 0.
    subset_by_value : pair of float, optional
        Only eigenvalues above the first and up to the second are wanted. Each matrix of a stack
        must have equally many.
    overwrite_a, overwrite_b, check_finite : bool
        As in `cholesky`.
    driver : str, optional
        One of SciPy's. It has no effect.
    tile : int, optional
        As in `matmul`.

    Returns
    -------
    w, v : Array
        The eigenvalues in ascending order, and the eigenvectors as columns. In each, the entry of
        largest size is real and positive. They are lazy, so compute them together. But with
        `subset_by_value`, or if the matrix does not fit one worker, they are computed at the call
        and kept.

    Raises
    ------
    numpy.linalg.LinAlgError
        When the result is computed, if `b` is not positive definite, or if a triangle that is read
        has an infinity or a NaN.

    Examples
    --------
    >>> w, v = gm.wait(*gm.eigh([[2.0, 1.0], [1.0, 2.0]]))
    >>> np.asarray(w).round(6), np.asarray(v)[:, 1].round(3)
    (array([1., 3.]), array([0.707, 0.707]))
    """
    if isinstance(b, str):  # NumPy's functions take the triangle in this place
        raise TypeError(f"b must be a matrix; got {b!r}. For the upper triangle, pass lower=False")
    arrays = [check.squares(a, "a"), *([] if b is None else [check.squares(b, "b")])]
    n, (tile, finite) = arrays[0].shape[-1], check.options(tile, check_finite)
    if arrays[-1].shape[-1] != n:
        raise ValueError(f"b has shape {arrays[-1].shape}; pass matrices of a's order, {n}")
    if driver is not None:
        check.choice(
            driver, "driver", dict.fromkeys(_DRIVERS if b is None else _GENERALIZED_DRIVERS)
        )
    kind = check.choice(type, "type", {1: 1, 2: 2, 3: 3})
    vectors = not check.flag(eigvals_only, "eigvals_only")
    problem = Problem(check.flag(lower, "lower"), vectors, kind)
    wanted = _subset(subset_by_index, subset_by_value, n)
    # As a stack, a small generalized problem takes one task in place of many.
    if any(len(x.shape) > 2 for x in arrays) or (arrays[1:] and wanted == Subset(range(n))):
        results = _of_stacks(problem, wanted, tile, finite, *arrays)
    else:
        results = on_square(
            partial(_eigh.eigh, problem=problem, wanted=wanted), tile, finite, *arrays
        )
    return (*results,) if vectors else results[0]


def eigvalsh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = False,
    subset_by_index: Sequence[int] | None = None,
    subset_by_value: Sequence[float] | None = None,
    driver: str | None = None,
    tile: int | None = None,
) -> Array:
    """The eigenvalues alone, as `eigh` gives them with ``eigvals_only=True``.

    Examples
    --------
    >>> np.asarray(gm.eigvalsh(np.diag([3.0, 1.0, 2.0]), subset_by_index=[1, 2]))
    array([2., 3.])
    """
    w: Array = eigh(
        a,
        b,
        lower=lower,
        eigvals_only=True,
        type=type,
        check_finite=check_finite,
        subset_by_index=subset_by_index,
        subset_by_value=subset_by_value,
        driver=driver,
        tile=tile,
    )
    return w


def _subset(by_index: Any, by_value: Any, n: int) -> Subset:
    if by_index is not None and by_value is not None:
        raise ValueError("pass either subset_by_index or subset_by_value, and not both")
    if by_index is not None:
        first, last = _pair(by_index, "subset_by_index")
        if not (0 <= first <= last < n and first.is_integer() and last.is_integer()):
            raise ValueError(
                f"subset_by_index must be two integers from 0 to {n - 1}, of which the first is "
                f"not the larger; got {by_index!r}"
            )
        return Subset(range(int(first), int(last) + 1))
    low, high = (-inf, inf) if by_value is None else _pair(by_value, "subset_by_value")
    if not low < high:
        raise ValueError(f"subset_by_value must be a lower and a higher bound; got {by_value!r}")
    return Subset(range(n), low, high)


def _pair(value: Any, name: str) -> list[float]:
    if (pair := np.asarray(value)).shape != (2,) or pair.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be a pair of real numbers, or None; got {value!r}")
    return [*map(float, pair)]


def _of_stacks(
    problem: Problem, wanted: Subset, tile: int | None, finite: bool, *arrays: Any
) -> Sequence[Array]:
    n, dtype = arrays[0].shape[-1], check.solve_dtype(*(x.dtype for x in arrays))
    single = partial(
        on_square, partial(_eigh.eigh, problem=problem, wanted=Subset(range(n))), tile, finite
    )
    w, v = ResultType((n,), np.finfo(dtype).dtype), ResultType((n, n))
    gives = (w, v) if problem.vectors else (w,)
    job = StackJob(partial(of_stack, problem), gives, _eigh.flops_of(n, problem.vectors))
    operation = Stackable("eigh", single, job, batches_one=True, factored="b")
    results = operation(tile, finite, dtype, *arrays)
    if wanted.is_by_value:
        return _between(wanted.low, wanted.high, *results)
    numbers = slice(wanted.numbers.start, wanted.numbers.stop)
    return results if len(wanted.numbers) == n else [x[..., numbers] for x in results]


def _between(low: float, high: float, *results: Array) -> list[Array]:
    """The eigenpairs of a stack whose values lie between two bounds."""
    results = wait(*results) if results[1:] else (wait(*results),)
    values = np.asarray(results[0], float)
    first, stop = ((values <= bound).sum(axis=-1, keepdims=True) for bound in (low, high))
    if len(counts := np.unique(stop - first)) > 1:
        raise ValueError(
            f"the matrices of the stack have from {counts[0]} to {counts[-1]} eigenvalues in "
            "subset_by_value; pass them one by one, or use subset_by_index"
        )
    places = first + np.arange(counts.sum())
    return [
        np.take_along_axis(x, places[..., None, :] if at else places, -1)  # type: ignore[misc]
        for at, x in enumerate(results)
    ]
