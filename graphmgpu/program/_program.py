"""A tile program: what an algorithm writes down, as plain data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from graphmgpu.program import _steps
from graphmgpu.program._dtypes import DType, Scalar
from graphmgpu.program._machine import Machine
from graphmgpu.program._matrix import Block, Index, Label, TiledMatrix
from graphmgpu.program._operand import Operand
from graphmgpu.program._steps import Builtin, Call, Effort, Form, Gemm, Kernel, Start, Step, Value
from graphmgpu.program._verifier import Verifier, refuse
from graphmgpu.program.tiling._edges import Edges, Tiling, sizes

_SOON = 1e-9


@dataclass(frozen=True)
class Options:
    """What a program is made for, beside its operands."""

    machine: Machine
    dtype: DType
    tile: int | None = None  # the side that the caller has asked for
    on_device: bool = False  # the result's tiles stay on the devices
    written: bool = False  # they go to a host array, where later tasks read them in place


class Policy(NamedTuple):
    """What an algorithm tells the passes about a matrix that its steps make."""

    #: A triangle that must have no zero on its diagonal. The first tiles raise if it has one.
    divisor: TiledMatrix | None = None
    #: An input that stays where it is. A tile's partial sum visits each tile of it in turn.
    visited: TiledMatrix | None = None
    #: Each update waits for a value that the host reads, as LU's do for pivots. So even a lone
    #: worker has to look ahead.
    waits_for_host: bool = False


_NO_POLICY = Policy()


@dataclass(slots=True)
class TileSteps:
    """How one tile is made: from its initial value, by each step in turn."""

    target: Block
    index: Index
    start: Start | None = None
    steps: list[Step] = field(default_factory=list)


@dataclass(slots=True)
class MatrixSteps:
    """The tiles that steps make of one matrix. The passes schedule one such matrix at a time."""

    matrix: TiledMatrix
    tiling: Tiling
    policy: Policy
    tiles: list[TileSteps] = field(default_factory=list)
    #: The matrices of the first product, which stand for those of all. A product with rows of its
    #: own tile has only a left one.
    factors: list[TiledMatrix] = field(default_factory=list)


class ResultsKnown(Exception):
    """A program that was asked only for its results has declared them all."""


class Program:
    """An algorithm declares its matrices, and then says how each tile of its results and of its
    temporaries is made. A line that breaks a rule of `_verifier` raises `WrongProgram`.
    """

    def __init__(self, options: Options, declaring: bool = False) -> None:
        """If it is only `declaring`, the first work after a result raises `ResultsKnown`."""
        self.options, self._declaring, self._has_begun = options, declaring, False
        self.verifier = Verifier()
        self.matrices: dict[Label, TiledMatrix] = {}
        self.results: list[TiledMatrix] = []
        #: The tilings of the results and temporaries, in the order in which they were declared.
        self.tilings: dict[Label, Tiling] = {}
        self.work: list[TileSteps | Call] = []
        self.matrix_steps: dict[Label, MatrixSteps] = {}
        #: The most memory that the results take while they are made, as a multiple of their size,
        #: if each tile leaves as soon as the algorithm has no more use for it.
        self.live = 1.0
        self._owners: dict[Label, Callable[..., int]] = {}
        self._forms: dict[tuple[Label, tuple[int, ...]], Form] = {}
        self._shared: dict[tuple[type, Step], Step] = {}

    def input(
        self, name: str, operand: Operand, *edges: Edges, triangular: bool = False
    ) -> TiledMatrix:
        """Without `edges`, the operand is one tile. An axis of length 1 is broadcast."""
        shape, edges = operand.shape, edges or tuple((0, n) for n in operand.shape)
        if 1 in shape and len(edges) == len(shape):
            edges = tuple((0, 1) if n == 1 else x for n, x in zip(shape, edges, strict=True))
        return self._declare(name, operand, edges, triangular, is_made=False)

    def result(
        self,
        tiling: Tiling,
        shown: Sequence[int] | None = None,
        *,
        dtype: DType | None = None,
        on_device: bool | None = None,
        triangular: bool = False,
        policy: Policy = _NO_POLICY,
    ) -> TiledMatrix:
        """`shown` lists the axes that the caller sees, in their order; the others have length 1."""
        name, options = f"result{len(self.results) or ''}", self.options
        if self._has_begun:
            refuse(name, "all results must be declared before any work that follows the first")
        on_device = options.on_device if on_device is None else on_device
        x = _stored(tiling, shown, dtype or options.dtype, on_device, held=not options.written)
        self.results.append(self._declare_made(name, x, tiling, triangular, policy))
        return self.results[-1]

    def temporary(
        self, name: str, tiling: Tiling, dtype: DType | None = None, policy: Policy = _NO_POLICY
    ) -> TiledMatrix:
        """A matrix that only this program reads. Each tile is dropped after its last use."""
        x = _stored(tiling, None, dtype or self.options.dtype, self.options.on_device, held=True)
        return self._declare_made(name, x, tiling, False, policy)

    def _declare_made(
        self, name: str, x: Operand, tiling: Tiling, triangular: bool, policy: Policy
    ) -> TiledMatrix:
        label = (matrix := self._declare(name, x, tiling.edges, triangular, is_made=True)).label
        self.tilings[label], self.matrix_steps[label] = tiling, MatrixSteps(matrix, tiling, policy)
        return matrix

    def _declare(
        self, name: str, x: Operand, edges: tuple[Edges, ...], triangular: bool, is_made: bool
    ) -> TiledMatrix:
        label = Label(name, x.on_device, x.dtype.itemsize)
        self.verifier.declare(matrix := TiledMatrix(label, x, edges, triangular), is_made)
        return self.matrices.setdefault(label, matrix)

    def tile(self, target: Block) -> "TileRows":
        self._begin_work()
        self.work.append(tile := TileSteps(target, self.verifier.tile(target)))
        self.matrix_steps[target.matrix].tiles.append(tile)
        return TileRows(self, tile, range(len(target.spans[-2])))

    def zeros(self, target: Block) -> None:
        """A tile of zeros that takes no memory. It is made while the first tile is computed."""
        self.call(target, Builtin.ZEROS, priority=_SOON)

    def call(
        self,
        result: Block | Value | list[Block],
        kernel: Kernel,
        *arguments: Any,
        owner: int | None = None,
        form: Form | None = None,
        effort: Effort | None = None,
        priority: float | None = None,
    ) -> Any:
        """Returns `result`. By default the call runs where its first block or its result is.

        If `result` is a list of several tiles, the kernel gets their forms and returns a tuple.
        """
        self._begin_work()
        made = tuple(result) if isinstance(result, list) else (result,)
        self.verifier.call(made, arguments)
        if owner is None:
            blocks = [each for each in (*arguments, *made) if isinstance(each, Block)]
            owner = self.usual_owner(blocks[0]) if blocks else 0
        forms = filter(None, [self.form_of(x) if isinstance(x, Block) else form for x in made])
        self.work.append(Call(made, owner, kernel, arguments, (*forms,), effort, priority))
        return result

    def _begin_work(self) -> None:
        self._has_begun = bool(self.results)
        if self._declaring and self._has_begun:
            raise ResultsKnown

    def shared(self, step: Step) -> Step:
        """One object for equal steps, such as those of LU's block columns. It is pickled once."""
        return self._shared.setdefault((type(step), step), step)

    def usual_owner(self, block: Block) -> int:
        matrix = self.matrices[label := block.matrix]
        if label not in self._owners:
            self._owners[label] = matrix.usual_owners(self.options.machine)
        return self._owners[label](*matrix.index_of(block))

    def form_of(self, tile: Block) -> Form:
        if (kind := (tile.matrix, tile.shape)) not in self._forms:
            stored = self.matrices[tile.matrix].operand
            shape = tuple(tile.shape[axis] for axis in stored.shown)
            self._forms[kind] = Form(shape, stored.dtype, stored.on_device, stored.is_transposed)
        return self._forms[kind]


