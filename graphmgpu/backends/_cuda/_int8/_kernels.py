"""Compiling the kernels in the .cu files beside this one. Their arguments are Python's numbers."""

from functools import cache, partial
from importlib.resources import files
from math import prod
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, nvrtc

from graphmgpu.backends._base import HostArray
from graphmgpu.backends._cuda._compiling import side_by_side
from graphmgpu.backends._int8._guard import room_of
from graphmgpu.backends._int8._residues import (
    BASE,
    Moduli,
    digits_of,
    moduli_for,
    part_weights,
    root_of_minus_one,
    weights_of,
)
from graphmgpu.backends._int8._strassen import scheme_of
from graphmgpu.backends._user_cache import cached
from graphmgpu.program._blocking import MOST_LEVELS
from graphmgpu.program._dtypes import DType
from graphmgpu.program._emulation import usual_moduli

#: Four stages of three blocks, their barriers, and room to align them.
HOPPER_SHARED_BYTES = 4 * 3 * 128**2 + 64 + 1024
_MOST_DIGITS = 4


def _digit_values(modulus: int, is_complex: bool) -> list[int]:
    """For each plane of a modulus, four bytes: what the low and the high digit of a real part count
    for, and those of an imaginary part.
    """
    roots = [root := root_of_minus_one(modulus), -root] if is_complex else [0]
    values = ([x % modulus for x in (1, BASE, r, r * BASE)] for r in roots)
    return [int.from_bytes(each, "little") for each in values]


def _weights(moduli: Moduli, is_complex: bool) -> HostArray:
    """By the number of moduli, the part of a complex number, the modulus and the digit."""
    table = np.zeros((len(moduli), 1 + is_complex, len(moduli), _MOST_DIGITS))
    for at, part in np.ndindex(table.shape[:2]):
        some = moduli[: at + 1]
        digits = digits_of(part_weights(some, part) if is_complex else weights_of(some), some)
        table[at, part, : at + 1, : len(digits)] = digits.T
    return table


def _strassen_terms() -> tuple[HostArray, HostArray]:
    """Of the sums of each operand's parts, and of the sums of products, by the number of levels."""

    def masks(sums: HostArray) -> HostArray:
        return np.asarray(np.stack([sums != 0, sums < 0], 1) @ (1 << np.arange(sums.shape[1])))

    operands = np.zeros((MOST_LEVELS + 1, 2, 7**MOST_LEVELS, 2), int)
    results = np.zeros((MOST_LEVELS + 1, 4**MOST_LEVELS, 2), int)
    for levels in range(MOST_LEVELS + 1):
        left, right, result = (table.reshape(len(table), -1) for table in scheme_of(levels))
        operands[levels, :, : len(left)] = masks(left), masks(right)
        results[levels, : 4**levels] = masks(result.T)
    return operands, results


