"""Writes the CUDA source of a chain. The code of each ufunc is CuPy's own."""

from importlib import import_module
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np

from graphmgpu.backends._cuda._kernels import c_type
from graphmgpu.backends._expression import Code, Fold
from graphmgpu.program._dtypes import DType

#: Without contraction into fused multiply-adds, a chain rounds as its functions do one by one.
OPTIONS = "--std=c++17", "--fmad=false"


class Link(NamedTuple):
    """What a GPU needs of a term."""

    code: Code | Fold
    dtype: DType
    inputs: tuple[int, ...]


class Chain(NamedTuple):
    """All that the source depends on."""

    links: tuple[Link, ...]
    finish: Link | None
    #: The dtype of each argument that is an array, and None for each number.
    arguments: tuple[DType | None, ...]
    result: DType
    axes: tuple[int, int]  # how many are kept, and how many are looped over

    def numbers(self) -> dict[int, DType]:
        """Each number is passed in the dtype in which its link takes it."""
        return {
            at: dtype
            for code, _, inputs in filter(None, (*self.links, self.finish))
            if isinstance(code, Code)
            for at, dtype in zip(inputs, code.inputs, strict=True)
            if at >= 0 and self.arguments[at] is None
        }


def source_of(chain: Chain) -> str:
    writer, numbers, (*links, last) = _Writer(), chain.numbers(), chain.links
    arrays = [at for at, dtype in enumerate(chain.arguments) if dtype is not None]
    values = {
        **{
            at: f"position.in<{c_type(chain.arguments[at])}>(arguments.arrays[{k}])"  # type: ignore[arg-type]
            for k, at in enumerate(arrays)
        },
        **{
            at: f"number<{c_type(dtype)}>(arguments.numbers[{k}])"
            for k, (at, dtype) in enumerate(numbers.items())
        },
    }
    for k, link in enumerate(links):
        values[~k] = writer.call(link, [*map(_name, link.inputs)])
    ending = _ending(writer, chain, values)
    statements = "".join(f"  const auto {_name(at)} = {value};\n" for at, value in values.items())
    generated = f"""
{writer.text()}
{ending.definitions}
__device__ __forceinline__ State chain(const Arguments& arguments, const Position& position) {{
{statements}  return {ending.state};
}}
__device__ void store(const Arguments& arguments, const Position& position, Index kept,
                      State state) {{
  using Result = {c_type(chain.result)};
  Result* result = &position.in<Result>(arguments.arrays[ARRAYS - 1]);
  {ending.store}
}}
"""
    counts = *chain.axes, len(arrays) + 1, max(len(numbers), 1)
    names = "KEPT_AXES", "LOOPED_AXES", "ARRAYS", "NUMBERS"
    headers = "carray", "complex", *["float16"] * ("float16" in generated)
    return "\n".join(
        [
            *(f"#include <cupy/{name}.cuh>" for name in headers),
            *(f"constexpr int {name} = {n};" for name, n in zip(names, counts, strict=True)),
            *["#define FOLDS"] * isinstance(last.code, Fold),
            _read("entries.cuh"),
            generated,
            _read("kernels.cu"),
        ]
    )


def _name(at: int) -> str:
    return f"argument{at}" if at >= 0 else f"term{~at}"


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


class _Ending(NamedTuple):
    definitions: str  # of State, and of merge
    state: str  # the expression that makes a State of the last link's inputs
    store: str  # the statements that write a State to `result`


def _ending(writer: "_Writer", chain: Chain, values: dict[int, str]) -> _Ending:
    (code, dtype, inputs), finish = chain.links[-1], chain.finish
    state, names, fields = c_type(dtype), [*map(_name, inputs)], ["state"]
    if isinstance(code, Code):
        made, merged = writer.call(chain.links[-1], names), None
    elif code.fields:
        converted = ", ".join(f"convert<{state}>({name})" for name in names)
        made = f"State::{'from' if code.merges_parts else 'of'}({converted})"
        state, merged = f"{code.name}<{state}>", "a.with(b)"
        fields = [f"state.field({at})" for at in range(code.fields)]
    else:
        made = f"convert<{state}>({names[0]})"
        merged = writer.call(Link(Code(code.name, (dtype, dtype)), dtype, ()), "ab")
    if finish:
        fields = [
            writer.call(finish, [values[at] if at >= 0 else fields[~at] for at in finish.inputs])
        ]
    merge = f"__device__ State merge(State a, State b) {{ return {merged}; }}" if merged else ""
    stores = (f"result[{at} * kept] = convert<Result>({x});" for at, x in enumerate(fields))
    return _Ending(f"using State = {state};\n{merge}", made, " ".join(stores))


class _Writer:
    """Collects a C++ function for each distinct function of entries."""

    def __init__(self) -> None:
        self._preambles: dict[str, None] = {}
        self._names: dict[tuple[str, str], str] = {}

    def call(self, link: Link, arguments: Any) -> str:
        """The expression that applies a link to the expressions of its arguments."""
        assert isinstance(link.code, Code)
        text, given, output, result = link.code
        inputs, outputs = given, (link.dtype if result is None else result,)
        if text.isidentifier():
            ufunc = getattr(cupy, text, None) or getattr(import_module("cupyx.scipy.special"), text)
            # As CuPy does, take the first version to which the arguments convert without loss.
            op = next(op for op in ufunc._ops.ops if all(map(np.can_cast, given, op.in_types)))
            text, inputs, outputs = op.routine, op.in_types, op.out_types
            self._preambles[ufunc._preamble] = None
        ins = {f"in{at}": c_type(np.dtype(dtype)) for at, dtype in enumerate(inputs)}
        outs = {f"out{at}": c_type(np.dtype(dtype)) for at, dtype in enumerate(outputs)}
        lines = [
            *(f"using {name}_type = {kind};" for name, kind in (ins | outs).items()),
            *(f"{kind} {name};" for name, kind in outs.items()),
            f"{{ {text}; }}",
            f"return convert<{c_type(link.dtype)}>(out{output});",
        ]
        parameters = ", ".join(f"const {kind} {name}" for name, kind in ins.items())
        key = parameters, "\n  ".join(lines)
        function = self._names.setdefault(key, f"function{len(self._names)}")
        triples = zip(ins.values(), map(c_type, given), arguments, strict=True)
        return f"{function}({', '.join(f'convert<{a}>(convert<{b}>({x}))' for a, b, x in triples)})"

    def text(self) -> str:
        functions = (
            f"__device__ auto {name}({parameters}) {{\n  {body}\n}}"
            for (parameters, body), name in self._names.items()
        )
        return "\n".join([*self._preambles, *functions])
