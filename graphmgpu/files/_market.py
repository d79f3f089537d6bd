"""Matrix Market files.

SciPy writes them. Its reader refuses vectors, and stops in silence at the first character that it
does not expect, so that it reads 1.0D+03 and 1,5 as 1. Here NumPy reads the numbers.
"""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse

from graphmgpu.backends._base import HostArray
from graphmgpu.files._choices import Choices
from graphmgpu.files._problems import BadFile, Note, quoted, require_memory
from graphmgpu.files._text import OPENERS, Spelling, batches, numbers, respelled

_LONGEST_LINE = 2**16
#: A file may have so much text beside its entries, and so much for each. More is a bomb.
_SPARE_TEXT, _TEXT_PER_ENTRY = 2**22, 256
_FIELDS = {
    "real": ["f8"],
    "double": ["f8"],
    "complex": ["f8", "f8"],
    "integer": ["i8"],
    "unsigned-integer": ["u8"],
    "pattern": [],
}
_BANNER = {
    "object": ("matrix", "vector"),
    "format": ("coordinate", "array"),
    "field": tuple(_FIELDS),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}

Batch = tuple[int, list[str]]


class _Header(NamedTuple):
    shape: tuple[int, ...]
    sparse: bool
    field: str
    symmetry: str
    entries: int

    @property
    def columns(self) -> list[str]:
        """The dtypes of one line."""
        return ["i8"] * (len(self.shape) * self.sparse) + _FIELDS[self.field]


def read(path: Path, choices: Choices, note: Note) -> Any:
    header, line, rest = _header(source := batches(path, _LONGEST_LINE))
    _check_claims(header, path, line)
    # Spaces separate the numbers of an entry, so here they cannot group digits.
    spelling = Spelling(choices.decimal, (choices.thousands or "").strip(), note)
    columns = _entries(header, chain([rest], source), spelling)
    spelling.finish(doubtful=",")
    indices, parts = (columns[: (n := len(header.shape) * header.sparse)], columns[n:])
    values = parts[0] if parts else np.ones(header.entries)
    if header.field == "complex":
        values = np.stack(parts, axis=-1).view(complex)[:, 0]  # arithmetic would spread a NaN
    return _sparse(header, indices, values) if header.sparse else _dense(header, values)


def _header(source: Iterator[Batch]) -> tuple[_Header, int, Batch]:
    """The header, the line of its sizes, and the rest of that batch."""
    words, skipped, last = None, 0, 1
    for first, lines in source:
        for last, line in enumerate(lines, first):
            if words is None and line.strip():
                words = _banner(line, last)
            elif _is_entry(line):
                return _sizes(words or [], line, last), last, (last + 1, lines[last + 1 - first :])
        if (skipped := skipped + sum(map(len, lines)) + len(lines)) > _SPARE_TEXT:
            raise BadFile(f"there are over {_SPARE_TEXT} characters before the sizes", last)
    raise BadFile("the file ends before its sizes" if words else "the file is empty", last)


def _is_entry(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "%")


def _entry_lines(lines: list[str]) -> list[str]:
    """Most batches have no comment, and need no Python call for each line."""
    return list(filter(_is_entry if "%" in "".join(lines) else str.strip, lines))


def _banner(line: str, number: int) -> list[str]:
    name, *words = line.lower().split()
    if name not in ("%%matrixmarket", "%matrixmarket") or len(words) < len(_BANNER):
        example = "%%MatrixMarket matrix coordinate real general"
        raise BadFile(f"{quoted(line.strip())} is not a banner such as {example!r}", number)
    if extra := " ".join(line.split()[1 + len(_BANNER) :]):
        raise BadFile(f"the banner ends in {quoted(extra)} after its symmetry; delete that", number)
    for word, (part, known) in zip(words, _BANNER.items(), strict=True):
        if word not in known:
            raise BadFile(f"the {part} is {quoted(word)}, not one of {', '.join(known)}", number)
    kind, form, field, symmetry = words
    if kind == "vector" and symmetry != "general":
        raise BadFile(f"a vector cannot be {symmetry}", number)
    if (form, field) == ("array", "pattern"):
        raise BadFile("an array needs values, so it cannot be a pattern", number)
    if (field, symmetry) == ("unsigned-integer", "skew-symmetric"):
        raise BadFile("unsigned integers cannot be skew-symmetric", number)
    return words


def _sizes(banner: list[str], line: str, number: int) -> _Header:
    kind, form, field, symmetry = banner
    names = ["rows", *["columns"] * (kind == "matrix"), *["entries"] * (form == "coordinate")]
    words = line.split()
    if len(words) != len(names) or not all(re.fullmatch(r"\+?[0-9]{1,18}", w) for w in words):
        raise BadFile(f"{quoted(line.strip())} is not the numbers of {', '.join(names)}", number)
    sizes = dict(zip(names, map(int, words), strict=True))
    rows, columns = sizes["rows"], sizes.get("columns", 1)
    if symmetry != "general" and rows != columns:
        raise BadFile(f"a {symmetry} matrix is square, not {rows} by {columns}", number)
    triangle = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    entries = sizes.get("entries", rows * columns if symmetry == "general" else triangle)
    shape = (rows, columns) if kind == "matrix" else (rows,)
    return _Header(shape, form == "coordinate", field, symmetry, entries)


def _check_claims(header: _Header, path: Path, line: int) -> None:
    width, size = len(header.columns), path.stat().st_size
    if path.suffix.lower() not in OPENERS and 2 * width * header.entries > size:
        problem = f"{header.entries} entries cannot be in {size} bytes; the file is cut short"
        raise BadFile(problem, line)
    copies = 2 if header.symmetry == "general" else 4  # at the peak, as they are put in order
    needed = 8 * (copies * width * header.entries + header.sparse * header.shape[0])
    require_memory(needed, f"{header.entries} entries in {header.shape[0]} rows")


