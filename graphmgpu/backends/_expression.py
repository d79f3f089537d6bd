"""A chain of functions of each entry, with a reduction at its end if there is one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphmgpu.program._dtypes import DType
from graphmgpu.program._steps import Shape

#: A block of a GPU's threads that shares a sum with other blocks takes at least so many entries.
FEWEST_ENTRIES = 256
#: What such a block leaves for the second pass of the reduction takes at most so many bytes.
STATE_BYTES = 64


class Code(NamedTuple):
    """A function of entries in CUDA C++, in the form that CuPy's ufuncs have."""

    #: The name of one of CuPy's ufuncs, or else statements that assign out0 from in0, in1, ...
    text: str
    inputs: tuple[DType, ...]  # the arguments are converted to these
    output: int = 0  # which result of a ufunc is wanted
    result: DType | None = None  # that of out0 in the statements, if not the term's


class Fold(NamedTuple):
    """A reduction in CUDA C++."""

    axes: tuple[int, ...]
    #: The name of CuPy's ufunc that merges two values. If the reduction has several `fields`, the
    #: name of the struct in entries.cuh that holds them.
    name: str
    fields: int = 0
    merges_parts: bool = False  # its input is the stacked fields of earlier results


class Term(NamedTuple):
    """A function of numbers and of arrays that broadcast. Its result is converted to `dtype`."""

    on_host: Callable[..., Any]
    #: The same for a GPU. Without it, the worker computes device tiles on its host.
    on_device: Code | Fold | None
    dtype: DType
    #: The places of its arguments among those of the call. ~k stands for the result of term k.
    inputs: tuple[int, ...]
    errors: tuple[tuple[str, Any], ...] = (("all", "ignore"),)  # for `numpy.errstate`
    #: It prepares a table each time that it is called, so it takes whole tiles and is not fused.
    has_table: bool = False
    #: It need not warn as NumPy does, so a GPU may compute it for tiles in host memory too.
    may_stream: bool = False


class Expression(NamedTuple):
    """The last term gives the tile. A GPU keeps the other terms in registers, and the host computes
    them band by band, in a few buffers.
    """

    terms: tuple[Term, ...]
    band: int  # the most entries in a band
    #: If the last term is a reduction, the shape of the tiles that it reduces.
    reduced: Shape | None = None
    #: Makes the tile from the reduction's result. Among its inputs, ~k stands for field k of that.
    finish: Term | None = None

    @property
    def runs_on_device(self) -> bool:
        return all(term.on_device for term in self.terms)

    @property
    def kept(self) -> set[int]:
        """The terms of which the host makes a whole tile."""
        if self.reduced is None:
            return {len(self.terms) - 1}
        return {~at for at in self.terms[-1].inputs if at < 0}

    def buffers(self) -> tuple[dict[int, int], list[DType]]:
        """For each other term the number of its buffer, and for each buffer its dtype."""
        last_reader = {~at: k for k, term in enumerate(self.terms) for at in term.inputs}
        numbers, dtypes, busy_until, kept = dict[int, int](), list[DType](), list[int](), self.kept
        for k, term in enumerate(self.terms[:-1]):
            if k not in kept:
                free = (at for at, x in enumerate(dtypes) if x == term.dtype and busy_until[at] < k)
                if (number := next(free, len(dtypes))) == len(dtypes):
                    dtypes.append(term.dtype)
                    busy_until.append(k)
                numbers[k], busy_until[number] = number, last_reader[k]
        return numbers, dtypes
