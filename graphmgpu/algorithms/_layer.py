"""An operation's layer of a dask graph, which can be built again to write into a host array."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, ParamSpec

import dask.array as da
from dask.highlevelgraph import MaterializedLayer

from graphmgpu.backends._base import is_cupy
from graphmgpu.runtime._placement import place_of

P = ParamSpec("P")


class Layer(MaterializedLayer):
    rebuild: Callable[..., da.Array] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return MaterializedLayer, (self.mapping, self.annotations, self.collection_annotations)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is many small objects and no garbage, so searching them only takes time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def operation(build: Callable[P, da.Array]) -> Callable[P, da.Array]:
    """For a function that builds a graph and takes a `sink`. It runs with the garbage collector
    paused, and a result with NumPy tiles remembers the call.
    """
    build = _collector_paused()(build)

    @wraps(build)
    def building(*arguments: P.args, **keywords: P.kwargs) -> da.Array:
        array = build(*arguments, **keywords)
        if not is_cupy(array._meta):
            array.dask.layers[array.name].rebuild = partial(build, *arguments, **keywords)
        return array

    return building


def rebuilder(x: da.Array) -> Callable[..., da.Array] | None:
    """If `x` is the unchanged result of such a function, the call that builds it with a `sink`."""
    layer = x.dask.layers.get(x.name)
    return layer.rebuild if isinstance(layer, Layer) and not layer.annotations else None


def shared_inputs(x: da.Array) -> set[int]:
    """The inodes of the shared memory that computing `x` may read."""
    layers = (layer for layer in x.dask.layers.values() if layer.is_materialized())
    places = (place_of(task) for layer in layers for task in layer.values())
    return {holder.mapped.inode for place in places if place for holder in place.shared}
