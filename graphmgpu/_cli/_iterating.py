"""The `solve` command by an iterative method."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import click
import numpy as np
import scipy.sparse
from distributed.system import MEMORY_LIMIT

import graphmgpu as gm
from graphmgpu._cli._job import CommandJob
from graphmgpu._cli._loading import loading

_METHODS = "cg", "bicgstab", "gmres"
#: A direct solve has the dense matrix, a copy and the factors.
_MOST_OF_MEMORY = 0.25
_RTOL = {"float32": 1e-4, "float64": 1e-8}
_RESTART = 30
_REMEDY = "try another --method or --preconditioner, or raise --maxiter or --rtol"


def iteration_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option(
            "--method",
            type=click.Choice(["direct", *_METHODS], case_sensitive=False),
            help="Default: direct, which makes A dense. If that would take over a quarter of the "
            "memory, or with one of the next three options, cg for --assume pos and else bicgstab.",
        ),
        click.option(
            "--rtol",
            type=click.FloatRange(0, 1, min_open=True, max_open=True),
            help="Iterate to this relative residual. Default: 1e-8, or 1e-4 in single precision.",
        ),
        click.option(
            "--maxiter",
            metavar="N",
            type=click.IntRange(min=1),
            help=f"The most steps, or for gmres cycles of {_RESTART}. Default: ten for each row.",
        ),
        click.option(
            "--preconditioner",
            type=click.Choice(["ic0", "ilu0", "jacobi", "none"], case_sensitive=False),
            help="Default: ic0 for cg and else ilu0, or jacobi if A has no such factors, or none.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


@dataclass(frozen=True)
class Iteration:
    """What those options say."""

    method: str | None
    rtol: float | None
    maxiter: int | None
    preconditioner: str | None

    def __post_init__(self) -> None:
        if self.method == "direct" and self.is_asked_for:
            raise click.UsageError(
                "--rtol, --maxiter and --preconditioner are for an iteration; pick another --method"
            )

    @property
    def is_asked_for(self) -> bool:
        return bool(self.method in _METHODS or self.rtol or self.maxiter or self.preconditioner)

    def is_direct(self, a: Any) -> bool:
        if self.method or self.is_asked_for or not scipy.sparse.issparse(a):
            return not self.is_asked_for
        with loading():
            from graphmgpu.api._checks import solve_dtype

        size: int = prod(a.shape) * solve_dtype(a.dtype).itemsize
        return size <= _MOST_OF_MEMORY * MEMORY_LIMIT

    def job(self, a: Any, b: Any, is_positive: bool) -> CommandJob:
        """The columns of b are solved in turn."""
        from graphmgpu.api import _checks as check
        from graphmgpu.api._iterative import failure, iterated_solution

        method, is_sparse = self.method or ("cg" if is_positive else "bicgstab"), hasattr(a, "nnz")
        dtype, (kind, m) = check.solve_dtype(a.dtype, b.dtype), self._preconditioner(a, method)
        rtol, x = self.rtol or _RTOL[np.finfo(dtype).dtype.name], np.empty(b.shape, dtype)
        a, b, steps, residual = gm.SparseMatrix(a) if is_sparse else a, np.asarray(b), 0, 0.0
        for column in np.ndindex(b.shape[1:]):
            own = b[:, *column], None, rtol, 0, self.maxiter, m, None, None
            x[:, *column], outcome = iterated_solution(method, a, *own, restart=_RESTART)
            if outcome.info:
                raise np.linalg.LinAlgError(f"{failure(method, outcome)}; {_REMEDY}")
            steps, residual = steps + outcome.steps, max(residual, outcome.residual)
        products = steps * (2 if method == "bicgstab" else 1)
        flops = products * (a.nnz if is_sparse else a.size) * (8 if dtype.kind == "c" else 2)
        words = (
            f"{steps} steps of {method}, preconditioner {kind}, relative residual {residual:.1e}"
        )
        return CommandJob(gm.asarray(x), flops, lambda _: words)

    def _preconditioner(self, a: Any, method: str) -> tuple[str, Any]:
        from graphmgpu.api._preconditioners import inverse_diagonal

        def made(kind: Any) -> tuple[str, Any]:
            if kind in ("none", "jacobi"):
                return kind, None if kind == "none" else gm.SparseMatrix(inverse_diagonal(a))
            if not scipy.sparse.issparse(a):
                raise ValueError(f"{kind} needs a sparse A; use --preconditioner jacobi")
            return kind, gm.preconditioner(a, kind)

        if self.preconditioner:
            return made(self.preconditioner)
        for kind in *["ic0" if method == "cg" else "ilu0"] * scipy.sparse.issparse(a), "jacobi":
            with suppress(np.linalg.LinAlgError):
                return made(kind)
        return made("none")
