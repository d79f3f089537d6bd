"""Cutting the rows of a sparse triangle into parts that can be solved one after the other."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from graphmgpu.program.tiling._edges import Edges

Numbers: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def balanced(totals: Numbers, count: int, preferred: Numbers | None = None) -> Edges:
    """Cut rows into runs of about equal weight, none of them empty. `totals` has the weight before
    each row, and last that of all. A cut moves by up to half a run to a `preferred` row.
    """
    n, numbers = len(totals) - 1, np.arange(1, count)
    share = totals[-1] / count

    def nearest(values: Numbers) -> Numbers:
        above = np.searchsorted(values, numbers * share).clip(1, len(values) - 1)
        closer = numbers * share - values[above - 1] < values[above] - numbers * share
        return np.asarray(above - closer)

    cuts = nearest(totals)
    if preferred is not None:
        moved = preferred[nearest(totals[preferred])]
        cuts = np.where(abs(totals[moved] - numbers * share) < share / 2, moved, cuts)
    cuts = np.maximum.accumulate((cuts - numbers).clip(0, n - count)) + numbers
    return (0, *cuts.tolist(), n)


@dataclass(frozen=True, eq=False)
class Partition:
    """Rows are given new places, part by part and in their old order within a part. Part p has
    the places from `edges[p]`. It reads only parts before it, or for an upper triangle after it.

    With one part, nothing here reads the arrays, so they may be on a device.
    """

    starts: Numbers
    columns: Numbers
    edges: Edges
    order: Numbers | None = None  # the row at each place, unless that is the place itself

    @property
    def count(self) -> int:
        return len(self.edges) - 1

    def rows(self, part: int) -> slice | Numbers:
        span = slice(*self.edges[part : part + 2])
        return span if self.order is None else self.order[span]

    def lengths(self, part: int) -> Numbers:
        rows = self.rows(part)
        return np.asarray(self.starts[1:][rows] - self.starts[:-1][rows])

    def size(self, part: int) -> tuple[int, int]:
        """The numbers of its rows and of its entries."""
        entries = len(self.columns) if self.count == 1 else int(self.lengths(part).sum())
        return self.edges[part + 1] - self.edges[part], entries

    def entries(self, part: int) -> slice | Numbers:
        if self.count == 1:
            return slice(None)
        rows = self.rows(part)
        if isinstance(rows, slice):
            return slice(self.starts[rows.start], self.starts[rows.stop])
        lengths = self.lengths(part)
        ends = lengths.cumsum()
        return np.asarray(np.repeat(self.starts[rows + 1] - ends, lengths) + np.arange(ends[-1]))

    def places_read(self, part: int) -> Numbers:
        """The part's column indices, as places."""
        columns = self.columns[self.entries(part)]
        return columns if self.order is None else self._places[columns]

    @cached_property
    def _places(self) -> Numbers:
        places = np.empty(self.edges[-1], np.int32)
        places[self.order] = np.arange(len(places))
        return places

    @cached_property
    def halos(self) -> list[Numbers]:
        """For each part, the places of other parts that it reads, in order."""
        if self.count == 1:
            return [np.empty(0, np.intp)]
        halos = []
        for part, (first, end) in enumerate(pairwise(self.edges)):
            read = np.zeros(self.edges[-1], bool)
            read[self.places_read(part)] = True
            read[first:end] = False
            halos.append(np.flatnonzero(read))
        return halos

    @property
    def halo_entries(self) -> int:
        return sum(map(len, self.halos))


class Partitioner:
    """Balances parts by their entries, and keeps independent components apart where it can."""

    def __init__(self, starts: Numbers, columns: Numbers, unit: bool) -> None:
        self._pattern, self._unit, self.n = (starts, columns), unit, len(starts) - 1

    @cached_property
    def _totals(self) -> Numbers:
        starts = self._pattern[0]
        return starts + np.arange(len(starts)) if self._unit else starts

    def partition(self, count: int, keep_components: bool = True) -> Partition:
        """With `keep_components`, components count for more than balance."""
        count = max(1, min(count, self.n))
        if count == 1:
            return Partition(*self._pattern, (0, self.n))
        plain = Partition(*self._pattern, balanced(self._totals, count))
        if not plain.halo_entries or (components := self._components) is None:
            return plain
        order, firsts = components
        totals = np.append(0, np.diff(self._totals)[order].cumsum())
        edges = balanced(totals, count, firsts if keep_components else None)
        order = np.concatenate([np.sort(order[first:end]) for first, end in pairwise(edges)])
        in_place = bool((order[1:] > order[:-1]).all())
        grouped = Partition(*self._pattern, edges, None if in_place else order)
        # Rows that change places must be sent there and back in every solve.
        worth_it = grouped.halo_entries * (1 if in_place else 2) < plain.halo_entries
        return grouped if worth_it else plain

    @cached_property
    def _components(self) -> tuple[Numbers, Numbers] | None:
        """The rows by component, and where each component begins. None if there is only one."""
        from scipy.sparse.csgraph import connected_components

        starts, columns = self._pattern
        if len(columns) >= 2**31:
            return None  # more than SciPy can search
        edges = np.ones(len(columns), bool), columns, starts.astype(np.int32)
        count, labels = connected_components(
            scipy.sparse.csr_array(edges, shape=(self.n, self.n)), directed=False
        )
        if count == 1:
            return None
        order = np.argsort(labels, kind="stable").astype(np.int32)
        return order, np.append(0, np.bincount(labels).cumsum())
