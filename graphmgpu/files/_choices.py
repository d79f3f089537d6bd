"""The options that settle what a file leaves in doubt, and how messages name them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from graphmgpu.files._problems import BadFile, Note, listed, quoted

#: The columns to take from a table, by name or by number from 0.
Columns = tuple[int | str, ...] | None
_LISTED = 12  # more columns than these are advised as a range


@dataclass(frozen=True)
class Choices:
    """What the user has said. None leaves it to the file."""

    name: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    header: int | None = None  # rows above the numbers
    index: int | None = None  # columns of labels
    unpack: bool | None = None  # apply the attributes of the CF conventions
    columns: Columns = None

    def __post_init__(self) -> None:
        if self.decimal and self.decimal == self.thousands:
            raise ValueError(f"decimal and thousands must differ; both are {self.decimal!r}")


def advice(condition: str, **setting: int | str) -> str:
    """The end of a message: when to set an option, in Python and on the command line."""
    ((option, value),) = setting.items()
    if isinstance(value, str):
        flag = f"{option} {value!r}"
    elif value > 1:
        flag = f"{option}-{'rows' if option == 'header' else 'columns'} {value}"
    else:
        flag, value = option if value else f"no-{option}", bool(value)
    more = ", or a larger count" if option in ("header", "index") and value else ""
    return f"; if {condition}, set {option}={value!r} (--{flag}){more}"


def columns_advice(numbers: Sequence[int], what: str = "the columns of numbers") -> str:
    """The end of a message, which says how to pick these columns."""
    value = f"[{(flag := ','.join(map(str, numbers)))}]"
    if len(numbers) > _LISTED and [*numbers] == [*(span := range(numbers[0], numbers[-1] + 1))]:
        value, flag = f"range({span.start},{span.stop})", f"{span.start}:{span.stop}"
    flags = f"--columns {flag}, or for B --b-columns"
    return f"; to read only {what}, counted from 0, set columns={value} ({flags})"


def pick(name: str | None, arrays: Collection[str], others: Collection[str], note: Note) -> str:
    """The array to read from a file that may hold several. `others`, such as coordinates and
    text, are read only if they are named.
    """
    if name is not None:
        if (wanted := name.strip("/")) in arrays or wanted in others:
            return wanted
        known = listed(sorted([*arrays, *others]), 50) or "none"
        raise BadFile(f"it has no array named {quoted(name)}; it has {known}")
    if len(candidates := sorted(arrays or others)) > 1:
        raise BadFile(
            f"it is a group of {len(candidates)} arrays ({listed(candidates, 50)}); "
            "pick one with name=, or as FILE:NAME on the command line"
        )
    if not candidates:
        raise BadFile("it holds no array")
    if arrays and others:
        note(f"read {listed(candidates)}, and skipped {listed(sorted(others))}")
    return candidates[0]
