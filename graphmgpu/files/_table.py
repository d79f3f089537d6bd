"""Numbers in rows of text: .csv, .tsv and .txt."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from math import isinf
from pathlib import Path

import numpy as np

from graphmgpu.backends._base import HostArray
from graphmgpu.files import _columns
from graphmgpu.files._choices import Choices, advice, columns_advice
from graphmgpu.files._layout import Layout
from graphmgpu.files._problems import EXACT, BadFile, Note, listed, quoted, require_memory
from graphmgpu.files._rows import Row, is_blank, is_comment, kinds, split
from graphmgpu.files._text import Spelling, batches, grouping, numbers

_LONGEST_LINE = 2**28
_BETWEEN = "\x1f"  # cells, as they go to NumPy
_BATCH = 2**13  # cells
_NO_MATRIX = re.compile(r"# ndims|# type: (?!(global |float )*(matrix|scalar)$)")
_LONG_INTEGER = re.compile(rf"(?<![^\n{_BETWEEN}]) *([-+]?\d{{16,}}) *(?![^\n{_BETWEEN}])")
_COMMAS = advice("the commas mark decimals", decimal=",")

Skipped = dict[str, list[int]]  # the first lines of each sort


def read(path: Path, choices: Choices, note: Note, commas_likely: bool) -> tuple[HostArray, bool]:
    """The numbers, and whether their decimal marks are commas."""
    lines = _checked(line for _, batch in batches(path, _LONGEST_LINE) for line in batch)
    commas = commas_likely or choices.decimal == "," or ".tsv" in path.name.lower()[-8:]
    separator, sample, rows = split(lines, commas, choices.thousands)
    if choices.columns and sample:
        top = list(islice(rows, sample[0].line - 1))  # a comment there may name the columns
        layout, rows = _columns.picked(sample, top, separator, choices, note), chain(top, rows)
    else:
        layout = _columns.unpicked(sample, choices, note)
    spelling = Spelling(choices.decimal, choices.thousands, note)
    skipped = {"a title or header": [row.line for row in layout.headings]}
    rows, parts, size = _body(rows, layout, skipped, note), [], 0
    rounding = None
    while batch := list(islice(rows, 1 + _BATCH // layout.values.stop)):
        part, text = _parse(batch, layout, spelling)
        parts.append(part)
        require_memory(2 * (size := size + part.nbytes), "its numbers")
        rounding = rounding or _rounding(part, text, batch, layout)
    values = _settled(_joined(parts), layout, skipped, note)  # its notes may explain an error below
    if rounding and values.dtype.kind not in "iu":
        raise rounding
    european = commas_likely or (separator == ";" and len(layout.body[0].cells) > 1)
    spelling.finish(doubtful="." * (separator in ";\t") + "," * (not european))
    doubtful = "," not in layout.headings[-1].text if layout.headings else len(values) > 2
    pairs = all(re.fullmatch(r"([^,]* )?-?\d+,\d+([eE][-+]\d+)? *", x.text) for x in layout.body)
    if doubtful and pairs and separator == "," and not (choices.decimal or choices.columns):
        note(f"read as two columns of integers{_COMMAS}")
    return values, "," in spelling.marks


def _checked(lines: Iterator[str]) -> Iterator[str]:
    """Octave's own format would pass for a table with comments, whatever it holds."""
    yield (first := next(lines, ""))
    variables = 0
    for number, line in enumerate(lines if "Created by Octave" in first else (), 2):
        if (variables := variables + line.startswith("# name: ")) > 1 or _NO_MATRIX.match(line):
            remedy = "write it with save -v7, or one such matrix with save -ascii"
            raise BadFile(f"this Octave file is not just one full, real matrix; {remedy}", number)
        yield line
    yield from lines


