"""Wrong tile programs are refused, with a message that names the block and the rule."""

import random
import re
from dataclasses import replace

import pytest
from plan_helpers import DOUBLE, gpus, matrix

from graphmgpu.algorithms._cholesky import cholesky
from graphmgpu.algorithms._gemm import gemm, syrk
from graphmgpu.algorithms._lu import lu
from graphmgpu.algorithms._triangles import trmm, trtri
from graphmgpu.algorithms._trsm import trsm
from graphmgpu.program._matrix import Block
from graphmgpu.program._program import Options, Program, ResultsKnown, TileRows
from graphmgpu.program._steps import Call, Gemm, Value
from graphmgpu.program._verifier import WrongProgram
from graphmgpu.program.passes._schedule import schedule
from graphmgpu.program.tiling._edges import Tiling

EDGES = 0, 4, 8, 12
TILING = Tiling((EDGES, EDGES), EDGES)
OPTIONS = Options(gpus(2), DOUBLE, 4, on_device=True)
i, j, k, everything = range(4), range(4, 8), range(8, 12), range(12)
V = Value("v")


class Sample:
    """A program with the inputs A and B and the result R, all of three by three tiles."""

    def __init__(self):
        self.p = p = Program(OPTIONS)
        self.A, self.B = (p.input(name, matrix(12, 12), EDGES, EDGES) for name in "ab")
        self.R = p.result(TILING)

    def tile(self, rows=i, columns=i):
        return self.p.tile(self.R[rows, columns])

    def other(self, shape, *edges):
        return self.p.input("c", matrix(*shape), *edges)

    def value(self, *arguments):
        return self.p.call(V, print, *arguments)

    def oblong(self):
        return self.p.tile(self.p.temporary("t", Tiling(((0, 4), (0, 2)))).whole)


