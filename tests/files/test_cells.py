"""Single-cell data: AnnData's .h5ad beside anndata, and 10x's .h5 beside Scanpy."""

import sys

import numpy as np
import pytest
import scipy.sparse
from file_helpers import EXAMPLES, assert_damage_is_named, assert_loads, assert_stays_in_its_file
from helpers import assert_matches

import graphmgpu as gm

if "stand_in_driver" in sys.modules:
    pytest.skip("anndata subclasses CuPy's sparse matrices", allow_module_level=True)
anndata, h5py = pytest.importorskip("anndata"), pytest.importorskip("h5py")

FORMS = np.asarray, np.asfortranarray, scipy.sparse.csr_matrix, scipy.sparse.csc_array


def counts(rng, shape, dtype="i4"):
    return rng.poisson(rng.choice([0, 0.3, 3]), shape).astype(dtype)


def write_10x(path, matrices, types=None, integer="i8", **layout):
    """As Cell Ranger's manual lays it out: each matrix is features by cells, in compressed columns.
    With `types` it is the layout of version 3, and otherwise the older one.
    """
    with h5py.File(path, "w") as file:
        for name, a in matrices.items():
            a, group = scipy.sparse.csc_array(a), file.create_group(name)
            ids, cells = (np.arange(n).astype("S8") for n in a.shape)
            # Cell Ranger does not sort the indices of a column.
            order = np.lexsort((-a.indices, np.repeat(np.arange(a.shape[1]), np.diff(a.indptr))))
            parts = {"data": a.data[order], "barcodes": cells, "shape": np.array(a.shape, integer)}
            parts |= {"indices": a.indices[order].astype(integer)}
            parts |= {"indptr": a.indptr.astype(integer)}
            if types is None:
                parts |= {"genes": ids, "gene_names": ids}
            else:
                parts |= {"features/id": ids, "features/name": ids, "features/feature_type": types}
            for key, values in parts.items():
                group.create_dataset(key, data=values, **layout)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_whatever_anndata_writes(seed, tmp_path):
    rng, path = np.random.default_rng(seed), tmp_path / f"a.{('h5ad', 'h5', 'H5AD')[seed % 3]}"
    cells, genes = rng.integers(1, 30, 2)

    def matrix(*shape):
        return FORMS[rng.integers(4)](counts(rng, shape, rng.choice(["f4", "f8", "i4", "u2", "?"])))

    data = anndata.AnnData(
        matrix(cells, genes),
        obs={"depth": rng.random(cells), "kind": rng.choice(["B", "T"], cells)},
        uns={"pca": {"variance": rng.random(3), "method": "arpack"}, "colors": ["red"]},
        layers={"counts": matrix(cells, genes)},
        obsm={"X_pca": rng.random((cells, 3))},
        obsp={"distances": matrix(cells, cells)},
    )
    data.raw = anndata.AnnData(matrix(cells, genes + 2))
    compression, as_dense = rng.choice([None, "gzip", "lzf"]), ["X"] * (rng.random() < 0.3)
    data.write_h5ad(path, compression=compression, as_dense=as_dense)
    theirs = anndata.read_h5ad(path)
    for name, expected in {
        None: theirs.X,
        "raw/X": theirs.raw.X,
        "layers/counts": theirs.layers["counts"],
        "obsm/X_pca": theirs.obsm["X_pca"],
        "obsp/distances": theirs.obsp["distances"],
        "obs/depth": theirs.obs["depth"].to_numpy(),
    }.items():
        assert_loads(path, expected, name=name)


def test_the_layout_before_anndata_0_7(tmp_path):
    a = scipy.sparse.csr_array(counts(np.random.default_rng(1), (5, 4), "f4") + np.eye(5, 4))
    with h5py.File(path := tmp_path / "old.h5ad", "w") as file:
        file.update({f"X/{key}": getattr(a, key) for key in ("data", "indices", "indptr")})
        file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=a.shape)
        file["obs"] = np.zeros(5, [("index", "S4")])
    assert_loads(path, a)


def test_categorical_columns(tmp_path):
    import pandas as pd

    numbers = {"batch": [30, 10, 30], "dose": [0.5, np.nan, 0.25], "gap": [7, None, 9]}
    obs = {name: pd.Categorical(values) for name, values in numbers.items()}
    obs |= {"kind": pd.Categorical(["T", "B", "T"]), "id": pd.array(["a", None, "c"], "string")}
    with anndata.settings.override(allow_write_nullable_strings=True):
        data = anndata.AnnData(np.eye(3), obs=pd.DataFrame(obs, [*"xyz"]))
        data.write_h5ad(path := tmp_path / "a.h5ad", convert_strings_to_categoricals=False)
    for name, values in numbers.items():
        assert_loads(path, np.array(values, int if name == "batch" else float), name=f"obs/{name}")
    with pytest.raises(ValueError, match=r"holds categories of text .*'obs/kind/codes'\), not num"):
        gm.load(path, name="obs/kind")
    assert_loads(path, np.array([1, 0, 1], "i1"), name="obs/kind/codes")
    with pytest.raises(ValueError, match="'obs/id' holds text, not numbers"):
        gm.load(path, name="obs/id")
    for code in 2, -2:
        with h5py.File(path, "r+") as file:
            file["obs/batch/codes"][0] = code
        with pytest.raises(ValueError, match="damaged: a code stands for none of its 2 categories"):
            gm.load(path, name="obs/batch")


