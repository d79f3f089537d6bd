"""One task's use of a device: its streams, its buffers and its clock."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from dask.typing import Key

from graphmgpu.backends import _host
from graphmgpu.backends._base import Backend, Event, HostArray, Stream, Tile
from graphmgpu.backends._engine import Room
from graphmgpu.program._dtypes import DType
from graphmgpu.runtime.device._cache import Cache
from graphmgpu.runtime.device._gpu_lock import GpuLock
from graphmgpu.runtime.device._recording import Clock
from graphmgpu.runtime.device._spans import Span
from graphmgpu.runtime.tasks._views import BlockView

Activity = Literal["compute", "upload", "download"]

#: About so many uploads of a queue can be made before its first kernel has run.
_EARLY_UPLOADS = 6
#: So much, such as LU's row numbers, is on the device at once.
_BRIEF_UPLOAD_BYTES = 2**20
#: A long iteration would keep events for each of its steps. Beyond so many, spans are joined.
_MOST_SPANS = 10_000


class Lane(NamedTuple):
    """The streams of one queue. Only `compute` may be shared with other lanes."""

    number: int
    upload: Stream
    compute: Stream
    urgent: Stream
    download: Stream
    peek: Stream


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


@dataclass
class _Derived:
    array: Tile
    nbytes: int
    ready: Event | None  # follows the kernels that make it


class Queue:
    """Queues work on a lane, and keeps alive every buffer that the work touches."""

    def __init__(
        self,
        backend: Backend,
        cache: Cache,
        lane: Lane,
        allocate: Callable[[tuple[int, ...], DType, bool, bool], Tile],
        unfinished: dict[int, Event],
        make_way: Callable[[Sequence[Event]], None],
        behind: Sequence[Event],
        gpu_lock: GpuLock | None,
    ) -> None:
        """`make_way` lets the next queue queue its work. The first uploads each follow one of
        `behind`, which are uploads of the queue before, and so fill the gaps between them.
        """
        self.backend = backend
        self.lane, self._cache = lane, cache
        self.nested = False  # its lane is that of another queue
        #: The tasks that this thread runs meanwhile use this queue, and get none of their own.
        self.shared = False
        self.joined: GpuLock | None = None
        self._gpu_lock = gpu_lock
        self._behind = behind
        self.buffers: list[Tile] = []
        self.flops = 0
        self.emulation = Counter[str]()  # flops that were emulated, or by the reason against it
        self.last_kernel: Event | None = None
        self._compute = lane.compute
        self._awaited: list[Event] = []  # by the next kernel
        self._allocate = allocate
        self._unfinished = unfinished
        self._make_way: Callable[[Sequence[Event]], None] | None = make_way
        self._inputs: list[Tile] = []
        self._spans: list[tuple[Activity, Event, Event, Stream]] = []
        self._latest: dict[Activity, Event] = {}
        self._uploads: list[Event] = []
        self._in_use: list[HostArray] = []  # which the device reads or writes in place
        self._postponed: list[tuple[Tile, HostArray]] = []
        self._bytes_uploaded = self._bytes_downloaded = 0

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tile:
        self.buffers.append(self._allocate(shape, dtype, self._make_way is not None, True))
        return self.buffers[-1]

    def room(self, size: int, planned: int = 0) -> Room:
        """For an engine's workspace, which other queues may go on using. The pool holds it to the
        budget, so a task that finds no memory beside it waits, where it would otherwise fail.
        """

        def empty(shape: tuple[int, ...], dtype: DType) -> Tile:
            return self._allocate(shape, dtype, self._make_way is not None, False)

        return Room(size, empty, self.keep, planned)

    def keep(self, owner: object) -> None:
        """Hold on to something whose buffers this queue's kernels read."""
        self._inputs.append(owner)

    def derived(self, origin: object, kind: Hashable, make: Callable[[], Tile]) -> Tile:
        """An array that is derived from `origin`, from the device's cache if it is there. With no
        origin, it is made anew. Either way it lives until this queue's kernels have run.
        """

        def made() -> _Derived:
            array = make()
            on_device = self.backend.asynchronous and self.backend.allocation(array) is not None
            return _Derived(array, array.nbytes, self._compute.record() if on_device else None)

        found = made() if origin is None else self._cache.derived(origin, kind, made)
        if found.ready:
            self._compute.follow(found.ready)  # another stream may still be making it
            self.keep(found.array)
        return found.array

    def will_read(self, array: Tile, stream: Stream | None = None) -> None:
        """Order a stream, or the next kernel, after the queue that is still making `array`."""
        allocation = self.backend.allocation(array)
        if allocation is not None and self.backend.asynchronous:
            self._inputs.append(array)
            if event := self._unfinished.get(allocation):
                (stream.follow if stream else self._awaited.append)(event)

    @contextmanager
    def computing(self) -> Iterator[Stream]:
        """The stream for the next kernels, which follow this queue's kernels and uploads."""
        gpu_lock, self._gpu_lock = self._gpu_lock, None
        # A queue that waits for the bus must not keep other workers off the GPU.
        if gpu_lock and self._bytes_uploaded < _BRIEF_UPLOAD_BYTES:
            gpu_lock.join()
            self.joined = gpu_lock
        with self._timed("compute", self._compute, self._awaited) as stream:
            yield stream
        self._awaited.clear()
        self.last_kernel = self._latest["compute"]

    @contextmanager
    def _timed(
        self, activity: Activity, stream: Stream, after: Iterable[Event] = ()
    ) -> Iterator[Stream]:
        with stream.lock, self.backend.named(activity):
            for event in after:
                stream.follow(event)
            start = stream.record()
            try:
                yield stream
            finally:
                self._latest[activity] = stream.record()
                if len(self._spans) > _MOST_SPANS and self._spans[-1][::3] == (activity, stream):
                    start = self._spans.pop()[1]
                self._spans.append((activity, start, self._latest[activity], stream))

    def fill(self, target: Tile, view: BlockView) -> None:
        """Copy a view into one of this queue's buffers, ahead of the next kernel."""
        entries = 0
        for _, piece in view.pieces:
            self.will_read(piece, self.lane.upload)
            # A CPU cannot read an unaligned tile either, but copying that is no upload.
            aligned = self.backend.asynchronous or getattr(piece.flags, "aligned", True)
            entries += piece.size if aligned and self.backend.allocation(piece) is None else 0
        after = self._behind[len(self._uploads) :][:1] if entries else ()
        with self._timed("upload", self.lane.upload, after) as upload:
            for box, piece in view.boxes():
                if upload.copy(target[box], piece):
                    self._in_use.append(piece)
            if view.conjugated:
                upload.conjugate(target)
        self._awaited.append(self._latest["upload"])
        if entries:
            self._bytes_uploaded += entries * target.itemsize
            self._uploads.append(self._latest["upload"])

    def peek(self, array: Tile) -> HostArray:
        """Bring a thin part of an input to the host, without waiting for this queue's kernels."""
        stream = self.lane.peek
        if isinstance(array, np.ndarray):
            region = _host.region_of(array)
            if isinstance(region, _host.FileRegion):
                _host.copy(own := np.empty(array.shape, array.dtype), array)
                return own
            if not (self.backend.asynchronous and region and region.pinnable()):
                return array
            # The processor would take a page fault for each entry, and the device takes none.
            scattered, array = array, self.empty(array.shape, array.dtype)
            stream.copy(array, scattered)
        elif self.backend.allocation(array) is None:
            return np.asarray(array.get())
        self.will_read(array, stream)
        self._stop_queueing()
        target = np.empty(array.shape, array.dtype)
        stream.download(array, target)
        return target

    def read_back(self, array: Tile) -> HostArray:
        """Wait for something small that this queue's kernels have written."""
        self.lane.peek.follow(self.last_kernel)
        held, values = len(self._inputs), self.peek(array)
        del self._inputs[held:]  # or an iteration would keep all that it has ever read
        return values

    def ship(self, source: Tile, target: HostArray) -> None:
        """Download part of a buffer as it stands now. It has arrived when the task returns."""
        with self._timed("download", self.lane.download, self._latest.values()) as download:
            if download.try_download(source, target):
                self._in_use.append(target)
            else:
                self._postponed.append((source, target))
        self._bytes_downloaded += source.nbytes

    def next_task(self) -> None:
        """In a shared queue, a task's copies may read what the kernels before it have made."""
        if self.last_kernel is not None:
            self.lane.upload.follow(self.last_kernel)

    def hurry(self) -> None:
        """Let the rest of this queue's kernels overtake those of other queues."""
        self._compute = self.lane.urgent
        if self.last_kernel is not None:
            self._awaited.append(self.last_kernel)

    def _stop_queueing(self) -> None:
        """Called before the host waits for the device."""
        make_way, self._make_way = self._make_way, None
        if make_way is not None:
            later = self._uploads[len(self._uploads) // 2 :]
            make_way(later[:: max(1, len(later) // _EARLY_UPLOADS)][:_EARLY_UPLOADS])

    def finish_downloads(self) -> None:
        """Run the downloads that the device cannot do without this thread's help."""
        self._stop_queueing()
        for source, target in self._postponed:
            with self._timed("download", self.lane.download) as download:
                download.download(source, target)

    def end(self) -> Event:
        """An event that follows everything queued. No copy touches host arrays after this call."""
        self._stop_queueing()
        self._postponed.clear()
        for activity, event in self._latest.items():
            self.lane.download.follow(event)
            if self._in_use and activity != "compute":
                event.wait()
        self._in_use.clear()
        return self.lane.download.record()

    def spans(self, clock: Clock, task: str) -> Iterator[Span]:
        """The work must be over."""
        lane = self.lane
        for activity, start, stop, stream in self._spans:
            name = f"{'urgent' if stream is lane.urgent else activity} {lane.number}"
            shared = stream is lane.compute and self.backend.asynchronous
            yield clock.span(start, stop, activity if shared else name, activity, task)

    def release(self, key: Key | None) -> Timing:
        """Drop all buffers and read the clock. The work must be over."""
        self.buffers.clear()
        self._inputs.clear()
        seconds = dict.fromkeys(("compute", "upload", "download"), 0.0)
        for activity, start, stop, _ in self._spans:
            seconds[activity] += stop.seconds_since(start)
        moved = self._bytes_uploaded, self._bytes_downloaded
        return Timing(
            key, seconds["compute"], seconds["upload"], seconds["download"], self.flops, *moved
        )
