"""Matmul, triangular solves and factorizations on GPUs, as dask task graphs.

The names in ``__all__`` are the public interface. Everything else may change.
"""

from graphmgpu.api._batches import map_batches
from graphmgpu.api._data import host_empty, to_device, to_numpy
from graphmgpu.api._files import load, save
from graphmgpu.api._linalg import gemm, matmul, solve_triangular
from graphmgpu.api._measures import backward_error, slogdet
from graphmgpu.api._reports import explain, profile
from graphmgpu.api._sparse import LocalTriangularSolver, TriangularSolver
from graphmgpu.api._systems import cho_solve, cholesky, inv, lu_factor, lu_solve, solve
from graphmgpu.api._topology import topology
from graphmgpu.cluster._cluster import Cluster
from graphmgpu.cluster._settings import ConfigError

__all__ = [
    "Cluster",
    "ConfigError",
    "LocalTriangularSolver",
    "TriangularSolver",
    "backward_error",
    "cho_solve",
    "cholesky",
    "explain",
    "gemm",
    "host_empty",
    "inv",
    "load",
    "lu_factor",
    "lu_solve",
    "map_batches",
    "matmul",
    "profile",
    "save",
    "slogdet",
    "solve",
    "solve_triangular",
    "to_device",
    "to_numpy",
    "topology",
]
