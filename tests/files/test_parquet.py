"""Parquet tables, beside pyarrow and pandas."""

from decimal import Decimal

import numpy as np
import pytest
from file_helpers import EXAMPLES, assert_damage_is_named, assert_loads, assert_stays_in_its_file
from helpers import assert_matches, random

import graphmgpu as gm
from graphmgpu.graph import _loaded
from graphmgpu.runtime.host import _encoded

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
pd = pytest.importorskip("pandas")

TOWNS = {"town": ["Ash", "Elm"], "area": [12.5, 40.0], "rain": [800, 650], "shire": ["N", "S"]}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_loaded, "_LARGEST_CHUNK", 200)
    monkeypatch.setattr(_encoded, "_PARQUET_BATCH", (3, 2))


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_whatever_pyarrow_writes(seed, small_blocks, tmp_path):
    rng, path = np.random.default_rng(seed), tmp_path / "a.parquet"
    rows, codes = rng.integers(2, 60), rng.choice(["f8", "f4", "f2", "i8", "i2", "u1", "u4"], 2)
    gaps = rng.random((rng.integers(2, 7), rows)) < rng.choice([0, 0.02])
    columns = {
        f"x.{at}": pa.array((99 * rng.random(rows)).astype(rng.choice(codes)), mask=mask)
        for at, mask in enumerate(gaps)
    }
    table = pa.table(columns)
    options = {
        "compression": str(rng.choice(["none", "snappy", "gzip", "zstd", "lz4", "brotli"])),
        "data_page_version": str(rng.choice(["1.0", "2.0"])),
    }
    for flag in "use_dictionary", "write_statistics", "write_page_checksum", "store_schema":
        options[flag] = bool(rng.integers(2))
    with pq.ParquetWriter(path, table.schema, **options) as writer:
        for group in np.split(np.arange(rows), np.sort(rng.integers(0, rows, rng.integers(4)))):
            writer.write_table(table.take(group))  # of unequal heights, some of them 0
    theirs = pq.read_table(path).to_pandas().to_numpy()
    dtype = np.result_type(*(kind.to_pandas_dtype() for kind in table.schema.types))
    dtype = float if dtype.kind != "f" and gaps.any() else dtype
    assert_loads(path, theirs.astype(dtype))
    picked = rng.integers(-len(gaps), len(gaps), 3)
    np.testing.assert_array_equal(gm.load(path, columns=picked), theirs[:, picked])


@pytest.mark.parametrize(
    "index",
    [range(3), [7, 5, 9], [*"abc"], pd.date_range("2020", periods=3), [[1, 1, 2], [*"xyx"]]],
    ids=["range", "integers", "words", "dates", "two levels"],
)
def test_the_index_of_pandas_is_skipped(index, tmp_path, capsys):
    pd.DataFrame(a := random((3, 2)), index).to_parquet(path := tmp_path / "a.pq")
    assert_loads(path, a)
    assert ("skipped the labels" in capsys.readouterr().err) != isinstance(index, range)
    assert_loads(path, a[:, ::-1], columns=[-1, -2])
    with pytest.raises(ValueError, match="no column 2, only 0 to 1"):
        gm.load(path, columns=[2])


def test_a_stored_index_counts_as_the_index_and_can_be_named(tmp_path):
    frame = pd.DataFrame(a := random((3, 2)), pd.Index([7, 5, 9], name="id"), [*"xy"])
    frame.to_parquet(path := tmp_path / "a.pq")
    assert_loads(path, a, index=True)
    assert_loads(path, a[:, 1], index=2)
    assert_loads(path, np.c_[frame.index, a[:, 1]], columns=["id", -1])


def test_other_types_of_numbers(tmp_path):
    columns = {
        "price": [Decimal("1.25"), None],
        "flag": [True, None],
        "count": pd.array([None, 3], "Int32"),
        "grade": pd.Categorical([5, 7]),
        "id": [2**62 + 1, 0],
        "done": [True, False],
    }
    pd.DataFrame(columns).to_parquet(path := tmp_path / "a.parquet")
    assert_loads(path, np.array([[1.25, 1, np.nan, 5], [np.nan, np.nan, 3, 7]]), columns=range(4))
    assert_loads(path, np.array([1, np.nan]), columns="flag")
    for name in "id", "done":
        assert_loads(path, np.array(columns[name]), columns=name)
    assert_loads(path, np.array([[5], [7]]), columns="grade", squeeze=False)
    pd.DataFrame(random((0, 2))).to_parquet(path)
    assert_loads(path, random((0, 2)))


