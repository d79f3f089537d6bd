"""The setting `arithmetic`, and emulated products under every algorithm."""

from pathlib import Path

import dask
import numpy as np
import pytest
import scipy.linalg
from click.testing import CliRunner
from helpers import assert_matches, cluster_of, positive, random

import graphmgpu as gm
from graphmgpu._cli import _jobs
from graphmgpu.runtime.device._process import device


def choosing(arithmetic):
    return dask.config.set({"graphmgpu.arithmetic": arithmetic})


def emulated_share(x):
    with gm.profile() as p:
        gm.to_numpy(x)
    return sum(d.emulated_flops for d in p.devices) / sum(d.flops for d in p.devices)


@pytest.fixture
def emulating(where):
    with choosing("emulated"):
        yield


JOBS = {
    "gemm": (lambda a: gm.gemm(a, a, a, alpha=2, beta=-1, tile=16), lambda a: 2 * a @ a - a, 1),
    "symmetric": (lambda a: gm.matmul(a.T, a, tile=16), lambda a: a.T @ a, 1),
    "triangular": (
        lambda a: gm.solve_triangular(a, a, tile=16),
        lambda a: scipy.linalg.solve_triangular(a, a),
        0.6,
    ),
    "cholesky": (lambda a: gm.cholesky(a, tile=16), scipy.linalg.cholesky, 0.5),
    "lu": (lambda a: gm.lu_factor(a, tile=16)[0], lambda a: scipy.linalg.lu_factor(a)[0], 0.5),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(("dtype", "resident"), [("float64", True), ("complex64", False)])
def test_every_algorithm(where, emulating, job, dtype, resident):
    ours, theirs, least = JOBS[job]
    a = positive(61, dtype)
    if least == 1:  # beside its large diagonal, a GPU's shallow panels could need too many moduli
        a += 0.5
    result = ours(gm.to_device(a, tile=16).persist() if resident else a)
    assert least <= emulated_share(result) <= 1
    assert_matches(result, theirs(a), resident and where.cuda)


def test_cholesky_is_accurate_beside_the_diagonal(emulating):
    """A narrow kernel's entries span hundreds of decades, which no product's guard would pass."""
    t, scales = np.linspace(0, 1, 96), np.logspace(-8, 8, 96)
    a = (np.exp(-800 * (t[:, None] - t) ** 2) + 1e-8 * np.eye(96)) * np.outer(scales, scales)
    factor = gm.cholesky(a, tile=24)
    assert emulated_share(factor) > 0.2
    u = gm.to_numpy(factor).astype(np.longdouble)
    assert (abs(u.T @ u - a) / np.outer(scales, scales)).max() < 4 * np.sqrt(96) * 2.0**-53


@pytest.mark.parametrize(("dtype", "lower"), [("float64", False), ("complex64", True)])
def test_one_tile_of_cholesky_is_halved(emulating, dtype, lower):
    a = positive(600, dtype)
    factor = gm.cholesky(a, lower=lower, tile=600)
    assert emulated_share(factor) > 0.1
    assert_matches(factor, scipy.linalg.cholesky(a, lower=lower), False)
    a[550, 550] = -1
    with pytest.raises(np.linalg.LinAlgError, match=r"55[01]"):
        gm.to_numpy(gm.cholesky(a, lower=lower, tile=600))


def test_a_profile_says_why_the_rest_was_native(emulating):
    a = random((32, 32))
    a[0, 0] = np.nan
    with gm.profile() as p:
        gm.to_numpy(gm.matmul(a, random((32, 32)), tile=16))
    assert "% of the flops. Native: " in repr(p)
    assert "% as an operand has NaN or infinity." in repr(p)


def test_the_setting_is_read_at_the_call(emulating):
    a, b = random((2, 12, 12))
    first = gm.matmul(a, b)
    with choosing("native"):
        second = gm.matmul(a, b)
        assert emulated_share(first) == 1
    assert emulated_share(second) == 0
    with choosing(None):
        assert emulated_share(gm.matmul(a, b)) == 0  # native is faster
    with choosing("int8"), pytest.raises(ValueError, match="emulated or normwise; got 'int8'"):
        gm.matmul(a, b)


def _in_a_task(a):
    with gm.profile() as p:
        gm.to_numpy(gm.matmul(a, a))
    return p.devices[0].emulated_flops


def test_the_key_the_setting_and_the_flag(tmp_path):
    a = random((12, 12))
    with cluster_of("cpu", 1, "64 MiB", arithmetic="emulated") as cluster:
        assert emulated_share(gm.matmul(a, a)) == 1
        assert cluster.client.submit(_in_a_task, a).result() == 2 * 12**3
        with choosing("native"):
            assert emulated_share(gm.matmul(a, a)) == 0
        joining = {"scheduler": cluster.client.scheduler.address}
        for key, share in ({}, 1), ({"arithmetic": "native"}, 0):
            with gm.Cluster(joining | key):
                assert emulated_share(gm.matmul(a, a)) == share

        matrix, config, output = (str(tmp_path / name) for name in ("a.npy", "c.yaml", "c.npy"))
        np.save(matrix, a)
        Path(config).write_text(f"scheduler: {joining['scheduler']}\narithmetic: native")
        emulated = gm.to_numpy(gm.matmul(a, a))
        for flag, same in ([], False), (["--arithmetic", "emulated"], True):
            arguments = [matrix, matrix, "--config", config, "-o", output, *flag]
            assert CliRunner().invoke(_jobs.matmul, arguments).exit_code == 0
            assert np.array_equal(np.load(output), emulated) == same
    with pytest.raises(gm.ConfigError, match="arithmetic"):
        gm.Cluster({"arithmetic": "fast"})


def test_int8_operands_give_exact_wider_results(where):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, shape, "int8") for shape in ((150, 700), (700, 90)))
    expected = a.astype("int64") @ b
    for dtype, x in ("int32", a), ("int64", gm.to_device(a)):
        np.testing.assert_array_equal(gm.to_numpy(gm.matmul(x, b, dtype=dtype)), expected)
    gram = gm.matmul(x, x.T, dtype="int32", tile=100)
    np.testing.assert_array_equal(gm.to_numpy(gram), a.astype("int32") @ a.T)


