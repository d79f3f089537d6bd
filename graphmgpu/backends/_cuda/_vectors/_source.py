"""Writes the part of a loop's CUDA kernel that loops.cu leaves open."""

from collections.abc import Sequence
from functools import lru_cache

from graphmgpu.iterative._loops import SCALARS, Loop, Set, Stop, Term


def vectors_of(loop: Loop, with_product: bool) -> list[str]:
    """In the order of the kernel's pointers."""
    first = [loop.product.source, loop.product.target] if loop.product and with_product else []
    return [*dict.fromkeys([*first, *loop.read, *loop.written])]


def _code(term: Term, names: Sequence[str]) -> str:
    """A term with a vector in it has the type T, and any other the type S."""
    if term.kind in ("vector", "scalar", "number"):
        (value,) = term.parts
        return {"scalar": f"s[{value}]", "number": f"S({value})"}.get(term.kind) or (
            f"v{names.index(value)}"
        )
    parts = [_code(part, names) for part in term.parts]
    if term.kind == "dot":
        return "conjugate(S({})) * S({})".format(*parts)
    if term.kind == "one_norm":
        return f"S(size_of(S({parts[0]})))"
    left, right = (f"T({part})" if any(term.vectors()) else part for part in parts)
    return f"({left} {term.kind} {right})"


def _ending(statement: Set | Stop) -> str:
    if isinstance(statement, Set):
        return f"{_code(statement.target, ())} = {_code(statement.value, ())};"
    value, bound = (f"size_of({_code(term, ())})" for term in statement[1:])
    return f"if (!({value} > {bound})) {{ s[0] = S({statement.reason}); return; }}"


@lru_cache(1024)
def source_of(loop: Loop, with_product: bool) -> str:
    """A row's entries are all loaded before any is stored, so that the loads overlap."""
    names, made = vectors_of(loop, with_product), list[str]()
    first = {name: f"vectors[{names.index(name)}][row]" for name in loop.read}
    if loop.product and with_product:
        first[loop.product.target], made = "product", [loop.product.target]
    row = [f"T v{at} = {first.get(name, 'T(0)')};" for at, name in enumerate(names)]
    row += [f"{_code(target, names)} = {_code(value, names)};" for target, value in loop.updates]
    row += [f"sums[{at}] += {_code(each.value, names)};" for at, each in enumerate(loop.sums)]
    stored = map(names.index, dict.fromkeys([*made, *loop.written]))
    row += [f"vectors[{at}][row] = v{at};" for at in stored]
    end = [f"{_code(each.target, ())} = sums[{at}];" for at, each in enumerate(loop.sums)]
    end += map(_ending, loop.ending)
    lines = (
        f"#define WITH_PRODUCT {int(with_product)}",
        f"constexpr int SCALARS = {SCALARS}, VECTORS = {len(names)}, SUMS = {len(loop.sums)};",
        f"constexpr bool ENDS = {'true' if end else 'false'};",
        "__device__ __forceinline__ void update_row(",
        "    T* const (&vectors)[VECTORS], Offset row, T product, const S* s, S* sums) {",
        *row,
        "}",
        "__device__ __forceinline__ void end_loop(S* s, const S* sums) {",
        *end,
        "}",
    )
    return "\n".join(lines) + "\n"
