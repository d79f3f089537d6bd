"""A sparse matrix that the workers keep."""

from functools import partial
from typing import Any

import numpy as np

from graphmgpu.algorithms._row_blocks import kept_product
from graphmgpu.api import _checks as check
from graphmgpu.api import _sparse_checks as sparse
from graphmgpu.backends._base import is_cupy
from graphmgpu.backends._sparse._rows import as_csr, is_sparse, on_host, require_pattern, rows_of
from graphmgpu.graph._array import Array, as_array
from graphmgpu.graph._layers import lowered_now
from graphmgpu.graph._operand import operand
from graphmgpu.graph._sparse import SparseView, StoredRows
from graphmgpu.plan._recording import run
from graphmgpu.program._dtypes import DType
from graphmgpu.program._program import Options


def stored(a: Any, tile: int | None = None) -> SparseView:
    """A copy of a SciPy or CuPy sparse matrix. The workers get none of it yet."""
    a = sparse.matrix(a)
    rows = on_host(rows_of(a, np.dtype(a.dtype).newbyteorder("=")))
    return SparseView(StoredRows(rows, a.shape[1], tile))


class SparseMatrix:
    """A sparse matrix whose blocks of rows the workers keep. `to_device` makes one too.

    ``@`` with a dense vector or matrix on either side gives a lazy `Array` on the devices. `cg`,
    `gmres`, `bicgstab`, `eigsh` and `svd` take it, and so do SciPy's and CuPy's iterative solvers.

    Parameters
    ----------
    a : SciPy or CuPy sparse matrix
        In any format. It is copied, and repeated entries are summed.
    tile : int, optional
        The rows of a block. By default there is one block, unless that does not fit a worker.

    Examples
    --------
    >>> from scipy.sparse import csr_array
    >>> a = gm.to_device(csr_array([[2.0, 0.0], [1.0, 4.0]]))
    >>> np.asarray(a @ [1.0, 1.0])
    array([2., 5.])
    >>> a.update(csr_array([[3.0, 0.0], [1.0, 4.0]]))
    >>> np.asarray(a.T @ [1.0, 1.0])
    array([4., 4.])
    """

    __module__ = "graphmgpu"
    __array_ufunc__ = None  # so that a dense array on the left leaves `@` to this class

    def __init__(self, a: Any, *, tile: int | None = None) -> None:
        self._view = stored(a, check.tile(tile))
        self._upload()

    def _upload(self) -> None:
        SparseView(self._view.stored).blocks(check.solve_dtype(self.dtype)).upload()

    def _seen_as(self, view: SparseView) -> "SparseMatrix":
        other = object.__new__(SparseMatrix)
        other._view = view
        return other

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self._view.shape

    @property
    def dtype(self) -> DType:
        """That of the matrix from which it was made or last updated."""
        return self._view.dtype

    @property
    def nnz(self) -> int:
        """How many entries it stores."""
        return len(self._view.stored.rows.values)

    @property
    def T(self) -> "SparseMatrix":
        """The transpose, which follows `update`. Its first use keeps a second copy."""
        return self._seen_as(self._view.T)

    @property
    def H(self) -> "SparseMatrix":
        """The conjugate transpose, as `T`."""
        return self._seen_as(self._view.T.conj())

    def __repr__(self) -> str:
        return "<graphmgpu.SparseMatrix: {}x{} {}, {} entries>".format(
            *self.shape, self.dtype, self.nnz
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(SparseMatrix, tile=self._view.stored.tile), (self.to_scipy(),)

    def to_scipy(self) -> Any:
        """A copy, as a SciPy `csr_array`."""
        return self._as_scipy().tocsr(copy=True)

    def _as_scipy(self) -> Any:
        """On the matrix's own arrays where it can be, so only to be read."""
        a = as_csr(self._view.stored.rows, self._view.stored.shape)
        a = a.conj() if self._view.conjugate else a
        return a.T if self._view.flip else a

    def toarray(self) -> Any:
        """A dense copy, in NumPy."""
        return self._as_scipy().toarray(order="C")

    def diagonal(self) -> Any:
        """The main diagonal, in NumPy."""
        values = as_csr(self._view.stored.rows, self._view.stored.shape).diagonal()
        return values.conj() if self._view.conjugate else values

    def update(self, a: Any) -> None:
        """Take the values of a matrix with the same pattern.

        Earlier lazy results keep the old values. If `a` is refused, so does this matrix.
        """
        view = self._view
        a = sparse.matrix(a)
        if a.shape != self.shape:
            raise ValueError(
                f"a has shape {a.shape}, and this matrix has {self.shape}; call to_device anew"
            )
        a = a.conj() if view.conjugate else a
        new = stored(a.T if view.flip else a).stored.rows
        view.stored.take_values(require_pattern(view.stored.rows, new, "call to_device anew"))
        self._upload()

    def __matmul__(self, b: Any) -> Array:
        return kept_times_dense(self, b)

    def __rmatmul__(self, a: Any) -> Array:
        return dense_times_kept(a, self)

    def matvec(self, x: Any) -> Any:
        """``self @ x`` computed now, in CuPy for a CuPy `x` and otherwise in NumPy."""
        return computed_like(x, self @ x)

    def rmatvec(self, x: Any) -> Any:
        """The same for ``self.H @ x``."""
        return computed_like(x, self.H @ x)

    matmat, rmatmat = matvec, rmatvec


def computed_like(x: Any, result: Array) -> Any:
    if not is_cupy(x):
        return np.asarray(result)
    return np.asarray(result.compute(), like=x)


def view_of(a: SparseMatrix) -> SparseView:
    return a._view


def _dense(x: Any, name: str) -> Any:
    if isinstance(x, SparseMatrix) or is_sparse(x):
        raise TypeError(
            "both operands are sparse, and one must be dense; convert it with toarray()"
        )
    x = check.array(x, name)
    if len(x.shape) > 2:
        raise ValueError(f"{name} has shape {x.shape}; a sparse matrix takes a vector or a matrix")
    return x


def kept_times_dense(a: SparseMatrix, b: Any, dtype: Any = None, tile: int | None = None) -> Array:
    check.product_shape(a, b := _dense(b, "b"))
    return as_array(_product(a, b, False, dtype, tile))


def dense_times_kept(a: Any, b: SparseMatrix, dtype: Any = None, tile: int | None = None) -> Array:
    check.product_shape(a := _dense(a, "a"), b)
    transpose: Array = as_array(_product(b.T, a, True, dtype, tile)).T
    return transpose


def _product(a: SparseMatrix, b: Any, transposed: bool, asked: Any, tile: int | None) -> Any:
    dtype = check.product_dtype(asked, a, b)
    blocks = a._view.blocks(sparse.arithmetic_dtype(dtype))
    dense, machine = operand(b, blocks.context), blocks.context.machine
    options = Options(machine, dtype, check.tile(tile), on_device=machine.cuda)
    dense = dense.T if transposed else dense
    return lowered_now(run("matmul-sparse", options, kept_product, blocks, dense))
