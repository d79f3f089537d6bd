"""The command line."""

import atexit
import gc

from graphmgpu._cli._loading import loading

with loading():
    from graphmgpu._cli._main import main

# The last collections would search every module, only to free memory that the system takes back.
atexit.register(gc.freeze)

__all__ = ["main"]
