"""Every public operation and the common NumPy functions, and what one would write without us.

`xp` is CuPy, NumPy or PyTorch, and `sp` is `cupyx.scipy` or SciPy. Nothing here imports them, as a
peer's script imports this module too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import graphmgpu as gm
from benchmarks.wide import errors
from benchmarks.wide.data import Draw

Call = Callable[..., Any]
_RTOL, _PAIRS = 1e-4, 8


class Job(NamedTuple):
    """Each call returns an array or a tuple of them."""

    operands: Callable[[Draw], tuple[Any, ...]]
    #: The order at which a peer takes about half a second, up to 30000.
    largest: int
    ours: Call | None = None
    #: Takes `xp` first. With NumPy and our arrays, it is one more of our interfaces.
    portable: Call | None = None
    cupy: Call | None = None  # takes `xp` and `sp` first, and replaces `portable`
    torch: Call | None = None  # takes `xp` first, and replaces `portable`
    #: By default, a result is compared with the first peer's.
    error: Callable[..., float] | None = None
    limit: float = 0  # on that error, if it is more than rounding errors
    dtypes: str = "dddffDF"
    command: str | None = None
    #: Whether ours takes operands on the device from `gm.to_device`, and not as CuPy's.
    kept: bool = True


def _one(d: Draw) -> tuple[Any]:
    return (d.matrix(*d.oblong()),)


def _of_full_rank(d: Draw) -> tuple[Any]:
    return (d.of_full_rank(*d.oblong()),)


def _square(d: Draw) -> tuple[Any]:
    return (d.square(),)


def _definite(d: Draw) -> tuple[Any]:
    return (d.definite(),)


def _factors(d: Draw) -> tuple[Any, Any]:
    m, k = d.oblong()
    return d.matrix(m, k), d.matrix(k, min(m, k, d.n))


def _with_addend(d: Draw) -> tuple[Any, Any, Any]:
    a, b = _factors(d)
    return a, b, d.normal(len(a), b.shape[1])


def _system(make: Callable[[Draw], Any]) -> Callable[[Draw], tuple[Any, Any]]:
    return lambda d: (a := make(d), d.sides(a.shape[0]))


def _stack(d: Draw) -> tuple[Any]:
    return (d.definite(*d.stack()),)


def _stacked_system(d: Draw) -> tuple[Any, Any]:
    return (a := _stack(d)[0]), d.normal(*a.shape[:2], 1)


def _near_identity(d: Draw) -> tuple[Any]:
    """Its determinant and its exponential are in range."""
    a = d.matrix(d.n, d.n)
    return (a / d.xp.linalg.norm(a) + d.xp.eye(d.n, dtype=a.dtype),)


def _sparse_system(d: Draw) -> tuple[Any, Any]:
    return (a := d.sparse()), d.normal(a.shape[0])


def _equilibrated_system(d: Draw) -> tuple[Any, Any]:
    """With a unit diagonal. Otherwise, a restarted method can take minutes in every library."""
    a, b = _sparse_system(d)
    scales = a.diagonal() ** -0.5
    return a.multiply(scales).multiply(scales[:, None]).tocsr(), b


def _sparse_triangle(d: Draw) -> tuple[Any, Any]:
    import scipy.sparse

    a, b = _sparse_system(d)
    return scipy.sparse.tril(a, format="csr"), b


def _tall(x: Any) -> Any:
    return x if x.shape[0] >= x.shape[1] else x.T


def _is_wide(a: Any) -> bool:
    return bool(a.shape[0] < a.shape[1])


def _polar(xp: Any, a: Any) -> tuple[Any, Any]:
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    v = u if _is_wide(a) else vh.conj().T
    return u @ vh, (v * s) @ v.conj().T


def _root(xp: Any, a: Any) -> Any:
    w, v = xp.linalg.eigh(a)
    return (v * xp.sqrt(w)) @ v.conj().T


def _cho_solve(xp: Any, sp: Any, factor: Any, b: Any) -> Any:
    y = sp.linalg.solve_triangular(factor, b, lower=True)
    return sp.linalg.solve_triangular(factor, y, lower=True, trans="C")


def _columns(b: Any) -> Any:
    return b.reshape(len(b), -1)


def _backward_error(xp: Any, _: Any, a: Any, b: Any) -> Any:
    of_a, of_b = (abs(_columns(x)).sum(1).max() for x in (a, b))
    return abs(_columns(a @ b - b)).sum(1).max() / (of_a * of_b + of_b)


def _entries(i: Any, j: Any) -> Any:
    return np.exp(-(((i - j) / 100) ** 2))


def _normalized(rows: Any) -> Any:
    return rows / (1 + abs(rows).sum(1)[:, None])


def _iteration(name: str, preconditioned: bool = False) -> Job:
    def ours(a: Any, b: Any) -> Any:
        m = gm.preconditioner(a, "ic0") if preconditioned else None
        return getattr(gm, name)(a, b, rtol=_RTOL, M=m)[0]

    def theirs(_: Any, sp: Any, a: Any, b: Any) -> Any:
        return getattr(sp.sparse.linalg, name)(a, b, rtol=_RTOL)[0]

    checks = {"error": errors.of_iteration, "limit": 2 * _RTOL}
    return Job(_sparse_system, 30000, ours, cupy=theirs, dtypes="ddf", **checks)


def _sparse_solve(ours: Call) -> Job:
    def theirs(_: Any, sp: Any, a: Any, b: Any) -> Any:
        return sp.sparse.linalg.spsolve_triangular(a, b)

    job = Job(_sparse_triangle, 30000, ours, cupy=theirs, error=errors.of_solution, dtypes="ddf")
    return job._replace(kept=False)


def _numpys(portable: Call, dtypes: str = "dddffDF", **more: Any) -> Job:
    return Job(_one, 30000, portable=portable, dtypes=dtypes, **more)


def _in_linalg(name: str, operands: Call, largest: int, error: Any = None, **more: Any) -> Job:
    """A function that has one name and one meaning in all libraries."""

    def ours(*arrays: Any) -> Any:
        return getattr(gm, name)(*arrays)

    def portable(xp: Any, *arrays: Any) -> Any:
        return getattr(xp.linalg, name)(*arrays)

    return Job(operands, largest, ours, portable, error=error, **more)


def _cholesky(operands: Call, ours: Call) -> Job:
    return Job(operands, 30000, ours, lambda xp, a: xp.linalg.cholesky(a), error=errors.of_cholesky)


#: A name begins with those of the operations that the job times.
JOBS = {
    "matmul": _in_linalg("matmul", _factors, 24000, command="matmul"),
    "matmul of integers and halves": _in_linalg("matmul", _factors, 8000, dtypes="ile"),
    "matmul with its own transpose": Job(
        lambda d: (_tall(_one(d)[0]),), 24000, portable=lambda xp, a: a.T @ a
    ),
    "matmul with a vector": _in_linalg(
        "matmul", lambda d: (a := _one(d)[0], d.normal(a.shape[1])), 30000
    ),
    "matmul of stacks": _in_linalg("matmul", lambda d: _stack(d) * 2, 30000),
    "SparseMatrix times a vector": Job(
        _sparse_system, 30000, lambda a, b: gm.matmul(a, b), cupy=lambda xp, sp, a, b: a @ b
    ),
    "gemm": Job(
        _with_addend,
        20000,
        lambda a, b, c: gm.gemm(a, b, c, alpha=2),
        lambda xp, a, b, c: 2 * (a @ b) + c,
    ),
    "einsum": Job(
        _factors,
        20000,
        lambda a, b: gm.einsum("ik,kj->ji", a, b),
        lambda xp, a, b: xp.einsum("ik,kj->ji", a, b),
    ),
    "tensordot": Job(
        _factors, 20000, lambda a, b: gm.tensordot(a, b, 1), lambda xp, a, b: xp.tensordot(a, b, 1)
    ),
    "solve_triangular": Job(
        _system(Draw.factor),
        24000,
        lambda a, b: gm.solve_triangular(a, b, lower=True),
        cupy=lambda xp, sp, a, b: sp.linalg.solve_triangular(a, b, lower=True),
        torch=lambda xp, a, b: xp.linalg.solve_triangular(a, _columns(b), upper=False),
        error=errors.of_solution,
    ),
    "TriangularSolver": _sparse_solve(lambda a, b: gm.TriangularSolver(a, lower=True).solve(b)),
    "LocalTriangularSolver": _sparse_solve(
        lambda a, b: gm.LocalTriangularSolver(a, lower=True).solve(b)
    ),
    "solve_triangular, sparse": _sparse_solve(lambda a, b: gm.solve_triangular(a, b, lower=True)),
    "cholesky": _cholesky(_definite, lambda a: gm.cholesky(a, lower=True)),
    "cholesky of stacks": _cholesky(_stack, lambda a: gm.cholesky(a, lower=True)),
    "cho_factor": _cholesky(_definite, lambda a: gm.cho_factor(a, lower=True)[0]),
    "cho_solve": Job(
        _system(Draw.factor),
        20000,
        lambda a, b: gm.cho_solve((a, True), b),
        cupy=_cho_solve,
        torch=lambda xp, a, b: xp.cholesky_solve(_columns(b), a),
        error=errors.of_solution_by_factor,
    ),
    "cho_inverse": Job(
        lambda d: (d.factor(),),
        18000,
        lambda a: gm.cho_inverse((a, True)),
        cupy=lambda xp, sp, a: _cho_solve(xp, sp, a, xp.eye(len(a), dtype=a.dtype)),
        torch=lambda xp, a: xp.cholesky_inverse(a),
        error=errors.of_inverse_by_factor,
    ),
    "lu_factor lu_solve": Job(
        _system(Draw.square),
        22000,
        lambda a, b: gm.lu_solve(gm.lu_factor(a), b),
        cupy=lambda xp, sp, a, b: sp.linalg.lu_solve(sp.linalg.lu_factor(a), b),
        torch=lambda xp, a, b: xp.linalg.lu_solve(*xp.linalg.lu_factor(a), _columns(b)),
        error=errors.of_solution,
    ),
    "solve": _in_linalg("solve", _system(Draw.square), 22000, errors.of_solution, command="solve"),
    "solve of stacks": _in_linalg("solve", _stacked_system, 30000, errors.of_solution),
    "inv": _in_linalg("inv", _square, 16000, errors.of_inverse),
    "inv of stacks": _in_linalg("inv", _stack, 30000, errors.of_inverse),
    "det": _in_linalg("det", _near_identity, 26000, errors.of_determinant),
    "slogdet": Job(
        _definite, 26000, lambda a: gm.slogdet(a)[1], lambda xp, a: xp.linalg.slogdet(a)[1]
    ),
    "qr": _in_linalg("qr", _one, 14000, errors.of_qr),
    "lstsq": Job(
        _system(lambda d: d.of_full_rank(*d.oblong())),
        3500,
        lambda a, b: gm.lstsq(a, b, -1)[0],
        lambda xp, a, b: xp.linalg.lstsq(a, b, rcond=-1)[0],
        torch=lambda xp, a, b: xp.linalg.lstsq(a, _columns(b))[0],
        error=errors.of_least_squares,
    ),
    "svd": Job(
        _one,
        3500,
        lambda a: gm.svd(a),
        lambda xp, a: xp.linalg.svd(a, full_matrices=False),
        error=errors.of_svd,
    ),
    "svdvals": Job(
        _one,
        5000,
        lambda a: gm.svdvals(a),
        lambda xp, a: xp.linalg.svd(a, compute_uv=False),
        torch=lambda xp, a: xp.linalg.svdvals(a),
    ),
    "pinv": _in_linalg("pinv", _of_full_rank, 3500, errors.of_pseudoinverse),
    "polar": Job(
        _one,
        3500,
        lambda a: gm.polar(a, "left" if _is_wide(a) else "right"),
        cupy=lambda xp, sp, a: _polar(xp, a),
        torch=_polar,
        error=errors.of_polar,
    ),
    "eigh": _in_linalg("eigh", _definite, 9000, errors.of_eigenpairs),
    "eigh of stacks": _in_linalg("eigh", _stack, 8000, errors.of_eigenpairs),
    "eigvalsh": _in_linalg("eigvalsh", _definite, 11000),
    "hermitian_function": Job(
        _definite,
        9000,
        lambda a: gm.hermitian_function(a, np.sqrt),
        cupy=lambda xp, sp, a: _root(xp, a),
        torch=_root,
        error=lambda root, a: errors.of_product(a, root, root),
    ),
    "expm": Job(
        _near_identity,
        10000,
        lambda a: gm.expm(a),
        cupy=lambda xp, sp, a: sp.linalg.expm(a),
        torch=lambda xp, a: xp.linalg.matrix_exp(a),
    ),
    "eigsh": Job(
        _definite,
        20000,
        lambda a: gm.eigsh(a, _PAIRS),
        cupy=lambda xp, sp, a: sp.sparse.linalg.eigsh(a, _PAIRS, maxiter=1000),
        error=errors.of_eigenpairs,
    ),
    "cg": _iteration("cg"),
    "gmres": _iteration("gmres")._replace(operands=_equilibrated_system),
    "bicgstab": _iteration("bicgstab"),
    "preconditioner for cg": _iteration("cg", preconditioned=True),
    "backward_error": Job(
        _system(Draw.square), 24000, lambda a, b: gm.backward_error(a, b, b), cupy=_backward_error
    ),
    "add_diagonal from_function": Job(
        lambda d: (d.normal(d.n),),
        30000,
        lambda v: gm.add_diagonal(gm.from_function(_entries, v.shape * 2), 2) @ v,
        cupy=lambda xp, sp, v: _entries((i := xp.arange(len(v)))[:, None], i) @ v + 2 * v,
        dtypes="d",
    ),
    "map_batches": Job(
        _one,
        30000,
        lambda a: gm.map_batches(_normalized, a),
        cupy=lambda xp, sp, a: _normalized(a),
        torch=lambda xp, a: _normalized(a),
    ),
    "a chain of ufuncs": _numpys(lambda xp, x: xp.exp(-abs(x) / 100) * x + 1),
    "standardized columns": _numpys(lambda xp, x: (x - x.mean(0)) / (1 + abs(x).mean(0))),
    "sum": _numpys(lambda xp, x: abs(x).sum(1)),
    "var": _numpys(lambda xp, x: x.var(0)),
    "norm": _numpys(lambda xp, x: xp.linalg.norm(x)),
    "argmax": _numpys(lambda xp, x: x.argmax(1), "ddfi"),
    "where": _numpys(lambda xp, x: xp.where(x > 1, x, -x), "ddfi"),
    "cumsum": _numpys(lambda xp, x: abs(x).cumsum(0)),
    "concatenate": _numpys(lambda xp, x: xp.concatenate([x[1::2], x[::2]])),
    "sort": Job(_one, 16000, portable=lambda xp, x: xp.sort(x, 1), dtypes="ddfi"),
    "cov": Job(lambda d: (_tall(_one(d)[0]),), 20000, portable=lambda xp, x: xp.cov(x.T)),
}