# Each line breaks one rule, after the beginning of the message that it should get.
WRONG = [
    ("a: two matrices have this name", lambda s: s.p.input("a", matrix(3, 3))),
    ("a: two matrices", lambda s: s.p.input("a", replace(matrix(3, 3), on_device=False))),
    ("b: two matrices", lambda s: s.p.temporary("b", TILING)),
    ("c: its edges ((0, 4), (0, 5)) must rise", lambda s: s.other((5, 5), (0, 4), (0, 5))),
    ("c: its edges", lambda s: s.other((5, 5), (1, 5), (0, 5))),
    ("c: its edges", lambda s: s.other((5, 5), (0, 4, 2, 5), (0, 5))),
    ("c: its edges", lambda s: s.other((5, 1), (0, 5))),
    ("c: its edges", lambda s: s.other((0,), (0,))),
    ("result1: its edges", lambda s: s.p.result(TILING, shown=(0,))),
    ("result1: all results must be declared", lambda s: (s.tile(), s.p.result(TILING))),
    ("result1: all results must be declared", lambda s: (s.value(), s.p.result(TILING))),
    # Targets
    ("a[0:4, 0:4]: an input cannot be written", lambda s: s.p.tile(s.A[i, i])),
    ("a[0:4, 0:4]: an input cannot be written", lambda s: s.p.zeros(s.A[i, i])),
    ("result[0:8, 0:4]: a target must be exactly one tile", lambda s: s.tile(range(8))),
    ("result[1:4, 0:4]: a target must be exactly one tile", lambda s: s.tile(range(1, 4))),
    ("result[12:16, 0:4]: a target must be exactly one tile", lambda s: s.tile(range(12, 16))),
    ("result[0:4, 4:8].T: a target must be exactly one", lambda s: s.p.tile(s.R[i, j].T)),
    ("result[0:4]: a target must be exactly one tile", lambda s: s.p.zeros(s.R[(i,)])),
    ("t[0:3]: a tile that steps", lambda s: s.p.tile(s.p.temporary("t", Tiling(((0, 3),))).whole)),
    ("result[0:4, 0:4]: this tile is written twice", lambda s: (s.tile(), s.tile())),
    ("result[0:4, 0:4]: this tile is written twice", lambda s: (s.p.zeros(s.R[i, i]), s.tile())),
    ("result[0:4, 0:4]: this tile is written twice", lambda s: s.p.call([s.R[i, i]] * 2, print)),
    ("result[0:4, 4:8]: this tile is never written", lambda s: (s.tile(), schedule(s.p))),
    (f"{V}: this value is made twice", lambda s: (s.value(), s.value())),
    ("the program: it has no result and no value", lambda s: schedule(Program(OPTIONS))),
    # Reads
    ("a[9:13, 0:4]: this block is outside the shape", lambda s: s.value(s.A[range(9, 13), i])),
    ("a[0:4, -1:3]: this block is outside", lambda s: s.tile().start(s.A[i, range(-1, 3)])),
    ("a[0:8, 0:4]: this block is outside", lambda s: s.tile().start(s.A[range(0, 8, 2), i])),
    ("a[0:4]: this block is outside", lambda s: s.value(s.A[(i,)])),
    ("result[4:8, 0:4]: it is read before", lambda s: s.tile().start(s.R[j, i])),
    ("result[0:4, 0:4]: it is read before", lambda s: s.tile().trsm(s.R[i, i], lower=True)),
    ("result[0:5, 0:4]: it is read before", lambda s: (s.tile(), s.value(s.R[range(5), i]))),
    ("result[0:4, 0:4]: it is read before", lambda s: s.p.call(s.R[i, i], print, s.R[i, i])),
    (f"{V}: it is read before it has been given", lambda s: s.tile().laswp(V)),
    (f"{V}: it is read before it has been given", lambda s: s.value(V)),
    # Inner ranges
    (
        "result[0:4, 0:4]: the inner range of a[0:4, 2:10] is off the tile edges",
        lambda s: s.tile().gemm(1, s.A[i, range(2, 10)], s.B[range(2, 10), i]),
    ),
    (
        "result[0:4, 0:4]: the inner range of b[4:8, 0:4] is not that of a[0:4, 0:4]",
        lambda s: s.tile().gemm(1, s.A[i, i], s.B[j, i]),
    ),
    (
        "result[0:4, 0:4]: the edges (0, 6, 12) of c[0:12, 0:4] do not pair up",
        lambda s: s.tile().gemm(1, s.A[i, everything], s.other((12, 4), (0, 6, 12), (0, 4)).whole),
    ),
    (
        "result[0:4, 0:4]: the edges (0, 12) of c[0:12, 0:4].T do not pair up",
        lambda s: s.tile().gemm(1, s.other((12, 4)).whole.T, s.B[everything, i]),
    ),
]

# These break a rule in a step of the tile T, which is result[4:8, 0:4].
WRONG_STEPS = [
    ("Start needs the shape (4, 4), which a[0:3, 0:4]", lambda s, T: T.start(s.A[range(3), i])),
    ("Start needs the shape (4, 4)", lambda s, T: T.start(s.A[range(1), i])),
    ("Start needs the shape (2, 4)", lambda s, T: T[range(4, 6)].start(s.A[i, i])),
    ("Start needs the shape (4, 4)", lambda s, T: T.start(s.other((1, 4, 4)).whole)),
    ("Gemm needs the shape (4, 4), which a", lambda s, T: T.gemm(1, s.A[range(8), i], s.B[i, i])),
    ("Gemm needs the shape (4, 4), which b", lambda s, T: T.gemm(1, s.A[i, i], s.B[i, range(8)])),
    ("Gemm needs the shape (0, 4), which b", lambda s, T: T.gemm(1, s.A[i, range(0)], s.B[i, i])),
    (
        "Gemm needs the shape (4, 4), which c",
        lambda s, T: T.gemm(1, s.A[i, i], s.other((4, 1))[i, i]),
    ),
    ("Gemm needs the shape (4, 4), which range", lambda s, T: T.gemm(1, s.A[i, i], T[range(4, 6)])),
    ("Trsm needs the shape (4, 4)", lambda s, T: T.trsm(s.A[i, range(3)], lower=True)),
    ("Transpose needs the shape (4, 4)", lambda s, T: T.transpose(s.A[i, range(3)], False)),
    ("Scatter needs the shape (4, 4), which a", lambda s, T: T.scatter(s.A[everything, i], V)),
    ("Scatter needs the shape (4, 4), which range", lambda s, T: T.scatter(range(3), V)),
    ("Potrf must take all rows of the tile", lambda s, T: T[range(4, 6)].potrf()),
    ("Trsm has rows outside the tile", lambda s, T: T[i].trsm(s.A[i, i], lower=True)),
    ("Getrf has rows outside the tile", lambda s, T: T[range(6, 9)].getrf()),
    ("Gemm has rows outside the tile", lambda s, T: T.gemm(1, s.A[i, i], T[k])),
    ("it may have one start", lambda s, T: (T.potrf(), T.start(s.A[i, i]))),
    ("it may have one start", lambda s, T: T.start(s.A[i, i]).start(s.A[i, i])),
    ("its steps must come before the next", lambda s, T: (s.tile(), T.potrf())),
    ("its steps must come before the next", lambda s, T: (s.p.zeros(s.R[i, j]), T.potrf())),
]


