"""A linear mixed model for a trait, on a genomic relationship matrix K, fitted by REML.

The model is y = X b + u + e, where u has the covariance s h K and e has s (1 - h) I. The number h
is the heritability. In the basis of K's eigenvectors both are diagonal. So after one `eigh`, the
likelihood of each h takes only a weighted regression (Kang et al., 2008).
"""

import argparse
import tempfile

import numpy as np
import scipy.linalg
import scipy.optimize
from relationship_matrix import relationships, simulate

import graphmgpu as gm


def restricted_likelihood(whitened, log_det):
    """Its logarithm but for a constant, and b. The columns of X and then y have been whitened by a
    covariance matrix, whose determinant has the logarithm `log_det`.
    """
    r = np.linalg.qr(whitened, mode="r")
    sizes, freedom = np.log(abs(np.diag(r))), len(whitened) - len(r) + 1
    b = scipy.linalg.solve_triangular(r[:-1, :-1], r[:-1, -1])
    return -log_det / 2 - sizes[:-1].sum() - freedom * sizes[-1], b


def best_heritability(likelihood):
    search = {"bounds": (0, 0.999), "method": "bounded", "options": {"xatol": 1e-8}}
    return scipy.optimize.minimize_scalar(lambda h: -likelihood(h)[0], **search).x


def fit(k, x, y):
    """The heritability, the fixed effects b, and the predicted breeding values u."""
    w, v = gm.wait(*gm.eigh(k))
    w, turned = np.asarray(w), np.asarray(v.T @ np.column_stack([x, y]))

    def likelihood(h):
        variances = h * w + 1 - h
        return restricted_likelihood(turned / np.sqrt(variances)[:, None], np.log(variances).sum())

    b = likelihood(h := best_heritability(likelihood))[1]
    residuals = turned[:, -1] - turned[:, :-1] @ b
    return h, b, np.asarray(v @ (residuals * h * w / (h * w + 1 - h)))


def with_scipy(k, x, y):
    """The same with no eigenvalues, by a Cholesky factorization for each h."""

    def factor(h):
        return scipy.linalg.cholesky(h * k + (1 - h) * np.eye(len(k)), lower=True)

    def likelihood(h):
        lower = factor(h)
        whitened = scipy.linalg.solve_triangular(lower, np.column_stack([x, y]), lower=True)
        return restricted_likelihood(whitened, 2 * np.log(np.diag(lower)).sum())

    b = likelihood(h := best_heritability(likelihood))[1]
    return h, b, h * k @ scipy.linalg.cho_solve((factor(h), True), y - x @ b)


def simulate_trait(g, heritability=0.6):
    """X with an intercept and a sex, the trait y, and the true breeding values."""
    rng, (markers, individuals) = np.random.default_rng(1), g.shape
    u = np.asarray(rng.standard_normal(markers) @ g)
    u = (u - u.mean()) / u.std() * heritability**0.5
    x = np.column_stack([np.ones(individuals), rng.integers(2, size=individuals)])
    return x, x @ [10, 1] + u + rng.normal(0, (1 - heritability) ** 0.5, individuals), u


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("genotypes", nargs="?", help="a .zarr array; by default some are simulated")
    parser.add_argument("--config", help="cluster settings in YAML")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, gm.Cluster(options.config):
        g = gm.load(options.genotypes or simulate(f"{folder}/genotypes.zarr", 1000, 1000))
        k, (x, y, true) = gm.wait(relationships(g)), simulate_trait(g)
        some = np.asarray(k[:300, :300]), x[:300], y[:300]
        for ours, theirs in zip(fit(*some), with_scipy(*some), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
        h, _, u = fit(k, x, y)
    accuracy = np.corrcoef(u, true)[0, 1]
    print(f"{len(y)} individuals: heritability {h:.2f}, accuracy of breeding values {accuracy:.2f}")
