"""A profile as a timeline, with a lane for each device and stream."""

from collections.abc import Sequence
from textwrap import fill
from typing import TYPE_CHECKING

from graphmgpu.report._trace import by_stream
from graphmgpu.report._usage import Track

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = {
    "compute": "#0072B2",
    "upload": "#E69F00",
    "download": "#009E73",
    "peer": "#CC79A7",
    "allocate": "#777777",
}
_WIDTH, _LANE, _HEADING = 8.5, 0.3, 0.4  # inches


def picture(tracks: Sequence[Track], seconds: float, caption: str) -> "Figure":
    try:
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch
    except ImportError:
        raise ImportError("a picture needs matplotlib; install graphmgpu[plot]") from None

    lanes = [by_stream(track) for track in tracks] or [{}]
    heights = [max(1, len(streams)) for streams in lanes]
    size = _WIDTH, 1.2 + _LANE * sum(heights) + _HEADING * len(heights)
    figure = Figure(figsize=size, dpi=200 if size[1] < 40 else 80, layout="constrained")
    panels = figure.subplots(len(lanes), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    scale, unit = (1, "seconds") if seconds >= 1 else (1000, "milliseconds")
    for axes, track, streams in zip(panels, tracks, lanes, strict=False):
        for row, spans in enumerate(streams.values()):
            # A span that stands for several is drawn as long as they were busy.
            bars = [(scale * span.start, scale * span.busy) for span in spans]
            colours = [_COLOURS[span.activity] for span in spans]
            axes.broken_barh(bars, (row - 0.38, 0.76), facecolors=colours, antialiased=False)
        axes.set_title(f"{track.name}: {track.device}", loc="left", fontsize=11)
        axes.set_yticks(range(len(streams)), list(streams))
        axes.set_ylim(max(1, len(streams)) - 0.5, -0.5)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    panels[-1].set(xlim=(0, scale * seconds), xlabel=unit)
    shown = {span.activity for track in tracks for span in track.spans}
    if keys := [
        Patch(color=colour, label=name) for name, colour in _COLOURS.items() if name in shown
    ]:
        figure.legend(handles=keys, loc="outside upper right", ncols=len(keys), frameon=False)
    figure.supxlabel(fill(caption, 105), fontsize=10)
    return figure
