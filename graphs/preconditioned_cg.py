"""Conjugate gradients with an incomplete Cholesky factor, for a symmetric positive definite matrix.

A sparse solve is shorter than a trip through the scheduler. So the whole iteration is one task,
whose vectors never leave the worker's device.
"""

import argparse
import time

import numba
import numpy as np
import scipy.io
import scipy.sparse as sp
from distributed import futures_of

import graphmgpu as gm


def grid(side):
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.csr_array(sp.kronsum(line, line))


@numba.njit
def eliminate(starts, columns, values):
    """IC(0) in place, on a lower triangle. False if a pivot is not positive."""
    dense_row = np.zeros(len(starts) - 1, values.dtype)
    for row in range(len(dense_row)):
        for entry in range(starts[row], starts[row + 1]):
            column, total = columns[entry], values[entry]
            pivot = starts[column + 1] - 1
            for other in range(starts[column], pivot):
                total -= dense_row[columns[other]] * np.conj(values[other])
            if column == row and not total.real > 0:
                return False
            values[entry] = np.sqrt(total.real) if column == row else total / values[pivot]
            dense_row[column] = values[entry]
        dense_row[columns[starts[row] : starts[row + 1]]] = 0
    return True


def incomplete_cholesky(a):
    """If the elimination breaks down, it is tried again with a heavier diagonal."""
    for shift in 0, *np.logspace(-3, 1, 9):
        factor = sp.csr_array(sp.tril(a) + shift * sp.diags_array(a.diagonal()))
        factor.sum_duplicates()
        if eliminate(factor.indptr, factor.indices, factor.data):
            return factor
    raise ValueError("the matrix is not positive definite")


def iterate(a, factor, b, tolerance):
    """Runs on the worker that has b. Returns x, the iterations and their seconds."""
    solver, xp = gm.LocalTriangularSolver(factor, lower=True), np
    if on_gpu := not isinstance(b, np.ndarray):
        import cupy as xp
        import cupyx.scipy.sparse

        a = cupyx.scipy.sparse.csr_matrix(a)

    def precondition(r):
        return solver.solve(solver.solve(r), trans="C")

    x, r, goal = xp.zeros_like(b), b.copy(), tolerance * float(xp.linalg.norm(b))
    p = precondition(r)
    rho, start = xp.vdot(r, p), time.perf_counter()
    for iteration in range(1, 10 * len(b)):
        q = a @ p
        step = rho / xp.vdot(p, q)
        x += step * p
        r -= step * q
        if not float(xp.linalg.norm(r)) > goal:  # the one number that comes to the host
            return x.get() if on_gpu else x, iteration, time.perf_counter() - start
        z = precondition(r)
        rho, previous = xp.vdot(r, z), rho
        p = z + rho / previous * p
    raise ValueError("the iteration does not converge")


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
    factor, b = incomplete_cholesky(a), a @ np.ones(a.shape[0])
    with gm.Cluster({"workers": 1, "dashboard": "off"}) as cluster:
        name = gm.topology().devices[0].name
        data = cluster.client.scatter([a, factor], hash=False)
        (tile,) = futures_of(gm.to_device(b, tile=len(b)).persist())
        task = cluster.client.submit(iterate, *data, tile, options.tolerance)
        x, iterations, seconds = task.result()
        residual = np.linalg.norm(gm.to_numpy(gm.matmul(a, x)) - b) / np.linalg.norm(b)
    each = 1000 * seconds / iterations
    print(f"n = {len(b)} on {name}: {iterations} iterations, {each:.3f} ms each")
    print(f"relative residual {residual:.1e}")
    if not residual < 100 * options.tolerance:
        raise ValueError("the residual is too large")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrix", nargs="?", help="a Matrix Market file; by default a grid is made")
    parser.add_argument("--grid", type=int, default=128, help="the side of that 5-point grid")
    parser.add_argument("--tolerance", type=float, default=1e-8, help="of the relative residual")
    try:
        main(parser.parse_args())
    except (OSError, EOFError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