def _entries(header: _Header, source: Iterator[Batch], spelling: Spelling) -> list[HostArray]:
    dtype = np.dtype([("", kind) for kind in header.columns])
    parts, count, characters, last = [np.empty(0, dtype)], 0, 0, 0
    for first, all_lines in source:
        lines, last = _entry_lines(all_lines), first + len(all_lines) - 1

        def line_of(entry: int, first: int = first, all_lines: list[str] = all_lines) -> int:
            return [at for at, line in enumerate(all_lines, first) if _is_entry(line)][entry]

        if count + len(lines) > header.entries:
            problem = f"there are more entries than the {header.entries} that the sizes promise"
            raise BadFile(problem, line_of(header.entries - count))
        count += len(lines)
        characters += sum(map(len, all_lines)) + len(all_lines)
        if characters > _SPARE_TEXT + _TEXT_PER_ENTRY * count:
            raise BadFile(f"{characters} characters have held only {count} entries", last)
        if lines:
            text = spelling.standard(lines, line_of)
            try:
                parts.append(numbers(text.split("\n"), dtype, None)[:, 0])
            except ValueError:
                at, problem = _fault(lines, header)
                raise BadFile(problem, line_of(at)) from None
            for name in dtype.names or ():
                spelling.check_range(parts[-1][name], text)
            for axis, extent in enumerate(header.shape if header.sparse else ()):
                index = parts[-1][f"f{axis}"]
                if len(wrong := np.flatnonzero((index < 1) | (index > extent))):
                    problem = (
                        f"{('row', 'column')[axis]} {index[wrong[0]]} is not from 1 to {extent}"
                    )
                    raise BadFile(problem, line_of(wrong[0]))
    if count < header.entries:
        raise BadFile(f"the file ends after {count} of its {header.entries} entries", last)
    return [np.concatenate([part[name] for part in parts]) for name in dtype.names or ()]


def _fault(lines: list[str], header: _Header) -> tuple[int, str]:
    kinds = header.columns
    for at, line in enumerate(lines):
        if len(words := line.split()) != len(kinds):
            return at, f"an entry has {len(kinds)} numbers, and {quoted(line.strip())} does not"
        for word, kind in zip(words, kinds, strict=True):
            try:
                numbers([respelled(word)], kind, None)
            except ValueError:
                return (
                    at,
                    f"{quoted(word)} is not a{' number' if kind == 'f8' else ' 64-bit integer'}",
                )
    return 0, "the entries from here on cannot be read"


def _mirrored(values: HostArray, symmetry: str) -> HostArray:
    if symmetry == "hermitian":
        return values.conj()
    return -values if symmetry == "skew-symmetric" else values


def _dense(header: _Header, values: HostArray) -> HostArray:
    if header.symmetry == "general":
        return values.reshape(header.shape, order="F")
    a, start, below = np.zeros(header.shape, values.dtype), 0, header.symmetry == "skew-symmetric"
    for column in range(len(a)):
        part = values[start : (start := start + len(a) - column - below)]
        a[column, column + below :] = _mirrored(part, header.symmetry)
        a[column + below :, column] = part
    return a


def _sparse(header: _Header, indices: list[HostArray], values: HostArray) -> Any:
    """Repeated entries are summed."""
    shape = (*header.shape, 1)[:2]
    kind = np.int32 if max(shape) < 2**31 else np.int64
    rows, columns = ((index - 1).astype(kind) for index in (*indices, np.ones_like(indices[0]))[:2])
    if header.symmetry != "general":
        _refuse_both_triangles(rows, columns, header)
        off = rows != columns
        values = np.concatenate([values, _mirrored(values[off], header.symmetry)])
        rows, columns = np.append(rows, columns[off]), np.append(columns, rows[off])
    return scipy.sparse.csr_array((values, (rows, columns)), shape)


def _refuse_both_triangles(rows: HostArray, columns: HostArray, header: _Header) -> None:
    """Mirroring would double those entries."""
    above, below = rows < columns, rows > columns
    if above.any() and below.any():
        lower, upper = (
            scipy.sparse.csr_array((np.ones(len(i), bool), (i, j)), header.shape)
            for i, j in ((rows[below], columns[below]), (columns[above], rows[above]))
        )
        if len((twice := lower.multiply(upper).nonzero())[0]):
            i, j = twice[0][0] + 1, twice[1][0] + 1
            raise BadFile(
                f"it has both ({i}, {j}) and ({j}, {i}), though a {header.symmetry} file holds one "
                "triangle; make its banner say general"
            )


class _WriteOnly:
    """SciPy would seek, which compressed files cannot, and miss the failure of its last write."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: BaseException | None = None

    def write(self, data: bytes) -> None:
        try:
            if self.error is None:
                self._file.write(data)
        except BaseException as error:
            self.error = error


def write(file: IO[bytes], a: Any) -> None:
    # As doubles, since that is how they are read: the shortest text of a float32 is another number.
    wide = {"f": "f8", "c": "c16", "u": "u8" if a.dtype.itemsize == 8 else "i8"}
    a = a.astype(wide.get(a.dtype.kind, "i8"), copy=False)
    output = _WriteOnly(file)
    scipy.io.mmwrite(output, a.reshape((-1, 1)) if a.ndim == 1 else a, symmetry="general")
    if output.error:
        raise output.error
