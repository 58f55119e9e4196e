"""Objects that are just their fields, such as dataclasses, and what lies within them."""

from __future__ import annotations

import argparse
import collections
import copyreg
import dataclasses
import enum
import types
from collections.abc import Callable, Mapping
from typing import Any

from .._api.checkpoint import LazyTensor
from .._arrays import frameworks
from .._pickled.opaque import Opaque
from .._pickled.values import SCALARS, globals_in
from .stateful import PerRank, is_stateful

NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_CLOSED = (type, types.ModuleType, types.FunctionType, enum.Enum, Opaque, LazyTensor)
_PICKLING = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__getnewargs__")


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_record(value: Any) -> bool:
    kind = type(value)
    if is_named_tuple(value) or kind in NAMESPACES:
        return True
    if isinstance(value, (*_CLOSED, Mapping, list, tuple, set)):
        return False
    is_usual = all(getattr(kind, name, None) is getattr(object, name, None) for name in _PICKLING)
    return dataclasses.is_dataclass(value) or (is_usual and bool(fields_of(value)))


def fields_of(value: Any) -> dict[str, Any]:
    if is_named_tuple(value):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, _CLOSED):
        return {}
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return dict(getattr(value, "__dict__", {})) | filled


def saved_fields(saved: Any, like: Any) -> Mapping[str, Any] | None:
    """What is saved of a record's fields, as a dict or as a pickled object of its class."""
    if isinstance(saved, Mapping):
        return saved
    if type(saved) in NAMESPACES:
        return dict(vars(saved))
    if not isinstance(saved, Opaque) or saved.maker not in globals_in(type(like)):
        return None
    if is_named_tuple(like):
        return dict(zip(like._fields, saved.args or (), strict=False))
    # With slots there are two dicts, and a frozen dataclass with slots has a list.
    if isinstance(saved.state, list) and dataclasses.is_dataclass(like):
        return dict(zip((f.name for f in dataclasses.fields(like)), saved.state, strict=False))
    parts = saved.state if isinstance(saved.state, tuple) else [saved.state]
    if not all(part is None or isinstance(part, dict) for part in parts):
        return None
    return {name: value for part in parts for name, value in (part or {}).items()}


def is_part_of_run(value: Any) -> bool:
    """Whether it must be saved by its state and restored in place, since a copy is of no use."""
    return isinstance(value, PerRank) or frameworks.is_dtensor(value) or is_stateful(value)


def is_filled_in_place(value: Any) -> bool:
    return frameworks.is_array(value) or is_part_of_run(value)


def holds(root: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether it is such a value, or has one among its items or fields, at any depth."""
    seen: dict[int, Any] = {}
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if type(node) in SCALARS or id(node) in seen:
            continue
        seen[id(node)] = node
        if is_wanted(node):
            return True
        if isinstance(node, Mapping):
            waiting += node.values()
        elif isinstance(node, list | tuple | collections.deque):
            waiting += node
        elif not frameworks.is_array(node):
            waiting += fields_of(node).values()
    return False
