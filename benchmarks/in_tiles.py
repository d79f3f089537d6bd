"""Operands that are persisted on the workers, and operations timed on them."""

from typing import Any

import cupy
import dask.array as da
import numpy as np
from dask.array.core import slices_from_chunks
from distributed import Client, futures_of, wait

import graphmgpu as gm
from benchmarks import on_host, on_worker, timing
from benchmarks.cases import Case


def _block(seed: int, triangle: bool, block_info: Any = None) -> Any:
    info = block_info[None]
    (top, _), (left, _) = info["array-location"]
    rng = cupy.random.default_rng(hash((seed, top, left)) % 2**32)
    block = rng.standard_normal(info["chunk-shape"])
    if triangle:
        block = cupy.tril(block, top - left) / info["shape"][0]
        if top == left:
            cupy.fill_diagonal(block, 1)
    return block


def random(n: int, seed: int, triangle: bool = False) -> da.Array:
    chunks = gm.to_device(da.empty((n, n), chunks=-1)).chunks
    made = da.map_blocks(_block, seed, triangle, chunks=chunks, meta=cupy.empty((0, 0)))
    held: da.Array = gm.to_device(made).persist()
    wait(held)
    return held


def _times(tile: Any, v: Any) -> Any:
    return (tile @ cupy.asarray(v)).get()


class _Tiled:
    """A persisted matrix, multiplied by vectors with plain CuPy."""

    def __init__(self, client: Client, array: da.Array) -> None:
        self._client, self._array = client, array

    def __matmul__(self, v: Any) -> Any:
        tiles = sorted(futures_of(self._array), key=lambda future: future.key[1:])
        boxes, holders = slices_from_chunks(self._array.chunks), self._client.who_has(tiles)
        parts = [
            self._client.submit(_times, tile, v[columns], workers=holders[tile.key], pure=False)
            for tile, (_, columns) in zip(tiles, boxes, strict=True)
        ]
        product = np.zeros(self._array.shape[0])
        for part, (rows, _) in zip(self._client.gather(parts), boxes, strict=True):
            product[rows] += part
        return product


def seconds(client: Client, case: Case, label: str, repeats: int) -> float:
    """Warm, from the call until every worker's device is idle."""
    a, b = random(case.n, 0, case.kind == "solve"), random(case.n, 1)

    def call() -> da.Array:
        result: da.Array = on_host.operation(case, a, b).persist()
        wait(result)
        client.run(on_worker.synchronize)
        return result

    times = timing.timed(f"{label}, {case}", call, repeats)
    timing.require(on_host.error(case, *(_Tiled(client, x) for x in (a, b, call()))), label)
    return times.warm
