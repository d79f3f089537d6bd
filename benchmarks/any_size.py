"""Predicted efficiency at sizes that are drawn from a seed. Nothing here is measured.

For another seed, run `python -m benchmarks.any_size SEED`.
"""

import sys
from collections.abc import Iterator, Sequence
from random import Random
from statistics import median

import numpy as np

from benchmarks.scaling import KINDS, NAMES, cut_down, predicted
from graphmgpu._cli._imagined import imagined_operand
from graphmgpu.algorithms._gemm import gemm
from graphmgpu.graph._array import as_array
from graphmgpu.plan._recording import run
from graphmgpu.program._hardware import Hardware
from graphmgpu.program._program import Options
from graphmgpu.report._explanation import on_described

_SEED, _DRAWS = 2027, 12
_ORDERS = ("nvlink-8", 8, 100_000, 220_000), ("nodes-8x8", 64, 300_000, 530_000)
#: For 3 to 8 GPUs. A matrix of the largest order fills 70% of the memory of three.
_ORDERS_FOR_FEW, _SIDES = (60_000, 150_000), (20_000, 200_000)


def _draw(seed: int, least: int, most: int, shrink: int, count: int = _DRAWS) -> list[int]:
    draw = Random(seed)
    return [draw.randint(least, most) // shrink for _ in range(count)]


def _product(hardware: Hardware, m: int, k: int, n: int) -> float:
    options = Options(hardware.machine, np.dtype(float))
    a, b = (imagined_operand(options, shape, True) for shape in ((m, k), (k, n)))
    x = as_array(run("matmul", options, gemm, a, b))
    return on_described(x, hardware, tile_again=False).efficiency


def _squares(hardware: Hardware, orders: Sequence[int]) -> list[list[float]]:
    return [[predicted(hardware, kind, n).efficiency for n in orders] for kind in KINDS]


def _cell(shares: Sequence[float]) -> str:
    return f"{median(shares):.0%} ({100 * min(shares):.0f} to {100 * max(shares):.0f})"


def report(shrink: int, _repeats: int, seed: int = _SEED) -> Iterator[str]:
    yield f"The median and the range over {_DRAWS} sizes, drawn with the seed {seed}.\n"
    yield f"| machine | GPUs | orders | {' | '.join(NAMES.values())} |"
    yield "|---" * (3 + len(KINDS)) + "|"
    for name, gpus, least, most in _ORDERS:
        shares = _squares(cut_down(name, gpus), _draw(seed, least, most, shrink))
        cells = name, gpus, f"{least // shrink} to {most // shrink}", *map(_cell, shares)
        yield f"| {' | '.join(map(str, cells))} |"

    orders, sides = _draw(seed, *_ORDERS_FOR_FEW, shrink), _draw(seed, *_SIDES, shrink, 3 * _DRAWS)
    ranges = (f"{least // shrink} to {most // shrink}" for least, most in (_ORDERS_FOR_FEW, _SIDES))
    yield "\nOn GPUs of `nvlink-8`, with orders from {}, and unequal sides from {}.".format(*ranges)
    yield "The last column is the worst loss against the next GPU count that is a power of two.\n"
    yield f"| GPUs | {' | '.join(NAMES.values())} | matmul, unequal sides | points below |"
    yield "|---" * (3 + len(KINDS)) + "|"
    rows = {}
    for gpus in range(3, 9):
        hardware = cut_down("nvlink-8", gpus)
        unequal = [_product(hardware, *sides[at::_DRAWS]) for at in range(_DRAWS)]
        rows[gpus] = [*_squares(hardware, orders), unequal]
    for gpus, shares in rows.items():
        below = np.subtract(rows[1 << (gpus - 1).bit_length()], shares).max()
        yield f"| {gpus} | {' | '.join(map(_cell, shares))} | {100 * below:.0f} |"


if __name__ == "__main__":
    print(*report(1, 1, int(sys.argv[1])), sep="\n")
