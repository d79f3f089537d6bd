"""Relative errors of results, which do not depend on the condition or on the choice of signs.

Each function takes the results and then the operands, in NumPy or CuPy. A factorization is tried on
a few vectors.
"""

from typing import Any

import numpy as np


def _norm(x: Any) -> float:
    if hasattr(x, "nnz"):
        x = x.data
    return float(np.linalg.norm(x.ravel().astype(np.result_type(x.dtype, np.float32), copy=False)))


def _h(x: Any) -> Any:
    return x.conj().swapaxes(-1, -2)


def _probes(a: Any) -> Any:
    values = np.random.default_rng(0).standard_normal((a.shape[-1], 3))
    return np.asarray(values.astype(a.dtype), like=a)


def distance(x: Any, expected: Any) -> float:
    if x.shape != expected.shape:
        return np.inf
    return 0.0 if (x == expected).all() else _norm(x - expected) / _norm(expected)


def of_determinant(x: Any, a: Any) -> float:
    """Over the root of the order, since the errors of all pivots may have one sign."""
    expected = np.linalg.det(a.astype(np.result_type(a.dtype, float)))
    return float(distance(x, expected) / len(a) ** 0.5)


def of_solution(x: Any, a: Any, b: Any) -> float:
    return _norm(a @ x - b) / (_norm(a) * _norm(x) + _norm(b))


def of_iteration(x: Any, a: Any, b: Any) -> float:
    return _norm(a @ x - b) / _norm(b)


def of_solution_by_factor(x: Any, factor: Any, b: Any) -> float:
    return _norm(factor @ (_h(factor) @ x) - b) / (_norm(factor) ** 2 * _norm(x) + _norm(b))


def of_inverse(x: Any, a: Any) -> float:
    v = _probes(a)
    return _norm(a @ (x @ v) - v) / (_norm(a) * _norm(x) * _norm(v) / len(v) ** 0.5)


def of_inverse_by_factor(x: Any, factor: Any) -> float:
    return of_inverse(x, factor @ _h(factor))


def of_product(a: Any, *factors: Any) -> float:
    v = probes = _probes(a)
    for factor in factors[::-1]:
        v = factor @ v
    return distance(v, a @ probes)


def _of_columns(q: Any) -> float:
    """Their distance from orthonormal ones."""
    v = _probes(q)
    return _norm(_h(q) @ (q @ v) - v) / _norm(q @ v)


def of_cholesky(factor: Any, a: Any) -> float:
    return of_product(a, lower := np.tril(factor), _h(lower))


def of_qr(q: Any, r: Any, a: Any) -> float:
    return max(of_product(a, q, np.triu(r)), _of_columns(q))


def of_svd(u: Any, s: Any, vh: Any, a: Any) -> float:
    return max(of_product(a, u * s, vh), _of_columns(u), _of_columns(_h(vh)))


def of_polar(u: Any, h: Any, a: Any) -> float:
    """H is on the shorter side."""
    if len(a) < a.shape[1]:
        return max(of_product(a, _h(h), u), _of_columns(_h(u)))
    return max(of_product(a, u, _h(h)), _of_columns(u))


def of_eigenpairs(w: Any, v: Any, a: Any) -> float:
    return max(_norm(a @ v - v * w[..., None, :]) / _norm(a), _of_columns(v))


def of_least_squares(x: Any, a: Any, b: Any) -> float:
    return _norm(_h(a) @ (a @ x - b)) / (_norm(a) * (_norm(a) * _norm(x) + _norm(b)))


def of_pseudoinverse(x: Any, a: Any) -> float:
    v = a @ _probes(a)
    return _norm(a @ (x @ v) - v) / (_norm(a) * _norm(x) * _norm(v))
