"""How the steps of a tile are grouped into tasks.

The unit of grouping is an update: one product of two tiles, or the steps that use one block column
of a factor. A tile's last steps, such as its triangular solve, are always in its final task.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, pairwise
from typing import Any, NamedTuple

from graphmgpu.program._dtypes import Arithmetic
from graphmgpu.program._matrix import Block, TiledMatrix
from graphmgpu.program._program import Program, TileSteps
from graphmgpu.program._steps import Form, Gemm, Read, Start, Step, Trsm, Value, reads_of
from graphmgpu.program.passes._dependencies import Dependencies
from graphmgpu.program.passes._owners import Owners
from graphmgpu.program.tiling._edges import Staging

_FAN_IN = 4


class TileTask(NamedTuple):
    """One task. In a buffer of its own it adds up `start` and `sums`, and then runs its steps."""

    target: Block
    part: int  # its number among the tasks of its tile
    owner: int
    start: Start | None
    sums: tuple[int, ...]  # the parts whose partial sums it takes over
    steps: tuple[Step, ...]
    final: bool  # its result is the tile, and not a partial sum
    form: Form  # of the tile
    staging: Staging
    arithmetic: Arithmetic
    last_update: int  # the position of its last update among those of its tile
    after: tuple[Block | Value, ...] = ()  # it waits for these, without reading them
    priority: float | None = None

    def reads(self) -> list[Read]:
        start = [self.start.a] if self.start else []
        return [*start, *(read for step in self.steps for read in reads_of(step)), *self.after]


class GroupingRule(NamedTuple):
    """How the steps of all tiles of one matrix are grouped."""

    staging: Staging
    panel_lengths: Sequence[int]  # by rank, the most updates in one task
    #: The last so many updates of a tile each get a task, so that the earlier ones need not wait.
    look_ahead: int
    #: A tile is begun only when all but those last updates can run, as its partial sum takes room.
    gated: bool
    #: Partial sums are added in a tree. In a chain, each task would wait for the one before it,
    #: while dask went on computing the inputs of later ones.
    tree: bool
    #: Counted back from the look-ahead, tasks take 2, 4, 8 and more updates, up to the panel
    #: length, since older updates are further from the critical path. The final task has one too.
    doubling: bool = False

    def at_most(self, updates: int | None, **changes: Any) -> "GroupingRule":
        lengths = [min(n, updates or n) for n in self.panel_lengths]
        return self._replace(panel_lengths=lengths, **changes) if updates else self


class _Group(NamedTuple):
    owner: int
    updates: Sequence[int]


class Grouping:
    """The tasks of one tile."""

    def __init__(
        self, program: Program, deps: Dependencies, rule: GroupingRule, tile: TileSteps, owner: int
    ) -> None:
        self._program, self._rule, self._tile, self._owner = program, rule, tile, owner
        self._form, self._tasks = program.form_of(tile.target), list[TileTask]()
        steps, level = tile.steps, -1
        self._product: Gemm | None = None
        if steps and isinstance(first := steps[0], Gemm) and isinstance(first.b, Block):
            a, b, steps = deps.rectangle(first.a), deps.rectangle(first.b), steps[1:]
            level, backwards = max(a.level, b.level), a.backwards or b.backwards
            self._product = first._replace(tiles=first.tiles[::-1]) if backwards else first
        self._products = len(self._product.tiles) if self._product else 0

        # A step that needs a later result than all before it begins a new update.
        updates: list[list[Step]] = [[]]
        for step in steps:
            if (own := deps.last_level(step)) > level:
                updates.append([])
                level = own
            updates[-1].append(step)
        self._last_steps = tuple(updates.pop())
        self._last_is_late = bool(updates)
        self._updates = [update for update in updates if update]

    def tasks(self, owners: Owners) -> list[TileTask]:
        rule, total = self._rule, self._products + len(self._updates)
        if visited := self._program.matrix_steps[self._tile.target.matrix].policy.visited:
            return self._visiting(visited)
        if rule.doubling:
            return self._doubling(total, owners.helper_of(*self._tile.index))
        is_plain = not (rule.look_ahead or rule.gated or owners.staying)
        if is_plain and total <= rule.panel_lengths[self._owner]:
            self._add(self._owner, range(total), (), starts=True, final=True)
            return self._tasks
        late = min(total, max(0, rule.look_ahead - self._last_is_late))
        ranks = owners.of_products(self._product) if self._product and not self._updates else None
        groups = self._cut(range(total - late), ranks)
        for update in range(total - late, total):
            groups += self._cut(range(update, update + 1), ranks)
        if rule.tree and len(groups) > len(rule.panel_lengths):
            return self._as_tree(groups)

        # The owner's last group is kept apart from the final task, if that waits for other sums.
        others = any(group.owner != self._owner for group in groups)
        apart = self._last_is_late if rule.look_ahead else others
        last = groups.pop() if groups and groups[-1].owner == self._owner and not apart else None
        latest: dict[int, int] = {}
        for worker, updates in groups:
            sums = (latest[worker],) if worker in latest else ()
            starts = worker == self._owner and not sums
            latest[worker] = self._add(worker, updates, sums, starts)
        starts, updates = self._owner not in latest, last.updates if last else ()
        self._add(self._owner, updates, (*latest.values(),), starts, final=True)
        if rule.gated and (early := total - late - self._products) > 0:
            reads = (read for step in self._updates[early - 1] for read in reads_of(step))
            gate = tuple(read for read in reads if isinstance(read, Value))
            self._tasks[0] = self._tasks[0]._replace(after=gate)
        return self._tasks

    def _visiting(self, matrix: TiledMatrix) -> list[TileTask]:
        """A chain with a task for each visit to a tile of the matrix, on that tile's owner."""
        self._updates, ranks, visit, waiting = [], [], None, list[Step]()
        for step in self._tile.steps:
            waiting.append(step)
            if isinstance(step, Gemm | Trsm):
                if visit != (visit := matrix.index_of(step.a)):
                    self._updates.append([])
                    ranks.append(self._program.usual_owner(step.a))
                self._updates[-1] += waiting
                waiting = []
        self._last_steps = tuple(waiting)
        groups = [_Group(rank, (at,)) for at, rank in enumerate(ranks)]
        return self._chained(groups + [_Group(self._owner, ())] * (ranks[-1:] != [self._owner]))

    def _chained(self, groups: Sequence[_Group], helped: tuple[int, ...] = ()) -> list[TileTask]:
        """The last task but one adds a helper's sum, which keeps that off the critical path."""
        sums: tuple[int, ...] = ()
        for left, (rank, updates) in zip(count(len(groups) - 1, -1), groups):
            sums = (self._add(rank, updates, sums + helped * (left == 1), not sums, not left),)
        return self._tasks

    def _doubling(self, total: int, helper: int | None) -> list[TileTask]:
        """A helper takes the oldest third, in short tasks, since its own tiles wait behind them."""
        given, helped, lengths = 0, tuple[int, ...](), self._rule.panel_lengths
        while helper is not None and given < total // 3:
            updates = range(given, given := min(total // 3, given + (lengths[helper] + 1) // 2))
            helped = (self._add(helper, updates, helped),)
        cuts = [total]
        while cuts[-1] > given or len(cuts) == 1:
            length = 2 ** max(0, len(cuts) - self._rule.look_ahead)
            cuts.append(max(given, cuts[-1] - min(length, lengths[self._owner])))
        return self._chained([_Group(self._owner, range(*x)) for x in pairwise(cuts[::-1])], helped)

    def _cut(self, updates: range, ranks: Sequence[int] | None) -> list[_Group]:
        shares: dict[int, Sequence[int]] = {self._owner: updates}
        if ranks:
            by_rank = defaultdict(list)
            for update in updates:
                by_rank[ranks[update]].append(update)
            shares = dict(by_rank)
        return [
            _Group(rank, own[at : at + self._rule.panel_lengths[rank]])
            for rank, own in shares.items()
            for at in range(0, len(own), self._rule.panel_lengths[rank])
        ]

    def _as_tree(self, groups: Sequence[_Group]) -> list[TileTask]:
        waiting: dict[tuple[int, int], list[int]] = defaultdict(list)  # by rank and height
        for worker, updates in groups:
            part = self._add(worker, updates, ())
            for height in count():
                waiting[worker, height].append(part)
                if len(waiting[worker, height]) < _FAN_IN:
                    break
                part = self._add(worker, (), (*waiting.pop((worker, height)),))
        rest = tuple(part for parts in waiting.values() for part in parts)
        self._add(self._owner, (), rest, starts=True, final=True)
        return self._tasks

    def _add(
        self,
        owner: int,
        updates: Sequence[int],
        sums: tuple[int, ...],
        starts: bool = False,
        final: bool = False,
    ) -> int:
        steps = (*self._steps_of(updates), *(self._last_steps if final else ()))
        start, last = self._tile.start if starts else None, updates[-1] if updates else -1
        target, part = self._tile.target, len(self._tasks)
        common = self._form, self._rule.staging, self._program.options.machine.arithmetic
        self._tasks.append(TileTask(target, part, owner, start, sums, steps, final, *common, last))
        return part

    def _steps_of(self, updates: Sequence[int]) -> list[Step]:
        product, products = self._product, self._products
        if product and len(updates) == products and not self._updates:
            return [product]
        steps: list[Step] = []
        if product and (tiles := tuple(product.tiles[at] for at in updates if at < products)):
            edges = self._program.matrices[product.a.matrix].edges[product.a.inner_axis(True)]
            depth = sum(edges[k + 1] - edges[k] for k in tiles)
            steps.append(product._replace(tiles=tiles, depth=depth))
        return steps + [
            step for at in updates if at >= products for step in self._updates[at - products]
        ]
