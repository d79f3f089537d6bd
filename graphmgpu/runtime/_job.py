"""One task's use of a device: its streams, its buffers and its clock."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from dask.typing import Key

from graphmgpu.backends._base import Backend, DType, Event, HostArray, Stream, Tile
from graphmgpu.runtime._window import Mosaic

Activity = Literal["compute", "upload", "download"]


class Lane(NamedTuple):
    """The streams of one job. Only `compute` may be shared with other lanes."""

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
        self.buffers: list[Tile] = []
        self.flops = 0
        self.last_kernel: Event | None = None
        self._compute = lane.compute
        self._awaited: list[Event] = []  # by the next kernel
        self._allocate = allocate
        self._unfinished = unfinished
        self._inputs: list[Tile] = []
        self._spans: list[tuple[Activity, Event, Event]] = []
        self._bytes_uploaded = self._bytes_downloaded = 0

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tile:
        self.buffers.append(self._allocate(shape, dtype))
        return self.buffers[-1]

    def will_read(self, array: Tile, stream: Stream | None = None) -> None:
        """Order a stream, or the next kernel, after the job that is still making `array`."""
        allocation = self.backend.allocation(array)
        if allocation is not None and self.backend.asynchronous:
            self._inputs.append(array)
            if event := self._unfinished.get(allocation):
                (stream.follow if stream else self._awaited.append)(event)

    @contextmanager
    def computing(self) -> Iterator[Stream]:
        """The stream for the next kernels, which follow all that this job has queued."""
        with self._timed("compute", self._compute, self._awaited) as stream:
            yield stream
        self._awaited.clear()
        self.last_kernel = self._spans[-1][-1]

    @contextmanager
    def _timed(
        self, activity: Activity, stream: Stream, after: Iterable[Event] = ()
    ) -> Iterator[Stream]:
        with stream.turn:
            for event in after:
                stream.follow(event)
            start = stream.record()
            try:
                yield stream
            finally:
                self._spans.append((activity, start, stream.record()))

    def _so_far(self) -> Iterable[Event]:
        """The ends of the latest kernel, upload and download."""
        return {activity: stop for activity, _, stop in self._spans}.values()

    def fill(self, target: Tile, mosaic: Mosaic, conjugate: bool = False) -> None:
        """Copy a mosaic into one of this job's buffers, ahead of the next kernel."""
        for _, piece in mosaic.pieces:
            self.will_read(piece, self.lane.upload)
        with self._timed("upload", self.lane.upload) as upload:
            for box, piece in mosaic.boxes():
                upload.copy(target[box], piece)
                if self.backend.allocation(piece) is None:
                    self._bytes_uploaded += piece.size * target.itemsize
            if conjugate:
                upload.conjugate(target)
        self._awaited.append(self._spans[-1][-1])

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
            return self._download(result, dtype, self._so_far())
        if result.dtype == dtype:
            return result
        converted = self.empty(result.shape, dtype)
        with self.computing() as compute:
            compute.copy(converted, result)
        return converted

    def _download(self, array: Tile, dtype: DType, after: Iterable[Event] = ()) -> HostArray:
        target = np.empty(array.shape, dtype)
        with self._timed("download", self.lane.download, after) as download:
            download.download(array, target)
        self._bytes_downloaded += array.nbytes
        return target

    def hurry(self) -> None:
        """Let the rest of this job's kernels overtake those of other jobs."""
        self._compute = self.lane.urgent
        if self.last_kernel is not None:
            self._awaited.append(self.last_kernel)

    def end(self) -> Event:
        """An event that follows everything queued so far."""
        for event in self._so_far():
            self.lane.download.follow(event)
        return self.lane.download.record()

    def release(self, key: Key | None) -> Timing:
        """Drop all buffers and read the clock. The work must be over."""
        self.buffers.clear()
        self._inputs.clear()
        seconds = dict.fromkeys(("compute", "upload", "download"), 0.0)
        for activity, start, stop in self._spans:
            seconds[activity] += stop.seconds_since(start)
        moved = self._bytes_uploaded, self._bytes_downloaded
        return Timing(
            key, seconds["compute"], seconds["upload"], seconds["download"], self.flops, *moved
        )
