"""Arrays that are groups in HDF5 files of single-cell data: AnnData's and 10x Genomics'."""

from collections import Counter
from typing import Any

import numpy as np
import scipy.sparse

from graphmgpu.backends._base import HostArray
from graphmgpu.files._conventions import text_of
from graphmgpu.files._problems import BadFile, Note, first_rounded, listed, require_memory
from graphmgpu.runtime.host._encoded import library

_PARTS = "data", "indices", "indptr"


def is_anndata(file: Any) -> bool:
    """Before its version 0.8, AnnData did not mark its files."""
    return _encoding(file) == "anndata" or str(file.filename).lower().endswith(".h5ad")


def _encoding(node: Any) -> str:
    return text_of(node.attrs.get("encoding-type"))


def is_10x(node: Any) -> bool:
    """Cell Ranger names this group `matrix`, or before its version 3 after the genome."""
    return hasattr(node, "items") and all(key in node for key in (*_PARTS, "shape", "barcodes"))


def is_sparse(node: Any) -> bool:
    marked = _encoding(node) in ("csr_matrix", "csc_matrix") or "h5sparse_format" in node.attrs
    return marked or is_10x(node)


def is_nullable(node: Any) -> bool:
    """A column of pandas' Int64 or boolean: its `values` mean nothing where its `mask` is set."""
    return _encoding(node) in ("nullable-integer", "nullable-boolean")


def nullable(group: Any) -> HostArray:
    """Missing entries are NaN, as in Parquet."""
    require_memory(16 * group["values"].size + group["mask"].nbytes, "its entries")
    values: HostArray = group["values"][...]
    if (mask := group["mask"][...]).shape != values.shape:
        raise BadFile(f"it is damaged: its mask has shape {mask.shape}, not {values.shape}")
    if mask.any() and (n := first_rounded(values[~mask])):
        raise BadFile(f"it has missing entries, and float64 would round its {n}; fill them first")
    return np.where(mask, np.float64("nan"), values) if mask.any() else values


def sparse(group: Any, note: Note) -> Any:
    require_memory(2 * sum(group[key].nbytes for key in _PARTS), "its entries")
    a = _of_10x(group, note) if is_10x(group) else _of_anndata(group)
    entries = len(group["data"])
    if a.nnz != entries or (np.diff(a.indptr) < 0).any():  # SciPy would drop the rest
        raise BadFile(f"it is damaged: indptr does not rise to the {entries} entries of data")
    a.check_format(full_check=True)  # converting would trust its indices
    return scipy.sparse.csr_array(a)


def _of_anndata(group: Any) -> Any:
    stored = library("anndata", extra="anndata").io.sparse_dataset(group)
    require_memory(8 * max(stored.shape), "its rows or columns")
    return stored.to_memory()


def _of_10x(group: Any, note: Note) -> Any:
    """Its compressed columns are the cells, which AnnData and Scanpy have as rows."""
    _note_feature_types(group, note)
    features, cells = map(int, group["shape"])
    return scipy.sparse.csr_array(tuple(group[key][...] for key in _PARTS), (cells, features))


def _note_feature_types(group: Any, note: Note) -> None:
    """Scanpy keeps only the genes, unless it is told otherwise."""
    counts = Counter(map(text_of, group.get("features/feature_type", np.empty(0))[...]))
    if len(counts) > 1:
        types = listed([f"{count} of {name}" for name, count in counts.items()])
        note(f"read all of its features, which are of several types: {types}")
