"""Matmul, triangular solves and factorizations on GPUs, as dask task graphs.

The names in ``__all__`` are the public interface. Everything else may change.
"""

from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning

from graphmgpu.api._arrays import add_diagonal, asarray, from_function, wait
from graphmgpu.api._backward_error import backward_error
from graphmgpu.api._batches import map_batches
from graphmgpu.api._contractions import einsum, tensordot
from graphmgpu.api._data import host_empty, to_device, to_numpy
from graphmgpu.api._decompositions import qr, svd
from graphmgpu.api._determinants import det, slogdet
from graphmgpu.api._factorizations import cho_factor, cho_solve, cholesky, lu_factor, lu_solve
from graphmgpu.api._files import load, save
from graphmgpu.api._least_squares import lstsq
from graphmgpu.api._linalg import gemm, matmul, solve_triangular
from graphmgpu.api._preconditioners import preconditioner
from graphmgpu.api._reports import explain, profile
from graphmgpu.api._sparse import LocalTriangularSolver, TriangularSolver
from graphmgpu.api._systems import inv, solve
from graphmgpu.api._topology import topology
from graphmgpu.arrays import _protocols  # noqa: F401  (it gives Array NumPy's functions)
from graphmgpu.cluster._cluster import Cluster
from graphmgpu.cluster._settings import ConfigError
from graphmgpu.graph._array import Array

__version__ = "0.1.0"  # the build reads it from this line

__all__ = [
    "Array",
    "Cluster",
    "ConfigError",
    "LinAlgError",
    "LinAlgWarning",
    "LocalTriangularSolver",
    "TriangularSolver",
    "add_diagonal",
    "asarray",
    "backward_error",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "det",
    "einsum",
    "explain",
    "from_function",
    "gemm",
    "host_empty",
    "inv",
    "load",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "map_batches",
    "matmul",
    "preconditioner",
    "profile",
    "qr",
    "save",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "tensordot",
    "to_device",
    "to_numpy",
    "topology",
    "wait",
]
