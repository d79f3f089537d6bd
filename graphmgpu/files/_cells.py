"""Arrays that are groups in HDF5 files of single-cell data: AnnData's and 10x Genomics'."""

from collections import Counter
from typing import Any

import numpy as np
import scipy.sparse

from graphmgpu.backends._base import HostArray
from graphmgpu.files._conventions import text_of
from graphmgpu.files._problems import BadFile, Note, first_rounded, listed, quoted, require_memory
from graphmgpu.runtime.host._encoded import h5py_module, library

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


def is_column(node: Any) -> bool:
    """Whether it is a column of pandas that takes two datasets: a nullable or a categorical one."""
    return _encoding(node).startswith("nullable-") or _categorical(node) is not None


def _categorical(node: Any) -> tuple[Any, Any] | None:
    """Its codes and its categories. In AnnData 0.7, the one refers to the other."""
    if _encoding(node) == "categorical":
        return node["codes"], node["categories"]
    reference = node.attrs.get("categories")
    return (node, node.file[reference]) if isinstance(reference, h5py_module().Reference) else None


def text_in(column: Any) -> str | None:
    """If a column does not hold numbers, what it holds."""
    if pair := _categorical(column):
        codes, categories = pair
        is_text = _values_of(categories).dtype.kind not in "biuf"
        place = f" (their codes are in {quoted(codes.name[1:])})" * (codes != column)
        return f"categories of text{place}" if is_text else None
    return None if _values_of(column).dtype.kind in "biuf" else "text"


def _values_of(node: Any) -> Any:
    return node if hasattr(node, "shape") else node["values"]


def column(node: Any) -> HostArray:
    """Missing entries are NaN, as in Parquet."""
    if pair := _categorical(node):
        return _decoded(pair[0], _values_of(pair[1]))
    require_memory(16 * node["values"].size + node["mask"].nbytes, "its entries")
    values: HostArray = node["values"][...]
    if (mask := node["mask"][...]).shape != values.shape:
        raise BadFile(f"it is damaged: its mask has shape {mask.shape}, not {values.shape}")
    return _with_gaps(values, mask)


def _decoded(stored: Any, categories: Any) -> HostArray:
    """The code -1 marks a missing entry."""
    require_memory(32 * stored.size + 2 * categories.nbytes, "its entries")
    codes, count = stored[...], len(categories)
    if codes.size and not -1 <= codes.min() <= codes.max() < count:
        raise BadFile(f"it is damaged: a code stands for none of its {count} categories")
    return _with_gaps(np.append(categories[...], np.zeros(1, categories.dtype))[codes], codes < 0)


def _with_gaps(values: HostArray, mask: HostArray) -> HostArray:
    if mask.any() and values.dtype.kind in "iu" and (n := first_rounded(values[~mask])):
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
