"""The parts of dask that graphmgpu looks for are those that the package uses."""

import ast
from importlib import import_module
from pathlib import Path

import pytest
from distributed import Nanny
from distributed.batched import BatchedSend
from distributed.worker_state_machine import WorkerState

from graphmgpu.runtime.dask import _versions

LISTED = [
    (module, name) for module, names in _versions._PRIVATE_PARTS.items() for name in names.split()
]
PYTHONS_OWN = {"_asdict", "_exit", "_fields", "_getframe", "_replace"}


def nodes(folder):
    return [
        node
        for path in folder.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
    ]


def is_of_self(node):
    return isinstance(node.value, ast.Name) and node.value.id == "self"


def is_vars(node):
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "vars"


def is_dasks_class(name):
    modules = map(import_module, _versions._PRIVATE_PARTS)
    return name[0].isupper() and any(hasattr(module, name) for module in modules)


def test_every_private_or_replaced_attribute_is_listed():
    used, ours = set(), set()
    for node in nodes(Path(_versions.__file__).parent):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                ours.add(name)
            case ast.Attribute(_, name, ast.Store()) if is_of_self(node):
                ours.add(name)
            case ast.Attribute(ast.Name(owner), name, ast.Store()) if is_dasks_class(owner):
                used.add((name, True))
            case ast.Attribute(_, name) if name.startswith("_") and not name.endswith("__"):
                used.add((name, False))
            case ast.Subscript(owner, ast.Constant(name), ast.Store()) if is_vars(owner):
                used.add((name, True))
            case ast.Call(ast.Attribute(owner, "update"), _, replaced) if is_vars(owner):
                used.update((each.arg, True) for each in replaced)
    dasks = {name for name, replaced in used if replaced or name not in ours} - PYTHONS_OWN
    assert {"_transitions", "gather_dep", "listen", "AsyncProcess"} <= dasks
    assert dasks <= {path.rpartition(".")[2] for _, path in LISTED}


@pytest.mark.parametrize(("owner", "name"), [(WorkerState, "_transitions"), (Nanny, "kill")])
def test_a_method_that_dask_has_dropped_but_still_names(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=rf"{owner.__name__}\.{name}, which dask"):
        _versions.require_private_parts()


def test_an_attribute_that_only_instances_have(monkeypatch):
    assert _versions._exists("distributed.batched", "BatchedSend().interval")
    assert not _versions._exists("distributed.batched", "BatchedSend().renamed")
    monkeypatch.setattr(BatchedSend, "__init__", lambda self: None)  # as another library may
    _versions.require_private_parts()
