"""Jobs of a given size whose operands are only imagined."""

import uuid
from functools import partial
from itertools import product
from typing import Any

import dask.array as da

from graphmgpu._cli._options import Kind
from graphmgpu.algorithms._gemm import gemm
from graphmgpu.drivers._basics import cholesky, solve_triangular
from graphmgpu.drivers._eigh import eigh
from graphmgpu.drivers._lu import lu_factor
from graphmgpu.drivers._matrix import drive
from graphmgpu.drivers._polar import polar
from graphmgpu.drivers._qr import qr
from graphmgpu.drivers._splitting import Subset
from graphmgpu.drivers._svd import svd
from graphmgpu.graph._array import as_array
from graphmgpu.graph._layers import data_in
from graphmgpu.kernels._eigen import Problem
from graphmgpu.plan._data import InPlace
from graphmgpu.plan._recording import run
from graphmgpu.program._dtypes import DType
from graphmgpu.program._machine import Machine
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Options
from graphmgpu.program.tiling._dense import for_distribution
from graphmgpu.program.tiling._edges import sizes
from graphmgpu.report._outline import Nowhere
from graphmgpu.runtime.dask._context import Context
from graphmgpu.runtime.dask._graphs import new_graph

#: Their one operand may have any width.
RECTANGULAR = "qr", "svd", "polar"


def imagined_operand(options: Options, shape: tuple[int, int], resident: bool) -> Operand:
    """A matrix where `to_device` leaves it, or on the host."""
    in_host = Operand(InPlace(Nowhere()), shape, options.dtype, False, (0, 1), held=False)
    if not resident:
        return in_host
    name = f"imagined-{uuid.uuid4().hex}"
    chunks = tuple(map(sizes, for_distribution(options, in_host).edges))
    tiles = dict.fromkeys(product([name], *(range(len(axis)) for axis in chunks)))
    data = data_in(new_graph(name, tiles, {}), name)  # type: ignore[arg-type]
    return Operand(data, shape, options.dtype, options.machine.cuda, (0, 1), chunks)


def imagined_job(
    kind: Kind,
    n: int,
    width: int,
    dtype: DType,
    resident: bool,
    machine: Machine,
    tile: int | None = None,
) -> da.Array:
    """On a square matrix. A product and a solve take another of `width` columns, and those that are
    `RECTANGULAR` only that. Of several results, it gives one that needs all of the work.
    """
    options, context = Options(machine, dtype, tile), Context(machine, True, True)
    a, b = (imagined_operand(options, (n, columns), resident) for columns in (n, width))
    if kind == "matmul":
        return as_array(run(kind, options, gemm, a, b))
    drivers: dict[Kind, Any] = {
        "solve-triangular": partial(solve_triangular, lower=True),
        "cholesky": cholesky,
        "lu": lu_factor,
        "qr": qr,
        "eigh": lambda x: eigh(x, problem=Problem(), wanted=Subset(range(n)))[1],
        "svd": svd,
        "polar": lambda x: polar(x)[1],
    }
    operands = [b] if kind in RECTANGULAR else [a, b] if kind == "solve-triangular" else [a]
    return as_array(drive(drivers[kind], operands, context, options, imagined=True)[0])
