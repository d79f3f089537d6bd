"""The commands that compute a file from files."""

from collections.abc import Callable
from typing import Any

import click
import numpy as np

from graphmgpu._cli import _options
from graphmgpu._cli._running import Files, Job, run
from graphmgpu.api import _linalg
from graphmgpu.report._residual import triangular_backward_error

_FORMATS = (
    "Files may be .npy, .npz, .zarr, .mtx, .mtx.gz, .mtx.bz2, .csv, .tsv or .txt. "
    "A vector may be a row or a column. The output may be one of the inputs."
)


def _job_options(command: Callable[..., None]) -> Callable[..., None]:
    doubt = "Needed only where a table leaves it in doubt."
    options = (
        click.argument("a"),
        click.argument("b"),
        click.option("-o", "--output", metavar="FILE", help="Default: CSV on standard output."),
        _options.config,
        click.option(
            "--profile",
            metavar="FILE",
            help="Save a trace as .json, or the timeline as .png, .svg or .pdf.",
        ),
        click.option("--decimal", type=click.Choice([".", ","]), help=f"The decimal mark. {doubt}"),
        click.option(
            "--header/--no-header", default=None, help=f"The first row is labels. {doubt}"
        ),
        click.option("--index/--no-index", default=None, help="The same for the first column."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def _flops(a: Any, x: Any, dense: int) -> int:
    """`dense` is for one column."""
    columns = x.size // max(1, a.shape[0] if a.ndim == 2 else 1)
    return int(
        (2 * a.nnz if hasattr(a, "nnz") else dense) * columns * (4 if x.dtype.kind == "c" else 1)
    )


@click.command(epilog=_FORMATS)
@_job_options
def matmul(**files: Any) -> None:
    """Multiply the matrices in files A and B. A may be sparse."""

    def build(a: Any, b: Any) -> Job:
        x = _linalg.matmul(a, b)
        return Job(x, _flops(a, x, 2 * a.shape[-1] * (a.shape[0] if a.ndim == 2 else 1)))

    run(Files(**files), build, square=False)


@click.command("solve-triangular", epilog=_FORMATS)
@_job_options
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

    def build(a: Any, b: Any) -> Job:
        x = _linalg.solve_triangular(a, b, lower=lower, trans=op, unit_diagonal=unit_diagonal)

        def accuracy(solution: Any) -> str:
            with np.errstate(all="ignore"):
                error, columns = triangular_backward_error(a, solution, b, lower, op, unit_diagonal)
            part = f" in the first {columns} columns" if columns < x.size // max(1, len(x)) else ""
            return f"backward error {error:.1e}{part}"

        return Job(x, _flops(a, x, a.shape[0] ** 2), accuracy)

    run(Files(**files), build, square=True)
