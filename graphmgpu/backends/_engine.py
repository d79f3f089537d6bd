"""The product engine, which multiplies the blocks of every tile program on one device."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from graphmgpu.program._dtypes import DType, Scalar

if TYPE_CHECKING:
    from graphmgpu.backends._base import Stream

#: A triangle is multiplied in bands of rows. Thick ones waste more of the other triangle, and thin
#: ones leave a GPU idle.
_BANDS, _THINNEST_BAND, _THICKEST_BAND = 8, 256, 1024


class ProductOperand(NamedTuple):
    """One side of a block product, on the device."""

    array: Any
    #: `derived(kind, make)` gives the array that `make` derives from this operand, such as a copy
    #: in another number format. The worker keeps it for later products while its budget has room.
    derived: Callable[[Hashable, Callable[[], Any]], Any] = lambda _, make: make()

    def part(self, rows: slice, columns: slice) -> "ProductOperand":
        place = rows.start, rows.stop, columns.start, columns.stop
        return ProductOperand(
            self.array[rows, columns], lambda kind, make: self.derived((place, kind), make)
        )


class Product(NamedTuple):
    """c = alpha * a @ b + beta * c. A beta of 0 ignores what c held."""

    alpha: Scalar
    a: ProductOperand
    b: ProductOperand
    beta: Scalar
    c: Any
    upper: bool = False  # only the entries of c on and above its diagonal are needed
    normwise: bool = False  # as in the step `Gemm`

    def part(self, i: slice, j: slice, k: slice) -> "Product":
        """One block's product. That of the first inner slice must be made before the others."""
        operands, upper = (self.a.part(i, k), self.b.part(k, j)), self.upper and i.start == j.start
        beta = 1 if k.start else self.beta
        return Product(self.alpha, *operands, beta, self.c[i, j], upper, self.normwise)

    @property
    def is_normwise(self) -> bool:
        """Whether its step allows that. Norms would not keep a small complex part accurate."""
        return self.normwise and self.c.dtype.kind != "c"

    @property
    def flops(self) -> int:
        entries = 2 * self.c.size - (min(self.c.shape) ** 2 if self.upper else 0)
        return int(entries * len(self.b.array) * (4 if self.c.dtype.kind == "c" else 1))


class Room(NamedTuple):
    """What a task offers an engine that wants a workspace."""

    size: int  # the most bytes that it may take
    #: Allocates within the budget. The engine must `keep` an array that queued kernels still use.
    empty: Callable[[tuple[int, ...], DType], Any]
    keep: Callable[[object], None]  # holds something until the task's kernels have run
    planned: int = 0  # the bytes that serve all of the task's products, if the plan knows them


class Engine:
    """Multiplies in the dtype's own arithmetic, through BLAS. Other engines are subclasses."""

    #: Whether int8 operands may come as they are, and not in the dtype of the product.
    takes_int8 = False

    def multiply(self, stream: "Stream", product: Product) -> Counter[str]:
        """An engine that emulates returns its flops, under `EMULATED` or the reason against it."""
        alpha, a, b, beta, c, upper, _ = product
        if upper:
            step = min(max(_THINNEST_BAND, c.shape[1] // _BANDS), _THICKEST_BAND)
            for top in range(0, len(c), step):
                rows = slice(top, top + step)
                stream.gemm(alpha, a.array[rows], b.array[:, top:], beta, c[rows, top:])
        else:
            stream.gemm(alpha, a.array, b.array, beta, c)
        return Counter()

    def pays(self, stream: "Stream", m: int, n: int, k: int, dtype: DType, upper: bool) -> bool:
        """Whether it is to make such a product by other means than BLAS."""
        return False
