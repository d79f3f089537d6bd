"""Iterative methods, incomplete factors and products with a kept matrix, beside CuPy.

All run in this process with no cluster, in float64, on operands that are on the GPU.
"""

import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from statistics import median
from typing import Any

import cupy
import cupyx.scipy.sparse
import numpy as np
from cupyx.scipy.sparse import linalg

import graphmgpu as gm
from benchmarks import DETAILS, on_worker, timing
from benchmarks.patterns import laplacian_with_hubs, poisson, uneven_mesh

_RESTART, _PAIRS, _RTOL = 30, 20, 1e-8
#: A step's time is the difference between two calls of so many steps.
_STEPS = {"cg": (30, 330), "gmres": (_RESTART, 5 * _RESTART)}
_MOST_REPEATS = 5


def _seconds(call: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """With the last result. The first call counts only if there are no repeats."""
    times, result = [], None
    for _ in range(1 + repeats):
        result = None
        on_worker.synchronize()
        start = time.perf_counter()
        result = call()
        on_worker.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:] or times), result


def _cells(ours: float, theirs: float, remark: str) -> str:
    return f"{1000 * ours:.4g} ms | {1000 * theirs:.4g} ms | {theirs / ours:.2f} | {remark}"


def _normal(shape: Any) -> Any:
    return cupy.random.default_rng(0).standard_normal(shape)


def _distance(got: Any, expected: Any) -> float:
    got = got.compute() if isinstance(got, gm.Array) else got
    return float(cupy.linalg.norm(cupy.asarray(got) - expected) / cupy.linalg.norm(expected))


class _System:
    """One sparse matrix and right-hand side, as each library keeps them."""

    def __init__(self, host: Any) -> None:
        self.a, self.b = cupyx.scipy.sparse.csr_matrix(host), _normal(host.shape[0])
        self.kept, self.kept_b = gm.to_device(host), gm.wait(gm.to_device(self.b))

    def residual(self, x: Any) -> float:
        return _distance(self.a @ (x.compute() if isinstance(x, gm.Array) else x), self.b)


def _step(system: _System, repeats: int, method: str) -> str:
    def solved(library: Any, a: Any, b: Any, steps: int) -> Any:
        """Our `gmres` counts cycles, as SciPy's does. CuPy's counts steps."""
        most = steps // _RESTART if method == "gmres" and library is gm else steps
        options = {"restart": _RESTART} if method == "gmres" else {}
        with warnings.catch_warnings(action="ignore", category=gm.LinAlgWarning):
            x, info = getattr(library, method)(a, b, rtol=0, maxiter=most, **options)
        timing.require(abs(info - most), f"the count of {library.__name__}'s steps")
        return x

    (few, many), found = _STEPS[method], []
    for operands in (gm, system.kept, system.kept_b), (linalg, system.a, system.b):
        short, _ = _seconds(partial(solved, *operands, few), repeats)
        long, x = _seconds(partial(solved, *operands, many), repeats)
        found.append(((long - short) / (many - few), 1000 * long, system.residual(x)))
    steps, calls, residuals = zip(*found, strict=True)
    timing.require(residuals[0], "our residual", 100 * residuals[1] + 1e-12)  # CG's oscillates
    return _cells(*steps, "a call of {} steps: {:.1f}; {:.1f} ms".format(many, *calls))


def _product(system: _System, repeats: int, columns: int) -> str:
    n = len(system.b)
    kept = gm.wait(gm.to_device(x := _normal((n, columns) if columns > 1 else n)))
    ours, got = _seconds(lambda: gm.wait(system.kept @ kept), repeats)
    theirs, expected = _seconds(lambda: system.a @ x, repeats)
    timing.require(_distance(got, expected), "the product")
    return _cells(ours, theirs, f"{system.a.nnz / 1e6:.1f} million entries")


@cache
def _their_factors(system: _System) -> tuple[float, Any]:
    linalg.spilu(cupyx.scipy.sparse.csr_matrix(poisson(8)), fill_factor=1)  # compiles its kernels
    return _seconds(partial(linalg.spilu, system.a, fill_factor=1), 0)


def _factoring(system: _System, repeats: int, kind: str) -> str:
    """For a symmetric matrix, the factors of both kinds have the same product."""
    gm.preconditioner(poisson(20), kind).matvec(_normal(20**3))
    ours, m = _seconds(partial(gm.preconditioner, system.a, kind), min(repeats, 2))
    analysis, x = _seconds(partial(m.matvec, system.b), 0)
    theirs, lu = _their_factors(system)
    timing.require(_distance(lu.L @ (lu.U @ x), system.b), kind)
    return _cells(ours, theirs, f"our first solve, with its analysis: {1000 * analysis:.0f} ms")


