"""The private parts of dask.array. Workers do without them, as that is slow to import."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask._task_spec import DataNode, convert_legacy_graph
from dask.array.chunk import getitem
from dask.array.core import slices_from_chunks
from dask.blockwise import Blockwise
from dask.typing import Key
from distributed import Future

from graphmgpu.runtime.dask._graphs import Graph, aliased, is_computed
from graphmgpu.runtime.dask._versions import require_private_parts

require_private_parts(of_arrays=True)
parse_einsum_input = da.einsumfuncs.parse_einsum_input


def array_behind(graph: Graph, name: str, chunks: tuple[tuple[int, ...], ...]) -> Any:
    """The NumPy array that `dask.array.from_array` has cut into these chunks, or None."""
    tiles = graph.layers[name] if is_computed(graph, name) else {}
    whole = getattr(next(iter(tiles.values()), None), "base", None)
    if type(whole) is not np.ndarray or whole.shape != tuple(map(sum, chunks)):
        return None
    indices = np.ndindex(*map(len, chunks))
    for index, box in zip(indices, slices_from_chunks(chunks), strict=True):
        tile = tiles.get((name, *index))
        if type(tile) is not np.ndarray or _place(tile) != _place(whole[box]):
            return None
    return whole


def _place(array: Any) -> object:
    return array.ctypes.data, array.shape, array.strides, array.dtype


def only_views(graph: Graph, names: Iterable[str], most: int) -> bool:
    """Whether each of these layers exists, or transposes, slices or renames a few chunks."""

    def is_view(task: object) -> bool:
        return getattr(task, "func", None) in (np.transpose, getitem) or bool(aliased(task))

    layers = [graph.layers[name] for name in names if not is_computed(graph, name)]
    tasks = ([x.task] if isinstance(x, Blockwise) else x.values() for x in layers)
    return all(len(x) <= most for x in layers) and all(all(map(is_view, x)) for x in tasks)


def optimized(graph: Graph, keys: list[Key]) -> Mapping[Key, Any]:
    tasks: Mapping[Key, Any] = da.optimize(graph, keys)
    return tasks


def new_array(graph: Graph, name: str, chunks: Any, meta: Any) -> da.Array:
    """For chunks and a meta that are in dask's form already. Its constructor would take longer to
    make sure of that than a small operation takes to record.
    """
    if dask.config.get("array_plugins", None):
        return da.Array(graph, name, chunks, meta=meta)
    x: da.Array = object.__new__(da.Array)
    x.dask, x._name, x._chunks, x._meta = graph, name, chunks, meta
    return x


def meta_of(x: da.Array) -> Any:
    """An empty array of the same kind as x's chunks."""
    return x._meta


def replace(x: da.Array, by: da.Array) -> None:
    """Give an array the graph and the chunks of another, in place."""
    if by is not x:
        da.core.handle_out(x, by)


def before_overwriting(check: Callable[[da.Array, Any, str, dict[str, Any] | None], None]) -> None:
    """Have `dask.array.to_zarr` call `check(x, url, name, storage_options)` before it deletes.

    dask tells the array nothing until then. Replacing `to_zarr` would miss the programs that have
    imported it already, so this replaces the helper that it calls last, and reads its arguments.
    """
    set_up = da.core._setup_zarr_store

    def checked(url: Any, storage_options: Any = None, **options: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_globals is vars(da.core) and caller.f_code.co_name == "to_zarr":
            given = caller.f_locals
            settings = given["zarr_array_kwargs"]
            if given["mode"] == "w" or settings.get("overwrite"):
                name = given["component"] or settings.get("name") or ""
                check(given["arr"], url, name, storage_options)
        return set_up(url, storage_options, **options)

    da.core._setup_zarr_store = checked


def as_sent(graph: dict[Key, Any], outputs: list[Key]) -> tuple[dict[Key, Any], set[Key]]:
    """The tasks that dask would run for some keys, and the keys of the data that they read."""
    futures = {
        key: DataNode(key, None) for key, value in graph.items() if isinstance(value, Future)
    }
    nodes = convert_legacy_graph(dict(da.optimize(graph | futures, outputs)))
    data = {key for key, node in nodes.items() if isinstance(node, DataNode)}
    return {key: node for key, node in nodes.items() if key not in data}, data
