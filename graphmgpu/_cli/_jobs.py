"""The commands that compute a file from files.

Only a `build` may need dask.array, so that `run` can start CUDA before it imports that.
"""

import re
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import click
import numpy as np

import graphmgpu as gm
from graphmgpu._cli import _options
from graphmgpu._cli._iterating import Iteration, iteration_options
from graphmgpu._cli._job import CommandJob, Files
from graphmgpu._cli._running import run
from graphmgpu.files._loading import GROUPS, located, split_name
from graphmgpu.files._text import THOUSANDS
from graphmgpu.program._dtypes import ARITHMETICS

_LU = "lu", "piv"
_FORMATS = (
    "Files may be .npy, .npz, .zarr, .h5, or the text formats .mtx, .csv, .tsv and .txt, also with "
    ".gz or .bz2. Inputs may also be .nc, .mat, .h5ad, .bed or .parquet, and FILE:NAME picks one "
    "of several arrays. A vector may be a row or a column. "
    "The output may be one of the inputs."
)


def _columns(text: str) -> tuple[int | str, ...]:
    """A name in double quotes may hold commas, or be a number."""
    found: list[int | str] = []
    for item in filter(None, map(str.strip, re.findall(r'(?:"[^"]*"|[^,])+', text))):
        if span := re.fullmatch(r"(\d{1,7}):(\d{1,7})", item):
            found += range(*map(int, span.groups()))
        else:
            found.append(int(item) if re.fullmatch(r"-?\d+", item) else item.strip('"'))
    if not found:
        raise ValueError("name at least one column")
    return tuple(found)


_b_columns = click.option(
    "--b-columns", metavar="LIST", type=_columns, help="The columns of B to read."
)
_allow_nonfinite = click.option(
    "--allow-nonfinite",
    is_flag=True,
    help="Write a result that has NaN or infinity. Otherwise the command fails.",
)


