"""The command itself, and its subcommands that show what a cluster does."""

import warnings
from concurrent.futures import CancelledError
from typing import Any, get_args

import click
import numpy as np
from distributed import KilledWorker

from graphmgpu._cli import _cluster, _doctor, _jobs, _options
from graphmgpu._cli._loading import loading
from graphmgpu._cli._options import Kind
from graphmgpu.cluster._cluster import Cluster
from graphmgpu.cluster._description import described
from graphmgpu.runtime.dask._context import context_of

_DTYPES = "float32", "float64", "complex64", "complex128"


class _BadInput(click.ClickException):
    exit_code = 2


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines()) or type(error).__name__


class _Commands(click.Group):
    """Reports every expected failure as one line, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(
                f"Note: {message}", err=True
            )
            try:
                return super().invoke(ctx)
            except (click.exceptions.Exit, click.Abort, BrokenPipeError):
                raise
            except KeyboardInterrupt:
                click.echo("Stopped.", err=True)
                ctx.exit(130)
            except (np.linalg.LinAlgError, RuntimeError, KilledWorker, CancelledError) as error:
                raise click.ClickException(_one_line(error)) from None
            except (ValueError, TypeError, MemoryError, OSError, ImportError) as error:
                raise _BadInput(_one_line(error)) from None
            except click.exceptions.NoArgsIsHelpError:
                raise
            except click.UsageError as error:
                raise _BadInput(error.format_message()) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="graphmgpu")
def main() -> None:
    """Matmul, triangular solves and factorizations on GPUs, as dask task graphs."""


for _command in _jobs.COMMANDS:
    main.add_command(_command)
main.add_command(_cluster.cluster)
main.add_command(_doctor.doctor)


@main.command()
@_options.config
def topology(config: str | None) -> None:
    """Show the devices, and each route between workers with its reason and measured rate."""
    with loading():
        from graphmgpu.api import _topology

    with Cluster(config):
        click.echo(_topology.topology())


@main.command()
@click.argument("job", type=click.Choice(get_args(Kind)))
@click.option("--size", metavar="N", type=click.IntRange(min=1), required=True, help="A's rows.")
@click.option(
    "--width",
    metavar="N",
    type=click.IntRange(min=1),
    help="B's columns, or A's for qr, svd and polar. Default: --size.",
)
@click.option("--dtype", type=click.Choice(_DTYPES), default="float64", show_default=True)
@click.option(
    "--operands",
    type=click.Choice(["devices", "host"]),
    default="devices",
    show_default=True,
    help="Where A, B and the result are.",
)
@click.option("--tile", metavar="N", type=click.IntRange(min=1), help="The side of a tile.")
@click.option("--machine", metavar="FILE", help="A machine described in YAML; nothing is started.")
@click.option(
    "--workers",
    metavar="N",
    type=click.IntRange(min=1),
    help="Predict for N workers of --machine, or else for N H100s on PCIe 5; nothing is started.",
)
@_options.config
def explain(
    job: Kind,
    size: int,
    width: int | None,
    dtype: str,
    operands: str,
    tile: int | None,
    machine: str | None,
    workers: int | None,
    config: str | None,
) -> None:
    """Predict a job's time, memory and bytes, on a described machine or on this one."""
    if (machine or workers) and config:
        raise click.UsageError(f"give either --{'machine' if machine else 'workers'} or --config")
    if width and job in ("cholesky", "lu", "eigh"):
        raise click.UsageError(f"{job} has no B; leave out --width")
    with loading():
        from graphmgpu._cli._imagined import imagined_job
        from graphmgpu.report._explanation import on_described
        from graphmgpu.report._measuring import hardware_of

    if machine or workers:
        hardware = described(machine or {}, **({"workers": workers} if workers else {}))
    else:
        with Cluster(config) as cluster:
            hardware = hardware_of(cluster.client, context_of(cluster.client))[1]
    shape = size, width or size
    x = imagined_job(job, *shape, np.dtype(dtype), operands == "devices", hardware.machine, tile)
    click.echo(on_described(x, hardware, tile_again=False))


@main.command()
@_options.config
@click.option(
    "--size",
    metavar="N",
    type=click.IntRange(min=1),
    help="The order of the matrices. Default: 16384 on GPUs and 2048 on the CPU, if that fits.",
)
def demo(config: str | None, size: int | None) -> None:
    """Run a product and a solve, check them, and print their rates."""
    with loading():
        from graphmgpu import _demo

    with Cluster(config) as cluster:
        n = size or _demo.default_size(cluster.client)
        click.echo(f"{cluster}; float64, n = {n}, operands on the devices")
        for name in "matmul", "solve_triangular":
            outcome = _demo.run(name, _demo.JOBS[name](n))
            rate = outcome.flops / outcome.seconds / 1e9
            speed = f"{rate / 1000:7.1f} TFLOP/s" if rate >= 1000 else f"{rate:7.1f} GFLOP/s"
            click.echo(f"{name:<17}{outcome.seconds:8.3f} s {speed}   error {outcome.error:.1e}")
            if not outcome.correct:
                raise click.ClickException(f"{name} gave a wrong result")
