"""The command."""

import re
from pathlib import Path

import click

from benchmarks import building
from benchmarks.cases import CASES
from graphmgpu.backends._discovery import usable_gpu


@click.command()
@click.option("--only", type=click.Choice(["rates", "building"]), help="Run one part.")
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
def main(only: str | None, repeats: int, shrink: int, page: Path | None) -> None:
    """Time graphmgpu beside cuBLAS and dask.array, check each result, and print the tables."""
    parts = {"building": building.report(64 // shrink, repeats)}
    if only != "building":
        if usable_gpu() is None:
            raise click.ClickException("the rates need a GPU and CuPy; try --only building")
        from benchmarks import rates

        parts["rates"] = rates.report([case.shrunk(shrink) for case in CASES], repeats)
    for name in [only] if only else parts:
        table = "\n".join(parts[name])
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
