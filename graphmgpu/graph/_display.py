"""What an array shows at a prompt and in a notebook. Showing it computes nothing."""

from html import escape
from math import isnan

import dask.array as da
from dask.utils import format_bytes

from graphmgpu.graph._layers import data_of
from graphmgpu.graph._mixing import is_resident
from graphmgpu.plan._nodes import Foreign
from graphmgpu.runtime.dask._graphs import is_computed
from graphmgpu.runtime.dask._losses import any_closed


def as_text(x: da.Array) -> str:
    return f"<graphmgpu.Array: {_description(x)}>"


def as_html(x: da.Array) -> str:
    return f"<p><b>graphmgpu.Array</b>: {escape(_description(x))}</p>"


def _description(x: da.Array) -> str:
    shape = " x ".join("?" if isnan(extent) else str(extent) for extent in x.shape) or "scalar"
    size = "unknown size" if isnan(x.nbytes) else format_bytes(int(x.nbytes))
    tiles = f"{x.npartitions:,} tile{'s' * (x.npartitions != 1)}"
    return f"{shape} {x.dtype}, {size} in {tiles}, {_state(x)}"


def _state(x: da.Array) -> str:
    name, node = data_of(x)
    if any_closed(node.clients):
        return "lost with its cluster"
    place = "on the devices" if is_resident(x) else "on the host"
    is_kept = isinstance(node, Foreign) and is_computed(node.graph, name)
    return f"kept {place}" if is_kept else f"lazy, {place}"
