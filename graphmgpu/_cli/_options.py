"""Options that several commands take."""

import click

config = click.option(
    "--config", metavar="FILE", help="Cluster settings in YAML. Default: every GPU."
)
