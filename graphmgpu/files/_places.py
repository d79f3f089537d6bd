"""Whether a path can take a result, which is known before anything is computed."""

import errno
from collections.abc import Collection
from pathlib import Path

from graphmgpu.files import _groups, _hdf5_output, _numpy, _zarr
from graphmgpu.files._loading import GROUPS, HDF5, WRITTEN, AnyPath, located
from graphmgpu.files._replacing import check_place

LONE_NAME = "data"  # of a single array in an HDF5 file


def check_target(path: AnyPath, names: Collection[str] = ()) -> tuple[Path, str]:
    """`names` are those of the arrays, if there are to be several."""
    place, kind = located(path, WRITTEN)
    if names and kind not in GROUPS:
        raise ValueError(
            f"{path}: {kind} holds one array, with no name; use one of {', '.join(GROUPS)}"
        )
    for name in names:
        _groups.check_name(name)
    check_place(place)
    check_old(kind, names, place)
    return place, kind


def check_old(kind: str, names: Collection[str], place: Path) -> None:
    if kind == ".zarr":
        _zarr.check_replaceable(place, names)
    elif place.is_dir():
        raise IsADirectoryError(errno.EISDIR, "it is a directory", str(place))
    elif kind in HDF5:
        _hdf5_output.check_replaceable(place, names or [LONE_NAME])
    elif kind == ".npz":
        _numpy.check_replaceable(place, names)
