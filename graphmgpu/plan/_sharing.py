"""The pass that makes equal operations one node, so that one `dask.compute` runs them once.

Names that followed from the operands would do that too. But a call could then be given a result
that was persisted long ago, from a file that has changed since. So an operation is shared only
with a lazy result that still exists.
"""

from collections.abc import Hashable
from functools import partial
from types import CodeType, FunctionType
from weakref import WeakValueDictionary

import numpy as np

from graphmgpu.backends._expression import Code, Fold
from graphmgpu.plan._data import Chunked, Embedded, Generated, InPlace
from graphmgpu.plan._nodes import Foreign, Operation
from graphmgpu.program._operand import Operand
from graphmgpu.program._program import Options
from graphmgpu.runtime.dask._warnings import THIS_PROCESS

_COMPARABLE = {
    type(None),
    bool,
    int,
    range,
    Options,
    Code,
    Fold,
    CodeType,
    np.ufunc,
    type(np.where),
}

_in_use: WeakValueDictionary[Hashable, Operation] = WeakValueDictionary()


class _Unlike:
    """An argument that may give another result each time, as a user's function may."""


def shared(operation: Operation) -> tuple[Operation, Hashable]:
    """This operation or an equal one, and its signature."""
    data: list[Hashable] = []
    if (signature := signature_of(operation, data)) and not operation.annotations:
        waits = _signature((*operation.checks, operation.branch), data)
        operation = _in_use.setdefault((operation.label, signature, waits, *data), operation)
    return operation, signature


def signature_of(operation: Operation, data: list[Hashable]) -> Hashable:
    """All that an operation's tile program depends on, or None if no other can have the same."""
    call = operation.options, operation.algorithm, *operation.arguments, *operation.keywords.items()
    signature = _signature(call, data)
    return None if _Unlike in data else signature


def _signature(value: object, data: list[Hashable]) -> Hashable:
    """What an argument is, apart from the entries of operands. Their identities go to `data`."""
    if (kind := type(value)) in _COMPARABLE:
        return kind, value
    if isinstance(value, tuple):
        return tuple([_signature(each, data) for each in value])
    if isinstance(value, str):
        if value is THIS_PROCESS:  # the operation may warn, and each call is owed its own warning
            data.append(object())
        return value
    if isinstance(value, Operand):
        data.append(identity_of(value.data))
        layout = value.stored_shape, value.stored_chunks, value.axes, value.conjugated
        return value.dtype, value.on_device, value.held, value.lazy, layout
    if isinstance(value, np.dtype):
        return value.str
    if isinstance(value, float | complex | np.number | np.bool_):
        return kind.__name__, np.asarray(value).tobytes()  # 0.0 and -0.0 are equal, but differ
    if isinstance(value, partial):
        return _signature((value.func, value.args, *value.keywords.items()), data)
    is_ours = isinstance(value, FunctionType) and value.__module__.startswith("graphmgpu.")
    if is_ours and not getattr(value, "__closure__", None):
        return value
    data.append(_Unlike)
    return None


def identity_of(data: object) -> Hashable:
    """It is equal only for equal entries. An `id` is safe, as operations keep their operands."""
    if isinstance(data, Chunked):
        return data.name, data.node.identity if isinstance(data.node, Foreign) else None
    if isinstance(data, Generated) and data.definition is None:
        return repr(data.source)
    if isinstance(data, Embedded):
        return data.name or id(data.array)
    return data.snapshot or id(data.source) if isinstance(data, InPlace) else id(data)
