"""The command line."""

from graphmgpu._cli._loading import stopping_at_once

with stopping_at_once():
    from graphmgpu._cli._main import main

__all__ = ["main"]
