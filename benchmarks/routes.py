"""Two workers that share one GPU, beside one worker. This tests the routes, not scaling."""

from collections.abc import Iterator

import graphmgpu as gm
from benchmarks import in_tiles, timing
from benchmarks.cases import Case

_SETTINGS = {
    "one": {"workers": 1},
    "two": {"workers": 2},
    "two, `peer_access: off`": {"workers": 2, "peer_access": "off"},
}


def report(shrink: int, repeats: int) -> Iterator[str]:
    cases = [Case(kind, "float64", 32768, 32768).shrunk(shrink) for kind in ("matmul", "solve")]
    yield timing.heading(repeats)
    yield "| workers | route | " + " | ".join(f"{c} | against one worker" for c in cases) + " |"
    yield "|---" * 6 + "|"
    alone: dict[Case, float] = {}
    for label, settings in _SETTINGS.items():
        with timing.cluster(**settings) as cluster:
            cells = []
            for case in cases:
                seconds = in_tiles.seconds(cluster.client, case, label, repeats)
                ratio = alone.setdefault(case, seconds) / seconds
                cells += [timing.rate(case, seconds), f"{ratio:.3f}"]
            routes = [
                f"{r.route}, {r.bytes_per_second / 1e9:.3g} GB/s" for r in gm.topology().routes
            ]
        yield f"| {label} | {routes[0] if routes else ''} | {' | '.join(cells)} |"