def _preconditioned(system: _System, repeats: int) -> str:
    m = gm.preconditioner(system.a, "ic0")
    solve = partial(gm.cg, system.kept, system.kept_b, rtol=_RTOL, M=m, maxiter=5000)
    first, _ = _seconds(solve, 0)
    ours, (x, _) = _seconds(solve, 0)
    timing.require(system.residual(x), "preconditioned CG", 1.001 * _RTOL)
    theirs, _ = _seconds(partial(linalg.cg, system.a, system.b, rtol=_RTOL, maxiter=5000), 0)
    return _cells(ours, theirs, f"our first call: {1000 * first:.0f} ms")


def _eigenpairs(n: int, values: Any, noise: float, repeats: int) -> str:
    """The matrix has about these eigenvalues, and others that are no larger than the `noise`."""
    a, v = _normal((n, n)), cupy.random.default_rng(1).standard_normal((n, len(values)))
    a *= noise / (8 * n) ** 0.5
    a += (v * cupy.asarray(values / (2 * n))) @ v.T
    kept = gm.wait(gm.to_device(a := a + a.T))
    ours, found = _seconds(partial(gm.eigsh, kept, _PAIRS), min(repeats, 3))
    theirs, expected = _seconds(partial(linalg.eigsh, a, _PAIRS, maxiter=1000), min(repeats, 3))
    pairs = [x.compute() for x in found], expected
    residuals = [_distance(a @ v, v * w) for w, v in pairs]
    timing.require(_distance(found[0], expected[0]), "the eigenvalues")
    timing.require(residuals[0], "the eigenvectors", 1e-13)
    return _cells(ours, theirs, "residuals {:.0e}; {:.0e}".format(*residuals))


def _rows(shrink: int, repeats: int) -> Iterator[tuple[str, Callable[[], str]]]:
    large, small, rows, n = (
        200 // shrink,
        max(50 // shrink, 30),
        10**6 // shrink**2,
        30000 // shrink,
    )
    spectra = {
        f"{_PAIRS} values from 10 to 30 over noise of 1": (np.linspace(10, 30, _PAIRS), 1),
        "values 1/i": (1 / np.arange(1, 1 + n // 30), 1e-4),
    }
    for name, spectrum in spectra.items():
        yield (
            f"`eigsh`, k = {_PAIRS}, dense, {n}, {name}",
            partial(_eigenpairs, n, *spectrum, repeats),
        )
        on_worker.trim()
    on_any = {
        "a step of `cg`": partial(_step, method="cg"),
        f"a step of `gmres({_RESTART})`": partial(_step, method="gmres"),
    }
    products = {
        "times a vector": partial(_product, columns=1),
        "times 16 columns": partial(_product, columns=16),
    }
    factors = {
        "making `ilu0`": partial(_factoring, kind="ilu0"),
        "making `ic0`": partial(_factoring, kind="ic0"),
        "`cg` to 10⁻⁸, ours with `ic0`": _preconditioned,
    }
    matrices: list[tuple[str, Callable[[], Any], dict[str, Any]]] = [
        (f"Poisson, {small}³", partial(poisson, small), on_any),
        (f"Poisson, {large}³", partial(poisson, large), on_any | products | factors),
        ("a graph with hubs", partial(laplacian_with_hubs, rows), on_any | products),
        ("an uneven mesh", partial(uneven_mesh, rows // 2), on_any | products),
    ]
    for name, make, jobs in matrices:
        system = cache(lambda make=make: _System(make()))
        for job, run in jobs.items():
            yield f"{name}: {job}", lambda run=run, system=system: run(system(), repeats)  # type: ignore[misc]
        _their_factors.cache_clear()


def report(shrink: int, repeats: int) -> Iterator[str]:
    """Each row is logged as it is measured. One that fails does not hold up the others."""
    start, failed = time.perf_counter(), []
    yield timing.heading(repeats := min(repeats, _MOST_REPEATS))
    header = "| float64 | graphmgpu | CuPy | their time over ours | remarks |\n" + "|---" * 5 + "|"
    yield header
    details = [DETAILS, header]
    for label, measure in _rows(shrink, repeats):
        if not label.startswith(("`eigsh`", "Poisson")):
            yield from details
            details = []
        try:
            timing.log(
                f"{(row := f'| {label} | {measure()} |')} {time.perf_counter() - start:.0f} s"
            )
        except (Exception, SystemExit):
            timing.log(f"{label} has failed:\n{traceback.format_exc()}")
            failed.append(label)
        else:
            yield row
    if failed:
        raise SystemExit(f"these rows have failed: {'; '.join(failed)}")
