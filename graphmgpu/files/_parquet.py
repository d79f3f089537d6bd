"""Parquet tables: which columns to read, and as what dtype."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphmgpu.files._choices import Choices, columns_advice
from graphmgpu.files._problems import BadFile, Note, first_rounded, listed, quoted
from graphmgpu.program._dtypes import DType
from graphmgpu.runtime.host._encoded import ParquetColumns, library, open_parquet, parquet_pieces
from graphmgpu.runtime.host._files import identified


def read(path: Path, choices: Choices, note: Note) -> ParquetColumns:
    if path.is_dir():
        raise BadFile("it is a directory; load its files in their order, and use np.concatenate")
    identity = identified(path)
    with open_parquet(path) as file:
        schema, metadata = file.schema_arrow, file.metadata
        dtypes = [_dtype_of(kind) for kind in schema.types]
        names = _chosen(schema, dtypes, choices, note)
        heights = [metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)]
        if sum(heights) != metadata.num_rows or min(heights, default=0) < 0:
            raise BadFile(f"it is damaged: its row groups do not have its {metadata.num_rows} rows")
        dtype = np.result_type(*{dtypes[schema.get_field_index(name)] for name in names})
        if dtype.kind != "f" and _has_nulls(file, names):
            dtype = np.dtype(np.float64)
        if dtype.kind == "f":
            _require_exact(file, names)
    chunks = max([1, *heights]), 1
    return ParquetColumns(*identity, (sum(heights), len(names)), dtype, chunks, tuple(names))


def _dtype_of(kind: Any) -> DType | None:
    """None unless the column holds numbers."""
    types = library("pyarrow.types", extra="parquet")
    if types.is_decimal(kind):
        return np.dtype(np.float64)
    if types.is_floating(kind) or types.is_integer(kind) or types.is_boolean(kind):
        dtype: DType = np.dtype(kind.to_pandas_dtype())
        return dtype
    return None


def _chosen(schema: Any, dtypes: Sequence[DType | None], choices: Choices, note: Note) -> list[str]:
    names: list[str] = schema.names
    counted = _without_pandas_index(schema)
    if choices.columns:
        places = [_place(each, schema, counted) for each in choices.columns]
    else:
        places = _unlabelled(counted, dtypes, choices.index)
    numeric, times = {at for at in places if dtypes[at] is not None}, Counter(names)
    numbers = [number for number, at in enumerate(counted) if at in numeric]
    for at in places:
        if dtypes[at] is None:
            remedy = columns_advice(numbers) if numbers else ""
            kind = listed([schema.field(at).type])
            raise BadFile(f"the column {quoted(names[at])} holds {kind}, not numbers{remedy}")
        if times[names[at]] > 1:
            raise BadFile(f"several columns are named {quoted(names[at])}; give each its own name")
    if not places:
        raise BadFile("it has no column of numbers")
    if not choices.columns and (skipped := sorted({*range(len(names))} - {*places})):
        note(f"skipped the labels in {listed([quoted(names[at]) for at in skipped])}")
    return [names[at] for at in places]


def _without_pandas_index(schema: Any) -> list[int]:
    """The columns that numbers count. pandas stores its index as columns unless it is a range."""
    stored = (schema.pandas_metadata or {}).get("index_columns", ())
    labels = {name for name in stored if isinstance(name, str)}
    return [at for at, name in enumerate(schema.names) if name not in labels]


def _place(column: int | str, schema: Any, counted: Sequence[int]) -> int:
    if isinstance(column, int):
        if not -len(counted) <= column < len(counted):
            raise BadFile(f"it has no column {column}, only 0 to {len(counted) - 1}")
        return counted[column]
    if not (found := schema.get_all_field_indices(column)):
        known = listed(schema.names, 50)
        raise BadFile(f"no column is named {quoted(column)}; pick among {known}, or by number")
    return int(found[0])


def _unlabelled(counted: list[int], dtypes: Sequence[DType | None], index: int | None) -> list[int]:
    """Without the labels at the left. Their count includes pandas' index, as in a text table."""
    if index is None:
        return counted[next((n for n, at in enumerate(counted) if dtypes[at] is not None), 0) :]
    return counted[max(0, index - (len(dtypes) - len(counted))) :]


def _has_nulls(file: Any, names: Sequence[str]) -> bool:
    """The footer may count them, but asking pyarrow for a damaged count aborts the process."""
    schema = file.schema_arrow
    nullable = [name for name in names if schema.field(name).nullable]
    pieces = parquet_pieces(file, nullable, range(file.metadata.num_rows))
    return any(values.null_count for *_, values in pieces)


def _require_exact(file: Any, names: Sequence[str]) -> None:
    """Refuse integers that would be rounded as floats. Databases export them as decimals too."""
    schema = file.schema_arrow
    long = [name for name in names if _has_long_integers(schema.field(name).type)]
    for _, column, values in parquet_pieces(file, long, range(file.metadata.num_rows)):
        if n := first_rounded(values.drop_null().to_numpy(zero_copy_only=False)):
            raise BadFile(
                f"float64 would round {n} in the column {quoted(long[column])}; leave it out with "
                "columns= (--columns), or load it alone if it is int64 or uint64 with no nulls"
            )


def _has_long_integers(kind: Any) -> bool:
    if library("pyarrow.types", extra="parquet").is_decimal(kind):
        return bool(kind.scale == 0 and kind.precision > 15)
    return _dtype_of(kind) in (np.int64, np.uint64)
