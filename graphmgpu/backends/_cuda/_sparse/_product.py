"""The product of a sparse and a dense matrix. cuSPARSE has none for integers."""

from typing import Any

import numpy as np

from graphmgpu.backends._base import Tile
from graphmgpu.backends._cuda._sparse._launch import c_type, module, over
from graphmgpu.backends._sparse._base import Rows
from graphmgpu.backends._sparse._slices import places_of_pieces

#: A large GPU runs a quarter of these at a time.
_ENOUGH_THREADS = 2**20


def multiply(a: Rows, b: Tile, c: Tile, pieces: Tile | None = None) -> None:
    """c = a @ b, for row-major matrices of one dtype. The `pieces` of long rows are used if their
    sums take no more room than c.
    """
    (height, width), places = c.shape, places_of_pieces(len(a.values))
    across, of_pieces = _threads(width), c
    if pieces is not None and len(pieces) and places <= height:
        of_pieces = np.empty_like(c, order="C", shape=(places, width))
        multiply_pieces(pieces, a, b, of_pieces)
    team = _threads(across * _threads(len(a.values) // (2 * height)))
    numbers = map(np.int32, (of_pieces is not c, height, width, team, across))
    _launch("multiply", height * team, c, *a, b, c, of_pieces, *numbers)


def multiply_pieces(pieces: Tile, a: Rows, b: Tile, of_pieces: Tile) -> None:
    numbers = map(np.int32, (len(pieces), width := of_pieces.shape[1], _threads(width)))
    inputs = pieces, a.columns, a.values, b
    _launch("multiply_pieces", 32 * len(pieces), of_pieces, *inputs, of_pieces, *numbers)


def _launch(name: str, threads: int, result: Tile, *arguments: Any) -> None:
    width, instance = result.shape[1], f"{name}<{c_type(result.dtype)}>"
    layers = max(1, min(width // _threads(width), _ENOUGH_THREADS // threads))
    over(threads, module("product.cu", instance).get_function(instance), *arguments, layers=layers)


def _threads(items: int) -> int:
    return min(32, 1 << max(0, items - 1).bit_length())
