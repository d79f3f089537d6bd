"""Read a file of any known kind, and name it in whatever goes wrong."""

import csv
import os
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from graphmgpu.files import _market, _numpy, _table, _zarr
from graphmgpu.files._layout import Choices
from graphmgpu.files._problems import BadFile, TooLarge
from graphmgpu.files._text import OPENERS

AnyPath = str | os.PathLike[str]

_KINDS = ".npy", ".npz", ".zarr", ".mtx", ".mtx.gz", ".mtx.bz2", *_table.SEPARATORS
_DAMAGE = ValueError, TypeError, LookupError, EOFError, csv.Error, zlib.error, zipfile.BadZipFile


class Contents(NamedTuple):
    #: A NumPy array, a SciPy CSR array, or an array that is still in its file.
    array: Any
    is_table: bool = False
    decimal_commas: bool = False


def located(path: AnyPath) -> tuple[Path, str]:
    """The path, and the kind of file that its extension names."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path; got {type(path).__name__}")
    place = Path(os.path.expanduser(path))
    for kind in _KINDS:
        if place.name.lower().endswith(kind):
            return place, ".mtx" if place.suffix.lower() in OPENERS else kind
    if (place / "zarr.json").exists() or (place / ".zarray").exists():  # as inside a group
        return place, ".zarr"
    raise ValueError(f"{path}: the extension is unknown; use one of {', '.join(_KINDS)}")


def read(path: AnyPath, choices: Choices, commas_likely: bool = False) -> Contents:
    place, kind = located(path)

    def note(text: str) -> None:
        print(f"Note: {path}: {text}", file=sys.stderr)

    try:
        if kind in _table.SEPARATORS:
            values, commas = _table.read(place, choices, note, commas_likely)
            return Contents(values, True, commas)
        if kind == ".mtx":
            return Contents(_market.read(place, choices.decimal, note))
        array = {".npy": _numpy.read_npy, ".npz": _numpy.read_npz, ".zarr": _zarr.read}[kind](place)
        if array.dtype.kind not in "biufc":
            raise BadFile(f"it holds {array.dtype}, not numbers")
        return Contents(array)
    except BadFile as error:
        raise ValueError(f"{path}{f', line {error.line}' * bool(error.line)}: {error}") from None
    except TooLarge as error:
        raise TooLarge(f"{path}: {error}") from None
    except (*_DAMAGE, OSError, NotImplementedError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno:
            raise type(error)(error.errno, error.strerror, str(path)) from None
        raise ValueError(
            f"{path}: it is damaged, cut short or of another kind ({error})"
        ) from error
