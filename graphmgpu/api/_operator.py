"""A SciPy `LinearOperator` that CuPy's solvers can use too."""

import sys
from collections.abc import Callable
from typing import Any

from scipy.sparse.linalg import LinearOperator

from graphmgpu.api._factors import Factors
from graphmgpu.backends._base import is_cupy
from graphmgpu.program._dtypes import DType

Apply = Callable[[Any], Any]


class Operator(LinearOperator):  # type: ignore[misc]
    """SciPy's methods turn their argument into a NumPy array. These pass a CuPy array by them."""

    def __init__(self, shape: tuple[int, int], dtype: DType, plain: Apply, adjoint: Apply) -> None:
        super().__init__(dtype, shape)
        self._plain, self._adjoined = plain, adjoint

    def _matmat(self, x: Any) -> Any:
        return self._plain(x)

    def _rmatmat(self, x: Any) -> Any:
        return self._adjoined(x)

    _matvec, _rmatvec = _matmat, _rmatmat

    def matvec(self, x: Any) -> Any:
        return self._plain(x) if is_cupy(x) else super().matvec(x)

    def rmatvec(self, x: Any) -> Any:
        return self._adjoined(x) if is_cupy(x) else super().rmatvec(x)

    def matmat(self, X: Any) -> Any:
        return self._plain(X) if is_cupy(X) else super().matmat(X)

    def rmatmat(self, X: Any) -> Any:
        return self._adjoined(X) if is_cupy(X) else super().rmatmat(X)

    def _adjoint(self) -> "Operator":
        return Operator(self.shape[::-1], self.dtype, self._adjoined, self._plain)

    def _transpose(self) -> "Operator":
        plain, adjoint = (_conjugated(each) for each in (self._adjoined, self._plain))
        return Operator(self.shape[::-1], self.dtype, plain, adjoint)

    def dot(self, x: Any) -> Any:
        if not isinstance(x, Operator):
            return self._plain(x) if is_cupy(x) else super().dot(x)
        product = super().dot(x)  # which checks the shapes
        return Operator(
            product.shape,
            product.dtype,
            lambda v: self._plain(x._plain(v)),
            lambda v: x._adjoined(self._adjoined(v)),
        )


def _conjugated(apply: Apply) -> Apply:
    return lambda x: apply(x.conj()).conj()


class Preconditioner(Operator):
    """What `preconditioner` returns. Its transposes follow `update` too."""

    def __init__(self, factors: Factors) -> None:
        # The functions must not refer to this object, or only a collection could free its memory.
        self._current = current = [factors]
        super().__init__(
            factors.shape,
            factors.dtype,
            lambda x: current[0].apply(x, adjoint=False),
            lambda x: current[0].apply(x, adjoint=True),
        )

    @property
    def factors(self) -> Factors:
        return self._current[0]

    def update(self, a: Any) -> None:
        """Factor a matrix with the same pattern. If that fails, the old factors stay."""
        self._current[0] = self.factors.updated(a)
        self.dtype = self.factors.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        """The pickle calls the public function, so it does not depend on how this is built."""
        return sys.modules["graphmgpu"].preconditioner, self.factors.arguments()
