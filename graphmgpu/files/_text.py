"""The lines of a text file, in batches of bounded size, and the numbers in them."""

import bz2
import gzip
import io
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.files._choices import advice
from graphmgpu.files._problems import BadFile, Note

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
#: Each thousands mark, and how it is written. A no-break space in Latin-1 is decoded as U+FFFD.
THOUSANDS = {",": ",", ".": r"\.", " ": "[ \xa0\u202f\ufffd]", "'": "['\u2019]"}
_GROUPED = r"(?<![\d.,])[1-9]\d?\d?({0}\d\d\d?)*{0}\d\d\d(?![\deEdD])"
_BATCH = 2**20  # characters
_IMAGINARY = re.compile(r"(?<=[\d.fFnN])[iIJ](?![a-zA-Z])")


def batches(path: Path, longest: int) -> Iterator[tuple[int, list[str]]]:
    """Each batch comes with the number of its first line. No line may be `longest` long."""
    with OPENERS.get(path.suffix.lower(), open)(path, "rb") as raw:
        # Numbers are ASCII, so a label in an encoding other than Unicode's does no harm.
        text, at = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "replace"), 1
        while piece := text.read(_BATCH):
            if len(rest := "" if piece.endswith("\n") else text.readline(longest)) == longest:
                raise BadFile(f"the line is over {longest} characters long", at + piece.count("\n"))
            if "\0" in piece:
                line = at + piece.partition("\0")[0].count("\n")
                raise BadFile("this is not text; check the file's extension", line)
            yield at, (lines := (piece + rest).removesuffix("\n").split("\n"))
            at += len(lines)


def respelled(text: str) -> str:
    """With Fortran's 1.0D+03, R's NA, decimal commas and a mathematician's i as NumPy has them."""
    for theirs, ours in ("D", "e"), ("d", "e"), ("\N{MINUS SIGN}", "-"), (",", "."), ("\xa0", " "):
        text = text.replace(theirs, ours)
    text = re.sub(r"\bNA\b", "nan", text) if "NA" in text else text
    return _IMAGINARY.sub("j", text) if any(letter in text for letter in "iIJ") else text


def ungrouped(text: str, thousands: str | None) -> str:
    mark = THOUSANDS.get(thousands or "")
    return re.sub(_GROUPED.format(mark), lambda x: re.sub(mark, "", x[0]), text) if mark else text


def grouping(text: str) -> str:
    """Advice, if a mark is in `text` only where it could group digits."""
    found = (x for x in THOUSANDS if (rest := ungrouped(text, x)) != text and x not in rest.strip())
    return next((advice(f"{mark!r} marks thousands", thousands=mark) for mark in found), "")


def numbers(lines: Sequence[str], dtype: Any, separator: str | None) -> HostArray:
    """Raises ValueError for anything but a full table of that dtype."""
    # Some versions of NumPy only warn as they read 1.5 as 1.
    with warnings.catch_warnings(action="error"):
        try:
            return np.loadtxt(lines, dtype, comments=None, delimiter=separator, ndmin=2)
        except Warning as warning:
            raise ValueError(warning) from None


class Spelling:
    """Follows the decimal marks of one file, and speaks up if it could be read in two ways."""

    def __init__(self, decimal: str | None, thousands: str | None, note: Note) -> None:
        self._decimal = decimal or {",": ".", ".": ","}.get(thousands or "")
        self._thousands, self._note, self._overflowed = thousands, note, False
        self._groups = {".", ","}  # the marks that so far could all be between groups of digits
        self.marks: dict[str, int] = {}  # the line in which each first occurs

    def standard(self, lines: list[str], line_of: Callable[[int], int]) -> str:
        """The lines as one text that NumPy can read."""
        text = ungrouped("\n".join(lines), self._thousands)
        parts = ungrouped(lines[0], self._thousands), text  # the first line mostly settles a mark
        for mark in filter(text.__contains__, ".,"):
            self.marks[mark] = self.marks.get(mark) or line_of(text.partition(mark)[0].count("\n"))
            if mark in self._groups and any(mark in ungrouped(part, mark) for part in parts):
                self._groups.remove(mark)
        return respelled(text)

    def check_range(self, values: HostArray, text: str) -> None:
        infinite = np.isinf(values.real).sum() + np.isinf(values.imag).sum()
        self._overflowed |= bool(infinite and infinite > text.lower().count("inf"))

    def finish(self, doubtful: str) -> None:
        """`doubtful` has the marks that may group thousands in this kind of file."""
        groups = sorted(self._groups & self.marks.keys())
        remedy = "".join(advice(f"{mark!r} marks thousands", thousands=mark) for mark in groups)
        if self._decimal and (line := self.marks.get(".,".replace(self._decimal, ""))):
            raise BadFile(f"a number's decimal mark is not {self._decimal!r}{remedy}", line)
        if len(self.marks) == 2:
            both = (
                f"numbers have both '.' (line {self.marks['.']}) and ',' (line {self.marks[',']})"
            )
            raise BadFile(both + (remedy or "; use one decimal mark"), max(self.marks.values()))
        if groups and (mark := groups[0]) in doubtful and not (self._decimal or self._thousands):
            doubt = f"could mark decimals or thousands{remedy}{advice('not', decimal=mark)}"
            if mark == ",":
                raise BadFile(f"each comma, as in 1,234, {doubt}", self.marks[mark])
            self._note(f"1.234 is read as a decimal, though each point {doubt}")
        if self._overflowed:
            self._note("numbers beyond the range of float64 are read as infinite")
