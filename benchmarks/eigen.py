"""Eigenvalues, the polar factor and the SVD, beside CuPy.

To run some of its rows, name them: `python -m benchmarks.eigen eigh:16384 svd:4096:complex64`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import chain
from random import Random
from typing import Any, NamedTuple

import click
import cupy
import numpy as np

import graphmgpu as gm
from benchmarks import DETAILS, on_worker, timing
from benchmarks.least_squares import normal
from graphmgpu.drivers import _eigh

_KINDS = "eigh", "eigvalsh", "polar", "svd"
_DTYPES = "float32", "float64", "complex64", "complex128"
_SEED, _DRAWS, _ORDERS = 2027, 5, (500, 30_000)
#: With the usual half of 128 GiB, the splitting's seven matrices would spill to disk.
_BUDGET, _HOST_SHARE = 6 * 2**30, "90%"
#: CuPy's SVD is too slow to be timed above this order.
_LARGEST_FOR_GESVD = 4096
#: From this order on, CuPy takes seconds, and its first call is no slower than a later one.
_TIMED_ONCE_FROM = 10_000


class Job(NamedTuple):
    kind: str
    n: int
    dtype: str = "float64"
    #: If there are any, they share one GPU under a budget, and the matrix is in host memory.
    workers: int = 0

    @classmethod
    def named(cls, name: str) -> "Job":
        kind, n, dtype, workers = (*(words := name.split(":")), *("float64", "0")[len(words) - 2 :])
        if kind not in _KINDS or dtype not in _DTYPES:
            raise ValueError(f"the kinds are {_KINDS}, and the dtypes are {_DTYPES}")
        return cls(kind, int(n), dtype, int(workers))

    def __str__(self) -> str:
        where = f", from host memory on {self.workers} worker{'s' * (self.workers > 1)}"
        return f"`{self.kind}`, {self.n}, {self.dtype}{where if self.workers else ''}"

    def entries(self, i: Any, j: Any) -> Any:
        """Of a random matrix, which is Hermitian for eigenvalues."""
        is_hermitian = self.kind.startswith("eig")
        at = (np.minimum(i, j), np.maximum(i, j)) if is_hermitian else (i, j)
        x = normal(*at)
        if "complex" in self.dtype:
            x = x + 1j * normal(at[0] + self.n, at[1]) * (np.sign(i - j) if is_hermitian else 1)
        return x.astype(self.dtype)


def _jobs(shrink: int) -> list[list[Job]]:
    """Those of the manual's table, and those whose orders are drawn."""
    jobs = [Job("eigh", 16384), Job("eigh", 32768), Job("eigvalsh", 32768), Job("polar", 16384)]
    jobs += [Job("svd", 4096), Job("svd", 16384), Job("eigh", 65536)]
    orders = sorted(Random(_SEED).sample(range(*_ORDERS), _DRAWS))
    drawn = [Job("eigh", n, dtype) for n in orders for dtype in _DTYPES]
    jobs += [Job("eigh", 32768, workers=workers) for workers in (1, 2)]
    return [[job._replace(n=job.n // shrink) for job in own] for own in (jobs, drawn)]


def _error(job: Job, a: Any, results: Any) -> float:
    """Along a random direction, the larger of the residual and the loss of orthogonality."""
    if job.kind == "eigvalsh":  # their squares add up to those of the entries
        total = (abs(a) ** 2).sum(dtype=float)
        return abs(float((results**2).sum(dtype=float)) / float(total) - 1)
    z = np.random.default_rng(0).standard_normal(job.n).astype(job.dtype)
    if job.kind == "eigh":
        w, q = results
        left, right = a @ (q @ z), q @ (w * z)
    elif job.kind == "polar":
        q, h = results
        left, right = a @ z, q @ (h @ z)
    else:
        q, s, vh = results
        left, right = a @ z, q @ (s * (vh @ z))
    return max(timing.distance(left, right), timing.distance(((q @ z).conj() @ q).conj(), z))


def _seconds(label: str, call: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """With the last results. With no repeats, the first call counts."""
    results: list[Any] = []

    def keeping() -> None:
        results.clear()
        results.append(call())
        on_worker.synchronize()

    seconds = timing.timed(label, keeping, repeats).warm if repeats else timing.once(keeping)
    return seconds, results[0]


def _theirs(job: Job, a: Any, repeats: int) -> float | None:
    """None if CuPy cannot do the job, or not in a useful time."""
    if job.workers or job.kind == "polar" or (job.kind == "svd" and job.n > _LARGEST_FOR_GESVD):
        return None
    try:
        whole, function = a.compute(), getattr(cupy.linalg, job.kind)
        repeats *= job.n < _TIMED_ONCE_FROM
        return _seconds(f"CuPy's {job}", lambda: function(whole), repeats)[0]
    except (MemoryError, cupy.cuda.cusolver.CUSOLVERError) as error:
        timing.log(f"CuPy's {job}: {error}")
        return None


def _row(job: Job, budget: int, repeats: int) -> str:
    """Resident jobs run with no cluster, as CuPy's do."""
    memory = {"device": budget, "host": _HOST_SHARE}
    with timing.cluster(job.workers, memory=memory) if job.workers else nullcontext():
        a = gm.from_function(job.entries, (job.n, job.n), dtype=job.dtype)
        a = (
            gm.asarray(gm.to_numpy(a, gm.host_empty(a.shape, a.dtype)))
            if job.workers
            else gm.wait(a)
        )

        def call() -> Any:
            results = getattr(gm, job.kind)(a)
            return gm.wait(*results) if isinstance(results, tuple) else gm.wait(results)

        ours, results = _seconds(str(job), call, repeats)
        units = _error(job, a, results) / float(np.finfo(job.dtype).eps)
        timing.require(units, f"{job}, in rounding units,", limit=job.n + 100)
        del results
        on_worker.trim()
        theirs = _theirs(job, a, repeats)
    beside = f"{theirs:.3f} s | {theirs / ours:.2f}" if theirs else " | "
    return f"| {job} | {ours:.3f} s | {beside} | {units:.0f} |"


def _table(jobs: Iterable[Job], budget: int, repeats: int) -> Iterator[str]:
    yield timing.heading(max(1, repeats))
    yield "| job | graphmgpu | CuPy | CuPy's time over ours | our error in rounding units |"
    yield "|---" * 5 + "|"
    for job in jobs:
        try:
            yield _row(job, budget, repeats)
        except MemoryError as error:
            timing.log(f"{job}: {error}")
            yield f"| {job} | no room | | | |"
        on_worker.trim()


def report(shrink: int, repeats: int) -> Iterator[str]:
    fixed, drawn = (_table(jobs, _BUDGET // shrink**2, repeats) for jobs in _jobs(shrink))
    for line in chain(fixed, [DETAILS], drawn):
        timing.log(line)  # the whole table takes long
        yield line


@click.command()
@click.argument("jobs", metavar="KIND:ORDER[:DTYPE[:WORKERS]]...", type=Job.named, nargs=-1)
@click.option(
    "--repeats", default=1, type=click.IntRange(min=0), help="With 0, the first call is timed."
)
@click.option(
    "--two-stages-from",
    metavar="ORDER",
    default=_eigh.TWO_STAGES_FROM,
    type=int,
    help="From this order on, our two-stage solver takes cuSOLVER's place.",
)
def main(jobs: tuple[Job, ...], repeats: int, two_stages_from: int) -> None:
    """Time some rows of the part eigen. WORKERS read a matrix from host memory, in 6 GiB each."""
    _eigh.TWO_STAGES_FROM = two_stages_from
    for line in _table(jobs or chain(*_jobs(1)), _BUDGET, repeats):
        click.echo(line)


if __name__ == "__main__":
    main()
