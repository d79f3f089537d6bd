"""A stand-in for as much of CuPy as our start-up, streams and routes use. The rest is mocks.

Work is done at once, except for a copy that hangs. That stops its stream, and if the stream is of
the blocking kind, the whole device. On a machine that a test has described, events read a clock
that follows the card's rates. Products of large matrices only advance that clock, since nothing but
timings asks for them. The simulated GPU computes every product, and reads the real clock.
"""

import ctypes
import math
import threading
import time
import weakref
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import stand_in_driver as driver
from stand_in_array import (
    allocated,
    counterpart,
    definition,
    ndarray,
    on_device,
    unwrapped,
    wrapped,
)
from stand_in_kernels import ATTRIBUTES, RawModule

#: The flops of the products that this process has made, by the UUID of their device.
flops = Counter()
_clock = SimpleNamespace(now=0.0)
_RATES = {"float32": 1e11, "float64": 1e11, "int8": 1e11}
_BYTES_PER_SECOND = 1e9
_LARGE = 600
_streams = weakref.WeakValueDictionary()


class _Block:
    def __init__(self, size):
        self.ptr = driver.allocate(size)
        weakref.finalize(self, driver.free, self.ptr).atexit = False
        self.__array_interface__ = {"shape": (size,), "typestr": "u1", "data": (self.ptr, False)}


def empty(shape, dtype=float, order="C"):
    """Only these arrays can be exported, and none of the simulated GPU's."""
    size = math.prod(np.atleast_1d(shape).astype(int)) * np.dtype(dtype).itemsize
    if _pool.limit and size > _pool.limit - _pool.used_bytes():
        raise MemoryError(f"Out of memory allocating {size:,} bytes (limit set to {_pool.limit:,})")
    if driver.SIMULATED or not size:
        memory = np.full(size, 0xFF, np.uint8)  # whoever reads it before writing finds NaNs
    else:
        memory = np.asarray(_Block(size))
    return on_device(np.ndarray(shape, dtype, memory, order=order))


def _elementwise_kernel(inputs, outputs, code, name):
    """NumPy computes what our kernel that compares two arrays would."""

    def launch(a, b, found):
        if a.dtype != b.dtype:
            raise TypeError(f"{name} is given both {a.dtype} and {b.dtype}")
        found.fill(found.any() | (a != b).any())

    return launch


class PooledMemory:
    def __init__(self, ptr):
        self.ptr = ptr


class _Pool:
    """It keeps no idle blocks. Only the simulated GPU's counts bytes and has a limit."""

    limit = 0

    def malloc(self, size):
        raise NotImplementedError

    def set_limit(self, size):
        self.limit = size * driver.SIMULATED

    def get_limit(self):
        return self.limit

    def used_bytes(self):
        return sum(allocated.copy().values()) * driver.SIMULATED

    def free_all_blocks(self, stream=None):
        pass

    total_bytes = free_bytes = lambda self: 0


class Device:
    attributes = ATTRIBUTES

    def __init__(self, ordinal=None):
        self.id = driver.get_device() if ordinal is None else ordinal

    def use(self):
        driver.set_device(self.id)

    set_current = use  # in cuda.core

    def __enter__(self):
        self._before = driver.get_device()
        self.use()

    def __exit__(self, *_):
        driver.set_device(self._before)


class Event:
    stuck = False

    def __init__(self, **_):
        self._ordinal = driver.get_device()

    def record(self, stream):
        stream.require(self._ordinal)
        self.at = time.perf_counter() if driver.SIMULATED else _clock.now
        self.stuck = not stream.done

    def synchronize(self):
        driver.current()
        if self.stuck:
            threading.Event().wait()


