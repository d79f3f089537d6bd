"""Compiling the kernels in the .cu files beside this one. Their arguments are Python's numbers."""

from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, nvrtc

from graphmgpu.backends._int8._guard import room_of
from graphmgpu.backends._int8._residues import BASE, MODULI, digits_of, product_of_moduli
from graphmgpu.backends._user_cache import cached
from graphmgpu.program._dtypes import DType
from graphmgpu.program._emulation import usual_moduli

#: Four stages of three blocks, their barriers, and room to align them.
HOPPER_SHARED_BYTES = 4 * 3 * 128**2 + 64 + 1024


@cache
def _tables() -> str:
    most = len(MODULI)
    products, weights = np.zeros((most, 4)), np.zeros((most, most, 4))
    for at in range(most):
        product, weight = digits_of(at + 1)
        products[at, : len(product)], weights[at, : at + 1, : len(product)] = product, weight.T
    wholes = np.array([float(product_of_moduli(at + 1)) for at in range(most)])
    tables = {
        "unsigned MODULI": MODULI,
        "double INVERSES": [1 / m for m in MODULI],
        "unsigned BASE_RESIDUES": [BASE % m for m in MODULI],
        "unsigned BIASES": [2**30 // m * m for m in MODULI],
        "unsigned RECIPROCALS": [-(-(2**39) // m) for m in MODULI],  # exact below 2**31
        "double ROOMS": [room_of(at + 1) for at in range(most)],
        "double PRODUCTS": wholes,
        "double INVERSE_PRODUCTS": 1 / wholes,
        "double PRODUCT_DIGITS": products,
        "double WEIGHTS": weights,
    }
    single, double = (usual_moduli(np.dtype(code)) for code in "fd")
    lines = [f"constexpr int MOST = {most}, USUAL_SINGLE = {single}, USUAL_DOUBLE = {double};"]
    for name, table in tables.items():
        shape = "".join(f"[{extent}]" for extent in np.shape(table))
        values = ", ".join(map(str, np.ravel(table).tolist()))
        lines.append(f"__constant__ {name}{shape} = {{{values}}};")
    return "\n".join([*lines, ""])


def source(file: str) -> str:
    texts = (files(__package__).joinpath(name).read_text("utf-8") for name in ("common.cuh", file))
    return _tables() + "".join(texts)


@cache
def _module(file: str, *instances: str) -> Any:
    return cupy.RawModule(code=source(file), options=("--std=c++17",), name_expressions=instances)


def _types(dtype: DType) -> str:
    return f"{'double' if dtype.char in 'dD' else 'float'}, {2 if dtype.kind == 'c' else 1}"


@cache
def converter(name: str, dtype: DType) -> Any:
    instances = (f"{each}<{_types(dtype)}>" for each in ("survey", "magnitudes", "residues"))
    return _module("convert.cu", *instances).get_function(f"{name}<{_types(dtype)}>")


@cache
def guard(name: str) -> Any:
    return _module("guard.cu", "prove<1>", "prove<2>", "decide").get_function(name)


@cache
def reducer() -> Any:
    return _module("reduce.cu", "reduce").get_function("reduce")


@cache
def joiner(dtype: DType, count: int) -> Any:
    instance = f"join<{_types(dtype)}, {max(2, len(digits_of(count).product))}>"
    return _module("join.cu", instance).get_function(instance)


def hopper_binary() -> bytes:
    """`cupy.RawModule` cannot compile for the instructions that only one architecture has."""
    program = nvrtc.createProgram(source("hopper.cu"), "hopper.cu", (), ())
    try:
        nvrtc.compileProgram(program, ("--std=c++17", "-arch=sm_90a", "-w"))
        return bytes(nvrtc.getCUBIN(program))
    finally:
        nvrtc.destroyProgram(program)


@cupy.memoize(for_each_device=True)  # type: ignore[untyped-decorator]
def hopper_products() -> Any:
    module = cupy.cuda.Module()
    module.load(cached("kernel", (source("hopper.cu"), nvrtc.getVersion()), hopper_binary))
    kernel = module.get_function("hopper_products")
    attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.funcSetAttribute(kernel.ptr, attribute, HOPPER_SHARED_BYTES)
    return kernel