def refused(message):
    return pytest.raises(WrongProgram, match="^" + re.escape(message))


@pytest.mark.parametrize(("message", "write"), WRONG)
def test_a_wrong_line_is_refused(message, write):
    with refused(message):
        write(Sample())


@pytest.mark.parametrize(("message", "write"), WRONG_STEPS)
def test_a_wrong_step_is_refused(message, write):
    s = Sample()
    s.value()
    with refused(f"result[4:8, 0:4]: {message}"):
        write(s, s.tile(j))


@pytest.mark.parametrize("spans", [(i, slice(None)), (0, 0), i])
def test_a_block_takes_only_ranges(spans):
    with pytest.raises(TypeError, match="a range for each axis"):
        Sample().A[spans]


def test_some_steps_need_a_square_tile():
    with refused("t[0:4, 0:2]: Potrf needs a square tile"):
        Sample().oblong().potrf()
    with refused("t[0:4, 0:2]: Mirror needs a square tile"):
        Sample().oblong().mirror(True, "zero")


def test_a_product_cannot_take_the_rows_of_another_tile():
    s = Sample()
    first, second = s.tile(i), s.tile(j)
    with refused("result[4:8, 0:4]: Gemm can read result[0:4, 0:4] only as a block"):
        second.gemm(1, s.A[j, i], first)


@pytest.mark.parametrize("through_a_value", [False, True])
def test_a_matrix_cannot_read_one_that_was_begun_later(through_a_value):
    s = Sample()
    T = s.p.temporary("t", TILING)
    s.tile(i)
    s.p.tile(T[i, i]).start(s.R[i, i])
    late = s.value(T[i, i]) if through_a_value else T[i, i]
    with refused(f"result[4:8, 0:4]: the passes cannot schedule it after {late}"):
        s.tile(j).laswp(late)


def test_only_another_matrix_may_read_a_tile_that_a_call_makes_from_steps():
    s = Sample()
    T, U = s.p.temporary("t", TILING), s.p.temporary("u", TILING)
    s.tile(i)
    s.p.call(T[i, i], print, s.R[i, i])
    s.p.tile(U[i, i]).start(T[i, i])
    with refused("result[4:8, 0:4]: the passes cannot schedule it after t[0:4, 0:4]"):
        s.tile(j).start(T[i, i])


def test_a_value_may_come_before_the_results_are_declared():
    p = Program(OPTIONS, declaring=True)
    p.call(V, print)
    results = [p.result(TILING), p.result(TILING)]
    with pytest.raises(ResultsKnown):
        p.tile(results[0][i, i])
    assert p.results == results