class Stream:
    def __init__(self, non_blocking=False, priority=0, null=False):
        self.ptr, self._ordinal = (0, None) if null else (id(self), driver.get_device())
        self._blocking, self._stuck = not non_blocking, False
        _streams[self.ptr] = self

    def require(self, ordinal):
        driver.current()
        if self._ordinal not in (None, ordinal):
            raise RuntimeError(f"a stream of device {self._ordinal} is used on device {ordinal}")

    def stop(self):
        (self.null if self._blocking else self)._stuck = True

    @property
    def done(self):
        return not (self.null if self._blocking else self)._stuck

    def record(self):
        (event := Event()).record(self)
        return event

    def wait_event(self, event):
        if event.stuck:
            self.stop()

    def synchronize(self):
        self.record().synchronize()

    def __enter__(self):
        self.require(driver.get_device())

    def __exit__(self, *_):
        pass


Stream.null = Stream(null=True)


def _copy(target, source, size, kind, stream):
    fault = driver.fault_between(driver.current().uuid, driver.owner_of(source))
    if fault == "hangs":
        _streams[stream].stop()
    elif fault == "damaged":
        ctypes.memset(target, 0, size)
    else:
        ctypes.memmove(target, source, size)


def _at(address, size, *owner):
    return (ctypes.c_char * size).from_address(address)


def _pinned(size):
    memory = (ctypes.c_char * size)()
    memory.ptr = ctypes.addressof(memory)
    return memory


def _memory():
    return driver.current().memory - driver.current().used, driver.current().memory


_pool = _Pool()
_CONTENTS = {
    "cupy": {
        "__version__": "14.2.0",
        "ndarray": ndarray,
        "empty": empty,
        "asnumpy": lambda a, order="C": np.array(unwrapped(a), order=order),
        "get_array_module": lambda *xs: __import__("cupy") if ndarray in map(type, xs) else np,
        "ElementwiseKernel": _elementwise_kernel,
        "RawModule": RawModule,
        "get_default_memory_pool": lambda: _pool,
    },
    "cupy.cuda": {
        "Device": Device,
        "Event": Event,
        "Stream": Stream,
        "MemoryHook": nullcontext,
        "UnownedMemory": _at,
        "MemoryPointer": lambda memory, offset: memory,
        "alloc_pinned_memory": _pinned,
        "get_allocator": lambda: _pool.malloc,
        "get_current_stream": lambda: Stream.null,
        "get_elapsed_time": lambda start, stop: 1000 * (stop.at - start.at),
        "nvtx": SimpleNamespace(available=False),
    },
    "cupy.cuda.memory": {"PooledMemory": PooledMemory},
    "cupy.cuda.runtime": {
        "CUDARuntimeError": driver.Error,
        "getDeviceCount": lambda: driver.cuInit(0) or len(driver.visible),
        "getDevice": driver.get_device,
        "setDevice": driver.set_device,
        "memGetInfo": _memory,
        "streamQuery": lambda stream: 0 if _streams[stream].done else 600,
        "deviceSynchronize": driver.current,
        "deviceCanAccessPeer": lambda reader, owner: reader != owner,
        "ipcGetMemHandle": driver.handle_of,
        "ipcOpenMemHandle": driver.open_handle,
        "ipcCloseMemHandle": driver.free,
        "malloc": driver.allocate,
        "free": driver.free,
        "memcpy": lambda target, source, size, kind: ctypes.memmove(target, source, size),
        "memcpyAsync": _copy,
    },
    "cupy.linalg": {},
    "cupyx.scipy": {},
    "cupyx.scipy.sparse": {"issparse": lambda _: False, "spmatrix": type("spmatrix", (), {})},
    "cupyx.scipy.special": {},
    "cuda.core": {"Device": Device},
}


def fill(module):
    def missing(name):
        if (inner := f"{module.__name__}.{name}") in _CONTENTS:
            return __import__(inner, fromlist=["_"])
        strict = module.__name__ in ("cupy", "cupy.linalg", "cupyx.scipy.special")
        if name.startswith("__") or (strict and not definition(module.__name__, name)):
            raise AttributeError(f"CuPy has no {inner}")
        found = counterpart(module.__name__, name) if strict else None
        return vars(module).setdefault(name, MagicMock(name=inner) if found is None else found)

    vars(module).update(_CONTENTS.get(module.__name__, {}), __getattr__=missing)


