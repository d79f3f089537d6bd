"""What the commands take as options and arguments."""

from typing import Literal

import click

#: The jobs that can be explained.
Kind = Literal["matmul", "solve-triangular", "cholesky", "lu", "qr", "eigh", "svd", "polar"]

config = click.option(
    "--config", metavar="FILE", help="Cluster settings in YAML. Default: every GPU."
)
