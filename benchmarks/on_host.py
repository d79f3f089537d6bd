"""Operands in host memory, and the check of results there."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import graphmgpu as gm
from benchmarks.cases import Case

_ROWS = 256


def fill(array: Any, seed: int, triangle: bool = False, dominant: bool = False) -> Any:
    """A `dominant` diagonal makes the lower triangle well conditioned, as in a `triangle`."""

    def band(top: int) -> None:
        rows = array[top : top + _ROWS]
        np.random.default_rng([seed, top]).standard_normal(out=rows)
        if triangle or dominant:
            rows[...] = (np.tril(rows, top) if triangle else rows) / len(array)
            np.fill_diagonal(rows[:, top:], 1)

    with ThreadPoolExecutor() as threads:
        list(threads.map(band, range(0, len(array), _ROWS)))
    return array


def operation(case: Case, a: Any, b: Any) -> Any:
    return gm.solve_triangular(a, b, lower=True) if case.kind == "solve" else gm.matmul(a, b)


def error(case: Case, a: Any, b: Any, result: Any) -> float:
    """The relative residual along a random direction. The matrices need only support `@`."""
    v = np.random.default_rng(1).standard_normal(case.width)
    got, expected = result @ v, b @ v
    got, expected = (a @ got, expected) if case.kind == "solve" else (got, a @ expected)
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
