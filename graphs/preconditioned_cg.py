"""Conjugate gradients with an incomplete Cholesky factor, for a sparse positive definite matrix."""

import argparse
import time
from contextlib import suppress

import numpy as np
import scipy.io
import scipy.sparse as sp

import graphmgpu as gm


def grid(side):
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.csr_array(sp.kronsum(line, line))


def incomplete_cholesky(a):
    """If the elimination breaks down, it is tried again with a heavier diagonal."""
    for shift in 0, *np.logspace(-3, 1, 9):
        with suppress(np.linalg.LinAlgError):
            return gm.preconditioner(a + shift * sp.diags_array(a.diagonal()), "ic0")
    raise ValueError("the matrix is not positive definite")


def read(path):
    a = sp.csr_array(scipy.io.mmread(path, spmatrix=False))
    a = a.astype(np.result_type(a.dtype, float))
    if a.shape[0] != a.shape[1] or not a.nnz or abs(a - a.conj().T).max() > 1e-12 * abs(a).max():
        raise ValueError("the matrix is not symmetric")
    if not (np.isfinite(a.data).all() and (a.diagonal().real > 0).all()):
        raise ValueError("the matrix is not positive definite")
    return a


def main(options):
    a = read(options.matrix) if options.matrix else grid(options.grid)
    b = a @ np.ones(a.shape[0])
    with gm.Cluster(options.config):
        kept, m = gm.to_device(a), incomplete_cholesky(a)
        start = time.perf_counter()
        x, info = gm.cg(kept, b, M=m, rtol=options.tolerance)
        seconds = time.perf_counter() - start
        residual = float(np.linalg.norm(kept @ x - b) / np.linalg.norm(b))
    print(f"n = {len(b)}: relative residual {residual:.1e} after {seconds:.2f} s")
    if info:
        raise ValueError("the iteration has not converged")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrix", nargs="?", help="a Matrix Market file; by default a grid is made")
    parser.add_argument("--grid", type=int, default=128, help="the side of that 5-point grid")
    parser.add_argument("--tolerance", type=float, default=1e-8, help="of the relative residual")
    parser.add_argument("--config", help="cluster settings in YAML")
    try:
        main(parser.parse_args())
    except (OSError, EOFError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
