"""Gives a GPU worker its device before it imports the user's script.

A new process imports the script first, and only then does dask set the worker's variables. If the
script touches CUDA, every worker would get the client's first GPU. A script that sets
CUDA_VISIBLE_DEVICES would undo an earlier setting too, so CUDA is also initialized at once. Its
context takes half a second, so a thread makes that beside the imports.

Python offers no hook that runs so early. But it unpickles the process's name before it imports the
script, so the name carries the code. That code can use only the standard library, since
`sys.path` is not yet the parent's.
"""

from collections.abc import MutableMapping
from typing import Any

from distributed import nanny
from distributed.process import AsyncProcess

from graphmgpu.backends._driver import LIBRARY

#: A nanny whose environment has this variable starts its worker in that way, and restarts it so.
_MARK = "GRAPHMGPU_GPU_WORKER"

_FIRST = f"""
import contextlib, ctypes, os, threading

os.environ.update(variables)
with contextlib.suppress(OSError):  # the worker reports later why it cannot use its GPU
    cuda = ctypes.CDLL({LIBRARY!r})
    if not cuda.cuInit(0) and variables[{_MARK!r}] == "context":
        arguments = ctypes.byref(ctypes.c_void_p()), 0
        threading.Thread(target=cuda.cuDevicePrimaryCtxRetain, args=arguments, daemon=True).start()
"""


class _Name(str):
    variables: dict[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        names = {"code": _FIRST, "variables": self.variables, "name": str(self)}
        return eval, ("exec(code) or name", names)


def _new_process(*, target: Any, name: str, **options: Any) -> AsyncProcess:
    if _MARK in (variables := target.keywords["env"]):
        name = _Name(name)
        name.variables = variables
    return AsyncProcess(target=target, name=name, **options)


def set_before_imports(environment: MutableMapping[str, str], makes_context: bool) -> None:
    """`environment` is a nanny's. Other nannies work as before."""
    environment[_MARK] = "context" if makes_context else "device"
    vars(nanny)["AsyncProcess"] = _new_process
