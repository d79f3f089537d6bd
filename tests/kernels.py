"""Compiles every CUDA kernel for the oldest and the newest architecture. It needs no GPU.

The package's own launchers run with a `cupy.RawModule` that only takes note of what they ask for.
So the sources, the options and the names of the instances are those that a GPU would get.
"""

import ctypes
import re
import sys
import time
from collections import defaultdict
from importlib.resources import files
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import get_args, get_type_hints
from unittest.mock import Mock, patch

import cupy
import numpy as np
from chains_of_kernels import chains
from cupy._core.core import _get_cccl_include_options
from cupy.cuda import compiler, nvrtc
from cupy_backends.cuda import libs

from graphmgpu.backends._cuda import _kernels, _lending, _panel_lu
from graphmgpu.backends._cuda._elementwise import _source
from graphmgpu.backends._cuda._int8 import _kernels as int8
from graphmgpu.backends._cuda._sparse import _factor, _incomplete, _levels, _product
from graphmgpu.backends._cuda._two_stage import _kernels as two_stage
from graphmgpu.backends._cuda._vectors import _kernels as vectors
from graphmgpu.backends._cuda._vectors._source import source_of
from graphmgpu.backends._discovery import oldest_capability
from graphmgpu.backends._sparse._base import Rows
from graphmgpu.iterative import _goal, _recurrences
from graphmgpu.program.sparse._kernels import Launch
from graphmgpu.program.tiling._two_stage import Blocking

CUPY = Path(cupy.__file__).parent
FLOATS = [*map(np.dtype, "fdFD")]
WHOLE = [*map(np.dtype, "?bhiq")]
DENSE = {
    "substitute": FLOATS[:2],
    "small_solve": FLOATS,
    "exact_gemm": WHOLE,
    "column_squares": FLOATS,
    "mirror": FLOATS + WHOLE,
    "note_failures": FLOATS[:2],
    "row_order": FLOATS[:2],
    "scan": FLOATS + WHOLE,
    "move_rows": FLOATS + WHOLE,
}


def launch_loops():
    """Between them, these loops have every kind of statement. Each is a compilation."""
    first, *_, last = _recurrences._bicgstab_loops(False)[1]
    with patch.object(vectors, "_resident_blocks", return_value=1):
        for dtype in FLOATS:
            vectors._kernel(0, "project", dtype)  # its module has all kernels of Gram-Schmidt
            vectors._kernel(0, "product_loop", dtype, source_of(first, True))
        for dtype in FLOATS[1:3]:
            for loop in last, *_goal._SIZES:
                vectors._kernel(0, "plain_loop", dtype, source_of(loop, False))


