"""LU with partial pivoting, and the solves with its factors."""

from graphmgpu.algorithms import _copies, _lu
from graphmgpu.drivers._basics import solve_triangular
from graphmgpu.drivers._matrix import Matrix, job, options, run
from graphmgpu.program._dtypes import INDEX


def lu_factor(a: Matrix) -> tuple[Matrix, Matrix]:
    return in_lapacks_form(block_columns(a))


def in_lapacks_form(columns: Matrix) -> tuple[Matrix, Matrix]:
    """The factors and the pivots as LAPACK stores them."""
    on_device = job().on_device
    return packed(columns, on_device=on_device), pivots(columns, on_device=on_device)


def lu_solve(lu: Matrix, b: Matrix, piv: Matrix, *, trans: str = "N") -> Matrix:
    if trans == "N":
        y = solve_triangular(lu, permuted(b, piv), lower=True, unit=True)
        return solve_triangular(lu, y)
    y = solve_triangular(lu, b, trans=trans)
    return permuted(solve_triangular(lu, y, lower=True, unit=True, trans=trans), piv, back=True)


def block_columns(a: Matrix) -> Matrix:
    """The factors in the form that `algorithms._lu` describes. Their leading square has U."""
    return run("lu-factor", options(), _lu.lu, a)


def pivots(columns: Matrix, *, on_device: bool = False) -> Matrix:
    return run("lu-pivots", options(dtype=INDEX), _lu.pivot_vector, columns, on_device=on_device)


def packed(columns: Matrix, *, on_device: bool) -> Matrix:
    machine = options().machine
    # A lone GPU reads parts of block columns in place. Others would have to hold or fetch all.
    alone = machine.cuda and machine.workers == 1 and options().tile is None
    stays = alone or on_device != machine.cuda or len(columns.chunks[1] or ()) < 2
    dealing = machine.is_large and not stays
    lu = run("lu-packed", options(), _lu.packed, columns, on_device=on_device, dealing=dealing)
    return (
        lu
        if stays
        else run("to-device", options(), _lu.dealt if dealing else _copies.distribute, lu)
    )


def permuted(b: Matrix, piv: Matrix, *, back: bool = False, columns: bool = False) -> Matrix:
    """P B, or with `back` P^T B. With `columns`, the columns move instead of the rows."""
    return run("permute", options(tile=None), _lu.permuted, b, piv, back=back, columns=columns)
