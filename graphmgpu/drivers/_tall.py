"""The steps that QR and least squares share, for a tall matrix A. It has a well-conditioned
quotient B = A inv(D), whose divisor D is the R factor of a random sketch of A.
"""

from contextlib import AbstractContextManager
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from graphmgpu.algorithms import _bands, _copies, _sketches
from graphmgpu.drivers._basics import has_room, on_one_device
from graphmgpu.drivers._matrix import Matrix, job, options, run, with_options
from graphmgpu.kernels import _preconditioners
from graphmgpu.plan._conditions import when
from graphmgpu.plan._data import Generated
from graphmgpu.plan._fusion import in_one_task
from graphmgpu.program._dtypes import BOOL, DType

#: Up to so many entries, one task is faster than the many that a sketch takes.
_FEW_ENTRIES, _FEW_ON_A_GPU = 2**18, 2**24
#: Householder's sums lose digits in longer columns, so a GPU's limit holds only up to this length.
_SHORT_COLUMN = 2**15
#: A Cholesky step divides a Gram matrix's rounding errors by its least eigenvalue, once it is
#: scaled to a unit diagonal. From this eigenvalue on, one step is enough.
ONE_STEP_FROM = 0.5


class Preconditioner(NamedTuple):
    """B = (A + noise) inv(divisor). If the lazy flag `needed` is false, B is A itself."""

    divisor: Matrix
    noise: Matrix  # for as many first rows of A
    needed: Matrix | None = None
    #: Its columns have the largest entries of a right-hand side's, which set their scales.
    sizes: Matrix | None = None


def suits_one_device(a: Matrix) -> bool:
    """Whether LAPACK's methods are to take a matrix. A sketch serves only one that is long."""
    short_on_a_gpu = options().machine.cuda and max(a.shape) <= _SHORT_COLUMN
    most = _FEW_ON_A_GPU if short_on_a_gpu else _FEW_ENTRIES
    few = prod(a.shape) <= (0 if options().tile else most)
    return (few or not is_long(a)) and has_room(a.shape)


def is_long(a: Matrix) -> bool:
    """Whether a sketch of a matrix, or of its transpose if it is wide, is smaller than it."""
    return max(a.shape) > _sketches.sketch_height(min(a.shape))


def suits_a_sketch(a: Matrix) -> bool:
    return is_long(a) and has_room((_sketches.sketch_height(min(a.shape)), min(a.shape)))


def is_stored(a: Matrix) -> bool:
    """Whether one more pass over a matrix costs little, since its tiles lie on the devices."""
    near = a.on_device if options().machine.cuda else a.held
    return near and not isinstance(a.data, Generated)


def in_double_precision() -> AbstractContextManager[None]:
    """For methods that store no Q, and so cannot take a second Cholesky step. What they keep
    between operations is small, and stays on the devices.
    """
    dtype = np.result_type(options().dtype, np.float64)
    machine = job().context.machine_for(dtype)
    return with_options(machine=machine, dtype=dtype, on_device=machine.cuda)


def gram(a: Matrix, b: Matrix | None = None, by: Preconditioner | None = None) -> Matrix:
    """A^H A with any A^H b beside it. With a preconditioner, B takes the place of A."""
    return run("gram", options(), _bands.sums, a, b, None, *by or ())


def is_nearly_singular(gram: Matrix, *, least: float = ONE_STEP_FROM) -> Matrix:
    return run("judge", options(dtype=BOOL), _sketches.is_nearly_singular, gram, least=least)


def preconditioner(a: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """The divisor, the noise, and the divisor with zeros in the columns where A has only zeros."""
    (m, n), height = a.shape, _sketches.sketch_height(a.shape[1])
    y = run("sketch", options(), _sketches.sketch, a)
    function = partial(_preconditioners.from_sketch, m)
    divisor, noise, factor = on_one_device(function, y, gives=[(n, n), (height, n), (n, n)])
    return divisor, noise, factor


def checked(gram: Matrix) -> Matrix:
    """The Gram matrix of B. It raises if the sketch has left B badly conditioned."""
    return on_one_device(_preconditioners.with_short_columns, gram, gives=[gram.shape])[0]


def small_cholesky(gram: Matrix, *, second: bool = False) -> Matrix:
    """Of the leading square. A `second` one raises unless that is near the identity."""
    function = _preconditioners.second_cholesky if second else _preconditioners.cholesky
    return on_one_device(function, square := gram.leading_square(), gives=[square.shape])[0]


def small_product(c: Matrix, r: Matrix, dtype: DType | None = None) -> Matrix:
    return on_one_device(
        _preconditioners.product, c, r, gives=[_copies.ResultType(r.shape, dtype)]
    )[0]


def streamed_cholesky_qr(
    a: Matrix, b: Matrix | None = None, *, dtype: DType | None = None
) -> tuple[Matrix, Matrix, Matrix, Preconditioner]:
    """Randomized CholeskyQR without its Q, so that B exists only band by band.

    Returns R in `dtype`, the Cholesky factor C of B^H B, the sums B^H [B b], and what makes B.
    Any b is scaled only along with A's division, since `is_nearly_singular` also finds sums that
    are out of range.
    """
    own = gram(a, b) if is_stored(a) else None
    is_ill = own and is_nearly_singular(own)

    def preconditioned() -> list[Matrix]:
        divisor, noise, r0 = preconditioner(a)
        sizes = [run("sizes", options(tile=None), _bands.sizes_by_band, b)] if b else []
        sums = checked(gram(a, b, Preconditioner(divisor, noise, None, *sizes)))
        return [sums, divisor, noise, r0, *sizes]

    zeros = [None] * (4 if b else 3)
    sums, divisor, noise, r0, *sizes = when(is_ill, preconditioned, otherwise=[own, *zeros])
    c = small_cholesky(sums)
    (r,) = when(is_ill, lambda: [small_product(c, r0, dtype)], otherwise=[c])
    return r, c, sums, Preconditioner(divisor, noise, is_ill, *sizes)


def fused(*results: Matrix, of: list[Matrix]) -> list[Matrix]:
    """The results of a stored matrix take one task, as most operations are short or skipped."""
    return [*(in_one_task(*results, since=of) if is_stored(of[0]) else results)]
