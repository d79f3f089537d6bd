"""Makes a worker ignore Ctrl-C, and gives it its GPU, before it imports the user's script.

A new process imports the script first, and only then does dask set the worker's variables. If the
script touches CUDA, every worker would get the client's first GPU. A script that sets
CUDA_VISIBLE_DEVICES would undo an earlier setting too, so CUDA is also initialized at once. Its
context takes half a second, so a thread makes that beside the imports.

Python offers no hook that runs so early. But it unpickles the process's name before it imports the
script, so the name carries the code. That code can use only the standard library, since
`sys.path` is not yet the parent's.
"""

import signal
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from distributed import nanny
from distributed.process import AsyncProcess
from distributed.utils import get_mp_context

from graphmgpu.backends._driver import LIBRARY

#: A nanny whose environment has this variable starts its worker in that way, and restarts it so.
_MARK = "GRAPHMGPU_WORKER"

_FIRST = """
import signal

signal.signal(signal.SIGINT, signal.SIG_IGN)
if hasattr(signal, "pthread_sigmask"):
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
"""

_ON_GPU = f"""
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
        code = _FIRST if self.variables[_MARK] == "cpu" else _FIRST + _ON_GPU
        names = {"code": code, "variables": self.variables, "name": str(self)}
        return eval, ("exec(code) or name", names)


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """A thread that starts in the block inherits this, and so does a process that it spawns, which
    is then safe while Python itself starts. A fork server would pass it on to the user's processes.
    """
    if not hasattr(signal, "pthread_sigmask") or get_mp_context().get_start_method() != "spawn":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _new_process(*, target: Any, name: str, **options: Any) -> AsyncProcess:
    if _MARK not in (variables := target.keywords["env"]):
        return AsyncProcess(target=target, name=name, **options)
    name = _Name(name)
    name.variables = variables
    with _ctrl_c_blocked():
        return AsyncProcess(target=target, name=name, **options)


def cpu_environment() -> dict[str, str]:
    """For the nanny of a worker that has no GPU."""
    vars(nanny)["AsyncProcess"] = _new_process
    return {_MARK: "cpu"}


def set_before_imports(environment: MutableMapping[str, str], makes_context: bool) -> None:
    """`environment` is a nanny's. Other nannies work as before."""
    environment[_MARK] = "context" if makes_context else "device"
    vars(nanny)["AsyncProcess"] = _new_process