def _body(rows: Iterable[Row], layout: Layout, skipped: Skipped, note: Note) -> Iterator[Row]:
    start, spaced, said = max((row.line for row in layout.headings), default=0), False, False
    for row in rows:
        if "\n" in row.text and re.search(r"[,;\t]\s*[-+.\d]+\n", row.text):
            raise BadFile("a quote is opened, and not closed in this line", row.line)
        comment, spaced = is_comment(row.text), spaced or not row.text
        labelled = comment and layout.labels and row.line > start
        if labelled and row.has_label(layout.body[0], layout.values.stop):
            if not said:
                note(f"lines such as {row.line}, with # or % in their label, are read as rows")
            comment, said = None, True
        if comment or is_blank(row.text):
            what = "comments" if comment else "empty rows"
            skipped[what] = [*skipped.get(what, ()), row.line][:6]
        elif row.line > start:
            yield row
    if spaced:  # the file was laid out by hand, so its empty rows are no missing numbers
        del skipped["empty rows"]


def _parse(rows: Sequence[Row], layout: Layout, spelling: Spelling) -> tuple[HostArray, str]:
    """The numbers, and the text from which NumPy has read them."""
    first, start, stop = layout.body[0], layout.values.start, layout.values.stop
    for line, text, cells in rows:
        count, width = len(cells), len(first.cells)
        if not (_columns.lines_up(cells, layout) if layout.picked else stop <= count <= width):
            problem = f"it has {count} cell{'s' * (count != 1)}, and line {first.line} has {width}"
            if max(count, width) == 2 and "," in (both := f"{first.text}\n{text}"):
                problem += grouping(both) + _COMMAS
            shorter = first if count > width else Row(line, text, cells)
            problem += _if_header(shorter, layout)
            is_text = kinds(cells[stop:][:1]) == "w"
            raise BadFile(problem + _columns.advice_for(layout) * is_text, line)
        if not layout.picked and "".join(cells[: start - layout.labels] + cells[stop:]).strip():
            problem = f"{quoted(text)} has a cell where others have none"
            raise BadFile(problem + _columns.advice_for(layout), line)
    at, width = layout.picked, len(layout.columns)
    wanted = ([row.cells[i] for i in at] if at else row.cells[start:stop] for row in rows)
    lines = [_BETWEEN.join(each).replace("\n", " ") for each in wanted]
    text = spelling.standard(lines, lambda at: rows[at].line)
    if (values := _numbers(text)).shape != (len(rows), width):
        for row, each in zip(rows, text.split("\n"), strict=True):
            if _numbers(each).size != width:
                raise _fault(row, each, layout)
        raise BadFile("the lines from here on cannot be read", rows[0].line)
    spelling.check_range(values, text)
    return values, text


def _rounding(values: HostArray, text: str, rows: Sequence[Row], layout: Layout) -> BadFile | None:
    """The error for the first integer that float64 would round, if the table is to be floats."""
    is_large = (values.real >= EXACT) | (values.real <= -EXACT)
    for found in _LONG_INTEGER.finditer(text if is_large.any() else ""):
        exact, nearest = Decimal(found[1]), float(found[1])
        # Some programs write a huge float as its shortest digits, filled up with zeros.
        is_float = abs(nearest) > 2**64 and (isinf(nearest) or exact == Decimal(repr(nearest)))
        if exact == Decimal.from_float(nearest) or is_float:
            continue
        *above, left = text[: found.start()].split("\n")
        column = layout.columns[left.count(_BETWEEN)]
        problem = (
            f"float64 would round {quoted(found[1])} in column {column + 1}; write it with a "
            "decimal mark if that is fine"
        )
        if others := [at for at in layout.columns if at != column]:
            problem += (
                "; a column of 64-bit integers loads exactly if it is picked alone"
                + columns_advice(others, "the other columns")
            )
        return BadFile(problem, rows[len(above)].line)
    return None


def _numbers(text: str) -> HostArray:
    """Empty if a cell is no number. NumPy would take an accountant's (2.5), or -2.5, for 2.5."""
    real = ["f8"] if re.search(r"[^-+\d\s]", text) else ["i8", "u8", "f8"]
    for dtype in ["c16"] * (not re.search(r"\([^j)]*\)", text)) if "j" in text else real:
        with suppress(ValueError):
            return numbers(text.split("\n"), dtype, _BETWEEN)
    return np.empty(0)