def _job_options(command: Callable[..., None]) -> Callable[..., None]:
    doubt = "Needed only where a table leaves it in doubt."
    options = (
        click.option(
            "-o", "--output", metavar="FILE", help="Without it, one result is printed as CSV."
        ),
        _options.config,
        click.option(
            "--arithmetic",
            type=click.Choice(ARITHMETICS, case_sensitive=False),
            help="How floats are multiplied. Default: as the cluster's settings say.",
        ),
        click.option(
            "--profile",
            metavar="FILE",
            help="Save a trace as .json, or the timeline as .png, .svg or .pdf.",
        ),
        click.option("--decimal", type=click.Choice([".", ","]), help=f"The decimal mark. {doubt}"),
        click.option(
            "--thousands",
            type=click.Choice(list(THOUSANDS)),
            metavar="MARK",
            help="The comma, point, space or apostrophe between groups of digits.",
        ),
        click.option(
            "--header/--no-header", default=None, help=f"The first row is labels. {doubt}"
        ),
        click.option("--index/--no-index", default=None, help="The same for the first column."),
        click.option(
            "--header-rows",
            metavar="N",
            type=click.IntRange(min=1),
            help="The first N rows are titles or labels.",
        ),
        click.option(
            "--index-columns",
            metavar="N",
            type=click.IntRange(min=1),
            help="The first N columns are labels.",
        ),
        click.option(
            "--columns",
            metavar="LIST",
            type=_columns,
            help="The columns of A to read, by name or by number from 0, as in x,y or 0,2 or 1:9.",
        ),
        click.option(
            "--unpack/--no-unpack",
            default=None,
            help="Apply attributes such as scale_factor in HDF5, netCDF and zarr. Default: yes.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def _flops(a: Any, x: Any, dense: float) -> int:
    """`dense` is for one column."""
    columns = x.size // max(1, a.shape[0] if a.ndim == 2 else 1)
    return int(
        (2 * a.nnz if hasattr(a, "nnz") else dense) * columns * (4 if x.dtype.kind == "c" else 1)
    )


def _accuracy(matrix: Callable[[], Any], b: Any, unit: bool, x: Any) -> str:
    from graphmgpu.report._residual import sampled_backward_error

    with np.errstate(all="ignore"):
        error, columns = sampled_backward_error(matrix(), x, b, unit)
    part = f" in the first {columns} columns" if columns < x.size // max(1, len(x)) else ""
    return f"backward error {error:.1e}{part}"


@click.command(epilog=_FORMATS)
@click.argument("a")
@click.argument("b")
@_job_options
@_b_columns
def matmul(**files: Any) -> None:
    """Multiply the matrices in files A and B. A may be sparse."""

    def build(a: Any, b: Any) -> CommandJob:
        x = gm.matmul(a, b)
        return CommandJob(x, _flops(a, x, 2 * a.shape[-1] * (a.shape[0] if a.ndim == 2 else 1)))

    # In a product, a NaN is the right answer for a missing value.
    run(Files(**files, allow_nonfinite=True), build, square=False)


@click.command("solve-triangular", epilog=_FORMATS)
@click.argument("a")
@click.argument("b")
@_job_options
@_allow_nonfinite
@_b_columns
@click.option("--lower", is_flag=True, help="Use the lower triangle of A, not the upper.")
@click.option(
    "--trans",
    type=click.Choice(["N", "T", "C", "0", "1", "2"], case_sensitive=False),
    metavar="[N|T|C]",
    default="N",
    help="Solve with A, its transpose, or its conjugate transpose. Default: N.",
)
@click.option("--unit-diagonal", is_flag=True, help="Take the diagonal of A to be 1.")
def solve_triangular(lower: bool, trans: str, unit_diagonal: bool, **files: Any) -> None:
    """Solve A X = B, reading only one triangle of A, which may be sparse."""
    op: Any = "NTC"[int(trans)] if trans.isdecimal() else trans

    def build(a: Any, b: Any) -> CommandJob:
        from graphmgpu.report._residual import triangle_of

        x = gm.solve_triangular(a, b, lower=lower, trans=op, unit_diagonal=unit_diagonal)
        accuracy = partial(
            _accuracy, lambda: triangle_of(a, lower, op, unit_diagonal), b, unit_diagonal
        )
        return CommandJob(x, _flops(a, x, a.shape[0] ** 2), accuracy)

    run(Files(**files), build, square=True)


@click.command(epilog=_FORMATS)
@click.argument("a")
@_job_options
@_allow_nonfinite
@click.option("--lower", is_flag=True, help="Read the lower triangle of A and give L, not U.")
def cholesky(lower: bool, **files: Any) -> None:
    """Factor a positive definite A. A sparse one is made dense."""

    def build(a: Any, _: None) -> CommandJob:
        c = gm.cholesky(a, lower=lower)
        return CommandJob(c, _flops(a, c, len(c) ** 2 / 3))

    run(Files(**files, b=None, b_columns=None), build, square=True, dense=True)


@click.command(epilog=_FORMATS)
@click.argument("a")
@_job_options
@_allow_nonfinite
def lu(**files: Any) -> None:
    """Factor a square A for solve --factor. The output has the arrays lu and piv, and so is .zarr,
    .h5 or .npz. A sparse A is made dense.
    """

    def build(a: Any, _: None) -> CommandJob:
        from graphmgpu.api import _checks as check
        from graphmgpu.api._jobs import driven
        from graphmgpu.drivers._systems import checked_lu_factor

        results = driven(checked_lu_factor, None, False, check.array(a, "A"))
        factors = dict(zip(_LU, results, strict=True))
        return CommandJob(factors, _flops(a, factors["lu"], 2 * len(a) ** 2 / 3))

    run(Files(**files, b=None, b_columns=None), build, square=True, dense=True, names=_LU)


@click.command(epilog=_FORMATS)
@click.argument("operands", nargs=-1, metavar="[A] B")
@_job_options
@_allow_nonfinite
@_b_columns
@click.option("--factor", metavar="FILE", help="The output of lu, in place of A.")
@click.option(
    "--assume",
    type=click.Choice(["gen", "sym", "her", "pos"], case_sensitive=False),
    default="gen",
    show_default=True,
    help="A is general, symmetric, Hermitian or positive definite.",
)
@click.option(
    "--lower", is_flag=True, help="Unless A is general, read its lower triangle, not the upper."
)
@iteration_options
def solve(
    operands: tuple[str, ...], factor: str | None, assume: str, lower: bool, **files: Any
) -> None:
    """Solve A X = B, by factoring A or by iteration."""
    iteration = Iteration(*(files.pop(each.name) for each in fields(Iteration)))
    if len(operands) != (2 if factor is None else 1):
        raise click.UsageError("give the two files A and B, or --factor FILE and the file B")
    if factor is None:
        _solve(Files(operands[0], operands[1], **files), assume, lower, iteration)
    elif assume == "gen" and not iteration.is_asked_for:
        _lu_solve(Files(factor, operands[0], **files))
    else:
        raise click.UsageError(
            "--factor takes the output of lu; leave out --assume and the options for iterating"
        )


def _lu_solve(files: Files) -> None:
    """`files.a` has the factors."""
    path, group = split_name(files.a)
    if located(path)[1] not in GROUPS:
        raise ValueError(f"{path}: --factor takes the output of lu, which is .zarr, .h5 or .npz")
    lu, piv = (f"{path}:{group}/{name}" if group else f"{path}:{name}" for name in _LU)
    pivots = files.read(piv, None).array[...]

    def build(lu: Any, b: Any) -> CommandJob:
        x = gm.lu_solve((lu, pivots), b)
        return CommandJob(x, _flops(lu, x, 2 * len(lu) ** 2))

    run(replace(files, a=lu), build, square=True, dense=True)


def _solve(files: Files, assume: str, lower: bool, iteration: Iteration) -> None:
    def build(a: Any, b: Any) -> CommandJob:
        from graphmgpu.report._residual import whole_of

        def matrix() -> Any:
            return a if assume == "gen" else whole_of(a, lower, assume != "sym")

        if not iteration.is_direct(a):
            return iteration.job(matrix(), b, is_positive=assume == "pos")
        x, n = gm.solve(a, b, assume_a=assume, lower=lower), a.shape[0]
        factoring = (1 if assume == "pos" else 2) * n**4 / (3 * max(1, x.size))
        return CommandJob(
            x, _flops(a, x, factoring + 2 * n**2), partial(_accuracy, matrix, b, False)
        )

    run(files, build, square=True, dense=iteration.is_direct)


@click.command(epilog=_FORMATS)
@click.argument("a")
@click.argument("b")
@_job_options
@_allow_nonfinite
@_b_columns
@click.option(
    "--rcond",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="Singular values up to this part of the largest count as zero. Default: as in NumPy.",
)
def lstsq(rcond: float | None, **files: Any) -> None:
    """Find the X of least norm that brings A X nearest to B. A sparse A is made dense."""

    def build(a: Any, b: Any) -> CommandJob:
        x, _, rank, _ = gm.lstsq(a[:, None] if a.ndim == 1 else a, b, rcond)
        x, rank = gm.wait(x, rank)  # together, as they share all of their work
        flops = 2 * a.size * min(len(a), len(x)) + 2 * b.size * len(x)
        flops *= 4 if x.dtype.kind == "c" else 1
        return CommandJob(x, flops, lambda _: f"rank {int(rank)} of {min(len(a), len(x))}")

    run(Files(**files), build, square=False, dense=True, same_rows=True)


@click.command(epilog=_FORMATS)
@click.argument("a")
@_job_options
@_allow_nonfinite
@click.option("--upper", is_flag=True, help="Read the upper triangle of A, not the lower.")
@click.option("--values-only", is_flag=True, help="Give only w, as a single array.")
@click.option(
    "--subset",
    nargs=2,
    metavar="FIRST LAST",
    type=click.IntRange(min=0),
    help="Give only the eigenvalues with these numbers, counted from 0 at the least.",
)
def eigh(upper: bool, values_only: bool, subset: tuple[int, int] | None, **files: Any) -> None:
    """Find the eigenvalues w and eigenvectors v of a symmetric or Hermitian A. The output has both
    arrays, and so is .zarr, .h5 or .npz. A sparse A is made dense.
    """
    names = () if values_only else ("v", "w")

    def build(a: Any, _: None) -> CommandJob:
        from graphmgpu.drivers._eigh import flops_of

        if subset and not subset[0] <= subset[1] < a.shape[0]:
            raise ValueError(f"--subset takes FIRST <= LAST, both from 0 to {a.shape[0] - 1}")
        x = gm.eigh(a, lower=not upper, eigvals_only=values_only, subset_by_index=subset)
        flops = flops_of(a.shape[0], not values_only) * (4 if a.dtype.kind == "c" else 1)
        return CommandJob(dict(zip(names, x[::-1], strict=True)) if names else x, flops)

    run(Files(**files, b=None, b_columns=None), build, square=True, dense=True, names=names)


@click.command(epilog=_FORMATS)
@click.argument("a")
@_job_options
@_allow_nonfinite
@click.option(
    "-k", metavar="K", type=click.IntRange(min=1), help="Give only the K largest singular values."
)
@click.option("--values-only", is_flag=True, help="Give only s, as a single array.")
def svd(k: int | None, values_only: bool, **files: Any) -> None:
    """Find the singular value decomposition of A. The output has the arrays u, s and vh, and so is
    .zarr, .h5 or .npz. A sparse A is made dense, except with -k.
    """
    names = () if values_only else ("u", "s", "vh")

    def build(a: Any, _: None) -> CommandJob:
        a = a[:, None] if a.ndim == 1 else a
        x = gm.svd(a, k=k, compute_uv=not values_only)
        flops = 4 * a.size * (k or min(a.shape[-2:])) * (4 if a.dtype.kind == "c" else 1)
        return CommandJob(dict(zip(names, x, strict=True)) if names else x, flops)

    run(Files(**files, b=None, b_columns=None), build, square=False, dense=not k, names=names)


COMMANDS = matmul, solve_triangular, cholesky, lu, solve, lstsq, eigh, svd