def test_categorical_columns_of_anndata_0_7(tmp_path):
    with h5py.File(path := tmp_path / "old.h5ad", "w") as file:
        for name, categories in {"batch": [10, 30], "kind": [b"B", b"T"]}.items():
            own = file.create_dataset(f"obs/__categories/{name}", data=categories)
            codes = file.create_dataset(f"obs/{name}", data=np.array([1, 0, 1], "i1"))
            codes.attrs["categories"] = own.ref
    assert_loads(path, np.array([30, 10, 30]), name="obs/batch")
    with pytest.raises(ValueError, match="'obs/kind' holds categories of text, not numbers"):
        gm.load(path, name="obs/kind")


def test_a_file_with_no_x_lists_its_arrays(tmp_path):
    layers = {"counts": scipy.sparse.csr_array(np.eye(2))}
    anndata.AnnData(layers=layers).write_h5ad(path := tmp_path / "a.h5ad")
    with pytest.raises(ValueError, match=r"a.h5ad: it has no array named 'X'; .*layers/counts,"):
        gm.load(path)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_product_with_x(where, form, tmp_path):
    a = np.random.default_rng(0).poisson(1, (40, 30)).astype(float)
    anndata.AnnData(form(a)).write_h5ad(path := tmp_path / "a.h5ad", compression="gzip")
    assert_matches(gm.matmul(gm.load(path), a.T), a @ a.T)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_10x_as_scanpy_reads_it(seed, tmp_path, capsys):
    scanpy = pytest.importorskip("scanpy")
    rng, path = np.random.default_rng(seed), tmp_path / "filtered_feature_bc_matrix.h5"
    a = counts(rng, rng.integers(2, 30, 2), rng.choice(["i4", "u4", "f4"]))
    types = rng.choice([b"Gene Expression", b"Antibody Capture"][: rng.integers(1, 3)], len(a))
    options = {"integer": rng.choice(["i4", "i8", "u4"]), "compression": rng.choice([None, "gzip"])}
    name, types = ("matrix", types) if seed % 2 else ("GRCh38", None)
    write_10x(path, {name: a}, types, **options)
    assert_loads(path, scanpy.read_10x_h5(path, gex_only=False).X.astype(a.dtype))
    mixed = types is not None and len({*types}) > 1
    assert ("of Antibody Capture" in capsys.readouterr().err) == mixed
    assert_matches(gm.matmul(gm.load(path), np.eye(len(a))), a.T.astype(float))


def test_10x_with_two_genomes_or_with_other_arrays(tmp_path):
    a = np.arange(6).reshape(2, 3)
    write_10x(path := tmp_path / "a.h5", {"hg19": a, "mm10": 2 * a})
    with pytest.raises(ValueError, match=r"group of 2 arrays \(hg19, mm10\)"):
        gm.load(path)
    assert_loads(path, scipy.sparse.csr_array(2 * a.T), name="mm10")
    assert_loads(path, np.array(a.shape), name="mm10/shape")
    with h5py.File(path, "a") as file:
        file["droplet_latents/cell_size"] = np.ones(3)
        del file["mm10"]
    assert_loads(path, scipy.sparse.csr_array(a.T))


def _write(path, a, **layout):
    if path.suffix == ".h5":
        write_10x(path, {"X": a}, **layout)
    else:
        anndata.AnnData(scipy.sparse.csc_array(a)).write_h5ad(path, **layout)


@pytest.mark.parametrize("name", ["a.h5", "a.h5ad"])
@pytest.mark.parametrize(
    ("part", "at", "value"),
    [("indices", 1, 3), ("indices", 1, -1), ("indptr", 1, 99), ("indptr", 3, 8), ("indptr", 0, 1)],
)
def test_wrong_indices_are_refused(name, part, at, value, tmp_path):
    _write(path := tmp_path / name, np.ones((3, 3)))
    with h5py.File(path, "a") as file:
        file["X"][part][at] = value
    with pytest.raises(ValueError, match=f"{name}: it is damaged"):
        gm.load(path)


@pytest.mark.parametrize("name", ["a.h5", "a.h5ad"])
def test_a_file_that_is_cut_short(name, tmp_path):
    _write(path := tmp_path / name, np.ones((30, 30)), compression="gzip")
    assert_damage_is_named(path)


def test_load_does_not_hold_the_entries(tmp_path):
    path = tmp_path / "a.h5ad"
    assert_stays_in_its_file(
        path, lambda n: anndata.AnnData(np.ones((n, 500))).write_h5ad(path, compression="gzip")
    )


def test_a_nullable_column_is_not_rounded(tmp_path):
    data = anndata.AnnData(np.eye(2))
    data.obs["id"] = pytest.importorskip("pandas").array([2**53 + 1, None], "Int64")
    data.write_h5ad(path := tmp_path / "a.h5ad")
    with pytest.raises(ValueError, match="would round its 9007199254740993"):
        gm.load(path, name="obs/id")


def test_a_missing_entry_of_a_nullable_column_is_nan(tmp_path):
    data = anndata.AnnData(np.eye(2), obs={"age": [41, np.nan], "ill": [np.nan, 1], "n": [3, 4]})
    data.obs = data.obs.astype({"age": "Int64", "ill": "boolean", "n": "Int32"})
    data.write_h5ad(path := tmp_path / "a.h5ad")
    assert_loads(path, np.array([41, np.nan]), name="obs/age")
    assert_loads(path, np.array([np.nan, 1]), name="obs/ill")
    assert_loads(path, np.array([3, 4], "i4"), name="obs/n")
