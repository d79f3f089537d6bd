"""Chains that hold all CUDA code of the functions of entries, for `kernels.py` to compile."""

import warnings
from contextlib import suppress
from itertools import product

import numpy as np
import scipy.special

import graphmgpu as gm
from graphmgpu.arrays._cuda_code import _KINDS
from graphmgpu.backends._cuda._elementwise._source import Chain, Link
from graphmgpu.backends._expression import Code
from graphmgpu.graph._layers import plan_of

DTYPES = (*map(np.dtype, "?bBhHiIlLefdFD"),)
UFUNCS = [getattr(np, name, None) or getattr(scipy.special, name) for name in [*_KINDS]]


def assigned(x, part):
    setattr(x := x.copy(), part, 1)
    return x


def masked(x):
    (x := x.copy())[x == 0] = 1
    return x


FUNCTIONS = [
    *(lambda x, f=f: f(*[x] * f.nin) for f in UFUNCS),
    *(lambda x, dtype=dtype: x.astype(dtype) for dtype in DTYPES),
    *(np.fix, np.iscomplex, np.isreal, np.isneginf, np.isposinf, np.nan_to_num, np.triu, masked),
    *(np.real, np.imag, np.diagflat, lambda x: x.round(2), lambda x: x.round(-1)),
    *(lambda x: x.clip(0, 1), lambda x: np.isclose(x, x), lambda x: np.where(x, x, 0)),
    *(lambda x: assigned(x, "real"), lambda x: assigned(x, "imag"), lambda x: np.ldexp(x, 2)),
]
REDUCTIONS = (
    np.sum,
    np.prod,
    np.max,
    np.min,
    np.any,
    np.all,
    np.nanmax,
    np.mean,
    np.nanmean,
    np.nanvar,
)


def operations(functions, dtype):
    """The keywords of each elementwise operation of those functions that NumPy has for a dtype."""
    x = gm.wait(gm.asarray(np.ones((2, 2), dtype)).rechunk(1))
    for function in functions:
        with suppress(TypeError), warnings.catch_warnings(action="ignore"):
            function(np.ones((2, 2), dtype))
            results = function(x)
            for result in results if isinstance(results, tuple) else [results]:
                nodes = plan_of(result).nodes
                yield from (y.keywords for y in nodes if "terms" in getattr(y, "keywords", ()))


def link(term, *dtypes):
    return Link(term.on_device, term.dtype, (*map(DTYPES.index, dtypes),))


def chains(dtypes=DTYPES):
    """One chain has the code of all functions. Each reduction needs a chain of its own."""
    found = (each for dtype in DTYPES for each in operations(FUNCTIONS, dtype))
    terms = [x for each in found for x in each["terms"] if isinstance(x.on_device, Code)]
    links = dict.fromkeys(link(x, *x.on_device.inputs) for x in terms)
    yield Chain((*links,), None, DTYPES, DTYPES[0], (2, 1))
    folds = {}
    for dtype in dtypes:
        for each in operations(REDUCTIONS, dtype):
            if reduction := each["reduction"]:
                for term, finish in product(
                    (each["terms"][-1], reduction.combine), {None, reduction.finish}
                ):
                    fold, result = term.on_device, (finish or term).dtype
                    count = fold.fields if fold.merges_parts else len(term.inputs)
                    finish = finish and Link(finish.on_device, result, finish.inputs)
                    last = link(term, *[dtype] * count)
                    folds[Chain((last,), finish, DTYPES, result, (1, 2))] = None
    yield from folds
