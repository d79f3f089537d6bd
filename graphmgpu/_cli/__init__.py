"""The command line."""

from graphmgpu._cli._main import main

__all__ = ["main"]
