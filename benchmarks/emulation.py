"""Jobs with the default arithmetic, beside the same with `native` and beside one library call."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from statistics import median
from typing import Any, Literal, NamedTuple

import cupy
import dask
import dask.array as da
import numpy as np
from cupy_backends.cuda.libs import cublas, cusolver
from distributed import Client, wait

import graphmgpu as gm
from benchmarks import DETAILS, factorizations, on_worker, timing
from graphmgpu.backends._cuda._cublas import BlasHandle
from graphmgpu.backends._cuda._cusolver import SolverHandle

_SAMPLES = 24
_SHAPES = [
    *((n, n, n) for n in (1000, 3000, 4096, 6000, 10001)),
    *((32768, 16384, 64), (16384, 1024, 16384), (16384, 2048, 16384), (2048, 2**17, 2048)),
]
_CUBLAS_EMULATION, _FIRST_CUBLAS_WITH_IT = 8, 130100  # a math mode, and a version


class Job(NamedTuple):
    kind: Literal["matmul", "graded", "solve", "Cholesky", "LU"]
    dtype: str
    n: int

    @property
    def operands(self) -> tuple[str, ...]:
        pairs = {"matmul": ("a", "b"), "graded": ("a D", "b / D"), "solve": ("triangle", "b")}
        return pairs.get(self.kind) or (("definite",) if self.kind == "Cholesky" else ("a",))

    def __str__(self) -> str:
        names = {"graded": "matmul with a graded inner dimension", "solve": "triangular solve"}
        return f"{names.get(self.kind, self.kind)}, {self.dtype}, n = {self.n}"


class Result(NamedTuple):
    seconds: float
    error: float


@cache
def _normal() -> Any:
    """A standard normal number for each position and seed, so that any part can be made again."""
    code = """
        unsigned long long x = (i_ << 20 | j_) + (seed << 44);
        for (int round = 0; round < 3; ++round) x = (x ^ x >> 31) * 0x9E3779B97F4A7C15ULL + 1;
        x ^= x >> 29;
        z = sqrt(-2 * log(((x >> 32) + 0.5) / 4294967296.0)) * cospi(unsigned(x) / 2147483648.0);
    """
    return cupy.ElementwiseKernel("int64 i_, int64 j_, int64 seed", "float64 z", code, "normal")


def entries(i: Any, j: Any, name: str, n: int, dtype: str) -> Any:
    normal = _normal()
    if name == "definite":
        return cupy.where(i == j, n, normal(cupy.minimum(i, j), cupy.maximum(i, j), 0))
    x = normal(i, j, int(name[0] == "b"))
    if "D" in name:  # the inner dimension is graded over 32 decades, again and again
        x *= 10.0 ** (j % 33 - 16 if name == "a D" else 16 - i % 33)
    if np.dtype(dtype).kind == "c":
        x = x + 1j * normal(i, j, 2 + (name[0] == "b"))
    if name == "triangle":
        x = cupy.where(i == j, 1, x * (i > j) / n)
    return x.astype(dtype, copy=False)


def _part(job: Job, name: str, rows: Any, columns: Any) -> Any:
    i, j = cupy.asarray(rows)[:, None], cupy.asarray(columns)[None]
    return entries(i, j, name, job.n, job.dtype)


def _fill(job: Job, name: str, x: Any) -> Any:
    every = np.arange(job.n)
    for top in range(0, job.n, 2048):
        band, to = _part(job, name, every[top : top + 2048], every), x[top : top + 2048]
        band.get(out=to) if isinstance(x, np.ndarray) else cupy.copyto(to, band)
    return x


def error(job: Job, x: Any, pivots: Any = None) -> float:
    """Of a product, or the residual of a solution or of factors, on a grid of entries that is
    worked out again in long double. It is relative, in the Frobenius norm.
    """
    every, step = np.arange(job.n), job.n // _SAMPLES | 1
    some, (first, last) = every[step - 1 :: step], (job.operands * 2)[:2]

    def host(y: Any) -> Any:
        y = y.get() if isinstance(y, cupy.ndarray) else np.asarray(y)
        return y.astype(np.result_type(y, np.longdouble))

    columns = host(x[:, step - 1 :: step])
    if job.kind in ("matmul", "graded"):
        found = columns[some]
        expected = host(_part(job, first, some, every)) @ host(_part(job, last, every, some))
    elif job.kind == "solve":
        found = host(_part(job, first, some, every)) @ columns
        expected = host(_part(job, last, some, some))
    else:
        upper, order = columns * (every[:, None] <= some), every.copy()
        lower = upper.T
        if job.kind == "LU":
            lower = host(x[step - 1 :: step]) * (some[:, None] > every) + (some[:, None] == every)
            for row, pivot in enumerate(host(pivots).astype(int)):
                order[row], order[pivot] = order[pivot], order[row]
        found, expected = lower @ upper, host(_part(job, first, order[some], some))
    relative = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    if not relative < job.n * np.finfo(job.dtype).eps:
        raise SystemExit(f"{job} is off by {relative}")
    return relative


def _bare_getrf(handle: int, a: Any) -> Any:
    problem = handle, *a.shape, a.data.ptr, len(a)
    work, pivots = cupy.empty(cusolver.dgetrf_bufferSize(*problem)), cupy.empty(len(a) + 1, "int32")
    cusolver.dgetrf(*problem, work.data.ptr, pivots.data.ptr, pivots[-1:].data.ptr)
    return pivots[:-1]


def peer(job: Job, repeats: int, math_mode: int = 0) -> Result:
    """One call in this process. Making the operand that it overwrites is not timed."""
    blas, solver, times, pivots = BlasHandle(), SolverHandle(), [], None
    cublas.setMathMode(blas.handle, math_mode)
    x = cupy.empty((job.n, job.n), job.dtype, order="F" if job.kind == "LU" else "C")
    *others, last = job.operands
    kept = job.operands if job.kind in ("matmul", "graded") else others
    inputs = [_fill(job, name, cupy.empty_like(x)) for name in kept]
    calls: dict[str, Callable[[], Any]] = {
        "solve": lambda: blas.trsm(inputs[0], x, lower=True, unit=False),
        "Cholesky": lambda: solver.potrf(x.T, cupy.empty),
        "LU": lambda: _bare_getrf(solver.ready(), x),
    }
    call = calls.get(job.kind, lambda: blas.gemm(1, inputs[0], inputs[1], 0, x))
    returned: list[Any] = []
    for _ in range(1 + repeats):
        if job.kind in calls:
            _fill(job, last, x)
        on_worker.synchronize()
        times.append(timing.once(lambda: (returned.append(call()), on_worker.synchronize())))
    if job.kind == "LU":
        pivots = returned[-1] - 1
    timing.log(f"peer, {job}, math mode {math_mode}: {times}")
    return Result(median(times[1:]), error(job, x, pivots))


def on_device(job: Job) -> list[Any]:
    """In the tiles that `to_device` would choose."""
    shape = job.n, job.n
    tile = gm.to_device(da.empty(shape, dtype=job.dtype, chunks=-1)).chunks[0][0]
    made = (
        gm.from_function(entries, shape, args=(name, job.n, job.dtype), dtype=job.dtype, tile=tile)
        for name in job.operands
    )
    return [gm.wait(x) for x in made]


def operation(job: Job, operands: list[Any], **options: Any) -> list[Any]:
    if job.kind == "LU":
        return [*gm.lu_factor(*operands, **options)]
    if job.kind == "solve":
        return [gm.solve_triangular(*operands, lower=True, **options)]
    return [(gm.cholesky if job.kind == "Cholesky" else gm.matmul)(*operands, **options)]


def ours(client: Client, job: Job, operands: list[Any], repeats: int, **options: Any) -> Result:
    def build() -> list[Any]:
        return operation(job, operands, **options)

    seconds = factorizations.resident(client, str(job), build, repeats)
    wait(results := client.persist(build()))
    return Result(seconds, error(job, *results))


def on_host(job: Job, arrays: list[Any]) -> list[Any]:
    """The first of the arrays, filled with the job's operands."""
    operands = [_fill(job, name, x) for name, x in zip(job.operands, arrays, strict=False)]
    on_worker.trim()
    return operands


