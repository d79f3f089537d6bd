"""What is timed."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Case:
    """matmul: n by n times n by `width`. solve: a lower triangle of order n with `width`
    right-hand sides. tall: x.T @ x for an n by `width` matrix x.
    """

    kind: Literal["matmul", "solve", "tall"]
    dtype: str
    n: int
    width: int

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        b = {"b": (self.n, self.width)}
        return b if self.kind == "tall" else {"a": (self.n, self.n), **b}

    @property
    def result_shape(self) -> tuple[int, int]:
        return (self.width if self.kind == "tall" else self.n, self.width)

    @property
    def flops(self) -> int:
        entries = self.result_shape[0] * self.width
        per_entry = self.n if self.kind == "solve" else 2 * self.n
        return entries * per_entry * (4 if np.dtype(self.dtype).kind == "c" else 1)

    def shrunk(self, factor: int) -> "Case":
        return replace(self, n=self.n // factor, width=max(1, self.width // factor))

    def __str__(self) -> str:
        if self.kind == "tall":
            return f"`x.T @ x`, {self.dtype}, {self.n} by {self.width}"
        sides = ", one right-hand side" if self.width == 1 else ""
        return f"{self.kind}, {self.dtype}, n = {self.n}{sides}"


CASES = [
    Case("matmul", "float64", 32768, 32768),
    Case("matmul", "float64", 16384, 16384),
    Case("solve", "float64", 32768, 32768),
    Case("matmul", "float32", 32768, 32768),
    Case("solve", "float32", 32768, 32768),
    Case("matmul", "complex128", 16384, 16384),
    Case("solve", "complex128", 16384, 16384),
    Case("solve", "float64", 32768, 1),
    Case("tall", "float64", 2**22, 512),
]
