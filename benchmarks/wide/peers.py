"""The peers' side of a job. As a script, it does one from files to a file, as a command would.

`python -m benchmarks.wide.peers XP JOB OUT FILES...` takes the module of the arrays first.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from benchmarks.wide.jobs import JOBS, Job


class Peer(NamedTuple):
    name: str
    call: Callable[..., Any]
    #: From an array of any library or a SciPy matrix, with no copy if it is on the device.
    take: Callable[[Any], Any]
    give: Callable[[Any], Any]  # as a NumPy array


def on_host(x: Any) -> Any:
    return x.get() if hasattr(x, "get") and "cupy" in type(x).__module__ else x


def _numpy_like(xp: Any, job: Job) -> Peer:
    name = "scipy" if xp is np else "cupyx.scipy"

    def take(x: Any) -> Any:
        is_sparse = hasattr(x, "nnz")
        return import_module(f"{name}.sparse").csr_matrix(x) if is_sparse else xp.asarray(x)

    if job.cupy:
        for part in "linalg", "sparse.linalg":
            import_module(f"{name}.{part}")
        return Peer(xp.__name__, partial(job.cupy, xp, sys.modules[name]), take, on_host)
    assert job.portable
    return Peer(xp.__name__, partial(job.portable, xp), take, on_host)


def peers_of(xp: Any, job: Job) -> Iterator[Peer]:
    """The first computes with `xp`."""
    yield _numpy_like(xp, job)
    if (call := job.torch or job.portable) and find_spec("torch"):
        import torch

        take = partial(torch.as_tensor, device="cpu" if xp is np else "cuda")
        yield Peer("torch", partial(call, torch), take, lambda x: x.numpy(force=True))


if __name__ == "__main__":
    module, job_name, out, *files = sys.argv[1:]
    peer = _numpy_like(import_module(module), JOBS[job_name])
    np.save(out, peer.give(peer.call(*(peer.take(np.load(file)) for file in files))))
