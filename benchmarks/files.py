"""A product from files to a file, beside reading and writing those bytes and nothing else."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import graphmgpu as gm
from benchmarks import on_host, timing
from benchmarks.cases import Case

_THREADS, _BLOCK = 8, 2**24


def _in_blocks(path: Path, size: int, flags: int, move: Callable[..., int]) -> None:
    """With threads that each reuse one buffer, which is the least that any program could do."""
    descriptor = os.open(path, flags)

    def share(first: int) -> None:
        buffer = np.random.default_rng(first).integers(0, 256, _BLOCK, np.uint8)
        for start in range(first * _BLOCK, size, _THREADS * _BLOCK):
            move(descriptor, [buffer[: size - start]], start)

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(share, range(_THREADS)))
    if flags & os.O_WRONLY:
        os.fsync(descriptor)
    os.close(descriptor)


def report(shrink: int, repeats: int) -> Iterator[str]:
    n = 32768 // shrink
    case = Case("matmul", "float64", n, n)
    with TemporaryDirectory() as folder:
        a, b, c = (Path(folder, f"{name}.npy") for name in "abc")
        for seed, path in enumerate((a, b)):
            gm.save(path, on_host.fill(np.empty((n, n)), seed))
        size = a.stat().st_size

        def seconds(label: str, call: Callable[[], object], is_product: bool = False) -> float:
            times = []
            for _ in range(repeats):
                c.unlink(missing_ok=True)
                times.append(timing.once(call))
            timing.log(f"{label}: {times}")
            if is_product:
                maps = (np.load(path, mmap_mode="r") for path in (a, b, c))
                timing.require(on_host.error(case, *maps), label)
            return median(times)

        read = seconds(
            "read", lambda: [_in_blocks(p, size, os.O_RDONLY, os.preadv) for p in (a, b)]
        )
        write = seconds("write", lambda: _in_blocks(c, size, os.O_WRONLY | os.O_CREAT, os.pwritev))
        with timing.cluster():
            call = seconds("call", lambda: gm.save(c, gm.matmul(gm.load(a), gm.load(b))), True)
        words = sys.executable, "-m", "graphmgpu", "matmul", a, b, "-o", c
        alone = os.environ | {
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        }
        command = seconds("command", lambda: subprocess.run(words, env=alone, check=True), True)
    yield timing.heading(repeats)
    yield f"| n = {n}, float64, {timing.gib(size)} in each file | time | against the bytes alone |"
    yield "|---" * 3 + "|"
    for label, time in {
        f"reading two files ({read:.1f} s), and writing one ({write:.1f} s)": read + write,
        "`gm.save(c, gm.matmul(gm.load(a), gm.load(b)))` on a running cluster": call,
        "`graphmgpu matmul a.npy b.npy -o c.npy`, from its start to its end": command,
    }.items():
        yield f"| {label} | {time:.1f} s | {time / (read + write):.2f}× |"  # noqa: RUF001
