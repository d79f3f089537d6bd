"""The command."""

import re
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

import click

from benchmarks import DETAILS, building
from benchmarks.cases import CASES, SYMMETRIC
from graphmgpu.backends._discovery import usable_gpu

ON_GPU = [
    *(
        "emulation",
        "rates",
        "symmetric",
        "streaming",
        "largest",
        "plain",
        "spilling",
        "routes",
        "batches",
    ),
    *("sparse", "outgrown", "factorizations", "least_squares", "eigen", "small", "files"),
    *("untuned", "elementwise", "scripts", "wide"),
    *("programs", "gaussian_process", "streamed_lstsq", "preconditioned", "iterative"),
    *("profiling", "predictions"),
]
PARTS = [*ON_GPU, "loading", "building", "scheduling", "starting"]
PARTS += ["scaling", "any_size", "paced"]


def _report(part: str, shrink: int, repeats: int) -> Iterable[str]:
    if part == "building":
        return building.report(64 // shrink, repeats)
    if part in ON_GPU and usable_gpu() is None:
        raise click.ClickException(f"{part} needs a GPU and CuPy; try --only building")
    if cases := {"rates": CASES, "symmetric": SYMMETRIC}.get(part):
        shrunk = [case.shrunk(shrink) for case in cases]
        return import_module("benchmarks.rates").report(shrunk, repeats)
    return import_module(f"benchmarks.{part}").report(shrink, repeats)


@click.command()
@click.option("--only", type=click.Choice(PARTS), multiple=True, help="Run this part; repeatable.")
@click.option("--repeats", default=5, show_default=True, type=click.IntRange(min=1))
@click.option(
    "--shrink", default=1, type=click.IntRange(1, 32), help="Divide all sizes, for a smaller GPU."
)
@click.option(
    "--write",
    "pages",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, writable=True, path_type=Path),
    help="Also replace the marked tables in this page, such as docs/performance.md; repeatable.",
)
def main(only: tuple[str, ...], repeats: int, shrink: int, pages: tuple[Path, ...]) -> None:
    """Time graphmgpu beside its peers, check each result, and print the tables."""
    for name in only or PARTS:
        table = "\n".join(_report(name, shrink, repeats))
        click.echo(table + "\n")
        marked = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
        homes = [page for page in pages if marked.search(page.read_text())]
        if pages and not homes:
            click.echo(f"No page has a <!-- {name} --> section, so this is not written.", err=True)
        summary = table.partition(DETAILS)[0].rstrip() + "\n"
        for page in homes:
            page.write_text(marked.sub(summary, page.read_text(), count=1))


if __name__ == "__main__":
    main()
