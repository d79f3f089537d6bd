"""A dask array that stands for another, which may be exchanged."""

from collections.abc import Callable
from copy import copy
from operator import attrgetter
from typing import Any

import dask.array as da

_ATTRIBUTES = "name _name chunks _chunks _meta numblocks npartitions _key_array"


class Forwarding(da.Array):
    """dask finds here the name and the chunks that `_variable.value` has now."""

    __slots__ = ("_variable",)

    _variable: Any

    def __dask_keys__(self) -> Any:
        return self._variable.value.__dask_keys__()


def forwarded(name: str, read: Callable[[Any], Any] | None = None) -> property:
    """`read` gives the attribute from the `Forwarding` array, unless it is that of the value."""

    def write(self: Forwarding, new: object) -> None:
        setattr(changed := copy(self._variable.value), name, new)
        self._variable.restate(changed)
        if name == "_name":  # the last that dask sets of the `out` of its own functions
            self._variable.assign(changed)

    return property(read or attrgetter(f"_variable.value.{name}"), write)


for _name in _ATTRIBUTES.split():
    setattr(Forwarding, _name, forwarded(_name))
