"""The steps of a solver as data: statements on vectors and scalars, grouped into loops.

A *loop* goes once over the rows of some vectors. It may begin with a product, it updates vectors
and sums up dot products, and it ends with arithmetic on scalars. A GPU runs it as one CUDA kernel.
The scalars lie in one array on the device, so no loop has to wait for the host.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partialmethod
from typing import Any, NamedTuple

#: The length of the array of scalars. Its first is 0, or the reason for which the loops have
#: stopped. From then on they change nothing.
SCALARS = 16


@dataclass(frozen=True)
class Term:
    """A vector with its name, a scalar with its place, a number, or an operation on terms."""

    kind: str
    parts: tuple[Any, ...]

    def _with(self, kind: str, other: "Term | int") -> "Term":
        return Term(kind, (self, other if isinstance(other, Term) else Term("number", (other,))))

    __add__, __sub__ = partialmethod(_with, "+"), partialmethod(_with, "-")
    __mul__, __truediv__ = partialmethod(_with, "*"), partialmethod(_with, "/")

    def set(self, value: "Term | Product") -> "Statement":
        if isinstance(value, Product):
            return value._replace(target=self.parts[0])
        return Set(self, value)

    def vectors(self) -> Iterator[str]:
        if self.kind == "vector":
            yield self.parts[0]
        for part in self.parts:
            yield from part.vectors() if isinstance(part, Term) else ()


def vector(name: str) -> Term:
    return Term("vector", (name,))


def scalar(place: int) -> Term:
    return Term("scalar", (place,))


def dot(u: Term, v: Term) -> Term:
    """u^H v."""
    return Term("dot", (u, v))


def one_norm(v: Term) -> Term:
    return Term("one_norm", (v,))


class Set(NamedTuple):
    target: Term
    value: Term


class Product(NamedTuple):
    """With the matrix "A", or with the preconditioner "M"."""

    matrix: str
    source: str
    target: str = ""


class Stop(NamedTuple):
    """Stop for this reason, unless |value| > |bound|. So a NaN stops the loops too."""

    reason: int
    value: Term
    bound: Term = Term("number", (0,))


Statement = Set | Product | Stop


class Factor(NamedTuple):
    """The left side of a `Product`."""

    name: str

    def __matmul__(self, v: Term) -> Product:
        return Product(self.name, v.parts[0])


@dataclass(eq=False)
class Loop:
    product: Product | None = None
    updates: list[Set] = field(default_factory=list)
    sums: list[Set] = field(default_factory=list)
    ending: list[Set | Stop] = field(default_factory=list)

    @cached_property
    def written(self) -> list[str]:
        return [*dict.fromkeys(each.target.parts[0] for each in self.updates)]

    @cached_property
    def read(self) -> list[str]:
        """The vectors whose earlier values its updates and sums need, or the product's result."""
        read, written = dict[str, None](), set[str]()
        for target, value in *self.updates, *self.sums:
            read |= dict.fromkeys(name for name in value.vectors() if name not in written)
            written.update(target.vectors())
        return [*read]


@lru_cache(1024)
def with_product(loop: Loop | None, product: Product | None) -> Loop:
    """The statements of a loop, if there is one, after another product. Each call gives the same
    object, so that its kernel is written only once.
    """
    return Loop(product, loop.updates, loop.sums, loop.ending) if loop else Loop(product)


def fused(*statements: Statement) -> list[Loop]:
    """As few loops as keep the order of the statements."""
    loops, last_phase = list[Loop](), 3
    for each in statements:
        if isinstance(each, Product):
            loops.append(Loop(each))
            last_phase = -1
            continue
        is_update = isinstance(each, Set) and each.target.kind == "vector"
        is_sum = isinstance(each, Set) and each.value.kind in ("dot", "one_norm")
        phase = 0 if is_update else 1 if is_sum else 2
        # Other rows may still be reading the source of a product.
        source = loops and loops[-1].product and vector(loops[-1].product.source)
        if phase < last_phase or each[0] == source:
            loops.append(Loop())
        lists: Any = loops[-1].updates, loops[-1].sums, loops[-1].ending
        lists[last_phase := phase].append(each)
    return loops


class Orthogonalize(NamedTuple):
    """Makes the basis vector after `column` orthogonal to all before it. `_gmres` says how."""

    column: int


def basis_vector(column: int) -> str:
    return f"u{column}"