def launch_everything():
    for name, dtypes in DENSE.items():
        for dtype in dtypes:
            _kernels._kernel(name, dtype)
    for dtype in WHOLE[2:]:
        _kernels._kernel("exact_gemm", dtype, from_int8=True)
    for name, dtype in product(("find_exponents", "scale_columns"), FLOATS):
        _kernels._kernel(name, dtype, file="scale_columns")
    for dtype in FLOATS:
        _panel_lu.compiled(dtype)
        int8.converter("survey", dtype)  # its module has all kernels of the conversion
        for moduli in (7, 14, 20) if dtype.char in "dD" else (7, 12):
            int8.joiner(dtype, moduli)
    for name, dtype in product(("panel_qr", "chase_bulges"), FLOATS):
        two_stage.band_kernel(name, dtype, Blocking.of(2**15, dtype).width)
    two_stage.secular_kernels()
    for is_complex in False, True:
        int8.guard("decide", is_complex)  # its module has all kernels of the guard
        int8.reducer(is_complex)
    _levels._kernel("find_levels")  # its module has all kernels of the analysis
    kinds = get_args(get_type_hints(Launch)["kernel"])
    for kind, values, dtype in product(kinds, FLOATS, FLOATS):
        if np.can_cast(values, dtype):
            with patch.object(_factor, "choose_launch", return_value=Launch(kind, 1, 1)):
                _factor.CudaPattern.launch(Mock(_launches={}), 1, values, dtype)
    for dtype in *FLOATS, np.dtype(np.int64):
        x = np.ones((1, 1), dtype)
        _product.multiply(Rows(x, x, x), x, x, x)
    with patch.object(_incomplete, "rows_by_level", return_value=(None, [0])):
        for kind, dtype in product(("ilu0", "ic0"), FLOATS):
            with patch.object(cupy, "full", return_value=[0]):
                _incomplete.factor(kind, Rows(*[np.ones(1, dtype)] * 3), None, Mock(n=0))
    launch_loops()
    with patch.dict(vars(libs), cublas=Mock(), cusolver=Mock()):  # which would be a gigabyte more
        from graphmgpu.backends._cuda import _cusolver
    # CuPy writes the code around these only for a device, so a kernel of one entry stands for it.
    for kernel in vars(_cusolver).values():
        if isinstance(kernel, cupy.ElementwiseKernel):
            code = (
                "#include <cupy/complex.cuh>\ntemplate <typename T> "
                f"__global__ void {kernel.name}(T& a, bool* found, int* status) "
                f"{{ {kernel.operation}; }}"
            )
            types = "float", "double", "complex<float>", "complex<double>"
            names = [f"{kernel.name}<{each}>" for each in types]
            cupy.RawModule(code=code, options=(), name_expressions=names)
    name, operation = _lending._compare.name, _lending._compare.operation
    code = f"template <typename T> __global__ void {name}(T a, T b, int* found) {{ {operation}; }}"
    cupy.RawModule(code=code, options=(), name_expressions=[f"{name}<unsigned long long>"])


def requests():
    """The instances that are asked of each source with its options."""
    found = defaultdict(set)

    def note(code, options, name_expressions):
        found[code, options].update(name_expressions)
        return SimpleNamespace(get_function=Mock())

    with patch.object(cupy, "RawModule", note):
        launch_everything()
    entries = {"map_entries"}, {"fold_entries", "fold_splits"}
    for chain in chains([np.dtype(complex)]):
        found[_source.source_of(chain), _source.OPTIONS] = entries[len(chain.links) == 1]
    return found


def left_out(instances):
    sources = (path.read_text() for path in files("graphmgpu").rglob("*.cu"))
    pattern = r"__global__(?:\s+void|\s+__\w+__\(.*?\))+\s+(\w+)"
    defined = {name for source in sources for name in re.findall(pattern, source)}
    return defined - {instance.partition("<")[0] for instance in instances}


def main():
    for library in CUPY.parent.glob("nvidia/cuda_nvrtc/lib/libnvrtc.so.*"):
        ctypes.CDLL(library)  # CuPy looks for it only in an environment's own packages
    headers = *_get_cccl_include_options(), f"-I{CUPY / '_core/include'}"
    headers += (f"-I{CUPY.parent / 'nvidia/cuda_runtime/include'}",)
    asked, version = requests(), nvrtc.getVersion()
    instances = set().union(*asked.values())
    if missing := left_out(instances | {"hopper_products"}):  # which is compiled below
        sys.exit(f"add these kernels to launch_everything: {', '.join(sorted(missing))}")
    assert all(int8.hopper_binary(each).startswith(b"\x7fELF") for each in (False, True))
    oldest = "{}{}".format(*oldest_capability(version[0]))
    for architecture in oldest, compiler._get_max_compute_capability():
        start = time.perf_counter()
        for (code, options), names in asked.items():
            # CuPy adds these options as it compiles for the current device.
            added = "--device-as-default-execution-space", f"-arch=sm_{architecture}"
            program = compiler._NVRTCProgram(code, name_expressions=[*names], method="cubin")
            binary, compiled = program.compile(headers + options + added)
            assert binary.startswith(b"\x7fELF")
            assert compiled.keys() == names
        seconds = time.perf_counter() - start
        compiled_by = "NVRTC {}.{}".format(*version)
        print(f"sm_{architecture}: {len(instances)} instances in {seconds:.0f} s, by {compiled_by}")


if __name__ == "__main__":
    main()
