"""Whole tiles entering and leaving a device outside any job. Each call waits for its copy."""

from collections.abc import Callable, Mapping
from threading import Lock

from graphmgpu.backends._base import Backend, DType, Event, Exported, HostArray, Tile


class Port:
    def __init__(
        self,
        backend: Backend,
        allocate: Callable[[tuple[int, ...], DType], Tile],
        unfinished: Mapping[int, Event],
    ) -> None:
        self._backend = backend
        self._allocate = allocate
        self._unfinished = unfinished
        self._inbound, self._outbound = backend.stream("copy"), backend.stream("copy")
        self._outbound_turn = Lock()

    def making(self, tile: Tile) -> Event | None:
        """The end of the job that is still making a tile."""
        return self._unfinished.get(self._backend.allocation(tile) or 0)

    def fetch(self, tile: Tile, target: HostArray) -> None:
        """Copy a tile to the host, waiting only for the job that makes it."""
        if self._backend.allocation(tile) is None:
            target[...] = tile.get()
            return
        self._backend.join_caller()
        if event := self.making(tile):
            event.wait()
        with self._outbound_turn:
            self._outbound.download(tile, target)

    def receive(self, array: HostArray) -> Tile:
        """A finished copy of a host array, in the pool."""
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            return self.receive(array.T).T
        tile = self._allocate(array.shape, array.dtype)
        self._inbound.copy(tile, array)
        self._inbound.record().wait()
        return tile

    def finished(self, tile: Tile) -> Tile:
        """A tile's entries in row-major order, with no work on them outstanding."""
        if event := self.making(tile):
            event.wait()
        dense = tile if tile.flags.c_contiguous else self._allocate(tile.shape, tile.dtype)
        with self._outbound_turn:
            if dense is not tile:
                self._outbound.copy(dense, tile)
            self._outbound.record().wait()  # it follows the user's own kernels too
        return dense

    def read_peer(
        self, source: Exported, shape: tuple[int, ...], dtype: DType
    ) -> tuple[Tile, Callable[[], None]]:
        """A finished copy of another process's tile, and the call that lets go of the original."""
        tile = self._allocate(shape, dtype)
        let_go = self._backend.queue_import(self._inbound, tile, source)
        self._inbound.record().wait()
        return tile, let_go
