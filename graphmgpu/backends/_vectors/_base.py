"""What iterative solvers ask of a device. `iterative._gmres` describes the Gram-Schmidt table."""

from collections.abc import Callable, Mapping
from typing import Protocol

from graphmgpu.backends._base import Allocator, Tile
from graphmgpu.backends._sparse._base import SlicedRows
from graphmgpu.iterative._loops import Loop
from graphmgpu.program._dtypes import DType


class VectorKernels(Protocol):
    """All arrays are contiguous. Scalars and sums are in double precision. The kernels share their
    scratch, so all must run on one stream.
    """

    def launcher(
        self, loop: Loop, vectors: Mapping[str, Tile], scalars: Tile, a: SlicedRows | None
    ) -> Callable[[], None]:
        """A function that runs the loop. Without `a`, its product must have been made before."""

    def project(self, basis: Tile, sums: Tile) -> None:
        """The dot products of all rows of `basis` with its last but one, and with its last."""

    def substitute(self, table: Tile, column: int) -> None:
        """Turns those dot products into the coefficients of a column of the table."""

    def subtract(self, basis: Tile, weights: Tile, w: Tile, square: Tile) -> None:
        """w = (w - weights[:-1] @ basis) * weights[-1]. `square` gets the squared norm of that."""


def vector_kernels(cuda: bool, dtype: DType, columns: int, empty: Allocator) -> VectorKernels:
    """For a basis of at most so many `columns`. Call it on the stream that is to run them."""
    if cuda:
        from graphmgpu.backends._cuda._vectors._kernels import CudaVectorKernels

        return CudaVectorKernels(dtype, columns, empty)
    from graphmgpu.backends._vectors._cpu import CpuVectorKernels

    return CpuVectorKernels()