@pytest.mark.gpu
@pytest.mark.parametrize(("budget", "n"), [(2**30, 3000), (2**26, 1500)])
def test_the_workspace_keeps_to_the_budget_and_is_given_back(budget, n):
    def in_use():
        device().drain()
        return device().bytes_in_use

    a = random((n, n))
    with cluster_of("cuda", 1, budget, arithmetic="emulated") as cluster:
        predicted = gm.explain(gm.matmul(a, a))
        with gm.profile() as p:
            c = gm.to_numpy(gm.matmul(a, a))
        assert p.devices[0].emulated_flops == p.devices[0].flops
        assert p.devices[0].peak_bytes <= predicted.peak_bytes <= budget
        assert max(cluster.client.run(in_use).values()) < 2**20
    np.testing.assert_allclose(c, a @ a, rtol=0, atol=1e-11)


@pytest.mark.gpu
def test_a_lone_gpu_factors_a_large_matrix_in_one_task(where):
    if where.workers > 1 or not where.cuda:
        pytest.skip("is about a lone GPU")
    a = np.random.default_rng(0).standard_normal((16500, 16500), "float32")
    lu, piv = gm.wait(*gm.lu_factor(there := gm.wait(gm.to_device(a))))
    assert lu.numblocks == (1, 1)
    b = a.sum(axis=1)
    for x in map(gm.to_numpy, (gm.lu_solve((lu, piv), b), gm.solve(there, b))):
        assert abs(a @ x - b).max() < 1e-4 * abs(a[0]).sum() * abs(x).max()  # CuPy has 3e-5
