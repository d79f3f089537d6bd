"""Draws one line of progress, in a terminal or in a notebook, and clears it at the end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape

#: Takes a label, the part that is done if that is known, and a remark on the pace.
Draw = Callable[[str, float | None, str], None]


@contextmanager
def in_terminal() -> Iterator[Draw]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    with Live(
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as live:

        def draw(label: str, part: float | None, pace: str) -> None:
            bar = ProgressBar(total=None if part is None else 1, completed=part or 0, width=20)
            line = Table.grid(padding=(0, 1))
            line.add_row(Text(label), bar, Text(pace))
            live.update(line, refresh=True)

        yield draw


@contextmanager
def in_notebook() -> Iterator[Draw]:
    """rich would need ipywidgets."""
    from IPython.display import HTML, display

    def draw(label: str, part: float | None, pace: str) -> None:
        value = "" if part is None else f' value="{part:.3f}"'
        output.update(HTML(f"{escape(label)} <progress{value}></progress> {pace}"))

    output = display(HTML(""), display_id=True)
    try:
        yield draw
    finally:
        output.update(HTML(""))
