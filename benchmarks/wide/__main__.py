"""The command."""

import click

from benchmarks.wide.jobs import JOBS
from benchmarks.wide.running import COUNT, report


@click.command()
@click.option("--seed", type=click.IntRange(min=0), help="By default a new one.")
@click.option("--job", "names", multiple=True, type=click.Choice([*JOBS]), help="Repeatable.")
@click.option("--count", default=COUNT, show_default=True, type=click.IntRange(min=1))
@click.option("--shrink", default=1, type=click.IntRange(min=1), help="Divide all sizes.")
@click.option("--repeats", default=2, show_default=True, type=click.IntRange(min=1))
def main(seed: int | None, names: tuple[str, ...], count: int, shrink: int, repeats: int) -> None:
    """Time jobs that are drawn from a seed. With no GPU, the peer is NumPy."""
    for line in report(shrink, repeats, seed, count, names):
        click.echo(line)


if __name__ == "__main__":
    main()
