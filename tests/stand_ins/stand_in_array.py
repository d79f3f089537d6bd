"""A stand-in for CuPy's array and functions, which computes with NumPy and refuses what CuPy does.

The names and keywords of the functions are read from CuPy's source, which is never run.
"""

import ast
import gc
import sys
from functools import cache, partial
from importlib.machinery import PathFinder
from pathlib import Path
from threading import RLock
from types import SimpleNamespace

import numpy as np
import scipy.special
import stand_in_driver as driver

#: The array's methods that NumPy can compute, by the keywords that CuPy gives them.
METHODS = {
    "": "conj conjugate item nonzero tolist transpose",
    "axis out keepdims": "all any argmax argmin max min",
    "axis dtype out keepdims": "mean prod sum",
    "axis dtype out ddof keepdims": "std var",
    "axis dtype out": "cumprod cumsum",
    "axis kind": "argsort sort",
    "axis": "argpartition partition repeat squeeze",
    "axis out": "compress take",
    "order": "copy flatten ravel tobytes",
    "dtype order copy": "astype",
    "order copy": "reshape",
    "min max out": "clip",
    "decimals out": "round",
    "offset axis1 axis2": "diagonal",
    "offset axis1 axis2 dtype out": "trace",
    "axis1 axis2": "swapaxes",
    "side sorter": "searchsorted",
    "out": "choose dot",
    "mode": "put",
    "value": "fill",
    "dtype": "view",
}
#: These return Python's own values. Any other returns arrays, even where NumPy gives a number.
_ANSWER_ON_THE_HOST = """can_cast common_type iscomplexobj isfortran isrealobj isscalar item
may_share_memory min_scalar_type ndim result_type shape shares_memory size tobytes tolist"""
_TAKE_HOST_ARRAYS = """array asanyarray asarray can_cast empty_like full_like iscomplexobj ndim
ones_like result_type shape size take zeros_like"""
_SCALARS = bool, int, float, complex, np.bool_, np.number

#: The bytes of each living array that is no view, by its id.
allocated = {}
_parsing = RLock()


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"
    __slots__ = "__weakref__", "_ordinal", "_values", "base"
    __array_priority__ = 100

    def __new__(cls, shape, dtype=float, memptr=None, strides=None, order="C"):
        return on_device(np.ndarray(shape, dtype, memptr, 0, strides, order))

    def __del__(self, forget=allocated.pop):
        forget(id(self), None)

    @property
    def data(self):
        whole = (self if self.base is None else self.base)._values
        address, start = (x.ctypes.data if whole.size else 0 for x in (self._values, whole))
        memory = sys.modules["cupy"].cuda.memory.PooledMemory(driver.block_of(address) or start)
        return SimpleNamespace(ptr=address, mem=memory)

    @property
    def device(self):
        return sys.modules["cupy"].cuda.Device(self._ordinal)

    @property
    def flags(self):
        names = "c_contiguous", "f_contiguous", "fnc", "forc"
        flags = {name: getattr(self._values.flags, name) for name in names}
        return SimpleNamespace(**flags, owndata=self.base is None)

    @property
    def __cuda_array_interface__(self):
        return self._values.__array_interface__

    def get(self, stream=None, order="C", out=None):
        null = sys.modules["cupy"].cuda.Stream.null
        if driver.fault_between(driver.current().uuid, driver.owner_of(self.data.ptr)) == "hangs":
            null.stop()
        null.synchronize()
        if out is None:
            return np.array(self._values, order=order)
        np.copyto(out, self._values, "no")
        return out

    def set(self, values):
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise ValueError("set needs a NumPy array of the same shape and dtype")
        self._values[...] = values

    def __getitem__(self, key):
        key = unwrapped(key if isinstance(key, tuple) else (key,))
        if not any(each is ... for each in key):
            key += (...,)  # so that a single entry is a view, as in CuPy
        return wrapped(self._values[key], [self])

    def __setitem__(self, key, value):
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        with np.errstate(all="ignore"):
            self._values[unwrapped(key)] = unwrapped(value)

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed; use .get()")

    def __reduce__(self):
        return sys.modules["cupy"].array, (self.get(order="A"),)

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        known = (ndarray, np.ndarray, *_SCALARS)
        if len(outputs := options.get("out", ())) > 1:
            raise ValueError("CuPy takes only one array as out")
        if not all(isinstance(each, known) for each in (*inputs, *outputs)):
            return NotImplemented
        if not any(definition(each, ufunc.__name__) for each in ("cupy", "cupyx.scipy.special")):
            return NotImplemented
        if method == "__call__":
            return _call_ufunc(ufunc, *inputs, **options)
        if method in ("reduce", "accumulate", "reduceat") and ufunc not in (np.add, np.multiply):
            raise NotImplementedError(f"CuPy has no {ufunc.__name__}.{method}")
        keywords = "axis", "dtype", "out", "keepdims"
        return _call(getattr(ufunc, method), keywords, *inputs, **options)

    def __array_function__(self, function, types, arguments, options):
        module = function.__module__.replace("numpy", "cupy", 1)
        if not all(issubclass(each, ndarray | np.ndarray) for each in types):
            return NotImplemented
        own = counterpart(module, function.__name__)
        return NotImplemented if own in (None, function) else own(*arguments, **options)


def _method(name, keywords):
    def method(self, *arguments, **options):
        return _call(getattr(np.ndarray, name), keywords, self, *arguments, **options)

    return method


def _forwarded(name):
    return property(lambda self: wrapped(getattr(self._values, name), [self]))


