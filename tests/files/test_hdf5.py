"""HDF5 and netCDF-4 files load as h5py and netCDF4 read them."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import zarr

import graphmgpu as gm

h5py = pytest.importorskip("h5py")

EXAMPLES = int(os.environ.get("GRAPHMGPU_TEST_EXAMPLES", 20))
A = np.arange(12.0).reshape(4, 3)
LAYOUTS = {"contiguous": {}, "chunked": {"chunks": (2, 2), "compression": "gzip"}}


@pytest.fixture
def netcdf():
    return pytest.importorskip("netCDF4").Dataset


def values(path, **options):
    return gm.load(path, **options).compute(scheduler="sync")


def same(path, expected, **options):
    np.testing.assert_array_equal(values(path, **options), expected, strict=True)


@pytest.fixture(params=LAYOUTS)
def linked(request, tmp_path):
    """Every file has arrays under the names that are links in the others."""
    (tmp_path / "sub").mkdir()
    for at, name in enumerate(["sub/far.h5", "sub/near.h5"]):
        with h5py.File(tmp_path / name, "w") as file:
            for step, key in enumerate(["real", "soft", "twice", "outer", "g/x", "alias/x"]):
                file.create_dataset(key, data=A + step + 100 * at, **LAYOUTS[request.param])
            file["inner"], file["on"] = h5py.SoftLink("/g/x"), h5py.ExternalLink("far.h5", "/real")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for key, to in {"outer": "real", "group": "g", "chain": "on", "back": "inner"}.items():
            file[key] = h5py.ExternalLink("sub/near.h5", to)
        for key, to in {
            "soft": "outer",
            "twice": "soft",
            "alias": "group",
            "real": "chain",
        }.items():
            file[key] = h5py.SoftLink(f"/{to}")
        file["loop"], file["gone"] = h5py.SoftLink("/loop"), h5py.ExternalLink("gone.h5", "/x")
    return tmp_path / "a.h5"


def test_links_lead_where_they_do_in_h5py(where, linked):
    for name in "outer", "soft", "twice", "chain", "real", "back", "group/x", "alias/x", "/alias/x":
        with h5py.File(linked) as file:
            expected = file[name][...]
        np.testing.assert_array_equal(gm.to_numpy(gm.load(linked, name=name)), expected, name)


def test_a_link_to_a_missing_file_is_named(linked, tmp_path, capsys):
    with pytest.raises(ValueError, match=r"'gone' is a link to 'gone\.h5:/x', which is missing"):
        gm.load(linked, name="gone")
    with h5py.File(path := tmp_path / "b.h5", "w") as file:
        file["A"], file["b"] = h5py.ExternalLink("gone.h5", "/x"), A
    same(path, A)
    assert "read b, and skipped A" in capsys.readouterr().err


@pytest.mark.parametrize("locking", [False, True, "best-effort"])
def test_a_file_that_is_also_open_in_another_way(linked, locking, monkeypatch):
    near = linked.parent / "sub/near.h5"
    earlier = gm.load(near, name="real")
    with h5py.File(near, "r", locking=locking) as file:
        same(near, A + 100, name="real")
        same(linked, A + 100, name="soft")
        np.testing.assert_array_equal(gm.to_numpy(earlier), file["real"])
    with h5py.File(near, "r+", locking=locking):
        for path in near, linked:
            with pytest.raises(ValueError, match="it is open for writing"):
                gm.load(path, name="outer")


def test_a_file_that_another_process_writes_with_no_lock(tmp_path):
    program = (
        "import h5py, sys; file = h5py.File(sys.argv[1], 'w', libver='latest', locking=False);"
        "file['A'] = [1]; file.flush(); print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "a.h5"], **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(ValueError, match="it is open for writing"):
            gm.load(tmp_path / "a.h5")


def _random_netcdf(netcdf, path, rng):
    """Variables in several groups, each written to its own length along its unlimited axes."""
    form = rng.choice(["NETCDF4"] * 3 + ["NETCDF4_CLASSIC", "NETCDF3_64BIT_OFFSET"])
    modern = form == "NETCDF4"
    dtypes = ["f4", "f8", "i4", *["i8", "u8", "i2", "u2", "u4"] * modern]
    with netcdf(path, "w", format=form) as file:
        file.createDimension("t", None), file.createDimension("j", 3)
        shapes, groups = [("t",), ("t", "j")], [file]
        if modern:
            file.createDimension("s", None)
            groups += [file.createGroup("same"), file.createGroup("own")]
            groups[-1].createDimension("t", None)
            shapes += [("j", "t"), ("t", "s"), ("s",), ("t", "t")]
        names = []
        for name in rng.sample(["a", "b", "c", "t"], rng.randint(1, 4)):
            group, dtype, axes = rng.choice(groups), rng.choice(dtypes), rng.choice(shapes)
            fill = rng.choice([None, None, 99])
            variable = group.createVariable(name, dtype, axes, fill_value=fill)
            if (dtype[0] != "f" and (dtype not in ("i8", "u8") or not fill)) or rng.random() < 0.3:
                variable.scale_factor = 0.5
            if (rows := rng.randint(0, 4)) > 0:
                box = tuple(slice(3 if axis == "j" else rows) for axis in axes)
                shape = [span.stop for span in box]
                variable[box] = np.arange(np.prod(shape)).reshape(shape) + 1
            names.append(f"{group.path}/{name}".strip("/"))
    return names


def _as_netcdf4_reads(variable):
    """Entry by entry, as the library misplaces the fill values of some larger reads."""
    entries = [variable[at] for at in np.ndindex(variable.shape)]
    return np.reshape([np.nan if x is np.ma.masked else x for x in entries], variable.shape)


def test_random_netcdf_files(netcdf, tmp_path, capsys):
    for seed in range(3 * EXAMPLES):
        rng = random.Random(seed)
        names = _random_netcdf(
            netcdf, path := tmp_path / f"{seed}{rng.choice(['.nc', '.h5'])}", rng
        )
        with netcdf(path) as file:
            expected = {name: _as_netcdf4_reads(file[name]) for name in names}
        for name in names:
            got = gm.to_numpy(gm.load(path, name=name))
            assert got.shape == expected[name].shape, (seed, name)
            np.testing.assert_array_equal(got, expected[name], f"{seed} {name}")
    assert not capsys.readouterr().err


def test_a_short_variable_as_an_operand(where, netcdf, tmp_path):
    with netcdf(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None), file.createDimension("j", 3)
        file.createVariable("long", "i4", ("t", "j"))[:9] = np.ones((9, 3))
        file.createVariable("short", "i4", ("t", "j"))[:4] = A
    expected = np.r_[A, np.full((5, 3), np.nan)]
    product = gm.matmul(gm.load(path, name="short"), np.ones(3), tile=3)
    np.testing.assert_array_equal(gm.to_numpy(product), expected.sum(1))
    same(path, np.ones((9, 3), "i4"), name="long")
    same(path, np.nan_to_num(expected, nan=1 - 2**31).astype("i4"), name="short", unpack=False)


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_unwritten_integers_are_never_taken_for_numbers(netcdf, form, tmp_path):
    with netcdf(path := tmp_path / "a.hdf5", "w", format=form) as file:
        file.createDimension("i", 3)
        file.createVariable("plain", "i4", ("i",))[:2] = 7
        (marked := file.createVariable("marked", "i2", ("i",))).missing_value = -1
        marked[:2] = [7, -1]
    same(path, np.array([7, np.nan, np.nan], "f4"), name="marked")
    with pytest.raises(ValueError, match=r"a\.hdf5: some entries were never written.*unpack=False"):
        values(path, name="plain")
    same(path, np.array([7, 7, 1 - 2**31], "i4"), name="plain", unpack=False)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2"])
@pytest.mark.parametrize("fill", [None, 9])
def test_short_integers_with_unwritten_entries(netcdf, dtype, fill, tmp_path):
    with netcdf(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("i", 3)
        file.createVariable("A", dtype, ("i",), fill_value=fill)[:2] = 7
    if fill:
        same(path, np.array([7, 7, np.nan], "f4"))
        return
    stored = values(path, unpack=False)
    if stored.itemsize == 1:
        same(path, stored)
    else:
        with pytest.raises(ValueError, match=f"never written.*as {stored[2]}, set unpack=False"):
            values(path)


def test_a_file_from_an_older_netcdf_is_known_by_its_dimensions(netcdf, tmp_path):
    with netcdf(path := tmp_path / "a.h5", "w") as file:
        file.createDimension("i", 2)
        file.createVariable("A", "f4", ("i",))[0] = 1
    with h5py.File(path, "r+") as file:
        for node in file, *file.values():
            for key in [key for key in node.attrs if key.startswith(("_NC", "_Netcdf4"))]:
                del node.attrs[key]
    same(path, np.array([1, np.nan], "f4"))


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("scale_factor", 2.0, 2 * A),
        ("add_offset", 2.0, A + 2),
        ("missing_value", 2.0, np.where(A == 2, np.nan, A)),
        ("scale_factor", [1.0, 2.0, 3.0], None),
        ("scale_factor", "mm", None),
    ],
)
def test_attributes_that_may_mean_something_else(name, key, value, expected, tmp_path, capsys):
    if name == "a.h5":
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("A", data=A).attrs[key] = value
    else:
        zarr.create_array(tmp_path / name, data=A, attributes={key: value})
    same(tmp_path / name, A, unpack=False)
    if expected is None:
        with pytest.raises(ValueError, match=rf"{key}.*set unpack=False \(--no-unpack\)"):
            gm.load(tmp_path / name)
        return
    same(tmp_path / name, expected, unpack=True)
    assert not capsys.readouterr().err
    same(tmp_path / name, expected)
    said = capsys.readouterr().err
    assert f"applied its attribute {key}; if you want the stored numbers, set unpack=False" in said
