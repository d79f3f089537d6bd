"""How a worker reads a snapshot that lies on the client's GPU.

Such a snapshot is an array in shared memory like any other, whose leases say how long it is needed.
But its file stays empty while the client lends a block of device memory with the values. The client
fills the file before it ends that loan, and whenever a worker asks for it.
A worker that cannot map the block asks by a flag in the file's header, and then waits. A view of
the block holds a lease, and keeps the block mapped.
"""

import time
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from graphmgpu.backends import _lending
from graphmgpu.backends._base import Loan, Tile
from graphmgpu.backends._lending import Lent
from graphmgpu.backends._mappings import lasts
from graphmgpu.backends._notices import warn_once
from graphmgpu.runtime.device._process import reads_peers
from graphmgpu.runtime.host._memfd import FILLED, WANTED, InMemory, Lease, read_number, write_number
from graphmgpu.runtime.host._sources import SentSource

#: A lease costs a descriptor, so all views of one snapshot share it.
_leases: WeakValueDictionary[InMemory, Lease] = WeakValueDictionary()


@dataclass(eq=False, kw_only=True)
class LentSource(SentSource):
    lent: Lent
    transposed: bool  # the block holds the array's transpose

    def __getitem__(self, box: Any) -> Tile:
        """A view on the device has a lease, so its block is not reused while kernels read it."""
        place = self.mapped
        assert isinstance(place, InMemory)
        lease = _leases[place] = _leases.get(place) or Lease(place)
        if not read_number(lease.descriptor, FILLED):
            if (whole := self._on_device(lease)) is not None:
                return (whole.T if self.transposed else whole)[box]
            await_file(lease.descriptor, self.lent.place.loan)
        return super().__getitem__(box)

    def _on_device(self, lease: Lease) -> Tile | None:
        if not (reads_peers() and (cuda := _lending.lending()).can_reach(self.lent.uuid)):
            return None
        shape = self.shape[::-1] if self.transposed else self.shape
        try:
            return cuda.borrowed(self.lent, shape, self.dtype, lease)
        except RuntimeError as error:  # as all of CUDA's are in CuPy
            warn_once("operands", f"operands go through host memory, as CUDA IPC failed: {error}")
            return None


def await_file(descriptor: int, loan: Loan | None) -> None:
    """Ask the client for a snapshot's values in its file, and wait until they are there."""
    write_number(descriptor, WANTED, 1)
    while loan and lasts(loan) and not read_number(descriptor, FILLED):
        time.sleep(0.01)
    if not read_number(descriptor, FILLED):
        raise RuntimeError(
            "an operand of this result was on the GPU of a client that has been killed, or whose "
            "GPU has failed; call the operation again"
        )
