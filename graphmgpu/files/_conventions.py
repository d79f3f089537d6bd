"""The CF conventions, which netCDF and xarray follow: packed numbers, and coordinates."""

from collections.abc import Iterable, Mapping
from posixpath import dirname, join
from typing import Any

import numpy as np

from graphmgpu.files._choices import advice
from graphmgpu.files._problems import BadFile, Note, listed
from graphmgpu.program._dtypes import DType
from graphmgpu.runtime.host._encoded import Unpacked

#: The attributes that say how an array is stored.
PACKING = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"
#: Those that name arrays which only describe another.
REFERENCES = "coordinates", "bounds", "grid_mapping"
#: netCDF's fill values for arrays that have none of their own.
_FILLS = {
    **{"i1": -127, "i2": -32767, "i4": 1 - 2**31, "i8": 2 - 2**63},
    **{"u1": 255, "u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2},
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
}
_IF_OTHER = advice("it means something else", unpack=False)


def text_of(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def described_by(name: str, attributes: Mapping[str, Any]) -> Iterable[str]:
    """The paths of the coordinates that an array names. For a group, `name` ends in a slash."""
    words = " ".join(text_of(attributes[key]) for key in REFERENCES if key in attributes)
    return (join(dirname(name), word).strip("/") for word in words.split())


def fill_of(dtype: DType, attributes: Mapping[str, Any]) -> Any:
    """What netCDF gives for an entry that was never written."""
    return next(iter(_numbers(attributes, "_FillValue")), _FILLS.get(dtype.str[1:], 0))


def noted(stored: Any, attributes: Mapping[str, Any], unpack: bool | None, note: Note) -> Any:
    """As `unpacked`, for a file whose writer may not have meant the conventions."""
    array = unpacked(stored, attributes, unpack)
    if array is not stored and unpack is None:
        keys = [key for key in PACKING if attributes.get(key) is not None]
        remedy = advice("you want the stored numbers", unpack=False)
        note(f"applied its attribute{'s' * (len(keys) > 1)} {listed(keys)}{remedy}")
    return array


def unpacked(
    stored: Any,
    attributes: Mapping[str, Any],
    unpack: bool | None,
    netcdf: bool = False,
    gaps: bool = False,
) -> Any:
    """`stored` itself, unless its attributes change what it means. `gaps` says that some of a
    netCDF variable is known to be unwritten.
    """
    kind, size = stored.dtype.kind, stored.dtype.itemsize
    if kind not in "iufc" or unpack is False:
        return stored
    scale, offset, *missing = (_numbers(attributes, key) for key in PACKING[:4])
    if max(scale.size, offset.size) > 1:
        raise BadFile(f"its scale_factor and add_offset must each be one number{_IF_OTHER}")
    factors, code = [*scale, *offset], f"{kind}{size}"
    floats = kind == "f" or gaps or bool(factors) or any(each.size for each in missing)
    defaults = netcdf and code in _FILLS and "_FillValue" not in attributes
    # netCDF's guide advises against taking the fill value of bytes for a gap.
    if defaults and (gaps or size > 1):
        missing.append(np.array([_FILLS[code]], code))
    sign = {"true": "u", "false": "i"}.get(text_of(attributes.get("_Unsigned")).lower(), kind)
    meant = np.dtype(f"{sign if kind in 'iu' else kind}{size}")
    with np.errstate(all="ignore"):  # a float64 attribute stands for its rounding to float32
        marks = [x.astype(stored.dtype) if kind in "fc" or sign != kind else x for x in missing]
    fills = tuple(value for values in marks for value in values if value == value)
    if not (fills or factors) and meant.kind == kind:
        return stored
    dtype = np.result_type(meant, *factors, *[np.float32] * bool(floats and (fills or factors)))
    if isinstance(stored, np.ndarray):  # it is empty
        return stored.astype(dtype)
    return Unpacked(stored, meant, fills, next(iter(scale), 1), next(iter(offset), 0), dtype)


def _numbers(attributes: Mapping[str, Any], key: str) -> Any:
    values = np.ravel([] if attributes.get(key) is None else attributes[key])
    try:
        return values if values.dtype.kind in "iufc" else values.astype(float)
    except (ValueError, TypeError):
        raise BadFile(f"its {key} is not a number{_IF_OTHER}") from None
