"""Sparse matrices to time: lower triangles, and positive definite matrices."""

from itertools import product
from math import prod
from typing import Any

import numpy as np
import scipy.sparse


def _with_values(columns: Any) -> Any:
    """From a table of each row's earlier columns, sorted, with -1 for none. Off-diagonals are
    negative, and a diagonal is 1 plus its row's absolute sum.
    """
    n = len(columns)
    columns = np.column_stack([columns, np.arange(n, dtype=np.int32)])
    stored = columns >= 0
    values = -np.random.default_rng(0).uniform(0.5, 1, columns.shape) * stored
    values[:, -1] = 1 - values[:, :-1].sum(axis=1)
    starts = np.append(0, stored.sum(axis=1).cumsum()).astype(np.int32)
    return scipy.sparse.csr_array((values[stored], columns[stored], starts), (n, n))


def grid(shape: tuple[int, ...], corners: bool = False) -> Any:
    numbers = np.arange(prod(shape), dtype=np.int32).reshape(shape)
    padded = np.pad(numbers, 1, constant_values=-1)
    earlier = list(product((-1, 0, 1), repeat=len(shape)))[: 3 ** len(shape) // 2]
    neighbours = [
        padded[tuple(slice(1 + by, 1 + by + n) for by, n in zip(step, shape, strict=True))].ravel()
        for step in earlier
        if corners or np.count_nonzero(step) == 1
    ]
    return _with_values(np.column_stack(neighbours))


def scattered(n: int, per_row: int = 8) -> Any:
    fractions = np.random.default_rng(1).random((n, per_row))
    columns = np.sort((fractions * np.arange(n)[:, None]).astype(np.int32))
    columns[:, 1:][columns[:, 1:] == columns[:, :-1]] = -1
    columns[0] = -1
    return _with_values(columns)


def patterns(shrink: int) -> dict[str, Any]:
    """For each name, a function that makes the matrix."""
    flat, cube, small, rows = 2048 // shrink, 200 // shrink, 100 // shrink, 4_000_000 // shrink**2
    return {
        f"5-point grid, {flat}²": lambda: grid((flat,) * 2),
        f"7-point grid, {cube}³": lambda: grid((cube,) * 3),
        f"27-point grid, {small}³": lambda: grid((small,) * 3, corners=True),
        f"{rows} rows with 8 random earlier columns": lambda: scattered(rows),
    }


def poisson(side: int) -> Any:
    """The 7-point Laplacian of a cube."""
    numbers, lines, offsets = np.arange(side**3), [np.full(side**3, 6.0)], [0]
    for step in 1, side, side**2:
        neighbours = np.where(numbers[:-step] // step % side < side - 1, -1.0, 0.0)
        lines += [neighbours, neighbours]
        offsets += [step, -step]
    return scipy.sparse.csr_matrix(scipy.sparse.diags_array(lines, offsets=offsets, format="csr"))


def _laplacian(n: int, ends: Any, other_ends: Any) -> Any:
    """Of the graph with these edges and random weights, shifted to be positive definite."""
    weights = np.random.default_rng(0).uniform(0.5, 1, len(ends)) * (ends != other_ends)
    half = scipy.sparse.csr_matrix((weights, (ends, other_ends)), (n, n))
    degrees = (whole := half + half.T) @ np.ones(n)
    return scipy.sparse.csr_matrix(scipy.sparse.diags_array(degrees + 1e-3) - whole)


def laplacian_with_hubs(n: int) -> Any:
    """A row has about 13 entries on average, in random columns. Their numbers obey a power law."""
    rng = np.random.default_rng(2)
    hubs = rng.permutation(n)[(n * rng.random(6 * n) ** 3).astype(int)]
    return _laplacian(n, hubs, rng.integers(n, size=6 * n))


def uneven_mesh(n: int) -> Any:
    """A row has about 30 entries on average, near the diagonal. Some regions have far more."""
    rng = np.random.default_rng(3)
    counts = np.repeat(rng.lognormal(2.2, 1, n // 100 + 1), 100)[:n].astype(int) + 1
    ends = np.repeat(np.arange(n), counts)
    return _laplacian(n, ends, (ends + rng.integers(1, 2000, len(ends))) % n)