def _on_the_cpu(kernel):
    """A CPU kernel for device arrays. A GPU could not read an array of the host."""

    def adapted(value):
        if isinstance(value, np.ndarray):
            raise TypeError(f"the kernel {kernel.__name__} is given an array of the host")
        return unwrapped(value)

    def launch(*arguments, **options):
        return wrapped(kernel(*map(adapted, arguments), **options), arguments)

    return launch


@np.errstate(all="ignore")
def _adapt_backend(backend):
    """Our CUDA backend keeps its streams, events, memory and routes, and gets the CPU's kernels."""
    from graphmgpu.backends import _host
    from graphmgpu.backends._base import Backend, blas_can_read
    from graphmgpu.backends._batched import Batched
    from graphmgpu.backends._cpu import CpuStream
    from graphmgpu.program._emulation import Speeds

    cpu = CpuStream()

    def on_stream(kernel):
        def launch(stream, *arguments, **options):
            with stream._raw:
                return kernel(*arguments, **options)

        return launch

    def gemm(alpha, a, b, beta, c):
        card, count = driver.current(), 2 * c.size * b.shape[-2]
        _clock.now += count / (card.rates or _RATES).get(c.dtype.name, 1e11)
        if c.dtype.kind in "fc" and not all(map(blas_can_read, (a, b, c))):
            raise ValueError("cuBLAS cannot read an array with these strides")
        if driver.SIMULATED or min(c.shape) < _LARGE:
            flops[card.uuid] += count
            cpu.gemm(alpha, *(x.astype(c.dtype, copy=False) for x in (a, b)), beta, c)

    def copy(target, source):
        _clock.now += target.nbytes / _BYTES_PER_SECOND
        with np.errstate(all="ignore"):
            _host.copy(target._values, unwrapped(source))
        return False

    def download(source, target):
        if not isinstance(target, np.ndarray):
            raise TypeError("the target of a download is not on the host")
        _clock.now += target.nbytes / _BYTES_PER_SECOND
        _host.copy(target, source._values)

    def evaluate(expression, result, values, empty):
        from graphmgpu.kernels._elementwise import evaluate_on_host

        quiet = tuple(term._replace(errors=(("all", "ignore"),)) for term in expression.terms)

        def chain(into, *inputs):
            evaluate_on_host(expression._replace(terms=quiet), into, inputs)

        _on_the_cpu(chain)(result, *values)

    def speeds_of(stream, dtype, room):
        rates = driver.current().rates
        return rates and Speeds(rates[np.finfo(dtype).dtype.name], rates["int8"], 1e12)

    class Panels:
        """They are narrow, so that small matrices have several."""

        width, can_factor = 24, staticmethod(lambda a: a.size and a.strides[1] == a.itemsize)

        def __init__(self, a, empty):
            self._a, self.pivots = a._values, empty((min(a.shape),), np.dtype(np.int32))

        def factor(self, start, stop):
            rows = self._a[start:]
            pivots = cpu.getrf(panel := rows[:, start:stop].copy("F"), np.empty)
            for row, pivot in enumerate(pivots.clip(1, len(rows)) - 1):
                rows[[row, pivot]] = rows[[pivot, row]]
            rows[:, start:stop], self.pivots._values[start:stop] = panel, pivots + start

    backend.CudaPanels = Panels
    names = "trsm", "potrf", "getrf", "column_squares", "mirror", "row_order", "move_rows"
    kernels = {name: _on_the_cpu(getattr(cpu, name)) for name in names}
    kernels |= {"gemm": _on_the_cpu(gemm), "copy": copy, "download": download, "evaluate": evaluate}
    # As on a card, only memory that can be pinned is downloaded without the processor's help.
    kernels["try_download"] = lambda x, to: bool(_host.region_of(to)) and not download(x, to)
    for name, kernel in kernels.items():
        setattr(backend.CudaStream, name, on_stream(kernel))
    routines = (name for name in vars(Batched) if not name.startswith("_"))
    batched = SimpleNamespace(**{n: _on_the_cpu(getattr(cpu.batched, n)) for n in routines})
    backend.CudaStream.batched, backend.speeds_of = batched, speeds_of
    if driver.SIMULATED:
        backend.CudaBackend.engine_for = Backend.engine_for
        backend.CudaBackend.uuid = Backend.uuid  # so workers pass tiles through shared memory