def test_calls_alone_make_a_tree_and_several_results():
    p, one = Program(OPTIONS), Tiling(((0, 4), (0, 4)))
    A, T = p.input("a", matrix(12, 4), EDGES, (0, 4)), p.temporary("t", Tiling((EDGES, (0, 4))))
    Q, R = p.result(one), p.result(one)
    for rows in i, j:  # a temporary may have tiles that nobody makes or reads
        p.call(T[rows, i], print, A[rows, i])
    p.call([Q.whole, R.whole], print, T[range(8), i])
    assert [len(call.forms) for call in schedule(p).calls] == [1, 1, 2]


A, B = matrix(14, 14), matrix(14, 10)
VALID = [
    lambda p: gemm(p, A, B, B, 2, 3),
    lambda p: syrk(p, B, conjugate=False),
    lambda p: trsm(p, A, B, lower=False, trans="N", unit=False),
    lambda p: cholesky(p, A, lower=True),
    lambda p: trtri(p, A, lower=True, unit=False, checked=True),
    lambda p: trmm(p, A, B, lower=True),
    lambda p: lu(p, A),
]


def replayed(original, work):
    """The schedule of a program with the matrices of another, and with this work."""
    p = Program(OPTIONS)
    for label, x in original.matrices.items():
        if label in original.tilings:
            made = original.matrix_steps[label]
            p.result(made.tiling, x.operand.shown, triangular=x.triangular, policy=made.policy)
        else:
            p.input(label.name, x.operand, *x.edges, triangular=x.triangular)
    for each in work:
        if isinstance(each, Call):
            p.call(*each.results, each.kernel, *each.arguments, priority=each.priority)
            continue
        tile = p.tile(each.target)
        top = each.target.spans[0].start

        def part(rows, tile=tile, top=top) -> TileRows:
            return tile[range(top + rows.start, top + rows.stop)]

        if each.start:
            part(each.start.rows).start(*each.start[1:])
        for step in each.steps:
            if isinstance(step, Gemm):
                b = step.b if isinstance(step.b, Block) else part(step.b)
                part(step.rows).gemm(step.alpha, step.a, b, step.upper, step.normwise)
            else:
                tile._add(step)
    return schedule(p)


def with_another_span(block, draw, change):
    spans, axis = list(block.spans), draw.randrange(2)
    spans[axis] = change(spans[axis])
    return block._replace(spans=tuple(spans))


def mutated(work, draw):
    """The work with one change that cannot leave it right."""
    work = list(work)
    at = draw.choice([at for at, x in enumerate(work) if getattr(x, "steps", None)])
    tile, n = work[at], draw.randrange(len(work[at].steps))
    step, anywhere = tile.steps[n], draw.randrange(len(work))
    change = draw.choice(
        [
            lambda span: range(span.start, span.stop + 1),
            lambda span: range(span.start + 1, span.stop),
            lambda span: range(span.start + 20, span.stop + 20),
        ]
    )
    kind = draw.choice(["drop", "repeat", "target", "operand", "rows", "early"])
    read = [x for x in step if isinstance(x, Block)]
    if kind == "drop":
        del work[anywhere]
    elif kind == "repeat":
        work.insert(draw.randrange(len(work) + 1), work[anywhere])
    elif kind == "target":
        work[at] = replace(tile, target=with_another_span(tile.target, draw, change))
    elif kind == "early" and any(x.matrix == tile.target.matrix for x in read):
        work.insert(0, work.pop(at))
    else:
        if kind == "operand" and read:
            step = step._replace(a=with_another_span(step.a, draw, change))
        else:
            step = step._replace(rows=range(step.rows.start - 20, step.rows.stop))
        work[at] = replace(tile, steps=[*tile.steps[:n], step, *tile.steps[n + 1 :]])
    return work


@pytest.mark.parametrize("number", range(len(VALID)))
def test_every_mutation_of_a_valid_program_is_refused(number):
    VALID[number](p := Program(OPTIONS))
    assert replayed(p, p.work).tasks == schedule(p).tasks
    draw = random.Random(number)
    for _ in range(200):
        work = mutated(p.work, draw)
        with pytest.raises(WrongProgram):
            replayed(p, work)
