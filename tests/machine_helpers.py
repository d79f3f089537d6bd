"""Programs on a machine with several cards, which exists only as stand-ins for NVML and CUDA.

dask, dask-cuda and all of graphmgpu but its kernels are the real ones. The stand-ins are in the
folder `stand_ins`, which those programs have on their path.
"""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from uuid import NAMESPACE_OID, uuid5

import pytest
from nvml_helpers import GIB, Card

_TESTS = Path(__file__).parent

_PREAMBLE = """
import os, sys
import cupy, dask, numpy as np, stand_in_cupy, stand_in_driver as cuda
import graphmgpu as gm

SMALL = {"backend": "cuda", "memory": {"device": "64 MiB"}, "dashboard": "off"}

def place():
    "The name of this thread's device."
    return cuda.current().name

def quickly():
    "Workers need not import the libraries again."
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    from distributed.utils import get_mp_context
    get_mp_context().set_forkserver_preload(["graphmgpu.cluster._cluster", "dask_cuda", "cupy"])
"""


def card(name, memory=4 * GIB, **facts):
    return Card(f"GPU-{uuid5(NAMESPACE_OID, name)}", memory, name=name, **facts)


def mig_slice(name, memory=2 * GIB):
    return Card(f"MIG-{uuid5(NAMESPACE_OID, name)}", memory, name=name)


class Machine:
    def __init__(self, folder, *cards, order=None):
        """`order` has the indices of the cards as CUDA numbers them."""
        self.folder = folder
        order = order or [*range(len(cards))]
        described = {"cards": [*map(asdict, cards)], "order": order}
        (folder / "machine.json").write_text(json.dumps(described))
        paths = [_TESTS / "stand_ins", _TESTS, _TESTS.parent, os.environ.get("PYTHONPATH", "")]
        if not find_spec("dask_cuda"):
            paths.append(Path(sys.prefix) / "cuda12")
            if not (paths[-1] / "dask_cuda").is_dir():
                pytest.skip("needs dask-cuda, which 'make kernels' installs")
        ours = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "GRAPHMGPU_TEST_MACHINE": folder}
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith("CUDA_")} | ours

    def run(self, script, **variables):
        """The lines that a script prints."""
        (path := self.folder / "script.py").write_text(_PREAMBLE + textwrap.dedent(script))
        options = {"env": self.variables | variables, "text": True, "timeout": 200}
        done = subprocess.run([sys.executable, path], capture_output=True, **options)
        print(done.stderr)
        assert done.returncode == 0, done.stdout
        return done.stdout.splitlines()
