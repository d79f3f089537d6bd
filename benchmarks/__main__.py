"""The command."""

import re
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

import click

from benchmarks import building
from benchmarks.cases import CASES
from graphmgpu.backends._discovery import usable_gpu

PARTS = [
    "rates",
    "streaming",
    "largest",
    "plain",
    "spilling",
    "routes",
    "batches",
    "sparse",
    "outgrown",
    "building",
]


def _report(part: str, shrink: int, repeats: int) -> Iterable[str]:
    if part == "building":
        return building.report(64 // shrink, repeats)
    if usable_gpu() is None:
        raise click.ClickException(f"{part} needs a GPU and CuPy; try --only building")
    module = import_module(f"benchmarks.{part}")
    if part == "rates":
        return module.report([case.shrunk(shrink) for case in CASES], repeats)
    return module.report(shrink, repeats)


@click.command()
@click.option("--only", type=click.Choice(PARTS), multiple=True, help="Run this part; repeatable.")
@click.option("--repeats", default=5, show_default=True, type=click.IntRange(min=1))
@click.option(
    "--shrink", default=1, type=click.IntRange(1, 32), help="Divide all sizes, for a smaller GPU."
)
@click.option(
    "--write",
    "page",
    type=click.Path(exists=True, dir_okay=False, writable=True, path_type=Path),
    help="Also replace the marked tables in this page, such as docs/performance.md.",
)
def main(only: tuple[str, ...], repeats: int, shrink: int, page: Path | None) -> None:
    """Time graphmgpu beside its peers, check each result, and print the tables."""
    for name in only or PARTS:
        table = "\n".join(_report(name, shrink, repeats))
        click.echo(table + "\n")
        if page is not None:
            marked = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
            text, found = re.subn(marked, table + "\n", page.read_text(), flags=re.DOTALL)
            if not found:
                raise click.ClickException(
                    f"{page} has no <!-- {name} --> ... <!-- end --> section"
                )
            page.write_text(text)


if __name__ == "__main__":
    main()
