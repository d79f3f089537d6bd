"""Matmul, triangular solves and factorizations on GPUs, as dask task graphs.

The names in ``__all__`` are the public interface. Everything else may change. Each is imported when
it is first used, so that a script loads only what it needs, and its workers load none of them.
"""

from typing import TYPE_CHECKING, Any

from graphmgpu._imports import import_arrays, imported

if TYPE_CHECKING:
    from numpy.linalg import LinAlgError
    from scipy.linalg import LinAlgWarning

    from graphmgpu.api._arrays import add_diagonal, asarray, from_function, wait
    from graphmgpu.api._backward_error import backward_error
    from graphmgpu.api._batches import map_batches
    from graphmgpu.api._contractions import einsum, tensordot
    from graphmgpu.api._data import host_empty, to_device, to_numpy
    from graphmgpu.api._decompositions import polar, qr, svd, svdvals
    from graphmgpu.api._determinants import det, slogdet
    from graphmgpu.api._eigenvalues import eigh, eigvalsh
    from graphmgpu.api._factorizations import (
        cho_factor,
        cho_inverse,
        cho_solve,
        cholesky,
        lu_factor,
        lu_solve,
    )
    from graphmgpu.api._files import load, save
    from graphmgpu.api._iterative import bicgstab, cg, gmres
    from graphmgpu.api._leading import eigsh
    from graphmgpu.api._least_squares import lstsq
    from graphmgpu.api._linalg import gemm, matmul, solve_triangular
    from graphmgpu.api._matrix_functions import expm, hermitian_function, pinv
    from graphmgpu.api._preconditioners import preconditioner
    from graphmgpu.api._reports import explain, profile
    from graphmgpu.api._sparse import LocalTriangularSolver, TriangularSolver
    from graphmgpu.api._sparse_matrix import SparseMatrix
    from graphmgpu.api._systems import inv, solve
    from graphmgpu.api._topology import topology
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
    "SparseMatrix",
    "TriangularSolver",
    "add_diagonal",
    "asarray",
    "backward_error",
    "bicgstab",
    "cg",
    "cho_factor",
    "cho_inverse",
    "cho_solve",
    "cholesky",
    "det",
    "eigh",
    "eigsh",
    "eigvalsh",
    "einsum",
    "explain",
    "expm",
    "from_function",
    "gemm",
    "gmres",
    "hermitian_function",
    "host_empty",
    "inv",
    "load",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "map_batches",
    "matmul",
    "pinv",
    "polar",
    "preconditioner",
    "profile",
    "qr",
    "save",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "to_device",
    "to_numpy",
    "topology",
    "wait",
]

_MODULES = {
    "numpy.linalg": "LinAlgError",
    "scipy.linalg": "LinAlgWarning",
    "graphmgpu.api._arrays": "add_diagonal asarray from_function wait",
    "graphmgpu.api._backward_error": "backward_error",
    "graphmgpu.api._batches": "map_batches",
    "graphmgpu.api._contractions": "einsum tensordot",
    "graphmgpu.api._data": "host_empty to_device to_numpy",
    "graphmgpu.api._decompositions": "polar qr svd svdvals",
    "graphmgpu.api._determinants": "det slogdet",
    "graphmgpu.api._eigenvalues": "eigh eigvalsh",
    "graphmgpu.api._factorizations": "cho_factor cho_inverse cho_solve cholesky lu_factor lu_solve",
    "graphmgpu.api._files": "load save",
    "graphmgpu.api._iterative": "bicgstab cg gmres",
    "graphmgpu.api._leading": "eigsh",
    "graphmgpu.api._least_squares": "lstsq",
    "graphmgpu.api._linalg": "gemm matmul solve_triangular",
    "graphmgpu.api._matrix_functions": "expm hermitian_function pinv",
    "graphmgpu.api._preconditioners": "preconditioner",
    "graphmgpu.api._reports": "explain profile",
    "graphmgpu.api._sparse": "LocalTriangularSolver TriangularSolver",
    "graphmgpu.api._sparse_matrix": "SparseMatrix",
    "graphmgpu.api._systems": "inv solve",
    "graphmgpu.api._topology": "topology",
    "graphmgpu.cluster._cluster": "Cluster",
    "graphmgpu.cluster._settings": "ConfigError",
    "graphmgpu.graph._array": "Array",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:  # or every misspelt name would pass

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'graphmgpu' has no attribute {name!r}")
        if name == "Array":
            import_arrays()
        globals()[name] = value = getattr(imported(_HOMES[name]), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
