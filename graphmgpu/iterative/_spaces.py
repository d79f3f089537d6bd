"""What the methods ask of whoever holds their long vectors.

That is either one device, inside one task, or all workers, with the method running on the client.
"""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from graphmgpu.iterative._loops import Loop, Orthogonalize
from graphmgpu.program._dtypes import DType

Small: TypeAlias = np.ndarray[Any, np.dtype[Any]]
#: A few long columns side by side.
Block: TypeAlias = Any


class Vectors(Protocol):
    """For linear systems. "b" is the right-hand side, and "x" holds the start and the solution."""

    size: int
    dtype: DType
    is_preconditioned: bool
    #: Whether `run` only queues its work, so that it pays to run several steps before a `read`.
    runs_ahead: bool

    def run(self, loops: Sequence[Loop | Orthogonalize]) -> None: ...

    def read(self) -> Small:
        """A copy of the scalars."""

    def write(self, scalars: Small) -> None: ...

    def gram_schmidt_table(self) -> Small:
        """What `Orthogonalize` has found for each column."""

    def advance(self, weights: Small) -> None:
        """Add a combination of the first basis vectors to x."""

    def solution(self) -> Small:
        """A copy of x on the host."""

    def report(self, part: float) -> None:
        """Say how far the method is, from 0 to 1. It raises if the caller has given up."""


class Blocks(Protocol):
    """For eigenvalues and singular values. Blocks never change."""

    shape: tuple[int, int]
    dtype: DType
    #: The flops of a small dense eigenproblem that take as long as the product with one column.
    product_cost: float
    #: Whether `product` only queues its work.
    runs_ahead: bool

    def random(self, rows: int, columns: int, seed: int) -> Block:
        """Entries from -1 to 1, which do not depend on where the block is kept."""

    def product(self, x: Block, adjoint: bool) -> Block:
        """A X, or A^H X."""

    def appended(self, basis: Sequence[Block], x: Block, room: int) -> list[Block]:
        """[basis, X], in as few blocks as is cheap. The basis may grow to `room` columns."""

    def gram(self, blocks: Sequence[Block], w: Block) -> Small:
        """[blocks]^H W."""

    def combine(self, blocks: Sequence[Block], weights: Small) -> Block:
        """[blocks] weights."""

    def report(self, part: float) -> None:
        """As for `Vectors`."""
