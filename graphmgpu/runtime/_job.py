"""One task's use of a device: its streams, its buffers and its clock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from dask.typing import Key

from graphmgpu.backends._base import Backend, DType, Event, HostArray, Stream, Tile
from graphmgpu.runtime._window import Mosaic

Activity = Literal["compute", "upload", "download"]


class Lane(NamedTuple):
    """The streams that a job has to itself, so that its waits hold up no other job."""

    upload: Stream
    compute: Stream
    urgent: Stream
    download: Stream


@dataclass(frozen=True)
class Timing:
    """What one task did, by the clock of the device that did it."""

    key: Key | None
    compute_seconds: float
    upload_seconds: float
    download_seconds: float
    flops: int
    bytes_uploaded: int
    bytes_downloaded: int


class Job:
    """Queues work on a lane, and keeps alive every buffer that the work touches."""

    def __init__(
        self,
        backend: Backend,
        lane: Lane,
        allocate: Callable[[tuple[int, ...], DType], Tile],
        unfinished: dict[int, Event],
    ) -> None:
        self.backend = backend
        self.lane = lane
        self.compute = lane.compute
        self.buffers: list[Tile] = []
        self.flops = 0
        self._allocate = allocate
        self._unfinished = unfinished
        self._inputs: list[Tile] = []
        self._spans: list[tuple[Activity, Event, Event]] = []
        self._bytes_uploaded = self._bytes_downloaded = 0

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tile:
        self.buffers.append(self._allocate(shape, dtype))
        return self.buffers[-1]

    def will_read(self, array: Tile, stream: Stream) -> None:
        """Order a stream after the job that makes `array`, if that is still running."""
        allocation = self.backend.allocation(array)
        if allocation is not None and self.backend.asynchronous:
            self._inputs.append(array)
            if event := self._unfinished.get(allocation):
                stream.follow(event)

    @contextmanager
    def timed(self, activity: Activity, stream: Stream) -> Iterator[Stream]:
        start = stream.record()
        yield stream
        self._spans.append((activity, start, stream.record()))

    def fill(self, target: Tile, mosaic: Mosaic, conjugate: bool = False) -> None:
        """Copy a mosaic into one of this job's buffers, ahead of any later computation."""
        for _, piece in mosaic.pieces:
            self.will_read(piece, self.lane.upload)
        with self.timed("upload", self.lane.upload) as upload:
            for box, piece in mosaic.boxes():
                upload.copy(target[box], piece)
                if self.backend.allocation(piece) is None:
                    self._bytes_uploaded += piece.size * target.itemsize
            if conjugate:
                upload.conjugate(target)
        self.compute.follow(upload.record())

    def peek(self, array: Tile) -> HostArray:
        """Bring a small part of an input to the host, without waiting for this job's kernels."""
        if isinstance(array, np.ndarray):
            return array
        if self.backend.allocation(array) is None:
            return np.asarray(array.get())
        self.will_read(array, self.lane.download)
        return self._download(array, array.dtype)

    def deliver(self, result: Tile, dtype: DType, on_device: bool) -> Tile:
        """Hand over one of this job's buffers. A device tile may still be in the making."""
        if not on_device and self.backend.asynchronous:
            self.lane.download.follow(self.compute.record())
            return self._download(result, dtype)
        if result.dtype == dtype:
            return result
        converted = self.empty(result.shape, dtype)
        with self.timed("compute", self.compute) as compute:
            compute.copy(converted, result)
        return converted

    def _download(self, array: Tile, dtype: DType) -> HostArray:
        target = np.empty(array.shape, dtype)
        with self.timed("download", self.lane.download) as download:
            download.download(array, target)
        self._bytes_downloaded += array.nbytes
        return target

    def hurry(self) -> None:
        """Let the rest of this job's kernels overtake those of other jobs."""
        if self.compute is not self.lane.urgent:
            self.lane.urgent.follow(self.compute.record())
            self.compute = self.lane.urgent

    def end(self) -> Event:
        """An event that follows everything queued so far."""
        self.compute.follow(self.lane.upload.record())
        return self.compute.record()

    def release(self, key: Key | None) -> Timing:
        """Drop all buffers and read the clock. The work must be over."""
        self.buffers.clear()
        self._inputs.clear()
        seconds = dict.fromkeys(("compute", "upload", "download"), 0.0)
        for activity, start, stop in self._spans:
            stop.wait()
            seconds[activity] += stop.seconds_since(start)
        moved = self._bytes_uploaded, self._bytes_downloaded
        return Timing(
            key, seconds["compute"], seconds["upload"], seconds["download"], self.flops, *moved
        )
