"""Tables for a terminal and for a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from html import escape

Table = Sequence[Sequence[str]]  # the first row is the header


class Tabular(ABC):
    """Shows as text, and in a notebook as HTML."""

    @abstractmethod
    def _blocks(self) -> list[Table | str]: ...

    def __repr__(self) -> str:
        return _as_text(*self._blocks())

    def _repr_html_(self) -> str:
        return _as_html(*self._blocks())


def _as_text(*blocks: Table | str) -> str:
    return "\n\n".join(block if isinstance(block, str) else _aligned(block) for block in blocks)


def _aligned(rows: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _as_html(*blocks: Table | str) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    def table(rows: Table) -> str:
        body = "".join(row(cells, "td") for cells in rows[1:])
        return f"<table>{row(rows[0], 'th')}{body}</table>"

    return "\n".join(f"<p>{escape(at)}</p>" if isinstance(at, str) else table(at) for at in blocks)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s" if seconds < 100 else f"{seconds:.0f} s"
    return f"{1000 * seconds:.{0 if seconds >= 0.01 or not seconds else 2}f} ms"


def flop_rate(flops: float, seconds: float) -> str:
    rate = flops / seconds / 1e9 if seconds else 0
    return f"{rate / 1000:.1f} TFLOP/s" if rate >= 1000 else f"{rate:.1f} GFLOP/s"