@cache
def _tables(is_complex: bool) -> str:
    single, double = map(np.dtype, "FD" if is_complex else "fd")
    moduli, (operand_terms, result_terms) = moduli_for(double), _strassen_terms()
    firsts = [moduli[: at + 1] for at in range(len(moduli))]
    products = [digits_of([prod(some)], some)[:, 0] for some in firsts]
    tables: dict[str, Any] = {
        "unsigned MODULI": moduli,
        "int NEGATED_MODULI": [-m for m in moduli],
        "double INVERSES": [1 / m for m in moduli],
        "unsigned DIGIT_VALUES": [_digit_values(m, is_complex) for m in moduli],
        "unsigned BIASES": [2**30 // m * m for m in moduli],
        "unsigned RECIPROCALS": [-(-(2 ** _shift(m) << 32) // m) for m in moduli],
        "unsigned SHIFTS": [*map(_shift, moduli)],
        "unsigned SHORT_RECIPROCALS": [-(-(2**32) // m) for m in moduli],  # exact below 2**24
        "double ROOMS": [*map(room_of, firsts)],
        "double INVERSE_PRODUCTS": [1 / float(prod(some)) for some in firsts],
        "double PRODUCT_DIGITS": [np.pad(x, (0, _MOST_DIGITS - len(x))) for x in products],
        "double WEIGHTS": _weights(moduli, is_complex),
        "unsigned long long OPERAND_TERMS": operand_terms,
        "unsigned long long RESULT_TERMS": result_terms,
    }
    lines = [
        f"constexpr int PARTS = {1 + is_complex}, MOST = {len(moduli)};",
        f"constexpr int USUAL_SINGLE = {usual_moduli(single)};",
        f"constexpr int USUAL_DOUBLE = {usual_moduli(double)};",
    ]
    for name, table in tables.items():
        shape = "".join(f"[{extent}]" for extent in np.shape(table))
        values = ", ".join(map(str, np.ravel(table).tolist()))
        lines.append(f"__constant__ {name}{shape} = {{{values}}};")
    return "\n".join([*lines, ""])


def _shift(modulus: int) -> int:
    """A reciprocal with 32 and so many more bits gives exact quotients of numbers below 2**31."""
    return (modulus - 1).bit_length() - 1


def source(file: str, is_complex: bool) -> str:
    texts = (files(__package__).joinpath(name).read_text("utf-8") for name in ("common.cuh", file))
    return _tables(is_complex) + "".join(texts)


@cache
def _module(file: str, is_complex: bool, *instances: str) -> Any:
    code = source(file, is_complex)
    return cupy.RawModule(code=code, options=("--std=c++17",), name_expressions=instances)


def _real(dtype: DType) -> str:
    return "double" if dtype.char in "dD" else "float"


@cache
def converter(name: str, dtype: DType) -> Any:
    instances = (f"{each}<{_real(dtype)}>" for each in ("survey", "magnitudes", "residues"))
    module = _module("convert.cu", dtype.kind == "c", *instances)
    return module.get_function(f"{name}<{_real(dtype)}>")


@cache
def guard(name: str, is_complex: bool) -> Any:
    instances = "decide", "prove<false>", *["prove<true>"] * is_complex
    return _module("guard.cu", is_complex, *instances).get_function(name)


@cache
def reducer(is_complex: bool) -> Any:
    return _module("reduce.cu", is_complex, "reduce").get_function("reduce")


@cache
def joiner(dtype: DType, count: int) -> Any:
    digits = len(digits_of([0], moduli_for(dtype)[:count]))
    instance = f"join<{_real(dtype)}, {count}, {digits}>"
    return _module("join.cu", dtype.kind == "c", instance).get_function(instance)


def hopper_binary(is_complex: bool) -> bytes:
    """`cupy.RawModule` cannot compile for the instructions that only one architecture has."""
    program = nvrtc.createProgram(source("hopper.cu", is_complex), "hopper.cu", (), ())
    try:
        nvrtc.compileProgram(program, ("--std=c++17", "-arch=sm_90a", "-w"))
        return bytes(nvrtc.getCUBIN(program))
    finally:
        nvrtc.destroyProgram(program)


@cupy.memoize(for_each_device=True)  # type: ignore[untyped-decorator]
def hopper_products(is_complex: bool) -> Any:
    module = cupy.cuda.Module()
    key = source("hopper.cu", is_complex), nvrtc.getVersion()
    module.load(cached("kernel", key, lambda: hopper_binary(is_complex)))
    kernel = module.get_function("hopper_products")
    attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.funcSetAttribute(kernel.ptr, attribute, HOPPER_SHARED_BYTES)
    return kernel


@cupy.memoize(for_each_device=True)  # type: ignore[untyped-decorator]
def compile_usual(dtype: DType, on_hopper: bool) -> None:
    """The kernels that most products take. Measuring a GPU's speeds takes the real product's."""
    kinds = {False, dtype.kind == "c"} if on_hopper else ()
    side_by_side(
        partial(converter, "survey", dtype),
        partial(guard, "decide", dtype.kind == "c"),
        partial(joiner, dtype, usual_moduli(dtype)),
        *(partial(hopper_products, is_complex) for is_complex in kinds),
    )
