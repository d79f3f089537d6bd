"""Gaussian process regression: one Cholesky gives the mean, the variance and the likelihood.

The kernel matrix is never on the host. Its rows are made on the devices when a task needs them.
"""

import argparse
from functools import partial

import dask
import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import scipy.linalg
import scipy.stats

import graphmgpu as gm

LENGTH, NOISE = 0.4, 0.3


def kernel_rows(columns, noise, rows, out):
    """`rows` holds points and their numbers. The arrays are CuPy's on a GPU."""
    np.subtract(rows[:, :1], np.asarray(columns, like=rows), out=out)
    out *= out
    out *= -0.5 / LENGTH**2
    np.exp(out, out=out)
    if noise:
        out[np.arange(len(rows), like=rows), rows[:, 1].astype(int)] += noise**2
    return out


def kernel(left, right, noise=0.0):
    points = gm.to_device(np.column_stack([left, np.arange(len(left))]))
    row = (len(right),)
    function = partial(kernel_rows, right, noise)
    return gm.map_batches(function, points, scratch=[(row, "float64")], out_shape=row)


def regress(x, y, at):
    lower = gm.cholesky(kernel(x, x, NOISE), lower=True).persist()
    z = gm.solve_triangular(lower, y, lower=True)
    v = gm.solve_triangular(lower, kernel(x, at), lower=True)
    z, v = dask.persist(z, v)
    mean, variance = gm.matmul(v.T, z), 1 - (v * v).sum(axis=0)
    likelihood = -(z * z).sum() / 2 - np.log(da.diag(lower)).sum()
    mean, variance, likelihood = map(gm.to_numpy, dask.persist(mean, variance, likelihood))
    return mean, variance, float(likelihood) - len(x) / 2 * np.log(2 * np.pi)


def with_scipy(x, y, at):
    def rows(right, noise=0.0):
        points = np.column_stack([x, np.arange(len(x))])
        return kernel_rows(right, noise, points, np.empty((len(x), len(right))))

    k, across = rows(x, NOISE), rows(at)
    weights = scipy.linalg.solve(k, across, assume_a="pos")
    likelihood = scipy.stats.multivariate_normal(cov=k).logpdf(y)
    return weights.T @ y, 1 - (across * weights).sum(axis=0), likelihood


def observe(count):
    """Noisy values of a curve, with a gap in which the process is unsure."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 8.5, count)
    x[x > 5] += 1.5
    return x, np.sin(x) * np.cos(x / 3) + NOISE * rng.standard_normal(count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=2000)
    parser.add_argument("--config", help="cluster settings in YAML")
    parser.add_argument("--output", default="gaussian_process.png")
    options, at = parser.parse_args(), np.linspace(0, 10, 400)
    x, y = observe(options.points)
    with gm.Cluster(options.config) as cluster:
        small = *observe(300), at
        for ours, theirs in zip(regress(*small), with_scipy(*small), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-9)
        mean, variance, likelihood = regress(x, y, at)
        print(f"{len(x)} points on {cluster}: log-likelihood {likelihood:.2f}")

    spread = 2 * np.sqrt(variance.clip(0))
    plt.figure(figsize=(8, 3.5), layout="constrained")
    plt.plot(x[:2000], y[:2000], ".", color="0.7", markersize=2, label="observations")
    plt.fill_between(at, mean - spread, mean + spread, alpha=0.3, label="two standard deviations")
    plt.plot(at, mean, label="predictive mean")
    plt.legend(loc="lower left")
    plt.savefig(options.output)
