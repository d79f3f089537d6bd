"""Values that several programs share, such as the analysed parts of a sparse triangle."""

from collections.abc import Callable
from typing import Any

from graphmgpu.program._program import Program
from graphmgpu.program._steps import Kept, Value


class KeptValues:
    """With `kept`, a value is made once and stays on its worker, and dask makes those of a lost
    worker again. Otherwise it is a call of each program that needs it.
    """

    def __init__(self, kept: bool) -> None:
        self.kept, self._kept = kept, dict[Value, object]()

    def _argument(self, p: Program, value: Value, call: Callable[[Program], Any]) -> Value | Kept:
        """The value is for the rank at its end. `call` gives its kernel, with the arguments."""

        def add(p: Program) -> Value:
            if value not in p.verifier.values:
                p.call(value, *call(p), owner=value.at[-1])
            return value

        if self.kept and value not in self._kept:
            self._kept[value] = self._keep(add)
        return Kept(self._kept[value]) if self.kept else add(p)

    def _drop_values(self) -> None:
        """In a copy that is to get other values."""
        self._kept = {key: kept for key, kept in self._kept.items() if key.purpose != "values"}

    def _keep(self, add: Callable[[Program], Value]) -> object:
        raise NotImplementedError
