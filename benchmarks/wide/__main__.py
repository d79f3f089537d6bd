"""The command."""

import click

from benchmarks.wide.jobs import JOBS
from benchmarks.wide.running import COUNT, report


@click.command()
@click.option("--seed", type=click.IntRange(min=0), help="By default a new one.")
@click.option(
    "--job",
    "names",
    multiple=True,
    type=click.Choice([*JOBS]),
    help="Run only this job's draws; repeatable.",
)
@click.option(
    "--count",
    default=COUNT,
    show_default=True,
    type=click.IntRange(min=1),
    help="So many jobs are drawn, each kind in turn.",
)
@click.option("--shrink", default=1, type=click.IntRange(min=1), help="Divide all sizes.")
@click.option(
    "--repeats", default=2, show_default=True, type=click.IntRange(min=1), help="Warm runs of each."
)
def main(seed: int | None, names: tuple[str, ...], count: int, shrink: int, repeats: int) -> None:
    """Time jobs that are drawn from a seed. With no GPU, the peer is NumPy and the device the CPU.

    Each job runs with operands on the device, and again from NumPy, from files, on a cluster or by
    the command. "by NumPy" means that NumPy's function was called on our arrays.
    """
    if missing := {*names} - {*[*JOBS][:count]}:
        raise click.UsageError(f"--count {count} draws no {min(missing)!r}; raise it")
    for line in report(shrink, repeats, seed, count, names):
        click.echo(line)


if __name__ == "__main__":
    main()
