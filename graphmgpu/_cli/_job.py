"""What a job command is given, and what it is to compute."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from graphmgpu.files._choices import Choices, Columns
from graphmgpu.files._loading import Contents, read, split_name
from graphmgpu.runtime.dask._progress import stage

if TYPE_CHECKING:
    import dask.array as da

PICTURES = ".png", ".svg", ".pdf"


@dataclass(frozen=True)
class Files:
    """The arguments that every job takes."""

    a: str
    b: str | None
    output: str | None
    config: str | None
    arithmetic: str | None
    profile: str | None
    allow_nonfinite: bool
    decimal: str | None
    thousands: str | None
    header: bool | None
    header_rows: int | None
    index: bool | None
    index_columns: int | None
    unpack: bool | None
    columns: Columns
    b_columns: Columns

    def read(self, argument: str, columns: Columns, commas_likely: bool = False) -> Contents:
        """The argument is FILE or FILE:NAME."""
        path, name = split_name(argument)
        labels = self.header_rows or self.header, self.index_columns or self.index
        choices = Choices(name, self.decimal, self.thousands, *labels, self.unpack, columns)
        with stage("reading"):
            return read(path, choices, commas_likely)


class CommandJob(NamedTuple):
    #: Of a dict, the closing line describes the first array.
    result: "da.Array | Mapping[str, da.Array]"
    flops: int
    #: Given the result as it was written, a phrase for the closing line.
    accuracy: Callable[[Any], str] | None = None
