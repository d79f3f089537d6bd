"""A user's script: NumPy arrays in, one job, a NumPy array out. `scripts.py` times it.

`python whole_script.py WAY JOB N` prints when each phase ended, and the error of a few entries.
It imports no other benchmark, and each worker imports it as it would any script.
"""

import json
import sys
import time

MARKS = {"started": time.monotonic()}
WAY, JOB, N = sys.argv[1], sys.argv[2], int(sys.argv[3])

import numpy as np  # noqa: E402

if WAY == "cupy":
    import cupy
else:
    import graphmgpu as gm


def mark(phase: str) -> None:
    MARKS[phase] = time.monotonic()


def normal(shape: tuple[int, ...], seed: int) -> np.ndarray:
    from concurrent.futures import ThreadPoolExecutor

    def fill(at: int) -> None:
        np.random.default_rng([seed, at]).standard_normal(out=array[at : at + 256])

    array = np.empty(shape)
    with ThreadPoolExecutor() as threads:
        list(threads.map(fill, range(0, len(array), 256)))
    return array


def call(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if WAY == "cupy":
        function = cupy.matmul if JOB == "matmul" else cupy.linalg.solve
        result = function(cupy.asarray(a), cupy.asarray(b)).get()
    else:
        result = gm.to_numpy((gm.matmul if JOB == "matmul" else gm.solve)(a, b))
    mark("call")
    return result


def error(a: np.ndarray, b: np.ndarray, result: np.ndarray) -> float:
    rows = np.linspace(0, N - 1, 8, dtype=int)
    x, y = (b[:, -1], result[rows, -1]) if JOB == "matmul" else (result, b[rows])
    return float((abs(a[rows] @ x - y) / (abs(a[rows]) @ abs(x))).max())


if __name__ == "__main__":
    mark("import")
    a, b = normal((N, N), 0), normal((N, N) if JOB == "matmul" else (N,), 1)
    mark("data")
    if WAY in ("cupy", "alone"):
        result = call(a, b)
    else:
        with gm.Cluster(None if WAY == "cluster" else {"devices": [0], "workers": 2}):
            mark("start")
            result = call(a, b)
        mark("close")
    print(json.dumps([MARKS, error(a, b, result)]))