for _keywords, _names in METHODS.items():
    for _name in _names.split():
        setattr(ndarray, _name, _method(_name, _keywords.split()))
for _name in ("T", "dtype", "itemsize", "mT", "nbytes", "ndim", "shape", "size", "strides"):
    setattr(ndarray, _name, _forwarded(_name))
for _name in ("real", "imag"):
    _setter = partial(lambda name, x, value: getattr(x, name).__setitem__(..., value), _name)
    setattr(ndarray, _name, _forwarded(_name).setter(_setter))
for _name in ("bool", "complex", "float", "format", "int", "len", "repr", "str"):
    setattr(ndarray, f"__{_name}__", _forwarded(f"__{_name}__"))


def on_device(values, base=None):
    """The stand-in for a NumPy array, with which it shares its memory."""
    if values.dtype.char not in "?bhilqBHILQefdFD" or not values.dtype.isnative:
        raise ValueError(f"Unsupported dtype {values.dtype}")
    array = object.__new__(ndarray)
    array._values, array.base = values, base
    array._ordinal = driver.get_device() if base is None else base._ordinal
    if base is None:
        allocated[id(array)] = values.nbytes
    return array


def _mapped(function, value):
    if isinstance(value, slice):
        return value
    if not isinstance(value, tuple | list):
        return function(value)
    return getattr(value, "_make", type(value))(_mapped(function, each) for each in value)


def _leaves(value):
    found = []
    _mapped(found.append, value)
    return found


def _owner(values):
    return _owner(values.base) if isinstance(values.base, np.ndarray) else values


def unwrapped(value):
    """Each stand-in in nested sequences becomes the NumPy array inside it."""
    return _mapped(lambda each: each._values if isinstance(each, ndarray) else each, value)


def wrapped(value, inputs=(), kinds=(np.ndarray, np.generic)):
    """The reverse. A result may be one of the inputs or a view of one, but never of the host's."""

    def wrap(each):
        if not isinstance(each, kinds):
            return each
        each = np.asarray(each)
        for given in inputs:
            if isinstance(given, np.ndarray) and np.may_share_memory(given, each):
                return on_device(each.astype(each.dtype.newbyteorder("=")))
            if isinstance(given, ndarray) and _owner(given._values) is _owner(each):
                base = given if given.base is None else given.base
                return given if each is given._values else on_device(each, base)
        return on_device(each)

    return _mapped(wrap, value)


def _call(function, keywords, /, *arguments, **options):
    name, inputs = function.__name__, _leaves([arguments, [*options.values()]])
    if keywords is not None and (unknown := options.keys() - {*keywords}):
        raise TypeError(f"CuPy's {name} does not take the keywords {sorted(unknown)}")
    on_the_host = any(isinstance(each, np.ndarray) and each.ndim for each in inputs)
    if on_the_host and name not in _TAKE_HOST_ARRAYS.split():
        raise TypeError(f"Unsupported type <class 'numpy.ndarray'> in CuPy's {name}")
    if isinstance(function, np.ufunc):
        options["order"] = "C"  # CuPy's results do not follow the layout of the inputs
    with np.errstate(all="ignore"):
        result = function(*unwrapped(arguments), **{k: unwrapped(v) for k, v in options.items()})
    if name in _ANSWER_ON_THE_HOST.split():
        return result
    return wrapped(result, inputs, (np.ndarray, *_SCALARS))


def _call_ufunc(ufunc, /, *inputs, **options):
    if any(isinstance(each, list | tuple) for each in inputs):
        raise TypeError("Unsupported type: CuPy's ufuncs take no sequences")
    return _call(ufunc, ("out", "dtype", "casting"), *inputs, **options)


@cache
def _source(module):
    """The statements of one of CuPy's modules, or None for a compiled one."""
    path = Path(PathFinder.find_spec("cupy").origin).parent.parent.joinpath(*module.split("."))
    files = [each for each in (path / "__init__.py", path.with_suffix(".py")) if each.exists()]
    return _parsed(files[0].read_text()).body if files else None


def _parsed(text):
    """Python 3.11 fails if a collection lets another thread parse meanwhile, as one does that
    formats a traceback (python/cpython#106905).
    """
    with _parsing:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(text)
        finally:
            if collecting:
                gc.enable()


@cache
def definition(module, name):
    """The node that defines a name of CuPy's, or None if there is no such name."""
    for node in reversed(_source(module) or ()):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return definition(node.module, alias.name) or node
        elif name == getattr(node, "name", None) or any(
            getattr(target, "id", None) == name for target in getattr(node, "targets", ())
        ):
            return node
    return None


@cache
def counterpart(module, name):
    """What CuPy has under a name that NumPy or SciPy has too, or else None."""
    library = {"cupy": np, "cupy.linalg": np.linalg, "cupy.fft": np.fft}
    library |= {"cupy.lib.stride_tricks": np.lib.stride_tricks}
    library |= {"cupyx.scipy.special": scipy.special}
    theirs, node = vars(library.get(module, object)).get(name), definition(module, name)
    if theirs is None or node is None or isinstance(theirs, type(np)):
        return None
    if isinstance(theirs, type) or not callable(theirs) or getattr(node, "module", "") == "numpy":
        return theirs
    keywords = None
    if isinstance(node, ast.FunctionDef) and not node.args.kwarg:
        keywords = [each.arg for each in (*node.args.args, *node.args.kwonlyargs)]

    def own(*arguments, **options):
        if isinstance(theirs, np.ufunc):
            return _call_ufunc(theirs, *arguments, **options)
        return _call(theirs, keywords, *arguments, **options)

    own.__module__, own.__name__, own.__qualname__ = module, name, name
    return own
