"""The command `graphmgpu doctor`."""

from pathlib import Path

import click

from graphmgpu._cli import _options
from graphmgpu._cli._loading import loading
from graphmgpu.cluster._description import description_of
from graphmgpu.cluster._reading import read
from graphmgpu.files._replacing import check_place, replacing
from graphmgpu.runtime.dask._progress import stage

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@_options.config
@click.option(
    "--size",
    metavar="N",
    type=click.IntRange(min=1),
    help="The order of the matrices. Default: one that a worker multiplies in about a second.",
)
@click.option("--machine", type=_FILE, help="Write the measured rates, for 'explain --machine'.")
@click.option("--report", type=_FILE, help="Write the output there too, for a bug report.")
def doctor(config: str | None, size: int | None, machine: Path | None, report: Path | None) -> None:
    """Check this machine, and time four operations on 1, 2, 4 ... of its GPUs."""
    with loading():
        from graphmgpu._doctor._examination import examine

    source = read(config)
    outputs = [path for path in (machine, report) if path]
    named = [path.resolve() for path in (*outputs, *([Path(config)] if config else []))]
    if len(set(named)) < len(named):
        raise click.UsageError("give --config, --machine and --report different files")
    for path in outputs:
        check_place(path)
    with stage("measuring") as measuring:
        found = examine(source, size, measuring.report)
    click.echo(found)
    if report:
        _write(report, f"{found}\n")
    if machine and found.hardware:
        _write(machine, description_of(found.hardware))
    if found.failures:
        raise click.ClickException(f"{found.failures} of the checks failed")


def _write(path: Path, text: str) -> None:
    with replacing(path) as new:
        new.write_text(text, encoding="utf-8")
