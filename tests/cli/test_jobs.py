"""The commands that compute a file from files."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import dask
import numpy as np
import psutil
import pytest
import scipy.linalg
import scipy.sparse
from click.testing import CliRunner
from cluster_helpers import Program, alive, family, saved
from helpers import cluster_of, eventually, random, triangle
from sparse_helpers import grid

import graphmgpu as gm
from graphmgpu._cli import main
from graphmgpu.report._residual import sampled_backward_error, triangle_of

MIB = 2**20
GRAPHMGPU = sys.executable, "-m", "graphmgpu"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def settings(request, tmp_path_factory):
    """The commands join this cluster, so that each need not start one."""
    with cluster_of(request.param, 2) as cluster:
        address = cluster.client.scheduler.address
        yield saved(tmp_path_factory.mktemp("jobs") / "c.yaml", scheduler=address)


@pytest.fixture
def command(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(line, **files):
        for name, content in files.items():
            path = tmp_path / name.replace("_", ".")
            path.write_text(content) if isinstance(content, str) else gm.save(path, content)
        return CliRunner().invoke(main, [*line.split(), "--config", str(settings)])

    return command


@pytest.mark.parametrize(
    "job",
    [
        "solve a.npy b.csv",
        "solve a.npy b.csv -o x.npz",
        "solve --factor f.zarr b.csv -o x.npz",
        "solve-triangular a.mtx b.csv -o x.npz",
        "lstsq a.npy b.csv -o x.npz",
    ],
)
def test_a_result_with_nan_fails_and_is_written_only_if_allowed(command, job):
    a, old = np.array([[2.0, 1.0], [0.0, 4.0]]), np.arange(3.0)
    files = {"a_npy": a, "a_mtx": scipy.sparse.csr_array(a), "b_csv": "1.5\nnan\n", "x_npz": old}
    done = command(job, **files, f_zarr={"lu": a, "piv": np.arange(2)})
    assert (done.exit_code, done.stdout) == (1, "")
    assert re.fullmatch(
        r"Error: the result has NaN or infinity, and so has b.csv; .*\n", done.stderr
    )
    np.testing.assert_array_equal(gm.load("x.npz"), old)
    done = command(f"{job} --allow-nonfinite")
    assert done.exit_code == 0
    assert np.isnan(np.asarray(gm.load("x.npz"))).any() if "-o" in job else "nan" in done.stdout


@pytest.mark.parametrize("job", ["lu", "cholesky", "eigh", "svd"])
def test_no_factors_with_nan_are_written(command, job):
    done = command(f"{job} a.csv -o f.zarr", a_csv="2,nan\nnan,4\n")
    assert (done.exit_code, os.listdir()) == (1, ["a.csv"])


def test_a_product_keeps_missing_values(command):
    done = command("matmul a.csv b.csv", a_csv="1,nan\n2,3\n", b_csv="1\n1\n")
    assert (done.exit_code, done.stdout) == (0, "nan\n5.0\n")


def test_an_overflow_fails_and_a_nan_that_is_not_read_does_not(command):
    done = command("solve-triangular a.csv b.csv -o x.npy", a_csv="1e-200\n", b_csv="1e200\n")
    assert (done.exit_code, sorted(os.listdir())) == (1, ["a.csv", "b.csv"])
    assert "since its numbers overflow" in done.stderr
    done = command("solve-triangular a.csv b.csv", a_csv="2,0\nnan,4\n", b_csv="2\n8\n")
    assert (done.exit_code, done.stdout) == (0, "1.0\n2.0\n")


@pytest.mark.parametrize(
    "job", ["solve a.mtx b.npy", "cholesky a.mtx", "solve-triangular a.npz b.npy"]
)
def test_a_matrix_that_was_read_whole_does_not_travel_in_the_graph(command, job):
    a = scipy.sparse.diags_array([1.0, 4.0, 1.0], offsets=[-1, 0, 1], shape=(1500, 1500))
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "2 MB"}):
        done = command(f"{job} -o x.npy", a_mtx=a, a_npz=a.toarray(), b_npy=np.ones(1500))
    assert done.exit_code == 0
    assert done.stderr.startswith("1500")
    assert len(done.stderr.splitlines()) == 1


def test_a_product_to_standard_output(command):
    done = command("matmul a.csv b.CSV", a_csv="Title\nx;y\n1,5;2\n3;4\n", b_CSV="1\t0\n0\t2\n")
    assert (done.exit_code, done.stdout) == (0, "1.5,4.0\n3.0,8.0\n")
    note, summary = done.stderr.splitlines()
    assert note == "Note: a.csv: skipped a title or header (lines 1, 2)"
    assert re.fullmatch(r"2x2 float64 in [\d.]+ m?s, [\d.]+ .FLOP/s, by 2 workers on .*", summary)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("1,2\n3,4", "5,6", "17.0\n39.0\n"),
        ("1,2\n3,4", "5\n6", "17.0\n39.0\n"),
        ("5\n6", "1,2\n3,4", "23.0,34.0\n"),
        ("1\n2", "5,6", "5.0,6.0\n10.0,12.0\n"),
        ("1,5;0\n0;2", "1,5\n2,5", "2.25\n5.0\n"),
    ],
)
def test_a_vector_is_a_row_or_a_column(command, a, b, expected):
    assert command("matmul a.csv b.csv", a_csv=a, b_csv=b).stdout == expected


@pytest.mark.parametrize(
    ("kind", "flags", "options"),
    [
        ("npy", "", {}),
        ("zarr", "--lower --trans c", {"lower": True, "trans": "C"}),
        ("mtx", "--lower --unit-diagonal", {"lower": True, "unit_diagonal": True}),
        ("npz", "--trans 1", {"trans": "T"}),
    ],
)
def test_a_solve_over_its_own_input(command, kind, flags, options):
    a, b, sparse = triangle(50, "complex128"), random((50, 40)), kind in ("mtx", "npz")
    files = {f"a_{kind}": scipy.sparse.csr_array(a) if sparse else a, f"b_{kind}": b}
    done = command(
        f"solve-triangular a.{kind} b.{kind} -o b.{kind} --profile p.json {flags}", **files
    )
    assert (done.exit_code, done.stdout) == (0, ""), done.stderr
    x = gm.load(f"b.{kind}").compute(scheduler="sync")
    np.testing.assert_allclose(x, scipy.linalg.solve_triangular(a, b, **options), atol=1e-13)
    assert 0 < float(re.search(r"backward error (\S+) in the first 32", done.stderr)[1]) < 1e-15
    assert ("from a sparse matrix" in done.stderr) == sparse
    with open("p.json") as trace:
        assert json.load(trace)["traceEvents"]


def test_arrays_are_picked_by_name(command, tmp_path):
    np.savez(tmp_path / "both.npz", a=[[1, 2], [3, 4]], b=[5, 6])
    np.save(tmp_path / "both.npz:a.npy", [[1, 0], [0, 2]])
    assert command("matmul both.npz:a both.npz:b").stdout == "17\n39\n"
    assert command("matmul both.npz:a.npy both.npz:b").stdout == "5\n12\n"
    unnamed = command("matmul both.npz both.npz:b")
    assert unnamed.exit_code == 2
    assert re.search(r"both.npz: .* \(a, b\); .*FILE:NAME", unnamed.stderr)


def test_the_flags_that_messages_name(command):
    table = "a;a;b;b\n1;2;1;2\n7;1;1.000;2\n7;2;3;1.500\n"
    flags = "--thousands . --header-rows 2 --index-columns 2"
    done = command(f"matmul a.csv a.csv {flags}", a_csv=table)
    assert done.stdout == "1000006.0,5000.0\n7500.0,2250006.0\n"


def test_a_missing_extra_is_one_line_and_status_2(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    done = command("cholesky a.h5:A", a_h5="not read")
    assert (done.exit_code, done.stderr.count("\n")) == (2, 1)
    assert re.search("a.h5: .*h5py.*extra hdf5", done.stderr)


@pytest.mark.parametrize("assume", ["gen", "sym", "her", "pos"])
def test_solve_and_cholesky(command, assume):
    half, b = np.tril(triangle(30, "complex128"), -1) + 4 * np.eye(30), random(30)
    done = command(
        f"solve a.mtx b.csv --assume {assume} --lower", a_mtx=scipy.sparse.csr_array(half), b_csv=b
    )
    expected = scipy.linalg.solve(half, b, assume_a=assume, lower=True)
    np.testing.assert_allclose(list(map(complex, done.stdout.split())), expected, atol=1e-14)
    assert 0 < float(done.stderr.split()[-1]) < 1e-15
    if assume == "pos":
        assert command("cholesky a.mtx --lower -o c.npy").exit_code == 0
        np.testing.assert_allclose(np.load("c.npy"), scipy.linalg.cholesky(half, True), atol=1e-14)
        failed = command("cholesky a.csv", a_csv="1,2\n2,1")
        assert (failed.exit_code, failed.stderr[-6:]) == (1, "row 1\n")


@pytest.mark.parametrize("kind", ["zarr", "h5", "npz"])
def test_lu_and_then_a_solve_with_its_factors(command, kind):
    a, b = random((30, 30), "complex128"), random(30, seed=1)
    factored = command(f"lu a.mtx -o f.{kind}", a_mtx=scipy.sparse.csr_array(a))
    assert (factored.exit_code, factored.stderr[:16]) == (0, "30x30 complex128"), factored.stderr
    lu, piv = scipy.linalg.lu_factor(a)
    np.testing.assert_allclose(gm.load(f"f.{kind}", name="lu"), lu, atol=1e-12)
    np.testing.assert_array_equal(gm.load(f"f.{kind}", name="piv"), piv)
    done = command(f"solve --factor f.{kind} b.csv", b_csv=b[None])
    x = list(map(complex, done.stdout.split()))
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-12)


@pytest.mark.parametrize("kind", ["zarr", "npz"])
def test_lu_judges_its_matrix_as_solve_does(command, kind):
    a = random((12, 12))
    done = command(f"lu a.npy -o f.{kind}", a_npy=a)
    assert done.exit_code == 0, done.stderr
    refused = command(f"lu a.npy -o f.{kind}", a_npy=a * (np.arange(12) != 9))
    assert (refused.exit_code, "singular" in refused.stderr) == (1, True), refused.stderr
    assert "row 9" in refused.stderr
    np.testing.assert_allclose(gm.load(f"f.{kind}", name="lu"), scipy.linalg.lu_factor(a)[0])
    warned = command(f"lu a.npy -o f.{kind}", a_npy=scipy.linalg.hilbert(30))
    assert (warned.exit_code, "Ill-conditioned" in warned.stderr) == (0, True), warned.stderr


def test_eigenvalues(command):
    a = np.triu(random((12, 12), "complex128"), 1) + np.diag(np.arange(12))
    done = command("eigh a.mtx --upper -o f.zarr", a_mtx=scipy.sparse.csr_array(a))
    assert (done.exit_code, done.stderr[:16]) == (0, "12x12 complex128"), done.stderr
    w, v = (np.asarray(gm.load("f.zarr", name=name)) for name in "wv")
    np.testing.assert_allclose(np.triu((v * w) @ v.conj().T), a, atol=1e-13)
    done = command("eigh a.mtx --upper --values-only --subset 9 11")
    np.testing.assert_allclose([*map(float, done.stdout.split())], w[9:])
    done = command("eigh a.mtx --values-only --subset 9 12")
    assert (done.exit_code, "both from 0 to 11" in done.stderr) == (2, True)


def test_singular_values(command):
    a = random((20, 3)) @ random((3, 9))
    for options, k in ("a.csv", 9), ("a.csv -k 3", 3), ("a.mtx -k 3", 3):
        done = command(f"svd {options} -o f.npz", a_csv=a, a_mtx=scipy.sparse.csr_array(a))
        assert done.exit_code == 0, done.stderr
        u, s, vh = (np.load("f.npz")[name] for name in ("u", "s", "vh"))
        assert s.shape == (k,)
        np.testing.assert_allclose((u * s) @ vh, a, atol=1e-12)
    assert command("svd v.csv --values-only", v_csv="3\n4\n").stdout.split() == ["5.0"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("half.mtx --assume pos --lower --rtol 1e-11", "cg, preconditioner ic0"),
        ("a.mtx --method gmres --preconditioner none", "gmres, preconditioner none"),
        ("a.npy --method bicgstab", "bicgstab, preconditioner jacobi"),
    ],
)
def test_solve_by_iteration(command, line, words):
    a, b = grid(6), random((36, 2), "complex128")
    files = {"a_mtx": a, "half_mtx": scipy.sparse.tril(a), "a_npy": a.toarray(), "b_npy": b}
    done = command(f"solve {line} b.npy -o x.npy", **files)
    said = float(re.search(f"steps of {words}, relative residual (.*)", done.stderr)[1])
    reached = max(np.linalg.norm(a @ np.load("x.npy") - b, axis=0) / np.linalg.norm(b, axis=0))
    assert said == pytest.approx(reached, rel=0.1, abs=0)
    assert reached < (1e-11 if "rtol" in line else 1e-8)


def test_a_large_sparse_matrix_is_not_made_dense(command):
    n = 500_000
    a = scipy.sparse.diags_array([1.0, 4.0, 2.0], offsets=[-9, 0, 1], shape=(n, n), format="csr")
    done = command("solve a.npz b.npy -o x.npy", a_npz=a, b_npy=a @ np.ones(n))
    assert "bicgstab, preconditioner ilu0" in done.stderr
    np.testing.assert_allclose(np.load("x.npy"), 1, atol=1e-4)


def test_an_iteration_that_fails_writes_nothing(command):
    done = command("solve a.mtx b.npy --maxiter 1 -o x.npy", a_mtx=grid(9), b_npy=random(81))
    assert (done.exit_code, os.path.exists("x.npy")) == (1, False)
    assert re.fullmatch("Error: bicgstab has not converged after 1 .* --maxiter.*\n", done.stderr)


def test_factors_that_scipy_made(command):
    h5py, b = pytest.importorskip("h5py"), random(9, seed=1)
    lu, piv = scipy.linalg.lu_factor(a := random((9, 9)))
    with h5py.File("runs.h5", "w") as file:
        file.update({"run1/lu": lu, "run1/piv": piv})
    assert command("solve --factor runs.h5:run1 b.npy -o x.npy", b_npy=b).exit_code == 0
    np.testing.assert_allclose(np.load("x.npy"), np.linalg.solve(a, b), atol=1e-12)
    for arrays, status, message in [
        ({"lu": lu}, 2, "f.npz: it has no array named 'piv'"),
        ({"lu": lu, "piv": piv + 1}, 2, "piv must hold rows from 0 to 8"),
        ({"lu": 0 * lu, "piv": piv}, 1, "singular"),
    ]:
        refused = command("solve --factor f.npz b.npy", f_npz=arrays)
        assert (refused.exit_code, message in refused.stderr) == (status, True), refused.stderr


@pytest.mark.host
def test_a_saved_lu_serves_the_command_line_on_a_new_cluster(tmp_path):
    a, b = random((200, 200), "complex128"), random((200, 3), "complex128", seed=1)
    lu, piv = gm.lu_factor(a, tile=50)
    gm.save(tmp_path / "f.zarr", {"lu": lu, "piv": piv})
    np.save(tmp_path / "b.npy", b)
    path = saved(tmp_path / "c.yaml", backend="cpu", workers=1)
    words = "solve --factor f.zarr b.npy -o x.npy --profile p.json --config"
    with Program(*GRAPHMGPU, *words.split(), path, cwd=tmp_path) as job:
        assert job.wait() == 0, job.errors
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), np.linalg.solve(a, b), atol=1e-11)
    trace = (tmp_path / "p.json").read_text()
    assert ("solve-triangular" in trace, "lu-factor" in trace) == (True, False)


@pytest.mark.parametrize("form", [scipy.sparse.csr_array, gm.to_device])
def test_the_backward_error_of_a_wrong_solution(form):
    a, x, b = (random(shape, seed=seed) for seed, shape in enumerate([(9, 9), (9, 2), (9, 2)]))
    t = np.tril(a, -1).T + np.eye(9)
    norms = [np.linalg.norm(each, np.inf) for each in (t @ x - b, t, x, b)]
    held = form(a) if form is not gm.to_device else gm.matmul(a, np.eye(9), tile=4)
    error, _ = sampled_backward_error(triangle_of(held, True, "T", True), x, b, unit=True)
    assert error == pytest.approx(norms[0] / (norms[1] * norms[2] + norms[3]))


@pytest.mark.filterwarnings("error")
def test_the_triangle_of_a_complex_matrix_gives_no_warning():
    a = random((5, 5), "complex128")
    np.testing.assert_array_equal(triangle_of(gm.asarray(a), True).compute(), np.tril(a))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("matmul none.npy a.csv", "none.npy: No such file"),
        ("matmul a.csv a.xlsx", "a.xlsx: the extension is unknown"),
        ("matmul a.csv ragged.csv", "ragged.csv, line 2: it has 2 cells"),
        ("matmul a.csv a.csv", r"a.csv is \(2, 3\) and a.csv is \(2, 3\)"),
        ("solve-triangular a.csv a.csv", "a.csv has shape .*square"),
        ("solve-triangular a.csv a.csv --trans X", "--trans"),
        ("matmul a.csv a.csv -o none/c.npy", "none/c.npy: its directory does not exist"),
        ("matmul a.csv a.csv -o c.nc", "c.nc: the extension is unknown for output"),
        ("lu a.csv", "the results lu, piv need a file"),
        ("lu a.csv -o f.npy", "f.npy: .npy holds one array"),
        ("lu a.csv -o f.zarr", "a.csv has shape .*square"),
        ("eigh a.csv -o f.zarr", "a.csv has shape .*square"),
        ("svd a.csv", "the results u, s, vh need a file"),
        ("svd a.csv -k 3 -o f.zarr", "k must be at most 2"),
        ("solve a.csv", "give the two files A and B, or --factor"),
        ("solve --factor f.zarr a.csv a.csv", "give the two files A and B, or --factor"),
        ("solve --factor a.csv a.csv", "a.csv: --factor takes the output of lu"),
        ("solve --factor f.zarr a.csv --assume pos", "leave out --assume"),
        ("solve a.csv a.csv --method direct --rtol 0.1", "pick another --method"),
        ("matmul a.csv a.csv --profile a.csv", "--profile writes .json"),
        ("matmul a.csv", "Missing argument 'B'"),
    ],
)
def test_bad_input_is_one_line_and_status_2(command, line, message):
    done = command(line, a_csv="1,2,3\n4,5,6", ragged_csv="1,2,3\n4,5\n6,7,8")
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert re.search(message, done.stderr)


def test_a_singular_matrix_is_one_line_and_status_1(tmp_path):
    (tmp_path / "a.csv").write_text("1,2\n0,0\n")
    words = *GRAPHMGPU, "solve-triangular", "a.csv", "a.csv", "-o", "a.csv"
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "Error: singular matrix: the diagonal is zero in row 1\n",
    )
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("a.csv", "1,2\n0,0\n")
    ]


def _hollow(path, shape, rows):
    """A file of zeros that takes no room, except for some random rows."""
    a = np.lib.format.open_memmap(path, "w+", "f8", shape)
    a[rows] = random((len(rows), shape[1]))
    return a


def _peak(process):
    with open(f"/proc/{process.pid}/status") as status:
        return int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) * 1024


def _hollow_hdf5(path, a, rows):
    """In chunks, so that HDF5 reads it. Each has its place in the file, even if it is zeros."""
    h5py = pytest.importorskip("h5py")
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with h5py.File(path, "w") as file:
        layout = {"chunks": (256, min(256, a.shape[1])), "fill_time": "never", "dcpl": settings}
        file.create_dataset("x", a.shape, a.dtype, **layout)[rows] = a[rows]
    assert path.stat().st_size >= a.nbytes


@pytest.mark.parametrize(
    ("shape", "kind"),
    [((2**20, 128, 128), "npy"), ((11586, 11586, 8), "npy"), ((11586, 11586, 8), "h5")],
    ids=["tall", "square", "HDF5"],
)
@pytest.mark.skipif(bool(find_spec("cupy")), reason="dask imports CuPy, which fills the limit")
def test_files_of_four_times_the_memory_limit(shape, kind, tmp_path):
    (m, k, n), limit, peaks = shape, 256 * MIB, {}
    rows = list(range(0, m, m // 50))
    a, b = _hollow(tmp_path / "a.npy", (m, k), rows), _hollow(tmp_path / "b.npy", (k, n), range(k))
    assert a.nbytes >= 4 * limit
    if kind == "h5":
        _hollow_hdf5(tmp_path / "a.h5", a, rows)
        _hollow_hdf5(tmp_path / "b.h5", b, slice(None))
    path = saved(tmp_path / "c.yaml", backend="cpu", workers=2, memory={"host": limit})
    words = *GRAPHMGPU, "matmul", f"a.{kind}", f"b.{kind}", "-o", "c.npy", "--config", path
    with Program(*words, cwd=tmp_path) as job:
        while alive([psutil.Process(job.pid)]):
            for process in alive(family(job.pid)):
                try:
                    peaks[process.pid] = _peak(process)
                except (OSError, TypeError):
                    continue  # it has just ended
            time.sleep(0.1)
        assert (job.wait(), job.errors.count("\n")) == (0, 1), job.errors
    print("peaks in MiB:", sorted(peak // MIB for peak in peaks.values()))
    assert len(peaks) >= 3
    assert max(peaks.values()) < limit
    c = np.load(tmp_path / "c.npy", mmap_mode="r")
    np.testing.assert_allclose(c[rows], a[rows] @ b, atol=1e-11)
    assert np.count_nonzero(c[:, 0]) == len(rows)
    for name in {"a.npy", f"a.{kind}", "c.npy"}:
        (tmp_path / name).unlink()


@pytest.mark.host
def test_ctrl_c_leaves_the_old_output(tmp_path):
    _hollow(tmp_path / "a.npy", (8000, 8000), [0])
    np.save(tmp_path / "c.npy", [7])
    path = saved(tmp_path / "c.yaml", backend="cpu", workers=1, memory={"device": "32 MiB"})
    words = *GRAPHMGPU, "matmul", "a.npy", "a.npy", "-o", "c.npy", "--config", path
    with Program(*words, cwd=tmp_path) as job:
        eventually(lambda: list(tmp_path.glob(".*.partial/c.npy")), 60)
        time.sleep(0.5)
        started = family(job.pid)
        os.killpg(job.pid, signal.SIGINT)
        assert (job.wait(), job.errors.strip()) == (130, "Stopped.")
        eventually(lambda: not alive(started))
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "c.npy", "c.yaml"]
    assert np.load(tmp_path / "c.npy") == 7


@pytest.mark.parametrize("turned", [False, True])
def test_least_squares(command, turned):
    a, b = np.tile(random((50, 2)), 2), random((50, 1), seed=1)
    done = command("lstsq a.csv b.csv -o x.npy", a_csv=a, b_csv=b.T if turned else b)
    assert done.stderr.endswith("; rank 2 of 4\n")
    np.testing.assert_allclose(np.load("x.npy"), np.linalg.lstsq(a, b)[0])
    refused = command("lstsq a.csv c.csv", c_csv=b[:4])
    assert (refused.exit_code, "should have 50 rows" in refused.stderr) == (2, True)