def _adapt_sparse(module):
    """One of the modules of our sparse CUDA kernels gets the CPU's in their place."""
    from graphmgpu.backends._sparse import _kernels

    class Pattern:
        def __init__(self, triangle, empty=None):
            self._own = _kernels.analyse(False, unwrapped(triangle), np.empty)
            self.nbytes = self._own.nbytes

        def factor(self, triangle, empty):
            own = self._own.factor(unwrapped(triangle), np.empty)
            return SimpleNamespace(nbytes=own.nbytes, solve=_on_the_cpu(own.solve))

    def multiply(a, b, c, pieces=None):
        _kernels.multiply(False, a, b, c)

    vars(module).update(TunedPattern=Pattern, CudaPattern=Pattern, multiply=_on_the_cpu(multiply))


def _adapt_incomplete(module):
    from graphmgpu.backends._sparse import _incomplete

    def factor(kind, rows, diagonal, lower):
        return getattr(_incomplete, kind)(*rows, diagonal)

    module.factor = lambda *arguments: factor(*unwrapped(arguments))


def _adapt_vectors(module):
    from graphmgpu.backends._vectors._cpu import CpuVectorKernels

    class Kernels:
        def __init__(self, dtype, columns, empty):
            self._cpu = CpuVectorKernels()

        def launcher(self, loop, vectors, scalars, a):
            own = {name: _contiguous(x) for name, x in vectors.items()}
            return self._cpu.launcher(loop, own, _contiguous(scalars), unwrapped(a))

        def __getattr__(self, name):
            return lambda *arrays: getattr(self._cpu, name)(*map(_contiguous, arrays))

    module.CudaVectorKernels = Kernels


def _contiguous(x):
    if not (isinstance(x, int) or (isinstance(x, ndarray) and x.flags.c_contiguous)):
        raise TypeError("a kernel is given an array that is not contiguous on the device")
    return unwrapped(x)


def _csr_matrix(arrays, shape):
    """As much of CuPy's as our checks and factorizations ask of it."""
    import scipy.sparse

    def converted(a):
        return SimpleNamespace(
            **{x: on_device(getattr(a, x)) for x in ("indptr", "indices", "data")}
        )

    a = scipy.sparse.csr_array(unwrapped(arrays), shape=shape)
    return SimpleNamespace(
        has_canonical_format=a.has_canonical_format,
        T=SimpleNamespace(tocsr=lambda: converted(a.T.tocsr())),
        tocoo=lambda copy: SimpleNamespace(row=on_device(a.tocoo().row)),
    )


_CONTENTS["cupyx.scipy.sparse"]["csr_matrix"] = _csr_matrix


def _adapt_kernels(module):
    module.scan = lambda ufunc, x, axis: on_device(ufunc.accumulate(unwrapped(x), axis, x.dtype))


def _adapt_rates(module):
    """A processor would need many seconds for the products by which a GPU is timed."""
    if driver.SIMULATED:
        module._measure = lambda device: module.Rates(3e10, 6e10, 1e10, 5e9)


#: What is changed in some of our own modules, once they have been imported.
ADAPTERS = {
    "graphmgpu.backends._cuda._backend": _adapt_backend,
    "graphmgpu.backends._cuda._kernels": _adapt_kernels,
    "graphmgpu.backends._cuda._sparse._autotuner": _adapt_sparse,
    "graphmgpu.backends._cuda._sparse._factor": _adapt_sparse,
    "graphmgpu.backends._cuda._sparse._product": _adapt_sparse,
    "graphmgpu.backends._cuda._sparse._incomplete": _adapt_incomplete,
    "graphmgpu.backends._cuda._vectors._kernels": _adapt_vectors,
    "graphmgpu.runtime.device._rates": _adapt_rates,
}