def _stored(
    tiling: Tiling, shown: Sequence[int] | None, dtype: DType, on_device: bool, held: bool
) -> Operand:
    edges = tiling.edges
    shown = range(len(edges)) if shown is None else shown
    shape, chunks = [edges[axis][-1] for axis in shown], [sizes(edges[axis]) for axis in shown]
    axes = [shown.index(axis) if axis in shown else None for axis in range(len(edges))]
    return Operand(None, tuple(shape), dtype, on_device, tuple(axes), tuple(chunks), held)


class TileRows:
    """Rows of a tile in the making. Each method adds a step that updates them, named as in BLAS and
    LAPACK; `program._steps` says what each computes.
    """

    def __init__(self, program: Program, tile: TileSteps, rows: range) -> None:
        self._program, self._tile, self.rows = program, tile, rows
        self._made = program.matrix_steps[tile.target.matrix]

    def __getitem__(self, rows: range) -> "TileRows":
        """`rows` count in the whole matrix."""
        top = self._tile.target.spans[-2].start
        return TileRows(self._program, self._tile, range(rows.start - top, rows.stop - top))

    def start(self, a: Block, scale: Scalar = 1) -> "TileRows":
        if self._tile.start or self._tile.steps:
            refuse(self._tile.target, "it may have one start, which must come before its steps")
        self._tile.start = Start(self.rows, a, scale)
        self._program.verifier.step(self._tile.target, self._tile.start, ())
        return self

    def gemm(
        self, alpha: Scalar, a: Block, b: Block | Self, upper: bool = False, normwise: bool = False
    ) -> None:
        if isinstance(b, TileRows) and b._tile is not self._tile:
            refuse(self._tile.target, f"Gemm can read {b._tile.target} only as a block")
        matrices, axis = self._program.matrices, a.inner_axis(on_the_left=True)
        tiles = matrices[a.matrix].tiles_in(a.spans[axis], axis)
        right = b if isinstance(b, Block) else b.rows
        step = Gemm(self.rows, alpha, a, right, tiles, len(a.spans[axis]), upper, normwise)
        if not self._made.factors:
            self._made.factors = [matrices[x.matrix] for x in (a, b) if isinstance(x, Block)]
        self._add(step, is_empty=not tiles)

    def herk(self, alpha: Scalar, a: Block, normwise: bool = False) -> None:
        """Adds alpha * a^H a to the upper triangle."""
        self.gemm(alpha, a.H, a, upper=True, normwise=normwise)

    def trsm(self, a: Block, lower: bool, unit: bool = False, normwise: bool = False) -> None:
        self._add(_steps.Trsm(self.rows, a, lower, unit, normwise))

    def potrf(self, name: str = "the matrix") -> None:
        self._add(_steps.Potrf(self.rows, self._tile.target.spans[-2].start, name))

    def getrf(self) -> None:
        self._add(_steps.Getrf(self.rows))

    def laswp(self, pivots: Value | Block) -> None:
        self._add(_steps.Laswp(self.rows, pivots))

    def scatter(self, a: Block | range, places: Value) -> None:
        self._add(_steps.Scatter(self.rows, a, places))

    def transpose(self, a: Block, conjugate: bool) -> None:
        self._add(_steps.Transpose(self.rows, a.H if conjugate else a.T))

    def mirror(self, lower: bool, mirroring: _steps.Mirroring) -> None:
        self._add(_steps.Mirror(self.rows, lower, mirroring))

    def _add(self, step: Step, is_empty: bool = False) -> None:
        self._program.verifier.step(self._tile.target, step, self._made.tiling.inner)
        if self.rows and not is_empty:
            self._tile.steps.append(self._program.shared(step))
