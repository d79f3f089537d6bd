"""The lines of a text file, in batches of bounded size, and the numbers in them."""

import bz2
import codecs
import gzip
import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.files._problems import BadFile

Note = Callable[[str], None]

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
_BATCH = 2**20  # characters
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SPELLINGS = ("D", "e"), ("d", "e"), ("\N{MINUS SIGN}", "-")
_IMAGINARY = re.compile(r"(?<=[\d.fFnN])[iIJ](?![a-zA-Z])")
_NOT_GROUPED = re.compile(r"\d{4},|(?<!\d)0?,|,(?!\d{3}(?![\deE]))")


@contextmanager
def batches(path: Path, longest: int) -> Iterator[Iterator[tuple[int, list[str]]]]:
    """Each batch comes with the number of its first line. No line may be `longest` long."""
    with OPENERS.get(path.suffix.lower(), open)(path, "rb") as raw:
        start = raw.peek(4)[:4]
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
        if encoding is None and b"\0" in start[:2]:
            encoding = "utf-16-be" if start[0] == 0 else "utf-16-le"
        # Numbers are ASCII, so a title in another encoding does no harm.
        yield _batches(io.TextIOWrapper(raw, encoding or "utf-8-sig", "replace"), longest)


def _batches(text: IO[str], longest: int) -> Iterator[tuple[int, list[str]]]:
    number = 1
    while piece := text.read(_BATCH):
        rest = "" if piece.endswith("\n") else text.readline(longest)
        if len(rest) == longest:
            raise BadFile(f"the line is over {longest} characters long", number + piece.count("\n"))
        if (at := piece.find("\0")) >= 0:
            problem = "this is not text; check the file's extension"
            raise BadFile(problem, number + piece.count("\n", 0, at))
        lines = (piece + rest).removesuffix("\n").split("\n")
        yield number, lines
        number += len(lines)


def respelled(text: str) -> str:
    """With Fortran's 1.0D+03, decimal commas and a mathematician's i as NumPy writes them."""
    for theirs, ours in (*_SPELLINGS, (",", ".")):
        text = text.replace(theirs, ours)
    return _IMAGINARY.sub("j", text) if any(letter in text for letter in "iIJ") else text


def numbers(lines: Sequence[str], dtype: Any, separator: str | None) -> HostArray:
    """Raises ValueError for anything but a full table of that dtype."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # some versions of NumPy only warn as they read 1.5 as 1
        try:
            return np.loadtxt(lines, dtype, comments=None, delimiter=separator, ndmin=2)
        except Warning as warning:
            raise ValueError(warning) from None


class Spelling:
    """Follows the decimal marks of one file, and refuses one that could be read in two ways."""

    def __init__(self, decimal: str | None, commas_group: bool, note: Note) -> None:
        """`commas_group` says that 1,234 might be an integer here."""
        self._decimal = decimal
        self._first: dict[str, int] = {}  # the line in which each mark first occurs
        self._in_doubt = commas_group and decimal is None
        self._note: Note | None = note

    @property
    def has_commas(self) -> bool:
        return "," in self._first

    def standard(self, lines: list[str], line_of: Callable[[int], int]) -> str:
        """The lines as one text that NumPy can read."""
        text = "\n".join(lines)
        for mark in ".,":
            if mark not in self._first and (at := text.find(mark)) >= 0:
                self._first[mark] = line_of(text.count("\n", 0, at))
        if self._decimal and (line := self._first.get("," if self._decimal == "." else ".")):
            raise BadFile(f"a number's decimal mark is not {self._decimal!r}", line)
        if len(self._first) == 2:
            raise BadFile(
                f"numbers have both '.' (line {self._first['.']}) and ',' (line "
                f"{self._first[',']}); save them with one decimal mark and no thousands separator",
                max(self._first.values()),
            )
        if self._in_doubt and "," in text and _NOT_GROUPED.search(text):
            self._in_doubt = False
        return respelled(text)

    def check_range(self, values: HostArray, text: str) -> None:
        parts = (values.real, values.imag) if values.dtype.kind == "c" else (values,)
        infinite = sum(np.count_nonzero(np.isinf(part)) for part in parts)
        if self._note and infinite and infinite > text.lower().count("inf"):
            self._note("numbers beyond the range of float64 are read as infinite")
            self._note = None

    def finish(self) -> None:
        if self._in_doubt and self.has_commas:
            raise BadFile(
                "each comma, as in 1,234, could mark decimals or thousands; "
                "set decimal to ',', or save the numbers with no thousands separator",
                self._first[","],
            )
