"""Tensor contractions, as stacks of matrix products."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from graphmgpu.api import _checks as check
from graphmgpu.api._arrays import asarray
from graphmgpu.api._linalg import matmul
from graphmgpu.graph._array import Array
from graphmgpu.program._dtypes import DType
from graphmgpu.runtime.dask._arrays import parse_einsum_input

#: An array with a label for each of its axes.
_Labelled = tuple[Array, list[Any]]


def tensordot(a: Any, b: Any, axes: int | Sequence[Any] = 2) -> Array:
    """The sum of products over some axes of two arrays, as `numpy.tensordot`.

    Examples
    --------
    >>> gm.tensordot(np.ones((2, 3, 4)), np.ones((4, 3, 5)), ((1, 2), (1, 0))).shape
    (2, 5)
    """
    a, b = _taken(a, b)
    if isinstance(axes, int | np.integer):
        axes = range(-axes, 0), range(axes)
    if len(axes) != 2:
        raise ValueError(f"axes must be a number, or the axes of a and those of b; got {axes!r}")
    of_a, of_b = (normalize_axis_tuple(own, x.ndim) for own, x in zip(axes, (a, b), strict=True))
    if [a.shape[at] for at in of_a] != [b.shape[at] for at in of_b]:
        raise ValueError(
            f"shapes {a.shape} and {b.shape} do not match along the axes {of_a} and {of_b}; "
            "pair axes of equal length"
        )
    left = [*range(a.ndim)]
    right = [of_a[of_b.index(at)] if at in of_b else a.ndim + at for at in range(b.ndim)]
    free = [label for label in (*left, *right) if label not in of_a]
    return _arranged(_contract((a, left), (b, right), free, check.product_dtype(None, a, b)), free)


def einsum(*operands: Any, dtype: DTypeLike | None = None, optimize: Any = False) -> Array:
    """Einstein's sum, as `numpy.einsum`.

    The operands are multiplied two at a time with `matmul`.

    Parameters
    ----------
    *operands
        The subscripts and the arrays, in either of NumPy's forms.
    dtype : dtype, optional
        As in `matmul`.
    optimize : bool, str or list, optional
        How `numpy.einsum_path` orders three or more operands. False is taken for "greedy".

    Examples
    --------
    >>> x = np.arange(6.0).reshape(3, 2)
    >>> np.asarray(gm.einsum("ni,nj->ij", x, x))
    array([[20., 26.],
           [26., 35.]])
    """
    named = bool(operands) and isinstance(operands[0], str)
    places = slice(1, None) if named else slice(0, len(operands) // 2 * 2, 2)
    given = [*operands]
    given[places] = _taken(*given[places])
    subscripts, output, arrays = parse_einsum_input(given)
    terms = [(x, [*labels]) for x, labels in zip(arrays, subscripts.split(","), strict=True)]
    formula, kind = f"{subscripts}->{output}", check.product_dtype(dtype, *arrays)
    # NumPy also checks the subscripts and the shapes here.
    stand_ins = (np.broadcast_to(0, x.shape) for x in arrays)
    path = np.einsum_path(formula, *stand_ins, optimize=optimize or ("greedy", 2**62))[0][1:]
    lengths = {
        at: n for x, labels in terms for at, n in zip(labels, x.shape, strict=True) if n != 1
    }
    terms = [_simplified(term, lengths) for term in terms]
    for step in path:
        left, *others = (terms.pop(at) for at in sorted(step, reverse=True))
        while others:
            right, left = left, others.pop(0)
            needed = {*output, *(label for _, labels in (*terms, *others) for label in labels)}
            left = _contract(left, right, [*needed], kind)
        terms.append(left)
    x, labels = _summed(terms[0], [*output], kind)
    return _arranged((x.astype(kind, copy=False), labels), [*output])


def _taken(*arrays: Any) -> list[Array]:
    """An array that comes twice stays one, so that its product with itself is seen as that."""
    taken = {id(x): x for x in arrays}
    taken = {identity: asarray(x) for identity, x in taken.items()}
    return [taken[id(x)] for x in arrays]


def _simplified(term: _Labelled, lengths: dict[str, int]) -> _Labelled:
    """Without the axes that are broadcast, and with the diagonal of those that share a label."""
    x, labels = term
    if any(broadcast := [n == 1 and at in lengths for at, n in zip(labels, x.shape, strict=True)]):
        x = x[(*(0 if dropped else slice(None) for dropped in broadcast), ...)]
        labels = [at for at, dropped in zip(labels, broadcast, strict=True) if not dropped]
    while twice := [at for at in labels if labels.count(at) > 1]:
        first = labels.index(twice[0])
        axes = first, labels.index(twice[0], first + 1)
        writeable, x = x._variable.writeable, x.diagonal(0, *axes)
        x._variable.writeable = writeable  # as in NumPy, although `diagonal` alone is read-only
        labels = [*(at for axis, at in enumerate(labels) if axis not in axes), twice[0]]
    return x, labels


def _contract(left: _Labelled, right: _Labelled, needed: list[Any], dtype: DType) -> _Labelled:
    """Sum the product of two arrays over all labels that are not `needed`."""
    left = _summed(left, needed + right[1], dtype)
    right = _summed(right, needed + left[1], dtype)
    lengths = {at: n for x, labels in (left, right) for at, n in zip(labels, x.shape, strict=True)}
    stack = [at for at in left[1] if at in right[1] and at in needed]
    inner = [at for at in left[1] if at not in needed]
    rows, columns = (
        [at for at in own[1] if at not in other[1]] for own, other in ((left, right), (right, left))
    )

    def matrices(x: _Labelled, down: list[Any], across: list[Any]) -> Array:
        groups = (*([at] for at in stack), down, across)
        shape = tuple(prod(map(lengths.__getitem__, group)) for group in groups)
        matrices: Array = _arranged(x, stack + down + across).reshape(shape)
        return matrices

    multiply: Any = matmul if inner else np.multiply
    product = multiply(matrices(left, rows, inner), matrices(right, inner, columns), dtype=dtype)
    labels = stack + rows + columns
    return product.reshape([*map(lengths.__getitem__, labels)]), labels


def _summed(term: _Labelled, needed: list[Any], dtype: DType) -> _Labelled:
    x, labels = term
    axes = tuple(at for at, label in enumerate(labels) if label not in needed)
    return x.sum(axes, dtype) if axes else x, [label for label in labels if label in needed]


def _arranged(term: _Labelled, order: list[Any]) -> Array:
    x, labels = term
    return x if labels == order else x.transpose([*map(labels.index, order)])
