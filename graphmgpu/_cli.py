"""The command line."""

import warnings
from typing import Any

import click

from graphmgpu import _demo
from graphmgpu.api import _topology
from graphmgpu.cluster._cluster import Cluster
from graphmgpu.cluster._settings import ConfigError


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    """Reports every expected failure as one line, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(
                f"Note: {message}", err=True
            )
            try:
                return super().invoke(ctx)
            except (ConfigError, MemoryError) as error:
                raise _BadInput(str(error)) from None
            except click.UsageError as error:
                raise _BadInput(error.format_message()) from None


@click.group(cls=_Commands)
@click.version_option(package_name="graphmgpu")
def main() -> None:
    """Blocked matmul and triangular solves on GPUs, as dask task graphs."""


_config = click.option(
    "--config", metavar="FILE", help="Cluster settings in YAML. Default: every GPU."
)


@main.command()
@_config
def topology(config: str | None) -> None:
    """Show the devices, and each route between workers with its reason and measured rate."""
    with Cluster(config):
        click.echo(_topology.topology())


@main.command()
@_config
@click.option(
    "--size",
    metavar="N",
    type=click.IntRange(min=1),
    help="The order of the matrices. Default: 16384 on GPUs and 2048 on the CPU, if that fits.",
)
def demo(config: str | None, size: int | None) -> None:
    """Run a product and a solve, check them, and print their rates."""
    with Cluster(config) as cluster:
        n = size or _demo.default_size(cluster.client)
        click.echo(f"{cluster}; float64, n = {n}, operands on the devices")
        for outcome in _demo.run(cluster.client, n):
            rate = outcome.flops / outcome.seconds / 1e9
            speed = f"{rate / 1000:7.1f} TFLOP/s" if rate >= 1000 else f"{rate:7.1f} GFLOP/s"
            click.echo(
                f"{outcome.name:<17}{outcome.seconds:8.3f} s {speed}   error {outcome.error:.1e}"
            )
            if not outcome.correct:
                raise click.ClickException(f"{outcome.name} gave a wrong result")