def from_host(job: Job, operands: list[Any], out: Any, repeats: int) -> Result:
    def call() -> None:
        gm.to_numpy(operation(job, operands)[0], out)

    seconds = timing.timed(f"host, {job}", call, repeats).warm
    pivots = operation(job, operands)[1] if job.kind == "LU" else None
    return Result(seconds, error(job, out, pivots))


def _other_shapes(shrink: int, repeats: int) -> Iterator[str]:
    """With no cluster, whose trips would hide a loss. The two settings take turns."""
    yield "\n| float64, m by k times k by n | graphmgpu | with `native` | speed against it |"
    yield "|---" * 4 + "|"
    rng = cupy.random.default_rng(0)
    for shape in _SHAPES:
        m, k, n = (max(1, extent // shrink) for extent in shape)
        a, b = (gm.wait(gm.to_device(rng.standard_normal(x))) for x in ((m, k), (k, n)))
        times: dict[str, list[float]] = {"auto": [], "native": []}
        for arithmetic in [*times] * (2 + 10 * repeats):
            with dask.config.set({"graphmgpu.arithmetic": arithmetic}):
                start = time.perf_counter()
                gm.wait(gm.matmul(a, b))
                times[arithmetic].append(1000 * (time.perf_counter() - start))
        auto, native = (median(each[2:]) for each in times.values())
        yield f"| {m}, {k}, {n} | {auto:.1f} ms | {native:.1f} ms | {native / auto:.2f} |"


def _both(run: Callable[..., Result], *arguments: Any) -> tuple[Result, Result]:
    with dask.config.set({"graphmgpu.arithmetic": "native"}):
        native = run(*arguments)
    return run(*arguments), native


def _row(label: str, auto: Result, native: Result, theirs: Result) -> str:
    times = (f"{1000 * each.seconds:.0f} ms" for each in (auto, native, theirs))
    errors = (f"{each.error:.1e}" for each in (auto, theirs))
    row = f"| {' | '.join((label, *times, f'{theirs.seconds / auto.seconds:.2f}', *errors))} |"
    timing.log(row)
    return row


def report(shrink: int, repeats: int) -> Iterator[str]:
    n = 32768 // shrink
    product, *_ = usual = [
        Job(kind, "float64", n) for kind in ("matmul", "solve", "Cholesky", "LU")
    ]
    jobs = [
        *usual,
        Job("matmul", "float64", n // 2),
        Job("matmul", "float32", n),
        Job("matmul", "complex128", n // 2),
        Job("solve", "float32", n),
        Job("solve", "complex128", n // 2),
        Job("Cholesky", "float64", 2 * n),
        Job("graded", "float64", n // 2),
    ]
    peers = {}
    for job in jobs:
        peers[job] = peer(job, repeats)
        on_worker.trim()
    version = cublas.getVersion(BlasHandle().handle)
    own = peer(product, repeats, _CUBLAS_EMULATION) if version >= _FIRST_CUBLAS_WITH_IT else None
    *arrays, out = [gm.host_empty((n, n)) for _ in range(3)]
    on_worker.trim()

    def resident(client: Client, jobs: list[Job], place: str = "") -> Iterator[str]:
        for job in jobs:
            results = _both(ours, client, job, on_device(job), repeats)
            yield _row(f"{job}{place}", *results, peers[job])

    def streamed(jobs: list[Job], budget: int) -> Iterator[str]:
        for job in jobs:
            results = _both(from_host, job, on_host(job, arrays), out, repeats)
            yield _row(f"{job}, host to host in {timing.gib(budget)}", *results, peers[job])

    yield timing.heading(repeats)
    yield "| job | graphmgpu | with `native` | peer | speed against it | error | peer's error |"
    yield "|---" * 7 + "|"
    with timing.cluster() as cluster:
        yield from resident(cluster.client, jobs)
    with timing.cluster(2) as cluster:
        yield from resident(cluster.client, usual, ", two workers on the GPU")
    with timing.cluster(budget=(budget := 16 * 2**30 // shrink**2)):
        yield from streamed([product], budget)
    with timing.cluster(budget=(budget := 6 * 2**30 // shrink**2)) as cluster:
        yield from streamed(usual[2:], budget)  # the part `streaming` has the other two
        yield from resident(cluster.client, [product], f", spilled in {timing.gib(budget)}")
    if own:
        yield (
            f"\nWith its own emulation allowed, cuBLAS {version // 10000}.{version // 100 % 100} "
            f"takes {1000 * own.seconds:.0f} ms for the first job. Its error is {own.error:.1e}."
        )
    yield DETAILS
    yield from _other_shapes(shrink, repeats)
