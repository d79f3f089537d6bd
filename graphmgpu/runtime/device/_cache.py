"""What a device keeps between tasks, and can make again: sparse matrices and their analyses, and
what a product engine has derived from its operands.
"""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary, finalize

from graphmgpu.backends._notices import warn_once


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_Sized)


class Cache:
    """An item stays for as long as its label lives, which dask holds as a task's result. If the
    device runs out of memory, the item that was used the longest ago goes first.
    """

    def __init__(self) -> None:
        self._items: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        #: Held from `get` until a queue has the item. Memory that a task holds outside a queue
        #: could be neither dropped nor waited for.
        self.lock = Lock()
        self._lock = Lock()
        self._derived: dict[tuple[int, Hashable], Any] = {}
        self.made = 0

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(item.nbytes for item in (*self._items.values(), *self._derived.values()))

    def get(self, label: object, make: Callable[[], T]) -> T:
        item: T | None = self._items.get(label)
        if item is None:
            item = make()
            with self._lock:
                self._items[label] = item
                self.made += 1
        self.touch(label)
        return item

    def derived(self, origin: object, kind: Hashable, make: Callable[[], T]) -> T:
        """Such an array stays while its origin lives, and is the first to go if room is needed."""
        key = id(origin), kind  # arrays cannot be hashed
        array: T | None = self._derived.pop(key, None)
        if array is None:
            array = make()
            finalize(origin, self._derived.pop, key, None).atexit = False
        self._derived[key] = array
        return array

    def drop_derived(self) -> bool:
        oldest = next(iter([*self._derived]), None)
        return oldest is not None and self._derived.pop(oldest, None) is not None

    def touch(self, label: object) -> None:
        with self._lock:
            if label in self._items:
                self._items[label] = self._items.pop(label)

    def drop_one(self) -> bool:
        with self._lock:
            label = next(iter(self._items), None)
            if label is None:
                return False
            del self._items[label]
        warn_once(
            "cache",
            "a worker dropped part of a sparse factor or matrix to make room, and must take it in "
            "again for its next use; raise memory.device or add workers",
        )
        return True