def _fault(row: Row, text: str, layout: Layout) -> BadFile:
    at = int(np.argmax([_numbers(cell).size != 1 for cell in text.split(_BETWEEN)]))
    cell = row.cells[(column := layout.columns[at] + 1) - 1]
    problem = f"{quoted(cell)} in column {column} is not a number{grouping(cell)}"
    words = sum(kinds(each.cells[column - 1 : column]) in "w?m" for each in layout.body)
    if not cell.strip():
        problem = f"column {column} is empty; write 0 or nan there"
    if layout.picked:
        if words == len(layout.body) > 1 and kinds([cell]) == "w" and not grouping(cell):
            return BadFile(f"{problem}; that column holds text, so leave it out", row.line)
        return BadFile(problem + _if_header(row, layout) * bool(cell.strip()), row.line)
    if cell.strip() and (
        (words > 1 or at == layout.labels == 0)
        and column < layout.values.stop
        and not grouping(cell)
    ):
        problem += advice("that column is labels", index=layout.labels + at + 1)
    if not (_columns.is_numeric(layout, column - 1) or grouping(cell)):
        problem += _columns.advice_for(layout)
    names = at == layout.labels == 0 or re.fullmatch(" *[^n ]*", kinds(row.cells[layout.values]))
    return BadFile(problem + _if_header(row, layout) * bool(names), row.line)


def _if_header(row: Row, layout: Layout) -> str:
    count = len(layout.headings) + sum(each.line <= row.line for each in layout.body)
    return advice(f"line {row.line} is labels", header=count) if row in layout.body[:-1][:3] else ""


def _joined(parts: list[HostArray]) -> HostArray:
    """float64 or complex128, unless integers would be rounded."""
    if all(part.dtype.kind in "iu" for part in parts):
        low, high = min(int(p.min()) for p in parts), max(int(p.max()) for p in parts)
        if max(-low, high) > EXACT and (high < 2**63 or low >= 0):
            return np.concatenate(parts, dtype="i8" if high < 2**63 else "u8", casting="unsafe")
    return np.concatenate(parts, dtype=np.result_type(*{p.dtype for p in parts}, np.float64))


def _settled(values: HostArray, layout: Layout, skipped: Skipped, note: Note) -> HostArray:
    """Without pandas' labels 0, 1, 2. It says what is left out, and what is in doubt."""
    (height, width), first, labels = values.shape, layout.body[0], layout.labels
    said = [f"{what} (line{'s' * (len(x) > 1)} {listed(x)})" for what, x in skipped.items() if x]
    for option, (count, counts) in layout.doubts.items():
        part, before = ("row", len(layout.headings)) if option == "header" else ("column", labels)
        to_skip = advice("it is labels", **{option: before + count})
        counts &= part == "row" or (height > 1 and np.array_equal(values[:, 0], np.arange(height)))
        if counts and not before:
            doubt = f"the first {part} counts up from 0{advice('it is numbers', **{option: 0})}"
            if width in (1, height):
                raise BadFile(doubt + to_skip, first.line)
            said.append(f"pandas' {option} ({doubt})")
            values = values[1:] if part == "row" else values[:, 1:]
        elif count:
            place = f"line {layout.body[:count][-1].line}", f"column {layout.values.start + count}"
            note(f"{place[part == 'column']} is read as numbers{to_skip}")
    with np.errstate(all="ignore"):
        totals = (
            (labels or layout.picked)
            and len(values) > 2
            and np.allclose(values[:-1].sum(0), values[-1], atol=0)
        )
    if totals and values[-1].any():
        note("the last row is the sum of the others; if it is their total, delete it")
    if not layout.picked:
        said += ["an index column" if labels == 1 else f"{labels} index columns"] * (labels > 0)
        edges = len(first.cells[layout.values]) + labels < len(first.cells)
        said += ["empty columns at the edge"] * edges
    if said:
        note(f"skipped {' and '.join(said)}")
    return values
