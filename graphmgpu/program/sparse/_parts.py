"""How many parts a sparse triangle gets, which workers keep them, and how a solve is cut."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np
from dask.utils import format_bytes

from graphmgpu.program._limits import require_size
from graphmgpu.program._machine import Machine, running_bytes, workspace_bytes
from graphmgpu.program._steps import Effort
from graphmgpu.program.sparse._partition import Partition, Partitioner
from graphmgpu.program.tiling._edges import Edges, regular

#: Entries times columns that are worth a worker of their own, on a CPU and on a GPU.
_WORTH_A_WORKER = 2**21, 2**26
#: Entries of one column that take longer than the tasks which would share them out.
_WORTH_A_PART = 2**22, 2**28
_DOUBLINGS = 5
_SHARE_OF_MEMORY_RATE = 0.3  # that a sparse kernel reaches


def sparse_effort(entries: int, width: int, dtype: "np.dtype[Any]", scratch: int) -> Effort:
    """The effort of a kernel that passes once over a sparse matrix, for `width` dense columns."""
    flops = entries * width * (8 if dtype.kind == "c" else 2)
    touched = int(entries * (4 + (1 + width) * dtype.itemsize) / _SHARE_OF_MEMORY_RATE)
    caveat = "Sparse kernels are timed by their bytes alone, which is rough."
    return Effort(flops, touched, scratch, caveat=caveat)


def kept_bytes(rows: int, entries: int, itemsize: int, cuda: bool) -> int:
    """A GPU keeps the order of the rows too."""
    return entries * (4 + itemsize) + rows * (13 if cuda else 8)


def analysis_bytes(rows: int, entries: int, itemsize: int, with_pattern: bool = True) -> int:
    """The most that a GPU holds for a part while it analyses it, or only takes its values."""
    values = entries * itemsize * 9 // 8 + 12 * rows
    return max(48 * rows, entries * 9 // 2 + 25 * rows) if with_pattern else values


@dataclass(frozen=True, eq=False)
class PartsLayout:
    partition: Partition
    itemsize: int
    machine: Machine

    @cached_property
    def sizes(self) -> list[tuple[int, int]]:
        """The rows and entries of each part, which has a row for each place in its halo too."""
        at = self.partition
        return [
            (rows + len(halo), entries + len(halo))
            for (rows, entries), halo in zip(map(at.size, range(at.count)), at.halos, strict=True)
        ]

    @cached_property
    def owners(self) -> list[int]:
        """Neighbouring parts share a worker, and a larger budget takes more of them."""
        count, budgets = self.partition.count, np.array(self._budgets, float)
        if count <= len(budgets):
            return sorted(np.argsort(-budgets, kind="stable")[:count].tolist())
        middles = (np.arange(count) + 0.5) / count * budgets.sum()
        return list(np.searchsorted(budgets.cumsum(), middles).tolist())

    @cached_property
    def _budgets(self) -> list[int]:
        budgets = self.machine.budgets or (self.machine.budget,) * self.machine.workers
        return [each - self.machine.cuda * workspace_bytes(each) for each in budgets]

    @cached_property
    def _kept(self) -> list[int]:
        return [kept_bytes(*size, self.itemsize, self.machine.cuda) for size in self.sizes]

    def _running(self, part: int) -> int:
        """The bytes that the analysis and a solve of one column need beyond what is kept."""
        (rows, entries), itemsize = self.sizes[part], self.itemsize
        if not self.machine.cuda:
            return self.machine.lanes * rows * itemsize
        values = analysis_bytes(rows, entries, itemsize, with_pattern=False) - entries * itemsize
        pattern = analysis_bytes(rows, entries, itemsize) - self._kept[part]
        return max(values, pattern, 2 * rows * itemsize)

    def shortfall(self, copies: int = 1) -> tuple[int, int] | None:
        """The bytes needed and allowed on a worker that cannot keep its parts so many times. With
        0 copies, it needs room for only one part at a time.
        """
        for rank in set(self.owners):
            parts = [part for part, owner in enumerate(self.owners) if owner == rank]
            kept = [self._kept[part] for part in parts]
            needed = (copies * sum(kept) or max(kept)) + max(map(self._running, parts))
            if needed > self._budgets[rank]:
                budget = self.machine.seen_by(rank).budget
                return needed + budget - self._budgets[rank], budget
        return None

    def replicas(self, width: int) -> int:
        """How many copies of the parts, each on workers of its own, share so many columns."""
        used, everything = len(set(self.owners)), sum(self._kept)
        if self.owners[-1] - self.owners[0] >= used or 2 * everything > used * min(self._budgets):
            return 1
        work = width * sum(entries for _, entries in self.sizes)
        worth_it = work // _WORTH_A_WORKER[self.machine.cuda]
        return max(1, min(self.machine.workers // used, width, worth_it))

    def owner(self, part: int, replica: int) -> int:
        return (self.owners[part] + replica * len(set(self.owners))) % self.machine.workers

    def effort(self, part: int, width: int, dtype: "np.dtype[Any]", kept: bool) -> Effort:
        rows, entries = self.sizes[part]
        analysis = 0 if kept else self._kept[part] + self._running(part)
        return sparse_effort(entries, width, dtype, 2 * rows * width * dtype.itemsize + analysis)

    def columns(self, width: int, itemsize: int, on_device: bool, tile: int | None) -> Edges:
        """The blocks of right-hand sides, as wide as the room beside the parts allows."""
        kept = np.bincount(self.owners, self._kept, self.machine.workers)
        free = int(min(np.subtract(self._budgets, kept)))
        room = min(free, running_bytes(self.machine.budget)) // (3 * self.machine.lanes)
        column = max(1, *(rows for rows, _ in self.sizes)) * itemsize
        most = max(1, min(room, self.machine.panel_bytes(on_device)) // column)
        replicas = self.replicas(width)
        blocks = replicas * ceil(max(1, width) / most / replicas)
        size = min(most, tile) if tile else max(1, ceil(width / blocks))
        require_size(self.partition.count * (width // size))
        return regular(width, size)


def _counts(size: int, machine: Machine, kept: bool) -> list[int]:
    """More parts need less room to be analysed and solved in, but have larger halos."""
    workers, room = machine.workers, sum(machine.budgets) or machine.workers * machine.budget
    if kept and size > room:
        return [workers]  # only to say how much is missing
    return [workers * ceil(size / room) << k for k in range(_DOUBLINGS + 1)]


def lay_out_parts(
    partitioner: Partitioner, itemsize: int, machine: Machine, count: int | None, kept: bool
) -> PartsLayout:
    """Unless the parts are `kept`, a worker lets go of each before it takes the next."""

    def layouts(count: int) -> Iterator[PartsLayout]:
        for keep_components in True, False:
            yield PartsLayout(partitioner.partition(count, keep_components), itemsize, machine)

    # Each part may read from every part before it, and each such exchange is a task.
    require_size(min(count or 1, partitioner.n) ** 2 // 2, remedy="pass a smaller parts=")
    workers, uncut = machine.workers, next(layouts(1))
    entries = uncut.sizes[0][1]
    if count is None and workers > 1 and entries >= 2 * _WORTH_A_PART[machine.cuda]:
        apart = next(layouts(min(workers, entries // _WORTH_A_PART[machine.cuda])))
        if not apart.partition.halo_entries and not apart.shortfall():
            return apart
    # Beside a lone part there should be room for its transpose, if other workers stand idle.
    if count is None and not uncut.shortfall(2 if kept and workers > 1 else 1):
        return uncut
    size = kept_bytes(*uncut.sizes[0], itemsize, machine.cuda)
    counts = [count] if count else _counts(size, machine, kept)
    shortfalls = []
    for layout in (layout for each in counts for layout in layouts(each)):
        if not (shortfall := layout.shortfall(int(kept))):
            return layout
        shortfalls.append(shortfall)
    needed, allowed = min(shortfalls)
    raise MemoryError(
        f"a worker needs {needed} bytes ({format_bytes(needed)}) for its parts of the factor and "
        f"is allowed {allowed} bytes ({format_bytes(allowed)}); add workers, raise memory.device"
        + (", or leave parts= to be chosen" if count else "")
    )
