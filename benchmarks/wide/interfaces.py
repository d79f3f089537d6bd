"""Times one job through one interface, beside its peers, and checks our result."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import numpy as np

import graphmgpu as gm
from benchmarks.wide.errors import distance
from benchmarks.wide.jobs import JOBS, Call
from benchmarks.wide.peers import Peer, on_host, peers_of

#: Where the operands and the result are.
Place = Literal["device", "NumPy", "files", "command"]
#: A call that takes longer is timed only once after its first.
_LONG_SECONDS = 0.1
_ROOT = Path(__file__).parents[2]


class Timed(NamedTuple):
    ours: float
    theirs: float
    peer: str


def _listed(results: Any) -> list[Any]:
    return [*results] if isinstance(results, tuple) else [results]


def _seconds(xp: Any, call: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """Of a warm call, with its results."""
    times: list[float] = []
    while len(times) < 2 or (len(times) <= repeats and times[-1] < _LONG_SECONDS):
        results, start = None, time.perf_counter()
        results = call()
        if xp is not np:
            xp.cuda.runtime.deviceSynchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:]), results


class _Calls:
    """For each library, a function that does the job from operands in one place."""

    def __init__(self, xp: Any, name: str, place: Place, operands: Any, folder: str) -> None:
        self._xp, self._name, self._place, self._folder = xp, name, place, Path(folder)
        self._operands = operands if place == "device" else [*map(on_host, operands)]
        if place in ("files", "command"):
            paths = [self._folder / f"operand{at}.npy" for at in range(len(operands))]
            for pair in zip(paths, self._operands, strict=True):
                np.save(*pair)
            self._operands = paths

    def _saved(self, save: Call, results: Sequence[Any]) -> list[Path]:
        paths = [self._folder / f"result{at}.npy" for at in range(len(results))]
        for pair in zip(paths, results, strict=True):
            save(*pair)
        return paths

    def _run(self, *words: Any) -> Callable[[], list[Path]]:
        """A command, in which the result's file and the operands' follow the words."""
        out = self._folder / "result.npy"
        command = sys.executable, "-m", *words, out, *self._operands
        run = partial(subprocess.run, command, cwd=_ROOT, check=True, capture_output=True)
        return lambda: [out] if run() else []

    def ours(self, call: Call, takes_numpy: bool, peer: Peer) -> Callable[[], list[Any]]:
        operands = self._operands

        def kept(*arrays: Any) -> list[Any]:
            results = _listed(call(*arrays))
            return _listed(gm.wait(*results)) if isinstance(results[0], gm.Array) else results

        def lazy(*arrays: Any) -> list[Any]:
            """Several results are computed together, or each would repeat their common work."""
            results = _listed(call(*arrays))
            return _listed(gm.wait(*results)) if results[1:] else results

        if self._place == "device" and not JOBS[self._name].kept:
            return partial(kept, *map(peer.take, operands))
        if self._place == "device":
            resident = [gm.to_device(x) for x in operands]
            return partial(kept, *(x if hasattr(x, "nnz") else gm.wait(x) for x in resident))
        if self._place == "NumPy":
            wrap = (lambda x: x) if takes_numpy else gm.asarray
            return lambda: [*map(gm.to_numpy, lazy(*map(wrap, operands)))]
        if self._place == "files":
            return lambda: self._saved(gm.save, lazy(*map(gm.load, operands)))
        return self._run("graphmgpu", JOBS[self._name].command, "-o")

    def theirs(self, peer: Peer) -> Callable[[], list[Any]]:
        def on_the_host(*arrays: Any) -> list[Any]:
            return [*map(peer.give, _listed(peer.call(*map(peer.take, arrays))))]

        if self._place == "device":
            resident = [*map(peer.take, self._operands)]
            return lambda: _listed(peer.call(*resident))
        if self._place == "NumPy":
            return partial(on_the_host, *self._operands)
        if self._place == "files":
            return lambda: self._saved(np.save, on_the_host(*map(np.load, self._operands)))
        return self._run("benchmarks.wide.peers", self._xp.__name__, self._name)


def timed(xp: Any, name: str, operands: Any, place: Place, by_numpy: bool, repeats: int) -> Timed:
    """`by_numpy` has NumPy's function call ours. It raises if our result is wrong."""
    job, times = JOBS[name], {}
    first, *others = peers_of(xp, job)

    def arrays(results: list[Any]) -> list[Any]:
        found = (np.load(x) if isinstance(x, Path) else x for x in results)
        return [xp.asarray(gm.to_numpy(x) if isinstance(x, gm.Array) else x) for x in found]

    with TemporaryDirectory() as folder:
        calls = _Calls(xp, name, place, operands, folder)
        times[first.name], results = _seconds(xp, calls.theirs(first), repeats)
        expected, results = None if job.error else arrays(results), None
        for peer in others if place != "command" else ():  # its import alone takes longer
            with suppress(RuntimeError):  # which it raises for a dtype that it lacks
                times[peer.name] = _seconds(xp, calls.theirs(peer), repeats)[0]
            sys.modules[peer.name].cuda.empty_cache()
        call = partial(job.portable, np) if by_numpy and job.portable else job.ours
        assert call
        seconds, results = _seconds(xp, calls.ours(call, not by_numpy, first), repeats)
        results = arrays(results)
    if expected:
        error = max(map(distance, results, expected))
    else:
        assert job.error
        error = job.error(*results, *map(first.take, operands))
    if not error <= (limit := max(job.limit, _rounding_errors(operands[0]))):
        raise ArithmeticError(f"our error is {error:.1e}, and may be {limit:.1e}")
    peer_name = min(times, key=times.__getitem__)
    return Timed(seconds, times[peer_name], peer_name)


def _rounding_errors(a: Any) -> float:
    """Those of ours and a peer's together. Integers are exact."""
    if a.dtype.kind == "i":
        return 0
    epsilon = float(np.finfo(a.dtype).eps)
    return min(0.01, 30 * max(a.shape) ** 0.5 * epsilon)
