"""Sparse matrices in host memory, each with the copies that the workers keep of it.

A copy is made when it is first needed, and again for another cluster.
"""

from dataclasses import dataclass, replace
from threading import Lock
from typing import Self

from graphmgpu.backends._sparse._base import Rows, Triangle
from graphmgpu.backends._sparse._rows import transposed_rows
from graphmgpu.graph._parts import PlacedBlocks, PlacedParts
from graphmgpu.program._dtypes import DType
from graphmgpu.program.sparse._blocks import Beside, block_bytes, fits_one_worker, for_row_blocks
from graphmgpu.program.sparse._parts import analysis_bytes, kept_bytes
from graphmgpu.runtime.dask._context import context_of, current_client

_NOTHING_BESIDE = Beside()


class StoredRows:
    """The workers keep a copy for each dtype, transposition and conjugation that is used."""

    def __init__(self, rows: Rows, width: int, tile: int | None) -> None:
        self.rows, self.shape, self.tile = rows, (len(rows.starts) - 1, width), tile
        self._copies: dict[tuple[DType, bool, bool], PlacedBlocks] = {}
        self._lock = Lock()

    def blocks(
        self, dtype: DType, flip: bool, conjugate: bool, beside: Beside, tile: int | None
    ) -> PlacedBlocks:
        """A copy is cut anew only for an iteration that needs other blocks."""
        client, key = current_client(), (dtype, flip, conjugate)
        with self._lock:
            old = self._copies.get(key)
            old = old if old and old.serves(client) else None
            if old and not any(beside):
                return old
            machine, tile = context_of(client).machine, tile or self.tile
            if old and old.count == 1 and not tile:  # the layout would need the transpose again
                size = block_bytes(old.shape[0], old.entries(0), dtype.itemsize)
                if fits_one_worker(size + beside.others + beside.per_row * old.shape[0], machine):
                    return old
            rows = transposed_rows(self.rows, self.shape[1]) if flip else self.rows
            layout = for_row_blocks(rows.starts, dtype.itemsize, machine, beside, tile)
            if old and (old.edges, old.stays) == layout:
                return old
            self._copies.pop(key, None)
            del old  # before its successor needs the room
            values = rows.values.conj() if conjugate else rows.values
            rows = rows._replace(values=values.astype(dtype, copy=False))
            self._copies[key] = PlacedBlocks(rows, self.shape[not flip], layout, client)
            return self._copies[key]

    def take_values(self, rows: Rows) -> None:
        """Of the same pattern. Transposes and conjugates are made again when they are next used."""
        with self._lock:
            is_alike, client = rows.values.dtype == self.rows.values.dtype, current_client()
            self.rows, self._copies = (
                rows,
                {
                    key: blocks.with_values(rows.values.astype(key[0], copy=False))
                    for key, blocks in self._copies.items()
                    if is_alike and not any(key[1:]) and blocks.serves(client)
                },
            )


@dataclass(frozen=True)
class SparseView:
    stored: StoredRows
    flip: bool = False
    conjugate: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape[::-1] if self.flip else self.stored.shape

    @property
    def dtype(self) -> DType:
        dtype: DType = self.stored.rows.values.dtype
        return dtype

    @property
    def T(self) -> Self:
        return replace(self, flip=not self.flip)

    def conj(self) -> Self:
        return replace(self, conjugate=not self.conjugate and self.dtype.kind == "c")

    def nbytes(self, dtype: DType) -> int:
        return block_bytes(self.shape[0], len(self.stored.rows.values), dtype.itemsize)

    def blocks(
        self, dtype: DType, beside: Beside = _NOTHING_BESIDE, tile: int | None = None
    ) -> PlacedBlocks:
        return self.stored.blocks(dtype, self.flip, self.conjugate, beside, tile)


class StoredTriangle:
    """The inverse of a triangle, as a factor of a preconditioner."""

    def __init__(self, triangle: Triangle) -> None:
        self.triangle, self.dtype, self._lock = triangle, triangle.rows.values.dtype, Lock()
        self._copies: dict[tuple[DType, int | None], PlacedParts] = {}

    def nbytes(self, dtype: DType) -> int:
        """With what its analysis needs."""
        sizes = self.triangle.n, len(self.triangle.rows.values), dtype.itemsize
        return max(kept_bytes(*sizes, cuda=True), analysis_bytes(*sizes))

    def parts(self, dtype: DType, count: int | None) -> PlacedParts:
        client, rows = current_client(), self.triangle.rows
        with self._lock:
            if not ((old := self._copies.get((dtype, count))) and old.serves(client)):
                rows = rows._replace(values=rows.values.astype(dtype, copy=False))
                own = self.triangle._replace(rows=rows)
                self._copies = {(dtype, count): PlacedParts(own, count, client, kept=True)}
            return self._copies[dtype, count]