@pytest.mark.parametrize(
    ("ids", "other"),
    [
        (pa.array([2**53 + 1]), 0.5),
        (pa.array([-(2**53) - 1, None]), 1),
        (pa.array([2**63 - 1]), np.float32(1)),
        (pa.array([2**64 - 1], pa.uint64()), -1),
        (pa.array([10**20 + 1], pa.decimal128(38, 0)), 1),
    ],
)
def test_integers_that_floats_would_round_are_refused(ids, other, small_blocks, tmp_path):
    column = pa.concat_arrays([pa.array([2**53, 2**62] * 4, ids.type), ids])
    table = pa.table({"a": [1] * len(column), "b": [other] * len(column), "id": column})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=5)
    with pytest.raises(ValueError, match=f"a.parquet: .*round {ids[0]} in the column 'id'"):
        gm.load(path)
    assert gm.load(path, columns=["a", "b"]).shape == (len(column), 2)
    pq.write_table(table[:8], path)
    np.testing.assert_array_equal(gm.load(path)[:, 2], [2**53, 2**62] * 4)


def test_labels_at_the_left_are_skipped(tmp_path, capsys):
    pq.write_table(pa.table(TOWNS).drop_columns("shire"), path := tmp_path / "a.parquet")
    assert_loads(path, np.array([[12.5, 800], [40, 650]]))
    assert capsys.readouterr().err.endswith("a.parquet: skipped the labels in 'town'\n")
    assert_loads(path, np.array([800, 650]), index=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"the column 'shire' holds string, not numbers; .* columns=\[1,2\]"),
        ({"columns": ["town"]}, "the column 'town' holds string, not numbers$"),
        ({"columns": ["snow"]}, "no column is named 'snow'; pick among town, area, rain, shire"),
        ({"columns": [4]}, "it has no column 4, only 0 to 3"),
        ({"index": 4}, "it has no column of numbers"),
        ({"name": "area"}, "it is one array"),
    ],
)
def test_columns_that_cannot_be_read(options, message, tmp_path):
    pq.write_table(pa.table(TOWNS), path := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=f"a.parquet: {message}"):
        gm.load(path, **options)


def test_equal_names_and_directories_are_refused(tmp_path):
    pq.write_table(pa.table([[1], [2]], ["x", "x"]), path := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="several columns are named 'x'"):
        gm.load(path)
    pq.write_to_dataset(pa.table(TOWNS), path := tmp_path / "b.parquet")
    with pytest.raises(ValueError, match=r"b\.parquet: it is a directory"):
        gm.load(path)


def test_the_workers_read_tiles(where, small_blocks, tmp_path):
    pd.DataFrame(a := random((50, 4))).to_parquet(path := tmp_path / "a.parquet", row_group_size=20)
    x, y = gm.load(path, columns=range(3)), gm.load(path, columns="3")
    assert_matches(gm.matmul(y, x), a[:, 3] @ a[:, :3])
    pd.DataFrame(2 * a).to_parquet(path)
    with pytest.raises(FileNotFoundError, match=r"a\.parquet was removed or replaced"):
        gm.to_numpy(x)


def test_a_product_decodes_each_entry_once(tmp_path, monkeypatch):
    pd.DataFrame(a := random((64, 8))).to_parquet(path := tmp_path / "a.parquet")
    decode, spans = _encoded.ParquetColumns._decode, []
    monkeypatch.setattr(
        _encoded.ParquetColumns, "_decode", lambda *both: spans.append(both[1]) or decode(*both)
    )
    np.testing.assert_allclose(gm.matmul(gm.load(path), a.T, tile=16), a @ a.T, atol=1e-13)
    assert spans == [[slice(0, 64), slice(0, 8)]]


def test_a_damaged_file(tmp_path):
    pd.DataFrame(random((99, 2))).to_parquet(path := tmp_path / "a.pq", write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[99] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.pq: a chunk is damaged"):
        gm.to_numpy(gm.load(path))
    assert_damage_is_named(path)


def test_load_does_not_hold_the_entries(tmp_path):
    path = tmp_path / "a.parquet"
    assert_stays_in_its_file(
        path, lambda n: pd.DataFrame(np.ones((50 * n, 9), int)).to_parquet(path)
    )
